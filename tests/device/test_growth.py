"""What crowds of streams cost, and what closed ones leave behind: counted, not timed."""

import asyncio
import gc
import sys
from functools import partial

import pytest

import asyncgert as ag
from asyncgert.device.core import deadlocks
from asyncgert.device.core.operation import StreamState
from asyncgert.ordering.clocks import CheckedStream
from tests.device.crowds import CROWDS, UNLIMITED, run_crowd, run_with_a_trace_each
from tests.device.support import idle
from tests.ordering.support import on_new_loop


def lines_run(job, size):
    lines, previous = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        job(size)
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.interpreted
def test_a_crowd_takes_linear_work(crowd, check, monkeypatch):
    monkeypatch.setattr(deadlocks, "_SEARCH_DELAY", 3600)  # the one thing here that the wall clock decides
    job = partial(run_crowd, crowd, check=check)
    assert lines_run(job, 400) < 4.6 * lines_run(job, 100)


@pytest.mark.interpreted
def test_a_trace_for_each_run_takes_linear_work():
    assert lines_run(run_with_a_trace_each, 200) < 4.2 * lines_run(run_with_a_trace_each, 50)
    for trace in run_with_a_trace_each(5):
        assert [span.run for span in trace.spans if span.kind == "launch"] == list(trace.runs)


async def test_a_cycle_within_a_crowd_is_found_though_searches_are_rationed():
    async with ag.Device(UNLIMITED, wait_timeout=None) as device:
        gate, streams = device.event(kind="flag"), [device.stream() for _ in range(100)]
        for stream in streams:
            stream.wait(gate)
        crowd = asyncio.gather(*[stream.synchronize() for stream in streams])
        await idle()  # its search uses up the ration
        stuck, notify = device.stream(), device.notify()
        stuck.wait(notify)
        stuck.record(notify)
        with pytest.raises(ag.DeadlockError, match="each of these waits for the next"):
            await asyncio.wait_for(stuck.synchronize(), 20)
        device.default_stream.record(notify)
        device.default_stream.record(gate)
        await crowd


async def leased(device, buffer):
    with await device.lease(streams=1) as lease:
        lease.streams[0].launch(None)
        await lease.streams[0].synchronize()


async def marked_and_blocking(device, buffer):
    stream = device.stream(blocking=True)
    stream.launch(None, reads=[buffer])
    buffer.record_stream(stream)
    stream.close()
    await device.synchronize()


async def joined(device, buffer):
    stream = device.stream()
    stream.wait_stream(device.default_stream)
    stream.launch(None, writes=[buffer])
    device.default_stream.wait_stream(stream)
    stream.close()
    await device.default_stream.synchronize()


async def in_one_run(kernel, check):
    g = ag.GraphBuilder()
    graph = g.build({"out": g.call(kernel, g.device())})
    async with ag.Session(device=ag.Device(UNLIMITED, check=check)) as session:
        return (await session.run(graph))["out"]


def streams_alive():
    gc.collect(), gc.collect()  # the first frees the streams, and the second the checker's side of them
    return sum(type(thing) in (StreamState, CheckedStream) for thing in gc.get_objects())


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("step", [leased, marked_and_blocking, joined])
def test_a_long_run_drops_the_streams_that_it_closed(step, check):
    async def kernel(device):
        buffer, before = device.alloc(1), streams_alive()
        for _ in range(600):
            await step(device, buffer)
        return streams_alive() - before

    assert on_new_loop(in_one_run(kernel, check)) < 150
