"""Promises 1, 7 and 9: readiness, a fair loop, and size."""

import asyncio
import gc
import itertools
import sys
import threading
import weakref

import pytest

import asyncgert as ag
from asyncgert.scheduler import worker
from asyncgert.scheduler.keys import KeyTable
from tests.helpers import Gate, ThreadGate, add, cancel, fail, identity, run_once, settle, single


class Blob:
    pass


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


async def test_waiting_kernels_delay_no_other():
    g, barrier = ag.GraphBuilder(), asyncio.Barrier(500)
    arrivals = [g.call(barrier.wait) for _ in range(500)]
    result = await run_once(g.build({"order": g.call(sorted, arrivals)}))
    assert result["order"] == list(range(500))


async def test_awaitables_from_plain_functions_take_no_thread_while_they_wait():
    g, barrier = ag.GraphBuilder(), asyncio.Barrier(20)
    arrivals = [g.call(lambda: barrier.wait()) for _ in range(20)]
    assert await run_once(g.build({"out": g.call(len, arrivals)}), threads=2) == {"out": 20}


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("is_map", [False, True])
async def test_a_wide_fan_out_is_under_way_in_a_few_turns(is_map):
    g, barrier = ag.GraphBuilder(), asyncio.Barrier(1001)
    if is_map:
        g.map(lambda _: g.call(barrier.wait), range(1000))
    for _ in range(0 if is_map else 1000):
        g.call(barrier.wait)
    async with ag.Session() as session:
        task = asyncio.create_task((await session.load(g.build())).run())
        await settle(25)
        assert barrier.n_waiting == 1000
        await barrier.wait()
        await task


async def test_mapped_items_get_their_threads_in_order():
    g, log = ag.GraphBuilder(), []
    g.map(lambda item: g.call(log.append, item), range(100))
    await run_once(g.build(), threads=1)
    assert log == list(range(100))


async def test_blocking_kernels_run_side_by_side_up_to_the_thread_count():
    g, barrier = ag.GraphBuilder(), threading.Barrier(4, timeout=30)
    root = g.call(int)
    arrivals = [g.call(lambda _: barrier.wait(), root) for _ in range(4)]
    assert await run_once(g.build({"order": g.call(sorted, arrivals)}), threads=4) == {"order": [0, 1, 2, 3]}


@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute"])
async def test_a_node_does_not_wait_for_its_producers_other_consumers(runs_on):
    g, gate = ag.GraphBuilder(), ThreadGate()
    root = g.call(int, runs_on=runs_on)
    blocked = g.call(gate.wait, root, runs_on="compute" if runs_on == "compute" else "thread")
    g.call(lambda _: gate.open(), root, runs_on="loop")
    assert await run_once(g.build({"out": blocked})) == {"out": 0}


@pytest.mark.usefixtures("no_cycle_collector")
@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute", "mixed"])
@pytest.mark.parametrize("limit", ["threads", "max_concurrency"])
async def test_live_values_scale_with_workers_not_with_the_graph(runs_on, limit):
    live, counts = weakref.WeakSet(), []

    def load():
        live.add(blob := Blob())
        counts.append(len(live))
        return blob

    g = ag.GraphBuilder()
    blobs = [g.call(load, runs_on=runs_on.replace("mixed", "thread")) for _ in range(200)]
    for blob in blobs * 2:
        g.call(id, blob, runs_on=runs_on.replace("mixed", "loop"))
    await run_once(g.build(), **{limit: 4})
    assert len(counts) == 200
    assert max(counts) <= 8
    assert not live


@pytest.mark.usefixtures("no_cycle_collector")
@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute"])
async def test_a_value_dies_with_its_last_consumer(runs_on):
    g = ag.GraphBuilder()
    reference = g.call(weakref.ref, g.call(Blob, runs_on=runs_on), runs_on=runs_on)
    assert await run_once(g.build({"out": g.call(lambda ref: ref(), reference, runs_on=runs_on)})) == {
        "out": None
    }


