import asyncio
import random
from collections import Counter

import pytest

import asyncgert as ag
from tests.helpers import Gate, cancel, fail, forever, identity, in_virtual_time, now, settle, single


async def when(*_):
    return now()


async def hold(session, *keys, seconds=0, **options):
    """Returns when it got the keys."""
    async with session.critical_section(*keys, **options):
        granted = now()
        await asyncio.sleep(seconds)
    return granted


def start(work):
    return asyncio.ensure_future(work)


@in_virtual_time
async def test_a_bucket_starts_full_and_then_gives_its_rate():
    graph = single(when, keys=["llm"], timeout=0.01)  # the wait is no part of the timeout
    async with ag.Session(limits={"llm": ag.Limit(rate=10, burst=3)}) as session:
        times = [each["out"] for each in await asyncio.gather(*[session.run(graph) for _ in range(6)])]
        assert times == [0, 0, 0, 0.1, 0.2, 0.3]
        await asyncio.sleep(100)
        assert not session._state.resources.keys.keys
        assert await asyncio.gather(*[hold(session, "llm") for _ in range(4)]) == [100.3] * 3 + [100.4]


@in_virtual_time
async def test_an_idle_key_keeps_its_debt():
    async with ag.Session(limits={"user:*": ag.Limit(rate=1)}) as session:
        assert [await hold(session, key) for key in ("user:a", "user:b", "user:a", "user:b")] == [0, 0, 1, 1]
        assert str(session.snapshot()) == "The session is idle."


@in_virtual_time
async def test_holders_and_rate_both_hold_and_each_attempt_pays():
    async with ag.Session(limits={"k": ag.Limit(2, rate=10, burst=5)}) as session:
        assert await asyncio.gather(*[hold(session, "k", seconds=1) for _ in range(3)]) == [0, 0, 1]
    attempts = []

    async def flaky():
        attempts.append(now())
        raise OSError

    async with ag.Session(limits={"k": ag.Limit(rate=2)}) as session:
        with pytest.raises(OSError):
            await session.run(single(flaky, keys=["k"], retry=ag.Retry(3, backoff=0)))
    assert attempts == [2, 2.5, 3]


@in_virtual_time
async def test_small_costs_do_not_starve_a_large_one():
    g = ag.GraphBuilder()
    graph = g.build({"at": g.call(when, keys=["llm"], cost={"llm": g.feed("tokens")})})
    async with ag.Session(limits={"llm": ag.Limit(rate=10, burst=10)}) as session:
        results = await asyncio.gather(*[session.run(graph, {"tokens": n}) for n in (6, 10, 1, 1)])
        assert [each["at"] for each in results] == [0, 0.6, 0.7, 0.8]


@in_virtual_time
async def test_others_take_the_units_that_a_waiter_for_a_slower_rate_cannot_miss():
    async with ag.Session(limits={"tenant:*": ag.Limit(rate=1), "llm": ag.Limit(rate=8)}) as session:
        slow = [start(hold(session, "tenant:a", "llm")) for _ in range(2)]
        others = [start(hold(session, "llm")) for _ in range(9)]
        assert await asyncio.gather(*slow) == [0, 1]
        assert await asyncio.gather(*others) == [n / 8 for n in (1, 2, 3, 4, 5, 6, 7, 9, 10)]


@in_virtual_time
async def test_a_waiter_for_a_holder_keeps_its_units_but_does_not_idle_the_key():
    for burst, first_times in (1, [0, 0.125, 0.25]), (3, [0, 0, 0.125]):
        async with ag.Session(limits={"llm": ag.Limit(rate=8, burst=burst)}) as session:
            began = now()
            holder, waiter = start(hold(session, "a", seconds=1.0625)), start(hold(session, "a", "llm"))
            times = await asyncio.gather(*[hold(session, "llm") for _ in range(20)])
            assert [time - began for time in times[:3]] == first_times
            assert await waiter - await holder == (1.125 if burst == 1 else 1.0625)


@pytest.mark.parametrize("seed", range(60))
@in_virtual_time
async def test_no_mixture_overdraws_a_bucket_or_starves(seed):
    rng, taken, inside = random.Random(seed), {"a": [], "b": [], "c": [], "d": []}, Counter()
    limits = {
        "a": ag.Limit(2, rate=5, burst=3),
        "b": ag.Limit(rate=20, burst=4),
        "c": ag.Limit(1),
        "d": ag.Limit(3),
    }

    async def use(depth=0):
        await asyncio.sleep(rng.random() * (depth == 0))
        cost = {key: rng.choice([0, 1, 1, 2.5, 3]) for key in rng.sample("abcd", rng.randint(1, 3))}
        try:
            async with (
                asyncio.timeout(rng.choice([None, None, None, 1])),
                session.critical_section(*cost, cost=cost),
            ):
                inside.update(cost.keys())
                try:
                    for key, units in cost.items():
                        taken[key].append((asyncio.get_running_loop().time(), units))
                        assert inside[key] <= (limits[key].holders or 100)
                    await (use(1) if not depth and rng.random() < 0.3 else asyncio.sleep(rng.random() / 10))
                finally:
                    inside.subtract(cost.keys())
        except (TimeoutError, ag.DeadlockError):
            pass

    async with ag.Session(limits=limits) as session:
        await asyncio.wait_for(asyncio.gather(*[use() for _ in range(40)]), 1000)
        assert {(each.held, each.waiting) for each in session.stats().keys.values()} == {(0, 0)}
    for key in "ab":
        for first, (since, _) in enumerate(taken[key]):
            for last, (until, _) in enumerate(taken[key][first:], first):
                used = sum(units for _, units in taken[key][first : last + 1])
                assert used <= limits[key].burst + limits[key].rate * (until - since) + 1e-6


