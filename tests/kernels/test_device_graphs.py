"""Multi-stream graphs built by hand from the built-in kernels."""

import asyncio
import itertools

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.scheduler import worker
from tests.device.support import boom, idle, line, small


def holdings(device):
    usage = device.usage()
    return usage.streams, usage.events, usage.notifies, usage.memory.allocated, usage.memory.awaiting_streams


NOTHING_HELD = (1, 0, 0, 0, 0)


def double(src, dst):
    np.multiply(src, 2, out=dst)


def two_streams(body=double):
    """upload on one stream -> event -> compute and download on another."""
    g = ag.GraphBuilder("two streams")
    a, b, uploaded = g.call("LeaseStreams", g.device(), 2, 1, outputs=3)
    x, y = g.call("AllocMemory", a, 4), g.call("AllocMemory", b, 4)
    g.guard(x, "FreeMemory", b), g.guard(y, "FreeMemory")
    step = g.call("CopyMemory", a, g.feed("x"), x)
    step = g.call("SendEvents", a, uploaded, after=[step])
    step = g.call("WaitEvents", b, uploaded, after=[step])
    step = g.call("LaunchKernel", b, body, [x], [y], 10, after=[step], name="compute")
    step = g.call("CopyMemory", b, y, g.output_data("y"), after=[step])
    g.call("SyncStream", b, after=[step])
    return g.build({})


async def doubled(executor, value):
    out = np.zeros(4, "float32")
    await executor.run({"x": np.full(4, value, "float32")}, out={"y": out})
    return out.tolist()


def test_the_kernels_hold_ges_keys():
    keys = {node.type: node.keys for node in two_streams().nodes}
    assert keys == {
        **dict.fromkeys(["AllocMemory", "FreeMemory"], (ag.USE_MEMORY,)),
        **dict.fromkeys(["CopyMemory", "LaunchKernel", "SendEvents", "WaitEvents"], (ag.LAUNCH,)),
        **dict.fromkeys(["LeaseStreams", "SyncStream"], ()),
    }


@pytest.mark.parametrize("seed", [None, *range(8)])
async def test_many_runs_share_few_streams_and_give_everything_back(seed):
    device = ag.Device(small(max_streams=8, max_events=4), seed=seed)
    async with ag.Session(device=device) as session:
        executor = await session.load(two_streams())
        results = await asyncio.gather(*(doubled(executor, value) for value in range(32)))
        assert results == [[2 * value] * 4 for value in range(32)]
        assert holdings(device) == NOTHING_HELD
        assert device.usage().memory.peak_reserved <= 6 * (2 << 20)
        if seed is None:
            assert device.now == pytest.approx(11 * 10, abs=0.1)  # three at a time


@pytest.mark.parametrize("profile", ["ascend", "cuda"])
async def test_a_fault_fails_its_own_run_and_others_only_if_it_is_sticky(profile):
    def picky(src, dst):
        boom() if src[0] == 1 else double(src, dst)

    async with ag.Session(device=ag.Device(profile)) as session:
        executor = await session.load(two_streams(picky))
        bad, good = await asyncio.gather(doubled(executor, 1), doubled(executor, 2), return_exceptions=True)
        assert isinstance(bad.__cause__, ZeroDivisionError)
        assert f"{__file__}:{two_streams.__code__.co_firstlineno + 9}" in str(bad)
        assert good == [4] * 4 if profile == "ascend" else isinstance(good, ag.DeviceError)
        assert holdings(session.device) == NOTHING_HELD


async def test_cancelling_at_any_turn_returns_everything_and_spares_the_other_run():
    async with ag.Session(device=ag.Device(small(max_streams=5), seed=3)) as session:
        executor = await session.load(two_streams())
        for turns in range(40):
            runs = [asyncio.create_task(doubled(executor, value)) for value in (1, 2, 3)]
            for _ in range(turns):
                await asyncio.sleep(0)
            runs[0].cancel(), runs[2].cancel()
            await asyncio.wait(runs)
            assert (runs[1].result(), holdings(session.device)) == ([4] * 4, NOTHING_HELD)


