import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

import asyncgert as ag
from tests.helpers import Gate, ThreadGate, cancel, fail, identity, settle, single


def functions(kernel):
    return [frame.rpartition(" in ")[2].rpartition("<locals>.")[2] for frame in kernel.stack]


async def test_it_shows_awaits_holders_and_waiters_with_nothing_switched_on():
    gate = Gate()

    async def query():
        await gate.wait()

    graph = single(query, keys=["db"], name="query")
    async with ag.Session() as session:
        assert str(session.snapshot()) == "The session is idle."
        runs = [
            asyncio.create_task(session.run(graph, label="first")),
            asyncio.create_task(session.run(graph, label="second")),
            asyncio.create_task(
                session.run(single(identity, keys=["db"], name="identity"), label="urgent", priority=1)
            ),
            asyncio.create_task(session.run(single(gate.wait, name="bare"))),
        ]
        await settle()
        snapshot = session.snapshot()
        gate.open()
        await asyncio.gather(*runs)
        assert (session.snapshot().runs, session.snapshot().keys) == ([], {})

    holder, bare = sorted(snapshot.running, key=lambda kernel: kernel.node, reverse=True)
    assert (holder.node, holder.run.label, holder.keys) == ("query", "first", ["db"])
    assert functions(holder) == ["query", "Gate.wait", "Event.wait"]
    assert holder.stack[0].startswith(f"{__file__}:{query.__code__.co_firstlineno + 1} ")
    assert (bare.node, functions(bare)) == ("bare", ["Gate.wait", "Event.wait"])
    assert 0 < holder.elapsed <= holder.run.elapsed
    assert (snapshot.keys["db"].holders, snapshot.keys["db"].waiters) == (["query"], ["identity", "query"])
    assert [waiter.run.label for waiter in snapshot.waiting] == ["urgent", "second"]
    assert "  query waits for db\n" in str(snapshot)
    assert "key 'db' is held by query; 2 waiting, first identity" in str(snapshot)


async def test_a_thread_shows_the_kernel_of_its_hop_that_is_running():
    g, gate = ag.GraphBuilder(), ThreadGate()
    g.call(gate.wait, g.call(str, name="before"), name="blocked")
    async with ag.Session() as session, session.critical_section("k"):
        run = asyncio.create_task(session.run(g.build()))
        await gate.entered.wait()
        snapshot = session.snapshot()
        gate.open()
        await run
    [kernel] = snapshot.running
    assert (kernel.node, functions(kernel)[0]) == ("blocked", "ThreadGate.wait")
    assert __file__ in snapshot.keys["k"].holders[0]


async def test_a_watchdog_sees_the_kernel_that_blocks_the_loop():
    snapshots = []

    def blocking_library():
        watchdog = threading.Thread(target=lambda: snapshots.append(session.snapshot()))
        watchdog.start()
        watchdog.join()

    async def hog():
        blocking_library()
        snapshots.append(session.snapshot())

    async with ag.Session() as session:
        await session.run(single(hog, name="hog"))
    [outside], [inside] = (snapshot.running for snapshot in snapshots)
    assert functions(outside)[:2] == ["hog", "blocking_library"]
    assert functions(inside)[0] == inside.node == "hog"


@pytest.mark.parametrize("way", ["iterating", "stepping", "entering", "leaving", "joining"])
async def test_a_stack_goes_through_generators_and_tasks(way):
    gate = Gate()

    async def rows(pause_first=True):
        if pause_first:
            await gate.wait()
        try:
            yield
        finally:
            await gate.wait()

    async def kernel():
        if way == "iterating":
            async for _ in rows():
                pass
        elif way == "stepping":
            await anext(stream := rows(), None)
            await stream.aclose()
        elif way == "joining":
            await asyncio.create_task(gate.wait())
        else:
            async with asynccontextmanager(rows)(way == "entering"):
                pass

    async with ag.Session() as session:
        run = asyncio.create_task(session.run(single(kernel)))
        await gate.entered.wait()
        [running] = session.snapshot().running
        gate.open()
        await run
    assert (functions(running)[0], functions(running)[-2:]) == ("kernel", ["Gate.wait", "Event.wait"])


async def test_it_shows_nodes_that_wait_for_a_thread_or_a_retry_and_a_run_that_is_stopping():
    g, gate = ag.GraphBuilder(), ThreadGate()
    g.call(fail, KeyError, retry=ag.Retry(2, backoff=3600), name="flaky")
    for name in "first", "second":
        g.call(gate.wait, name=name)
    async with ag.Session(threads=1) as session:
        run = asyncio.create_task(session.run(g.build()))
        await gate.entered.wait()
        await settle()
        before = session.snapshot()
        run.cancel()
        await settle()
        after = session.snapshot()
        gate.open()
        await cancel(run)
    assert {waiter.node: waiter.reason for waiter in before.waiting} == {
        "flaky": "its next attempt",
        "second": "a thread",
    }
    assert "  second waits for a thread" in str(before) and before.runs[0].state == "running"
    assert " s old, stopping\n  first has run for " in str(after) and not after.waiting


async def test_it_says_that_a_run_has_only_device_work_left():
    g, gate = ag.GraphBuilder(), Gate()
    g.call(lambda device: device.default_stream.callback(gate.wait), g.device(), runs_on="loop")
    async with ag.Session(device=ag.Device()) as session:
        run = asyncio.create_task(session.run(g.build()))
        await gate.entered.wait()
        await settle()
        snapshot = session.snapshot()
        gate.open()
        await run
    assert str(snapshot).endswith(" s old, waiting for the device")