@pytest.mark.usefixtures("no_cycle_collector")
@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute"])
@pytest.mark.parametrize("keys", [[], ["k"]])
async def test_dropping_the_exception_frees_every_value(runs_on, keys):
    live = weakref.WeakSet()

    async def load():
        live.add(blob := Blob())
        return blob

    def broken(*blobs):
        raise ValueError

    g = ag.GraphBuilder()
    blobs = [g.call(load) for _ in range(5)]
    g.call(identity, blobs, g.call(broken, blobs[1], blobs[0], runs_on=runs_on, keys=keys))
    async with ag.Session() as session:
        try:
            await session.run(g.build({"kept": blobs[0]}))
        except ValueError:
            assert len(live) == 2
        await session.run(single(int))  # an idle thread may hold on to its last job for a moment
        assert not live


async def test_compute_kernels_share_one_hop_and_thread_kernels_only_along_a_chain(monkeypatch):
    loop, hops = asyncio.get_running_loop(), []
    submit = ag.scheduler.threads.Threads.run
    monkeypatch.setattr(
        ag.scheduler.threads.Threads, "run", lambda *a, **k: hops.append(loop) or submit(*a, **k)
    )

    async def count_hops(runs_on, keys=()):
        g = ag.GraphBuilder()
        root = g.call(abs, g.call(abs, -1, runs_on=runs_on), runs_on=runs_on, keys=keys)
        sides = [g.call(abs, root, runs_on=runs_on) for _ in range(2)]
        hops.clear()
        assert await run_once(g.build({"out": g.call(sum, sides, runs_on=runs_on)})) == {"out": 2}
        return len(hops)

    assert await count_hops("compute") == 1
    assert await count_hops("thread") == 4
    assert await count_hops("thread", keys=["k"]) == 5


@pytest.fixture
def clock(monkeypatch):
    """The scheduler's clock, in a list. Kernels advance it to take time."""
    now = [0.0]
    monkeypatch.setattr(worker, "perf_counter", lambda: now[0])
    return now


@pytest.mark.interpreted
async def test_kernels_that_never_suspend_yield_every_millisecond(clock):
    async def busy(value):
        clock[0] += 0.0001
        return value + 1

    g = ag.GraphBuilder()
    value = g.const(0)
    for _ in range(1000):
        value = g.call(busy, value)
    beats = []
    async with ag.Session() as session:
        executor = await session.load(g.build({"out": value}))
        long = asyncio.create_task(executor.run())
        assert await session.run(single(add, 1, 2)) == {"out": 3}
        assert not long.done()
        beats.append(clock[0])
        while not long.done():
            await asyncio.sleep(0)
            beats.append(clock[0])
    assert long.result() == {"out": 1000}
    assert max(later - earlier for earlier, later in itertools.pairwise(beats)) < 0.0012
    assert len(beats) < 110


@pytest.mark.interpreted
async def test_workers_that_wake_together_share_one_time_slice(clock):
    async def busy(*_):
        clock[0] += 0.0001

    g, gate = ag.GraphBuilder(), Gate()
    waits = [g.call(gate.wait) for _ in range(50)]
    g.add_dependency(waits[0], g.map(lambda _: g.call(busy), range(2000)))
    async with ag.Session() as session:
        task = asyncio.create_task((await session.load(g.build())).run())
        await settle()
        gate.open()
        while not task.done():
            before = clock[0]
            await asyncio.sleep(0)
            assert clock[0] - before < 0.0012
    assert clock[0] == pytest.approx(0.2)


async def test_an_endless_loop_starves_neither_a_timeout_nor_its_siblings():
    g, gate = ag.GraphBuilder(), Gate()
    g.while_loop(lambda: g.const(True), lambda: (), ())
    g.call(gate.wait)
    async with ag.Session() as session:
        task = asyncio.create_task(session.run(g.build()))
        await gate.entered.wait()
        await cancel(task)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.002):
                await session.run(g.build())


async def test_the_loop_turns_while_a_large_graph_is_planned(monkeypatch):
    threads, plan = set(), ag.runtime.executor.Plan
    monkeypatch.setattr(ag.runtime.executor, "Plan", lambda f: threads.add(threading.get_ident()) or plan(f))
    await run_once(chain(1000))
    assert threads and threading.get_ident() not in threads


