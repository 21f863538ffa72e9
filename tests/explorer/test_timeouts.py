"""`timeouts=True`: what it fires, what it finds, and what it does not blame on the scenario."""

import asyncio
import contextlib
import time
from functools import partial

import anyio
import pytest

import asyncgert as ag
from tests.explorer import planted
from tests.helpers import run_once, single


async def by_timeout(work):
    async with asyncio.timeout(5):
        await work()


async def by_wait_for(work):
    await asyncio.wait_for(work(), 5)


async def by_fail_after(work):
    with anyio.fail_after(5):
        await work()


async def by_a_node(work):
    await run_once(single(work, timeout=5))


WAYS = [by_timeout, by_wait_for, by_fail_after, by_a_node]


@pytest.mark.parametrize("limited", WAYS)
def test_it_fires_at_every_point_and_moves_the_clock(limited):
    reached = set()

    async def scenario(device):
        steps = []

        async def work():
            for step in range(3):
                await asyncio.sleep(0.1 * step)
                steps.append(step)

        try:
            await limited(work)
        except TimeoutError:
            assert asyncio.get_running_loop().time() == 5
            raise
        finally:
            reached.add(len(steps))

    assert not ag.explore(scenario, 10).findings and reached == {3}
    assert not ag.explore(scenario, 40, timeouts=True).findings and reached == {0, 1, 2, 3}


@pytest.mark.parametrize("strategy", ["pct", "random"])
@pytest.mark.parametrize("limited", WAYS)
def test_a_leak_shows_in_a_later_wait_that_times_out_by_itself(limited, strategy):
    async def scenario(fixed, device):
        slots = asyncio.Semaphore(1)

        async def leaky():
            await slots.acquire()
            await asyncio.sleep(0.1)
            slots.release()

        async def tight():
            async with slots:
                await asyncio.sleep(0.1)

        with contextlib.suppress(TimeoutError):
            await limited(tight if fixed else leaky)
        await limited(slots.acquire)

    [finding] = ag.explore(partial(scenario, False), 30, strategy=strategy, timeouts=True).findings
    assert finding.ops == ("TimeoutError",) and "a timeout of 5 s fired while `" in str(finding)
    assert ag.replay(partial(scenario, False), finding.schedule).findings == [finding]
    assert not ag.explore(partial(scenario, True), 30, strategy=strategy, timeouts=True).findings


def test_an_exhaustive_search_covers_them():
    leak = planted.semaphore_leaked_by_a_timeout
    [finding] = ag.explore(partial(leak, False), 500, strategy="exhaustive", timeouts=True).findings
    assert "await slots.acquire()" in finding.message and finding.schedule.startswith("s1-t-")
    report = ag.explore(partial(leak, True), 500, strategy="exhaustive", timeouts=True)
    assert report.exhausted and not report.findings


def test_a_guard_around_the_whole_scenario_does_not_hide_a_leak():
    async def scenario(device):
        lock = asyncio.Lock()
        async with asyncio.timeout(60):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await lock.acquire()
                    await asyncio.sleep(0)
                    lock.release()
            await lock.acquire()

    assert [finding.ops for finding in ag.explore(scenario, 20, timeouts=True).findings] == [
        ("TimeoutError",)
    ]


@pytest.mark.parametrize("fixed", [False, True])
def test_a_leak_shows_in_the_timeout_of_a_task_that_runs_on(fixed):
    async def scenario(device):
        slots = asyncio.Semaphore(1)

        async def job(delay):
            await asyncio.sleep(delay)
            async with asyncio.timeout(5), contextlib.AsyncExitStack() as stack:
                await (stack.enter_async_context(slots) if fixed else slots.acquire())
                await asyncio.sleep(0.1)
                if not fixed:
                    slots.release()

        await asyncio.gather(job(0), job(1))

    findings = ag.explore(scenario, 30, timeouts=True).findings
    assert {finding.ops for finding in findings} == (set() if fixed else {("TimeoutError",)})


def test_a_timeout_that_has_lost_its_time_to_another_is_no_finding():
    async def scenario(device):
        async def limited(seconds):
            async with asyncio.timeout(seconds):
                for _ in range(4):
                    await asyncio.sleep(1)

        async with asyncio.TaskGroup() as group:
            group.create_task(limited(6))
            with contextlib.suppress(TimeoutError):
                await limited(5)

    assert not ag.explore(scenario, 60, timeouts=True).findings


@pytest.mark.parametrize("has_heartbeat", [False, True])
def test_workers_that_the_scenario_had_no_time_to_stop_are_no_finding(has_heartbeat):
    async def scenario(device):
        jobs = asyncio.Queue()

        async def work():
            while True:
                await asyncio.sleep(await jobs.get() if not has_heartbeat else 1)

        worker = asyncio.create_task(work())
        await asyncio.wait_for(asyncio.sleep(0.1), 5)
        worker.cancel()

    assert not ag.explore(scenario, 10, timeouts=True).findings


def test_other_timers_are_not_fired():
    async def scenario(device):
        fired = []
        asyncio.get_running_loop().call_later(5, fired.append, True)
        await asyncio.sleep(1)
        assert not fired

    assert not ag.explore(scenario, 20, timeouts=True).findings


def test_it_must_be_a_bool():
    with pytest.raises(ag.ScenarioError, match="True or False, not 5"):
        ag.explore(partial(by_timeout), timeouts=5)


async def serves(device):
    """A rate limit, a batch, a cache, and a flow whose reader blocks its thread."""

    def words(text):
        for word in text.split():
            time.sleep(0.1)
            yield word

    async def upper(texts):
        await asyncio.sleep(0.1)
        return [text.upper() for text in texts]

    g = ag.GraphBuilder()
    text = g.call(upper, g.feed("text"), batch=ag.Batch(2, wait=0.01), timeout=5)
    text = g.call(str.strip, text, cache=ag.Cache({}, name="strip"))
    graph = g.build({"words": g.call(list, g.produce(words, text, buffer=1, keys=["llm"], timeout=5))})
    async with ag.Session(limits={"llm": ag.Limit(1, rate=2)}) as session:
        runs = (session.run(graph, {"text": text}) for text in ("a b c", "a b c", "d"))
        for outcome in await asyncio.gather(*runs, return_exceptions=True):
            assert isinstance(outcome, TimeoutError) or outcome["words"] in (["A", "B", "C"], ["D"])
        assert session.stats().keys["llm"].held == 0


@pytest.mark.parametrize("timeouts", [False, True])
def test_a_service_leaks_nothing(timeouts):
    report = ag.explore(serves, 25, timeouts=timeouts)
    assert not report.findings, str(report)
