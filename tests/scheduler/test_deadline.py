"""What a timeout counts. The explorer's clock is virtual, and its threads take turns."""

import asyncio
import concurrent.futures
import threading
import types

import pytest

import asyncgert as ag
from asyncgert import remote
from tests.helpers import Gate, ThreadGate, cancel, fail, forever, identity, run_once, settle, single

MILLISECOND = 0.001


def work(seconds):
    threading.Event().wait(seconds)
    return "done"


async def work_by_hand(seconds):
    return await ag.to_thread(work, seconds)


async def work_in_a_task(seconds):
    return (await asyncio.gather(ag.to_thread(work, seconds)))[0]


async def work_in_a_nested_run(seconds):
    return (await ag.current_session().run(single(work, seconds)))["out"]


async def gave_up(error, *_):
    return type(error).__name__


@pytest.mark.parametrize(("seconds", "expected"), [(MILLISECOND, "done"), (3 * MILLISECOND, "TimeoutError")])
@pytest.mark.parametrize("keys", [[], ["wide"]])
@pytest.mark.parametrize("kernel", [work, work_by_hand, work_in_a_task, work_in_a_nested_run])
def test_the_wait_for_a_thread_never_counts_and_the_work_always_does(kernel, keys, seconds, expected):
    g = ag.GraphBuilder()
    options = {"keys": keys, "timeout": 2 * MILLISECOND, "fallback": gave_up}
    graph = g.build({"out": g.map(lambda _: g.call(kernel, seconds, **options), range(4))})

    async def scenario(_):
        async with ag.Session(threads=2, limits={"wide": 100}) as session:
            results = await asyncio.gather(*[session.run(graph) for _ in range(3)])
        assert results == [{"out": [expected] * 4}] * 3

    assert ag.explore(scenario, schedules=3).findings == []


def test_a_kernel_that_queues_behind_its_own_jobs_still_times_out():
    async def kernel():
        await asyncio.gather(*[ag.to_thread(work, MILLISECOND) for _ in range(8)])

    async def scenario(_):
        graph = single(kernel, timeout=2.5 * MILLISECOND, fallback=gave_up)
        assert await run_once(graph, threads=2) == {"out": "TimeoutError"}

    assert ag.explore(scenario, schedules=3).findings == []


def test_the_time_before_and_after_a_wait_for_a_thread_adds_up():
    async def kernel():
        await asyncio.sleep(2)
        await ag.to_thread(int)
        await forever()

    async def scenario(_):
        gate, loop = ThreadGate(), asyncio.get_running_loop()
        async with ag.Session(threads=1) as session:
            hog = asyncio.create_task(session.run(single(gate.wait)))
            await gate.entered.wait()
            started = loop.time()
            loop.call_later(10, gate.open)
            with pytest.raises(TimeoutError):
                await session.run(single(kernel, timeout=3))
            assert loop.time() - started == pytest.approx(11)
            await hog

    assert ag.explore(scenario, schedules=3).findings == []


@pytest.mark.parametrize(("seconds", "expected"), [(999, "done"), (1001, "TimeoutError")])
async def test_a_call_on_a_pool_is_judged_by_its_own_time(seconds, expected, monkeypatch):
    clock, gate, timeouts, timeout = [0], ThreadGate(), [], asyncio.timeout
    monkeypatch.setattr(remote, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: timeouts.append(timeout(seconds)) or timeouts[-1])

    def kernel():
        clock[0] += seconds
        return "done"

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(gate.wait)
        run = asyncio.create_task(
            run_once(single(kernel, runs_on="pool", timeout=1000, fallback=gave_up), pool=pool)
        )
        await settle()
        assert timeouts[0].when() is None
        clock[0] += 5000
        gate.open()
        assert await run == {"out": expected}


async def survive_a_task_group():
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail(OSError()))
            group.create_task(forever())
    except* OSError:
        pass


def test_a_handled_failure_in_a_task_group_does_not_defeat_the_timeout():
    async def kernel(*_):
        await survive_a_task_group()
        await forever()

    async def scenario(_):
        assert await run_once(single(kernel, timeout=5, fallback=gave_up)) == {"out": "TimeoutError"}
        g = ag.GraphBuilder()
        resource = g.call(identity)
        g.guard(resource, kernel, timeout=5)
        g.call(fail, KeyError(), resource)
        with pytest.raises(KeyError) as raised:
            await run_once(g.build())
        assert "also failed: TimeoutError" in raised.value.__notes__[-1]

    assert ag.explore(scenario, schedules=5).findings == []


async def test_nor_does_it_turn_a_cancellation_into_a_timeout():
    gate = Gate()

    async def kernel():
        await survive_a_task_group()
        await gate.wait()

    run = asyncio.create_task(run_once(single(kernel, timeout=1000, fallback=gave_up)))
    await gate.entered.wait()
    await cancel(run)