@in_virtual_time
async def test_units_come_back_when_a_step_is_turned_away():
    g = ag.GraphBuilder()
    first, second = g.call(when, keys=["k"]), g.call(when, keys=["k"])
    g.call(asyncio.sleep, 1.5)
    async with ag.Session(limits={"k": ag.Limit(rate=1)}) as session:
        executor = await session.load(g.build({"a": first, "b": second}), max_concurrency=1)
        assert await executor.run() == {"a": 0, "b": 1.5}
        assert session.stats().keys["k"].granted == 2


async def test_a_full_queue_refuses_at_once_and_stats_count_it():
    gate = Gate()
    graph = single(gate.wait, keys=["llm"], name="ask", retry=ag.Retry(backoff=0))
    async with ag.Session(limits={"llm": ag.Limit(1, max_waiting=2), "db": 3}) as session:
        runs = [start(session.run(graph)) for _ in range(3)]
        await settle()
        with pytest.raises(ag.OverloadedError, match=r"'ask'.*'llm'.*max_waiting=2") as caught:
            await session.run(graph)
        assert caught.value.key == "llm"
        with pytest.raises(ag.OverloadedError):
            await hold(session, "llm")
        assert await session.run(single(identity, keys=["llm"], fallback=lambda error: error.key)) == {
            "out": "llm"
        }
        stats = session.stats()
        llm = stats.keys["llm"]
        assert (stats.runs, llm.held, llm.waiting, llm.granted, llm.refused) == (3, 1, 2, 1, 3)
        await cancel(runs.pop())
        runs.append(start(session.run(graph)))
        gate.open()
        await asyncio.gather(*runs)
        assert session.stats().keys["db"].granted == session.stats().runs == 0


@in_virtual_time
async def test_waited_sums_over_a_patterns_keys():
    async with ag.Session(limits={"t:*": 1}) as session:
        await asyncio.gather(*[hold(session, key, seconds=1) for key in ("t:a", "t:a", "t:a", "t:b", "t:b")])
        assert (session.stats().keys["t:*"].waited, session.stats().keys["t:*"].granted) == (4, 5)


@pytest.mark.parametrize("keys", [("llm", "tenant:noisy"), ("tenant:noisy", "llm")])
@in_virtual_time
async def test_a_tenants_own_queue_does_not_fill_a_shared_one(keys):
    async with ag.Session(limits={"tenant:*": 2, "llm": ag.Limit(2, max_waiting=3)}) as session:
        noisy = [start(hold(session, *keys, seconds=1)) for _ in range(50)]
        await settle()
        assert session.stats().keys["tenant:*"].waiting == 48
        quiet = []
        for number in range(2):
            await asyncio.sleep(1.5)
            quiet.append(start(hold(session, "llm", f"tenant:{number}")))
        await asyncio.gather(*noisy, *quiet)


async def test_guarders_init_deinit_and_retries_are_never_refused():
    log, retrying = [], Gate()

    async def nested(label, *_):
        await hold(ag.current_session(), "k")
        log.append(label)

    async def flaky():
        if not retrying.entered.is_set():
            await retrying.wait()
            raise OSError
        log.append("retry")

    g = ag.GraphBuilder()
    with g.init():
        g.call(nested, "init")
    with g.deinit():
        g.call(identity, keys=["k"])
    g.guard(g.call(identity, "guarder"), nested)
    async with ag.Session(
        limits={"k": ag.Limit(max_waiting=0), "r": ag.Limit(rate=200, max_waiting=0)}
    ) as session:

        async def while_held(work):
            async with session.critical_section("k"):
                task = start(work)
                await settle()
                assert session.stats().keys["k"].waiting == 1
            return await task

        executor = await while_held(session.load(g.build()))
        await while_held(executor.run())
        await while_held(executor.unload())
        retrying.open()
        await session.run(single(flaky, keys=["r"], retry=ag.Retry(backoff=0)))
    assert log == ["init", "guarder", "retry"]


@in_virtual_time
async def test_an_exact_name_wins_and_then_the_longest_prefix():
    async with ag.Session(limits={"t:*": 2, "t:gold:*": 3, "t:gold:x": 4, "t*": 9}) as session:
        for key, limit in {"t:a": 2, "t:gold:a:b": 3, "t:gold:x": 4, "t": 1, "ta": 1}.items():
            times = await asyncio.gather(*[hold(session, key, seconds=1) for _ in range(6)])
            assert times.count(times[0]) == limit


