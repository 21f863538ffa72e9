"""What a run promises about device work, also when its kernels call the device themselves."""

import asyncio
from itertools import product

import anyio
import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import assign, boom, fill, idle
from tests.helpers import every_task
from tests.kernels.test_device_graphs import NOTHING_HELD, holdings


def graph_of(kernel, **options):
    g = ag.GraphBuilder(kernel.__name__)
    return g.build({"result": g.call(kernel, g.device(), **options)})


def open_session(**options):
    return ag.Session(device=ag.Device(**{"wait_timeout": 5, **options}))


async def test_a_run_that_never_synchronises_still_returns_after_its_work_and_raises_its_fault():
    out = np.zeros(2)

    async def launches():
        ag.current_session().device.default_stream.launch(body, writes=[out], duration=4)

    g = ag.GraphBuilder("g")
    g.call(launches)
    graph = g.build({})
    async with open_session() as session:
        session.device.stream().launch(None, duration=100)
        body = fill(1)
        await session.run(graph)
        assert (out.tolist(), session.device.now) == ([1, 1], 4)
        body = boom
        with pytest.raises(ag.DeviceError, match="boom"):
            await session.run(graph)
    assert session.device.now == 100


@pytest.mark.parametrize(
    ("how", "held_by"),
    [*product(["cancel", "cancel twice", "anyio"], ["node", "section"]), ("raise", "node")],
)
async def test_an_ended_run_keeps_its_key_and_memory_until_its_work_is_done(how, held_by):
    log, launched, scope = [], asyncio.Event(), anyio.CancelScope()

    async def work(device):
        stream = device.stream()
        device.notify(), device.event(kind="flag")
        stream.wait_stream(device.default_stream)
        stream.launch(lambda _: log.append("work"), writes=[device.alloc(8, stream=stream)])
        launched.set()
        if how == "raise":
            raise KeyError
        await stream.synchronize()

    async def in_section(device):
        async with session.critical_section("K"):
            await work(device)

    async def first():
        with scope:
            await session.run(graph_of(work, keys=["K"]) if held_by == "node" else graph_of(in_section))

    async def second():
        async with session.critical_section("K"):
            log.append("next holder")

    async with open_session() as session:
        stall = session.device.inject.stall(session.device.default_stream)
        running = asyncio.create_task(first())
        await launched.wait()
        waiting = asyncio.create_task(second())
        for _ in range({"cancel": 1, "cancel twice": 2, "anyio": 1, "raise": 0}[how]):
            scope.cancel() if how == "anyio" else running.cancel()
            await idle()
        await idle()
        assert (running.done(), log) == (False, [])
        assert holdings(session.device) == (2, 1, 1, 512, 0)
        stall.release()
        await asyncio.gather(running, waiting, return_exceptions=True)
        assert (log, holdings(session.device)) == (["work", "next holder"], NOTHING_HELD)


async def test_a_guarder_of_a_failed_run_comes_after_the_work_whose_wait_was_skipped():
    log = []

    async def use(device, resource):
        device.default_stream.launch(lambda: log.append("work"))
        raise KeyError

    g = ag.GraphBuilder("g")
    resource = g.call(list)
    g.guard(resource, lambda _: log.append("released"))
    g.call(use, g.device(), resource)
    async with open_session() as session:
        with pytest.raises(KeyError):
            await session.run(g.build({}))
    assert log == ["work", "released"]


async def test_a_free_in_a_cancelled_kernel_does_not_hand_on_a_block_that_is_still_written():
    freed, addresses = asyncio.Event(), []

    async def careless(device):
        x = device.alloc(8)
        addresses.append(x.allocation.address)
        try:
            side.launch(fill(1), writes=[x])
            await side.synchronize()
        finally:
            device.free(x)
            freed.set()

    async with open_session() as session:
        side = session.device.stream()
        stall = session.device.inject.stall(side)
        running = asyncio.create_task(session.run(graph_of(careless)))
        await idle()
        running.cancel()
        await freed.wait()
        assert session.device.alloc(8).allocation.address not in addresses
        stall.release()
        await asyncio.wait([running])


