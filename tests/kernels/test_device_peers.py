"""What a run promises about its work on peers, and in collectives."""

import asyncio
from functools import partial

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import boom, fill, filled, idle, increment, kinds, peers, read


def graph_of(kernel, *args, **options):
    async def call():
        return await kernel(*args)

    g = ag.GraphBuilder("g")
    return g.build({"result": g.call(call, **options)})


def open_session(count=2, on=0, **options):
    """No wait times out, so a test that leaves a peer waiting hangs."""
    group = ag.Communicator(peers(ag.Device(check=True, wait_timeout=None, **options), count))
    return ag.Session(device=group.devices[on]), group


async def add_up(group, ranks, value=1):
    arrays = [np.full(1, value) for _ in ranks]
    for rank, array in zip(ranks, arrays, strict=True):
        group.all_reduce(group.devices[rank].default_stream, array)
    return arrays


async def result(session, kernel, *args, **options):
    return np.ravel((await session.run(graph_of(kernel, *args, **options)))["result"]).tolist()


@pytest.mark.parametrize("on", [0, 1])
async def test_a_run_owns_its_work_on_every_peer(on):
    session, group = open_session(on=on)
    out = np.zeros(2)

    async def work(body):
        for device in group.devices:
            lease = await device.lease(streams=1)
            device.alloc(1), device.notify()
            lease.streams[0].launch(body if device.index else fill(1), writes=[out[device.index, ...]])

    async with session:
        before = [(device.usage().streams, 0, 0) for device in group.devices]
        await result(session, work, fill(2))
        assert out.tolist() == [1, 2]
        with pytest.raises(ag.DeviceError, match="boom"):
            await result(session, work, boom)
        usages = [device.usage() for device in group.devices]
        assert [(usage.streams, usage.notifies, usage.memory.allocated) for usage in usages] == before
    assert session.device.findings == []


async def test_each_rank_may_be_a_run_of_its_own():
    session, group = open_session(3)
    async with session:
        first = asyncio.create_task(result(session, add_up, group, [0], 1))
        await idle()
        others = [result(session, add_up, group, [rank], 10**rank) for rank in (1, 2)]
        assert await asyncio.gather(first, *others) == [[111]] * 3
    assert session.device.findings == []


async def stop(how, session, start):
    """Run `start`, and end its run before that has made all its calls."""

    async def kernel():
        await start()
        if how == "raises":
            raise KeyError
        if how == "cancelled in a synchronise":
            await session.device.synchronize()
        elif how != "cancelled while it drains":
            await asyncio.Event().wait()

    task = asyncio.create_task(result(session, kernel, timeout=0.001 if how == "times out" else None))
    if how.startswith("cancelled"):
        await idle()
        assert task.cancel()
    with pytest.raises({"raises": KeyError, "times out": TimeoutError}.get(how, asyncio.CancelledError)):
        await task


WAYS = ["raises", "times out", "cancelled", "cancelled in a synchronise", "cancelled while it drains"]


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("next_order", [[0, 1, 2], [2, 1, 0]])
async def test_a_run_that_stops_between_two_ranks_leaves_the_communicator_in_step(how, next_order):
    session, group = open_session(3)
    async with session:
        for called in [0], [0, 0, 1]:
            await stop(how, session, partial(add_up, group, called, 100))
            assert await result(session, add_up, group, next_order) == [3, 3, 3]
    assert set(kinds(session.device)) == {"deadlock"}


@pytest.mark.parametrize("how", WAYS)
async def test_a_dropped_send_reaches_no_later_receive(how):
    session, group = open_session()
    a, b = (device.default_stream for device in group.devices)

    async def send(value):
        group.send(a, np.full(1, value), 1)

    async def exchange():
        group.recv(b, got := np.full(1, 0), 0)
        await send(2)
        return got

    async with session:
        await stop(how, session, partial(send, 1))
        assert await result(session, exchange) == [2]