@pytest.mark.interpreted
async def test_a_graph_of_thousands_of_launches_ends_at_the_same_time_however_busy_the_machine(monkeypatch):
    # One branch waits on the device while the other is still launching, so a yield could move the clock.
    g = ag.GraphBuilder("long")
    a, b = g.call("LeaseStreams", g.device(), 2, outputs=2)
    g.call("SyncStream", a, after=[g.call("LaunchKernel", a, None, (), (), 100_000)])
    step = g.call("LaunchKernel", b, None, (), (), 50)
    for _ in range(2999):
        step = g.call("LaunchKernel", b, None, (), (), 50, after=[step])
    graph, ends = g.build({}), []
    for seconds_per_kernel in 0, 1e-5, 3e-4, 1:
        ticks = itertools.count()
        monkeypatch.setattr(worker, "perf_counter", lambda t=ticks, s=seconds_per_kernel: next(t) * s)
        async with ag.Session(device=ag.Device()) as session:
            await session.run(graph)
            ends.append(session.device.now)
    assert ends == [150_000] * 4


@pytest.mark.interpreted
async def test_a_graph_that_spins_until_the_device_is_done_does_not_hold_the_clock_for_ever(monkeypatch):
    monkeypatch.setattr(worker, "perf_counter", itertools.count().__next__)
    done = asyncio.Event()

    async def start(device):
        device.default_stream.launch(None, duration=5), device.default_stream.callback(done.set)
        return True

    async def is_busy(_):
        return not done.is_set()

    g = ag.GraphBuilder("spin")
    g.while_loop(lambda busy: busy, lambda busy: (g.call(is_busy, busy),), (g.call(start, g.device()),))
    async with ag.Session(device=ag.Device()) as session:
        await session.run(g.build({}))
        assert session.device.now == 5


async def test_an_allocation_waits_for_the_device_with_the_key_held_but_never_for_a_free():
    def allocating(nbytes):
        g = ag.GraphBuilder("allocate")
        g.guard(g.call("AllocMemory", g.call("LeaseStreams", g.device(), 1), nbytes, "uint8"), "FreeMemory")
        return g.build({})

    async with ag.Session(device=ag.Device(small(memory=4096))) as session:
        device = session.device
        at, held = line(), device.alloc(3072, "uint8", name="held")
        with pytest.raises(ag.ExhaustedError, match=f"'held', 3,072 bytes, made at .*:{at}"):
            await session.run(allocating(2048))

        stall = device.inject.stall(device.default_stream)
        device.free(held)
        large = asyncio.create_task(session.run(allocating(2048)))
        await idle()
        tiny = asyncio.create_task(session.run(allocating(1)))
        await idle()
        assert (large.done(), tiny.done()) == (False, False)
        stall.release()
        await asyncio.gather(large, tiny)
        assert holdings(device) == NOTHING_HELD


@pytest.mark.parametrize("fails", [False, True])
async def test_what_init_made_lasts_until_unload_or_until_init_fails(fails):
    g = ag.GraphBuilder("weights")
    with g.init():
        stream = g.call("LeaseStreams", g.device(), 1)
        weights = g.call("AllocMemory", stream, 4)
        g.guard(weights, "FreeMemory")
        g.call("LaunchKernel", stream, boom if fails else lambda out: out.fill(3), [], [weights])
    g.call("CopyMemory", stream, weights, g.output_data("w"))
    async with ag.Session(device=ag.Device(small(max_streams=2))) as session:
        if fails:
            with pytest.raises(ag.DeviceError, match="boom") as caught:
                await session.load(g.build({}))
            assert not hasattr(caught.value, "__notes__")
        else:
            executor, out = await session.load(g.build({})), np.zeros(4, "float32")
            await executor.run(out={"w": out})
            assert out.tolist() == [3] * 4
            with pytest.raises(ag.ExhaustedError, match="by run 1 of 'weights'"):
                await session.device.lease(1)
            await executor.unload()
        assert holdings(session.device) == NOTHING_HELD
