"""The scheduler's promises, under explored schedules of random programs."""

import asyncio
import contextvars
import random
import threading
import weakref
from collections import Counter
from functools import partial

import anyio
import pytest

import asyncgert as ag
from asyncgert.scheduler import threads
from asyncgert.scheduler.keys import KeyTable
from tests.helpers import assert_nothing_left
from tests.scheduler.programs import LIMITS, Planted, Watcher, generate, interpret


def assert_holds(scenario, schedules=30, **options):
    report = ag.explore(scenario, schedules, **options)
    assert not report.findings, str(report)


async def streamed(executor, feeds, **options):
    async with executor.stream(feeds, **options) as outputs:
        return {name: value async for name, value in outputs}


async def agrees_with_the_interpreter(seed, device):
    """Readiness, keys and failure, with maps, run-time keys, timeouts, retries and fallbacks."""
    rng = random.Random(seed)
    program, watcher = generate(rng, rng.choice([0, 0.08])), Watcher()
    async with ag.Session(device, LIMITS, threads=rng.choice([1, 4])) as session:
        executor = await session.load(watcher.build(program), max_concurrency=rng.choice([None, 1, 2]))
        runs = executor.run({"x": 0}), streamed(executor, {"x": 1}, priority=1)
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        assert_nothing_left(session)
    watcher.assert_clean()
    could_run = Counter()
    for feed, outcome in enumerate(outcomes):
        results, ran, failures = interpret(program, feed)
        could_run += ran
        if failures:
            assert type(outcome) is Planted and outcome.args[0] in failures
        else:
            assert outcome == {str(index): number for index, number in enumerate(results)}
    assert watcher.ran <= could_run if Planted in map(type, outcomes) else watcher.ran == could_run


async def cleans_up_after_a_cancellation(seed, device):
    rng = random.Random(seed)
    program, watcher = generate(rng), Watcher()
    async with ag.Session(device, LIMITS, threads=2) as session:
        executor = await session.load(watcher.build(program), max_concurrency=rng.choice([None, 2]))
        scope = anyio.CancelScope()

        async def run():
            try:
                with scope:
                    await (streamed(executor, {"x": 1}) if seed % 2 else executor.run({"x": 1}))
            finally:
                watcher.assert_clean()
                assert_nothing_left(session)

        task = asyncio.create_task(run())
        for _ in range(device.rng.randint(1, 2)):
            for _ in range(device.rng.randint(1, 20)):
                await asyncio.sleep(0)
            device.rng.choice([task.cancel, scope.cancel])()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None
        assert list((await executor.run({"x": 1})).values()) == interpret(program, 1)[0]
    watcher.assert_clean()


@pytest.mark.parametrize("scenario", [agrees_with_the_interpreter, cleans_up_after_a_cancellation])
@pytest.mark.parametrize("seed", range(10))
def test_random_programs(scenario, seed):
    assert_holds(partial(scenario, seed), 12, strategy=["pct", "random"][seed % 3 == 0])


def single(kernel, *args, **options):
    g = ag.GraphBuilder()
    return g.build({"out": g.call(kernel, *args, **options)})


async def consumers_go_first_and_values_die(device):
    class Value:
        pass

    alive, g = weakref.WeakSet(), ag.GraphBuilder()

    async def produce():
        assert not alive
        alive.add(value := Value())
        return value

    for _ in range(3):
        g.call(id, g.call(produce), runs_on="loop")
    async with ag.Session() as session:
        await session.run(g.build({}))


async def waiters_go_by_priority_then_arrival(device):
    served, arrived = [], []

    class Arrivals(ag.Subscriber):
        def key_wait_start(self, request, ahead):
            arrived.append(int(request.execution.run.label))

    g = ag.GraphBuilder()
    g.call(served.append, g.feed("n"), keys=["k"], runs_on="loop")
    async with ag.Session(subscribers=[Arrivals()]) as session:
        executor = await session.load(g.build({}))
        async with session.critical_section("k"):
            runs = asyncio.gather(*(executor.run({"n": n}, priority=n % 2, label=str(n)) for n in range(4)))
            while len(arrived) < 4:
                await asyncio.sleep(1)
        await runs
    assert served == sorted(arrived, key=lambda n: -(n % 2))


async def keys_outlast_a_cancelled_thread(device):
    inside, release = [], threading.Event()

    def work():
        inside.append(1)
        release.wait()
        inside.pop()

    async with ag.Session() as session:
        run = asyncio.create_task(session.run(single(work, keys=["k"])))
        await asyncio.sleep(1)
        run.cancel()
        asyncio.get_running_loop().call_later(1, release.set)
        async with session.critical_section("k"):
            assert not inside
        await asyncio.wait([run])


