"""The checker's work and memory, counted and not timed."""

import gc
import sys

import pytest

import asyncgert as ag
from asyncgert.ordering.clocks import CheckedOp
from tests.ordering.support import on_new_loop


async def slices_with_synchronises(device, size):
    a, b, whole = device.stream(), device.stream(), device.alloc(size)
    for i in range(size):
        a.launch(None, writes=[whole[i : i + 1]])
        b.wait_stream(a)
        b.launch(None, reads=[whole[i : i + 1]])
        if i % 10 == 0:
            await b.synchronize()


async def temporaries_behind_callbacks(device, size):
    """The host waits only for the round before, so some step is always still held."""
    main, side, events = device.stream(), device.stream(), [device.event(), device.event()]
    for i in range(size):
        x = device.alloc(1, stream=main)
        main.launch(None, writes=[x])
        side.wait_stream(main)
        side.launch(None, reads=[x])
        side.callback(int)
        side.record(events[i % 2])
        x.record_stream(side)
        device.free(x)
        await events[1 - i % 2].synchronize()


async def leases_with_synchronises(device, size):
    main, weights = device.stream(), device.alloc(1)
    for _ in range(size):
        with await device.lease(streams=1) as lease:
            lease.streams[0].launch(None, reads=[weights])
            main.wait_stream(lease.streams[0])
        await main.synchronize()


async def growing_cache(device, size):
    a, b, cache = device.stream(), device.stream(), device.alloc(size)
    for i in range(size):
        a.launch(None, writes=[cache[i : i + 1]])
        b.wait_stream(a)
        b.launch(None, reads=[cache[: i + 1]])


async def temporaries(device, size):
    for _ in range(size):
        x = device.alloc(1)
        device.default_stream.launch(None, writes=[x])
        device.free(x)


async def leases_ahead(device, size):
    main, weights, results = device.stream(), device.alloc(1), device.alloc(size)
    for i in range(size):
        with await device.lease(streams=1) as lease:
            [stream] = lease.streams
            scratch = device.alloc(1, stream=stream)
            stream.wait_stream(main)
            stream.launch(None, reads=[weights], writes=[scratch, results[i : i + 1]])
            stream.launch(None, reads=[results[i : i + 1]])
            device.free(scratch)
            main.wait_stream(stream)


async def steps_kept(program, size):
    async with ag.Device(check=True) as device:
        await program(device, size)
        gc.collect()
        assert device.findings == []
        return sum(type(thing) is CheckedOp for thing in gc.get_objects())


async def calls_made(program, size):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    async with ag.Device(check=True) as device:
        sys.setprofile(count)
        try:
            await program(device, size)
        finally:
            sys.setprofile(None)
    assert device.findings == []
    return calls


@pytest.mark.parametrize(
    "program", [slices_with_synchronises, temporaries_behind_callbacks, leases_with_synchronises]
)
def test_memory_is_flat_with_regular_synchronisation(program):
    assert on_new_loop(steps_kept(program, 1000)) - on_new_loop(steps_kept(program, 1)) < 250


@pytest.mark.parametrize("program", [growing_cache, temporaries, leases_ahead])
@pytest.mark.interpreted
def test_work_is_linear_when_the_host_never_waits(program):
    assert on_new_loop(calls_made(program, 1024)) < 4.6 * on_new_loop(calls_made(program, 256))