@in_virtual_time
async def test_a_cost_may_name_a_pattern():
    g = ag.GraphBuilder()
    graph = g.build({"at": g.call(when, keys=[g.format("t:{}", g.feed("t"))], cost={"t:*": 2})})
    async with ag.Session(limits={"t:*": ag.Limit(rate=1, burst=2)}) as session:
        assert [(await session.run(graph, {"t": t}))["at"] for t in "aba"] == [0, 0, 2]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"holders": 0}, "holders"),
        ({"rate": 0}, "rate"),
        ({"rate": float("nan")}, "rate"),
        ({"rate": 1, "burst": 0}, "burst"),
        ({"burst": 5}, "add rate="),
        ({"max_waiting": -1}, "max_waiting"),
    ],
)
def test_a_limit_that_makes_no_sense(options, problem):
    with pytest.raises(ag.ArgumentError, match=problem):
        ag.Limit(**options)


async def test_a_cost_that_makes_no_sense():
    with pytest.raises(ag.GraphError, match=r"'identity'.*'lm'.*not among"):
        single(identity, keys=["llm"], cost={"lm": 1})
    with pytest.raises(ag.GraphError, match="zero or more"):
        single(identity, keys=["llm"], cost={"llm": -1})
    g = ag.GraphBuilder()
    graph = g.build({"out": g.call(identity, keys=["llm"], cost={"llm": g.feed("n")}, name="ask")})
    async with ag.Session(limits={"llm": ag.Limit(rate=1, burst=5)}) as session:
        with pytest.raises(ag.ArgumentError, match=r"'ask'.*6 units.*raise that key's burst"):
            await session.run(graph, {"n": 6})
        with pytest.raises(ag.InputError, match=r"'ask'.*cost of 'x'"):
            await session.run(graph, {"n": "x"})
        assert not session._state.resources.keys.keys


@in_virtual_time
async def test_drain_lets_runs_finish_and_nest_but_takes_no_new_one():
    async def outer():
        await asyncio.sleep(1)
        with pytest.raises(ag.StateError, match="draining"):
            await session.options(detached=True).call(when)
        with pytest.raises(ag.DeadlockError):
            await session.drain()
        return await session.call(when)

    async with ag.Session() as session:
        run = start(session.call(outer))
        await settle()
        draining = start(session.drain())
        await settle()
        for refused in session.call(when), session.run(single(when)), session.load(single(when)):
            with pytest.raises(ag.StateError, match="draining"):
                await refused
        async with ag.Session() as other:
            with pytest.raises(ag.StateError, match="draining"):
                await other.call(session.call, when)
        await draining
        assert await run == now() == 1


@in_virtual_time
async def test_drain_cancels_at_its_timeout_and_waits_for_guarders():
    g = ag.GraphBuilder()
    resource = g.call(identity, 2)
    g.guard(resource, asyncio.sleep)
    g.call(forever, resource)
    async with ag.Session() as session:
        run = start(session.run(g.build()))
        await settle()
        await session.drain(5)
        assert now() == 7
        with pytest.raises(ag.StateError, match="drained"):
            await run


@in_virtual_time
async def test_retry_takes_functions_a_cap_and_jitter():
    async def attempts(retry):
        times = []

        async def flaky():
            times.append(now())
            raise OSError(len(times))

        with pytest.raises(OSError):
            await session.options(retry=retry).call(flaky)
        return [round(after - before, 4) for before, after in zip(times, times[1:], strict=False)]  # noqa: RUF007

    asked = []
    async with ag.Session() as session:
        assert await attempts(ag.Retry(5, backoff=1, max_backoff=3)) == [1, 2, 3, 3]
        assert await attempts(ag.Retry(3, backoff=lambda attempt, error: 10 * attempt + error.args[0])) == [
            11,
            22,
        ]
        assert await attempts(ag.Retry(9, lambda error: asked.append(1) or error.args[0] < 3, 1)) == [1, 2]
        assert len(asked) == 3
        pauses = await attempts(ag.Retry(60, backoff=1, max_backoff=1, jitter=0.5))
        assert 0.5 <= min(pauses) < 0.75 < max(pauses) <= 1
        with pytest.raises(ag.InputError, match="`backoff` returned None"):
            await session.run(single(fail, OSError(), retry=ag.Retry(backoff=lambda *_: None)))
        with pytest.raises(ZeroDivisionError):
            await session.run(single(fail, OSError(), retry=ag.Retry(on=lambda _: 1 / 0), fallback=identity))
    for retry in ag.Retry(jitter=2), ag.Retry(max_backoff=-1), ag.Retry(on=int):
        with pytest.raises(ag.GraphError):
            single(identity, retry=retry)


@pytest.mark.parametrize("turns", range(5))
async def test_a_run_that_is_cancelled_as_it_is_refused_logs_nothing(turns, caplog):
    async with ag.Session(limits={"k": ag.Limit(max_waiting=0)}) as session, session.critical_section("k"):
        task = start(session.options(keys=["k"], detached=True).call(identity))
        await settle(turns)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    assert not caplog.records