def chain(length, first=identity):
    g = ag.GraphBuilder()
    value = g.call(first, ValueError("first") if first is fail else 0)
    for _ in range(length):
        value = g.call(add, value, 1)
    return g.build({"out": value})


def diamonds(count, first=identity):
    g = ag.GraphBuilder()
    value = g.call(first, ValueError("first") if first is fail else 1)
    for _ in range(count):
        value = g.call(add, g.call(identity, value), g.call(identity, value))
    return g.build({"out": value})


@pytest.mark.parametrize(("make", "size", "answer"), [(chain, 50_000, 50_000), (diamonds, 40, 2**40)])
def test_deep_graphs_build_run_fail_print_and_export(make, size, answer):
    graph = make(size)
    assert asyncio.run(run_once(graph)) == {"out": answer}
    for text in str(graph), graph.to_dot(), graph.to_mermaid():
        assert text.count("\n") > size
    with pytest.raises(ValueError, match="first"):
        asyncio.run(run_once(make(size, fail)))


@pytest.mark.parametrize("runs_on", ["loop", "compute"])
def test_work_is_linear_in_nodes_and_edges(runs_on):
    def lines_executed(size):
        count = 0

        def trace(frame, event, arg):
            nonlocal count
            count += 1
            return trace

        def call(*args, **options):
            return g.call(lambda *_: 0, *args, runs_on=runs_on, **options)

        previous = sys.gettrace()
        threading.settrace(trace)
        sys.settrace(trace)
        try:
            g = ag.GraphBuilder()
            views = [call()]
            for _ in range(size):
                views.append(call(views[-1], views[0], keys=["k"]))
                views[-1].ref_from(views[-2])
                g.guard(views[-1], identity)
            call([call(view) for view in views])
            with g.last():
                for _ in range(size):
                    call()
            asyncio.run(run_once(g.build(), max_concurrency=2))
        finally:
            sys.settrace(previous)
            threading.settrace(None)
        return count

    assert lines_executed(500) < 11 * lines_executed(50)


def test_a_chain_of_replaced_resources_has_few_edges():
    def fresh():
        resource = g.call(identity)
        g.guard(resource, identity)
        return resource

    g = ag.GraphBuilder()
    resource = fresh()
    for _ in range(200):
        resource = g.cond(g.call(identity, resource), fresh, lambda resource=resource: resource)
    assert sum(len(node.after) for node in g.build().nodes) < 10 * 200


@pytest.mark.interpreted
async def test_steps_without_a_worker_ask_for_a_shared_key_only_a_few_times(monkeypatch):
    requests, request = [], KeyTable.ask
    monkeypatch.setattr(KeyTable, "ask", lambda *args: requests.append(1) or request(*args))
    g = ag.GraphBuilder()
    for number in range(100):
        g.call(settle, 2, keys=["db", f"word {number}"])
        g.call(settle, 3)
    async with ag.Session() as session:
        executor = await session.load(g.build(), max_concurrency=1)
        await asyncio.gather(*[executor.run() for _ in range(3)])
    assert 300 <= len(requests) < 4 * 300


def test_a_kernel_may_turn_the_loop_itself_as_under_nest_asyncio():
    async def sibling():
        await gate.wait()
        log.append("sibling")

    async def sync_client():
        await settle()
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        gate.open()
        asyncio._leave_task(loop, task)
        loop._run_once()
        asyncio._enter_task(loop, task)
        log.append("client")

    g, gate, log = ag.GraphBuilder(), Gate(), []
    g.call(sibling)
    g.call(sync_client)
    asyncio.run(run_once(g.build()))
    assert log == ["sibling", "client"]


async def test_kernels_that_never_suspend_let_the_loop_turn():
    """By the real clock, which the compiled worker reads in C. It ends only if the other task gets a turn."""
    turned = asyncio.Event()
    g = ag.GraphBuilder()

    async def spin(_):
        asyncio.get_running_loop().call_soon(turned.set)
        return not turned.is_set()

    [state] = g.while_loop(lambda state: state, lambda state: [g.call(spin, state)], [True])
    assert await run_once(g.build({"out": state})) == {"out": False}