@pytest.mark.parametrize("stuck_on", ["its own notify", "a stall", "a callback"])
async def test_work_that_cannot_end_is_dropped_and_never_touches_the_output(stuck_on):
    out, stalls = np.zeros(2), []

    async def stuck(device):
        stream = device.default_stream
        if stuck_on == "a stall":
            stalls.append(device.inject.stall(stream))
        elif stuck_on == "a callback":
            stream.callback(asyncio.Event().wait)
        else:
            stream.wait(device.notify())
        stream.launch(fill(1), writes=[out])

    async with open_session(wait_timeout=None if stuck_on == "its own notify" else 0) as session:
        with pytest.raises(ag.DeadlockError):
            await session.run(graph_of(stuck))
        assert (len(every_task()), holdings(session.device)) == (1, NOTHING_HELD)
        await session.device.synchronize()
    assert out.tolist() == [0, 0]


async def test_runs_that_share_a_stream_get_only_their_own_faults():
    both_launched = asyncio.Barrier(2)

    def launching(body):
        async def kernel(device):
            device.default_stream.launch(body)
            await both_launched.wait()
            await device.default_stream.synchronize()
            return "fine"

        return graph_of(kernel)

    async with open_session() as session:
        runs = session.run(launching(boom)), session.run(launching(None))
        bad, good = await asyncio.gather(*runs, return_exceptions=True)
        await session.device.synchronize()
    assert (type(bad), good) == (ag.DeviceError, {"result": "fine"})


async def test_a_run_that_reads_what_another_failed_to_write_fails_too():
    def on_row(row, body=None):
        async def kernel(device):
            stream, copy, out = device.default_stream, device.alloc(2), np.zeros(2, "float32")
            if body is not None:
                stream.launch(body, writes=[cache[row]])
            stream.launch(assign, reads=[cache[row]], writes=[copy]), stream.copy(copy, out)
            return out

        return session.run(graph_of(kernel))

    async with open_session() as session:
        cache = session.device.alloc((2, 2))
        session.device.default_stream.launch(fill(1), writes=[cache])
        with pytest.raises(ag.DeviceError, match="boom"):
            await on_row(0, boom)
        assert (await on_row(1))["result"].tolist() == [1, 1]
        with pytest.raises(ag.DeviceError, match=r"(?s)read what failed work left.*boom"):
            await on_row(0)
        await on_row(0, fill(5))
        assert (await on_row(0))["result"].tolist() == [5, 5]


@pytest.mark.parametrize("outer_fails", [False, True])
async def test_a_nested_runs_buffer_passes_to_the_run_that_started_it(outer_fails):
    kept = []

    async def inner(device):
        return device.alloc(8)

    async def outer():
        kept.append(await session.run(graph_of(inner)))
        if outer_fails:
            raise KeyError

    g = ag.GraphBuilder("outer")
    g.call(outer)
    async with open_session() as session:
        await asyncio.gather(session.run(g.build({})), return_exceptions=True)
        assert session.device.usage().memory.live_buffers == (0 if outer_fails else 1)


async def test_synchronize_and_pinned_reads_work_as_plain_kernels():
    async with open_session() as session:
        stream, host, g = session.device.stream(), session.device.alloc_host(2), ag.GraphBuilder("g")
        done = g.call(stream.synchronize, after=[g.call("LaunchKernel", stream, fill(3), [], [host])])
        result = await session.run(g.build({"seen": g.call(host.read, after=[done])}))
    assert result["seen"].tolist() == [3, 3]


async def test_the_session_closes_its_device_and_raises_the_hosts_fault():
    with pytest.raises(ag.DeviceError, match="boom"):
        async with open_session() as session:
            session.device.default_stream.launch(boom)
    with pytest.raises(ag.StateError, match="closed"):
        session.device.stream()


