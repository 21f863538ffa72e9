import asyncio
import itertools
import random
from collections import Counter
from functools import partial

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncgert as ag
from asyncgert.graph.lifetimes import Lifetimes
from asyncgert.scheduler.keys import KeyTable
from tests.helpers import assert_nothing_left, settle
from tests.scheduler.programs import LIMITS, Planted, Watcher, generate, interpret


async def streamed(executor, feeds, **options):
    async with executor.stream(feeds, **options) as outputs:
        return dict(sorted([output async for output in outputs]))


async def check_against_interpreter(seed, failure_rate, overlapping):
    rng = random.Random(seed)
    program, watcher = generate(rng, failure_rate), Watcher()
    limit = rng.choice([None, None, 1, 2, 3])
    async with ag.Session(limits=LIMITS, threads=rng.choice([1, 4])) as session:
        executor = await session.load(watcher.build(program), max_concurrency=limit)
        ways = [ag.Executor.run, ag.Executor.run, streamed]
        runs = [rng.choice(ways)(executor, {"x": x}, priority=rng.randrange(2)) for x in range(overlapping)]
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        assert_nothing_left(session)

    watcher.assert_clean()
    assert limit is None or watcher.most_running <= limit * overlapping
    could_run = Counter()
    for feed, outcome in enumerate(outcomes):
        results, ran, failures = interpret(program, feed)
        could_run += ran
        if failures:
            assert type(outcome) is Planted
            assert outcome.args[0] in failures
        else:
            assert outcome == {str(index): number for index, number in enumerate(results)}
    failed = any(isinstance(outcome, Planted) for outcome in outcomes)
    assert watcher.ran <= could_run if failed else watcher.ran == could_run


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32), failure_rate=st.sampled_from([0, 0.08]), overlapping=st.integers(1, 3))
async def test_runs_agree_with_a_serial_interpreter(seed, failure_rate, overlapping):
    await check_against_interpreter(seed, failure_rate, overlapping)


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (Lifetimes, "add_alias", lambda self, alias, targets: None),
        (KeyTable, "_take_slots", lambda self, request: None),
    ],
)
@pytest.mark.interpreted
async def test_the_comparison_catches_planted_bugs(monkeypatch, owner, method, bug):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(AssertionError):
        for seed in range(100):
            await check_against_interpreter(seed, 0, 2)


async def by_cancel(run, turns):
    task = asyncio.create_task(run())
    await settle(turns)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


async def by_cancelling_on_every_turn(run, turns):
    task = asyncio.create_task(run())
    await settle(turns)
    while task.cancel():
        await asyncio.sleep(0)
    return None if task.cancelled() else task.result()


def after_turns(turns, action):
    if turns:
        asyncio.get_running_loop().call_soon(after_turns, turns - 1, action)
    else:
        action()


async def by_anyio_scope(run, turns):
    with anyio.CancelScope() as scope:
        after_turns(turns, scope.cancel)
        return await run()
    return None


async def by_timeout(run, turns):
    result = None
    try:
        async with asyncio.timeout(None) as timeout:
            after_turns(turns, lambda: result or timeout.reschedule(0))
            result = await run()
    except TimeoutError:
        pass
    return result


@pytest.mark.parametrize("interrupt", [by_cancel, by_cancelling_on_every_turn, by_anyio_scope, by_timeout])
@pytest.mark.parametrize("places", [("loop",), ("loop", "thread", "compute")], ids=["loop", "threads"])
async def test_cancellation_at_every_loop_step_leaves_nothing_behind(interrupt, places):
    cancelled = 0
    for seed in range(12):
        program, watcher = generate(random.Random(seed), places=places), Watcher()
        async with ag.Session(limits=LIMITS, threads=2) as session:
            executor = await session.load(watcher.build(program), max_concurrency=[None, 2][seed % 2])
            way = streamed if seed % 3 == 0 else ag.Executor.run
            # A thread takes any number of loop steps, so with threads the sweep has to speed up.
            sweep = itertools.count() if places == ("loop",) else (int(1.3**n) for n in itertools.count())
            for turns in sweep:
                result = await interrupt(partial(way, executor, {"x": 1}), turns)
                watcher.assert_clean()
                assert_nothing_left(session)
                if result is not None:
                    break
                cancelled += 1
        assert list(result.values()) == interpret(program, 1)[0]
    assert cancelled > 50