@pytest.mark.parametrize("how", WAYS)
async def test_the_other_ranks_runs_fail_whether_they_called_before_or_call_after(how):
    session, group = open_session(3)
    go = asyncio.Event()

    async def late():
        await go.wait()
        return await add_up(group, [2])

    async with session:
        others = [asyncio.create_task(result(session, *call)) for call in [(add_up, group, [1]), (late,)]]
        await idle()
        await stop(how, session, partial(add_up, group, [0]))
        go.set()
        for other in others:
            with pytest.raises(ag.DeviceError, match=r"rank 0's all_reduce .* was dropped"):
                await other
        assert await result(session, add_up, group, [1, 2, 0]) == [3, 3, 3]


@pytest.mark.parametrize(("order", "failures"), [([0, 1, 2], 0), ([2, 0, 1], 1), ([1, 1, 2, 0, 2, 0], 1)])
async def test_runs_that_queue_behind_a_cancelled_one_get_in_step(order, failures):
    """A run that was under way and calls a missing rank first looks like the cancelled one's partner."""
    session, group = open_session(3)
    async with session:
        calls = [[0] * order.count(0), order, order, order]
        cancelled, *queued = [
            asyncio.create_task(result(session, hold_while_adding, group, ranks, keys=["group"]))
            for ranks in calls
        ]
        await idle()
        cancelled.cancel()
        outcomes = await asyncio.gather(*queued, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes[:failures]] == [ag.DeviceError] * failures
    assert outcomes[failures:] == [[3] * len(order)] * (3 - failures)


async def hold_while_adding(group, ranks):
    arrays = await add_up(group, ranks)
    for device in group.devices:
        await device.synchronize()
    return arrays


async def test_a_cancelled_run_lets_a_collective_that_all_have_called_end():
    session, group = open_session()
    async with session:
        other = asyncio.create_task(result(session, add_up, group, [1]))
        await stop("cancelled", session, partial(add_up, group, [0]))
        assert await other == [2]
    assert session.device.findings == []


async def test_a_retry_starts_its_collective_afresh():
    session, group = open_session()
    orders = iter([[0], [1, 0]])

    async def flaky():
        if len(arrays := await add_up(group, next(orders))) < 2:
            raise OSError
        return arrays

    async with session:
        assert await result(session, flaky, retry=ag.Retry(2)) == [2, 2]


async def test_a_runs_own_communicator_can_get_no_later_call():
    session, group = open_session()

    async def forgets_a_rank():
        await add_up(ag.Communicator(group.devices), [0])

    async with session:
        with pytest.raises(ag.DeadlockError, match="rank 1, which has not called it"):
            await result(session, forgets_a_rank)


async def test_a_run_owns_its_replays_and_gives_back_its_graphs():
    session, group = open_session()
    device = group.devices[1]
    stream = device.stream()
    x = filled(stream, [0])

    async def capture(fails):
        with stream.capture() as graphs[fails]:
            device.free(device.alloc(1))
            stream.launch(increment, writes=[x])
        if fails:
            raise KeyError

    async def replay(fails):
        stream.replay(graphs[fails])

    graphs = {}
    async with session:
        await result(session, capture, False)
        with pytest.raises(KeyError):
            await result(session, capture, True)
        await result(session, replay, False)
        assert stream.query()
        with pytest.raises(ag.StateError, match="made it and then failed"):
            await result(session, replay, True)
        assert await read(device, x) == 1


@pytest.mark.parametrize("keeps", ["nothing", "a closed graph", "the graph"])
async def test_a_run_keeps_its_graphs_buffers_only_if_the_graph_can_be_replayed(keeps):
    session, group = open_session(1)
    device, kept = session.device, []
    stream, event = device.stream(), device.event()

    async def kernel():
        x = device.alloc(1)
        with stream.capture() as graph:
            stream.copy(x, y := device.alloc(1))
            stream.record(event)
            group.all_reduce(stream, y)
        stream.replay(graph)
        if keeps != "nothing":
            kept.append(graph)
        if keeps == "a closed graph":
            graph.close()

    async with session:
        await result(session, kernel)
        assert device.usage().memory.live_buffers == (2 if keeps == "the graph" else 0)