async def test_a_successful_run_gives_back_all_but_what_is_still_referred_to():
    cache = {}

    async def untidy(device):
        stream, result = device.stream(), device.alloc(4)
        stream.record(device.notify()), stream.record(device.event(kind="flag"))
        stream.launch(assign, reads=[device.alloc(4, stream=stream)], writes=[result])
        await stream.synchronize()
        cache["stream"] = cache.get("stream") or device.stream()
        cache["stream"].launch(None)
        return result[1:]

    async with open_session() as session:
        results = [await session.run(graph_of(untidy)) for _ in range(3)]
        assert holdings(session.device) == (2, 0, 0, 3 * 512, 0)
        assert len({result["result"].allocation.address for result in results}) == 3


@pytest.mark.parametrize("options", [{}, {"fallback": lambda error, device: None}], ids=["plain", "fallback"])
async def test_a_free_on_the_way_out_of_an_error_does_not_spoil_another_runs_result(options):
    freed = asyncio.Event()

    async def failing(device):
        x = device.alloc(2)
        try:
            side.launch(fill(666), writes=[x], duration=5)
            raise KeyError
        finally:
            device.free(x), freed.set()

    async def innocent(device):
        await freed.wait()
        stream, y, out = device.default_stream, device.alloc(2), np.zeros(2, "float32")
        stream.launch(fill(1), writes=[y]), stream.launch(None, duration=9), stream.copy(y, out)
        return out

    async with open_session() as session:
        side = session.device.stream()
        runs = session.run(graph_of(failing, **options)), session.run(graph_of(innocent))
        _, result = await asyncio.gather(*runs, return_exceptions=True)
    assert result["result"].tolist() == [1, 1]


@pytest.mark.parametrize("runs_on", ["loop", "thread"])
async def test_a_run_cannot_read_pinned_bytes_that_another_failed_to_write(runs_on):
    async def failing(device):
        device.default_stream.launch(boom, writes=[host[0]])

    def reading(row):
        return session.run(graph_of(lambda device: host[row].read(), runs_on=runs_on))

    async with open_session() as session:
        host = session.device.alloc_host(2)
        host.write(0)
        with pytest.raises(ag.DeviceError, match="boom"):
            await session.run(graph_of(failing))
        with pytest.raises(ag.DeviceError, match=r"(?s)holds what failed work left.*boom"):
            await reading(0)
        assert (await reading(1), host.read().tolist()) == ({"result": 0}, [0, 0])
        host.write(4)
        assert await reading(0) == {"result": 4}


async def test_a_request_that_only_waits_behind_a_cycle_of_notifies_gets_its_key():
    async def waits_for_cycle():
        async with session.critical_section("K"):
            await stream.synchronize()

    async def bystander():
        async with session.critical_section("J"), session.critical_section("K"):
            return "served"

    async with open_session() as session:
        stream, notify = session.device.stream(), session.device.notify()
        stream.wait(notify), stream.query(), stream.record(notify)
        stuck, served = await asyncio.gather(waits_for_cycle(), bystander(), return_exceptions=True)
    assert (type(stuck), served) == (ag.DeadlockError, "served")


@pytest.mark.parametrize("options", [{}, {"fallback": lambda error, device: None}], ids=["run", "attempt"])
async def test_a_buffer_that_a_failure_gave_back_is_refused_and_not_silently_shared(options):
    cache = []

    async def caching(device):
        cache.append(device.alloc(2, name="weights"))
        raise KeyError

    async with open_session() as session:
        await asyncio.gather(session.run(graph_of(caching, **options)), return_exceptions=True)
        assert holdings(session.device) == NOTHING_HELD
        with pytest.raises(ag.StateError, match=r"'weights' .* made it and then failed"):
            session.device.default_stream.copy(cache[0], np.zeros(2, "float32"))