async def contexts_stay_private(device):
    variable, g = contextvars.ContextVar("variable"), ag.GraphBuilder()

    def in_thread(*_):
        assert variable.get() == "caller"
        variable.set("thread")

    async def on_loop(*_):
        assert variable.get() == "caller"
        variable.set(mine := object())
        await asyncio.sleep(0)
        assert variable.get() is mine

    g.call(on_loop, g.call(in_thread, g.call(in_thread)), g.call(on_loop, g.call(on_loop)))
    variable.set("caller")
    async with ag.Session() as session:
        await session.run(g.build({}))
    assert variable.get() == "caller"


async def a_spinning_run_lets_the_loop_turn(device):
    stop, g = [], ag.GraphBuilder()

    async def goes_on():
        asyncio.get_running_loop().call_soon(stop.append, 1)
        return not stop

    g.while_loop(lambda _: g.call(goes_on), lambda state: (state,), (0,))
    async with ag.Session() as session:
        await session.run(g.build({}))
    assert stop


SHARED = single(abs, -1)


async def a_session_passes_between_tasks_and_a_graph_between_loops(device):
    session = await asyncio.create_task(ag.Session(device).__aenter__())
    run = asyncio.create_task(session.run(SHARED))
    await asyncio.sleep(1)
    await asyncio.create_task(session.__aexit__(None, None, None))
    [outcome] = await asyncio.gather(run, return_exceptions=True)
    assert outcome == {"out": 1} or isinstance(outcome, ag.StateError)


async def a_long_chain_does_not_recurse(device):
    g = ag.GraphBuilder()
    value = g.const(0)
    for _ in range(1500):
        value = g.call(int.__add__, value, 1, runs_on="loop")
    async with ag.Session() as session:
        assert await session.run(g.build({"n": value})) == {"n": 1500}


@pytest.mark.parametrize(
    ("scenario", "schedules"),
    [
        (consumers_go_first_and_values_die, 30),
        (waiters_go_by_priority_then_arrival, 40),
        (keys_outlast_a_cancelled_thread, 40),
        (contexts_stay_private, 30),
        (a_spinning_run_lets_the_loop_turn, 10),
        (a_session_passes_between_tasks_and_a_graph_between_loops, 40),
        (a_long_chain_does_not_recurse, 3),
    ],
)
def test_promise(scenario, schedules):
    assert_holds(scenario, schedules)


@pytest.mark.interpreted
def test_exploring_catches_keys_that_exclude_nobody(monkeypatch):
    monkeypatch.setattr(KeyTable, "_take_slots", lambda self, request: None)
    assert any(ag.explore(partial(agrees_with_the_interpreter, seed), 1).findings for seed in range(10))


def test_exploring_catches_a_thread_that_is_abandoned(monkeypatch):
    monkeypatch.setattr(threads, "wait_out", lambda future, on_cancel: future)
    assert "assert not inside" in str(ag.explore(keys_outlast_a_cancelled_thread, 10))


def test_the_explorer_varies_the_order_of_ready_nodes_and_where_a_worker_yields():
    orders = set()

    async def scenario(device):
        log, g = [], ag.GraphBuilder()

        async def note(name):
            if not log:
                asyncio.get_running_loop().call_soon(log.append, "|")
            log.append(name)

        g.call(note, "a"), g.call(note, "b")
        async with ag.Session() as session:
            await session.run(g.build({}))
        orders.add("".join(log))

    assert ag.explore(scenario, strategy="exhaustive").exhausted
    assert orders == {"ab|", "ba|", "a|b", "b|a"}


def test_a_deadlock_over_keys_is_a_finding_with_its_cycle():
    async def scenario(device):
        async def nested(first, second, pauses):
            for _ in range(pauses):
                await asyncio.sleep(0)
            async with session.critical_section(first):
                await asyncio.sleep(0)
                async with session.critical_section(second):
                    pass

        async with ag.Session() as session, asyncio.TaskGroup() as group:
            group.create_task(nested("a", "b", 0)), group.create_task(nested("b", "a", 4))

    assert not ag.explore(scenario, 1).findings
    [finding] = ag.explore(scenario).findings
    assert finding.kind == "deadlock"
    assert "wants 'a'" in finding.message and "wants 'b'" in finding.message
