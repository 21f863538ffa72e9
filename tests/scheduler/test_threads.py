"""Promises 3 and 6, and the places where a kernel can run."""

import asyncio
import concurrent.futures
import contextvars
import multiprocessing
import os
import threading

import anyio
import pytest

import asyncgert as ag
from tests.helpers import ThreadGate, cancel, forever, identity, note, release, run_once, settle, single

request = contextvars.ContextVar("request", default="unset")


async def test_plain_functions_leave_the_loop_unless_told_to_stay():
    g = ag.GraphBuilder()
    places = {str(place): g.call(threading.get_ident, runs_on=place) for place in (None, "compute", "loop")}
    result = await run_once(g.build(places))
    assert result.pop("loop") == threading.get_ident()
    assert threading.get_ident() not in result.values()


@pytest.mark.parametrize("how", ["thread", "compute", "pool", "to_thread"])
async def test_keys_stay_held_until_a_cancelled_thread_has_returned(how):
    gate, log = ThreadGate(), []
    kernel, args = (ag.to_thread, [gate.wait]) if how == "to_thread" else (gate.wait, [])
    graph = single(kernel, *args, keys=["K"], runs_on=how.replace("to_thread", "loop"))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        async with ag.Session(pool=pool) as session:
            first = asyncio.create_task(session.run(graph))
            await gate.entered.wait()
            second = asyncio.create_task(session.run(single(note, log, "second", keys=["K"])))
            for _ in range(3):
                first.cancel()
                await settle()
            assert not first.done() and not log
            gate.open()
            await second
            await cancel(first)
    assert log == ["second"]


@pytest.mark.parametrize("runs_on", ["thread", "compute", "pool"])
async def test_a_value_returned_after_cancellation_is_released_and_goes_no_further(runs_on):
    g, gate, log = ag.GraphBuilder(), ThreadGate(), []
    value = g.call(gate.wait, "late", runs_on=runs_on)
    g.call(log.append, value, runs_on=runs_on)
    g.guard(value, release, log)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        task = asyncio.create_task(run_once(g.build(), pool=pool))
        await gate.entered.wait()
        task.cancel()
        await settle()
        gate.open()
        await asyncio.wait([task])
    assert task.cancelled()
    assert log == ["release late"]


@pytest.mark.parametrize("runs_on", ["thread", "pool"])
async def test_a_cancelled_run_does_not_wait_for_a_thread_that_it_never_got(runs_on):
    gate, log = ThreadGate(), []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        async with ag.Session(threads=1, pool=pool) as session:
            blocker = asyncio.create_task(session.run(single(gate.wait, runs_on=runs_on)))
            await gate.entered.wait()
            queued = asyncio.create_task(session.run(single(log.append, "ran", runs_on=runs_on)))
            await settle()
            await cancel(queued)
            gate.open()
            await blocker
    assert log == []


@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute"])
async def test_an_awaitable_from_a_plain_function_is_awaited_with_its_keys_and_context(runs_on):
    async def hidden():
        with pytest.raises(ag.DeadlockError):
            async with ag.current_session().critical_section("k"):
                pass
        return request.get(), threading.get_ident()

    def client():
        request.set("client")
        return hidden()

    result = await run_once(single(client, keys=["k"], runs_on=runs_on))
    assert result == {"out": ("client", threading.get_ident())}


async def test_a_chain_goes_on_after_an_awaitable():
    g = ag.GraphBuilder()
    value = g.const(0)
    for _ in range(3):
        value = g.call(int.__add__, g.call(lambda x: asyncio.sleep(0, x + 10), value), 1)
    assert await run_once(g.build({"out": value})) == {"out": 33}


async def test_a_coroutine_returned_after_cancellation_is_closed_not_started():
    gate, log = ThreadGate(), []
    coroutine = note(log, "started")
    task = asyncio.create_task(run_once(single(gate.wait, coroutine)))
    await gate.entered.wait()
    task.cancel()
    await settle()
    gate.open()
    await asyncio.wait([task])
    assert task.cancelled() and coroutine.cr_frame is None and not log


@pytest.mark.parametrize("how", ["loop", "thread", "pool", "to_thread"])
async def test_stop_iteration_is_an_error_and_not_a_hang(how):
    args = [ag.to_thread, next] if how == "to_thread" else [next]
    graph = single(*args, iter(()), runs_on=how.replace("to_thread", "loop"))
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError) as caught:
        await run_once(graph, pool=pool)
    assert isinstance(caught.value.__cause__, StopIteration)


@ag.kernel(runs_on="pool")
def in_another_process(numbers, *, divisor):
    return os.getpid(), sum(numbers) / divisor, request.get()


async def test_pool_kernels_travel_by_value():
    g = ag.GraphBuilder()
    out = g.call(in_another_process, [1, g.feed("x")], kwargs={"divisor": g.feed("divisor")}, name="far")
    graph = g.build({"out": out})
    request.set("caller")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid, *rest = (await run_once(graph, {"x": 5, "divisor": 2}, pool=pool))["out"]
        with pytest.raises(ZeroDivisionError, match="raised by node 'far'"):
            await run_once(graph, {"x": 5, "divisor": 0}, pool=pool)
    assert pid != os.getpid()
    assert rest == [3, "unset"]
    with pytest.raises(ag.GraphError, match=r"'far'.*Session\(pool="):
        await run_once(graph)


@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute"])
@pytest.mark.parametrize("suspends", [False, True])
async def test_kernels_see_the_callers_context_and_leak_nothing(runs_on, suspends):
    def swap(seen):
        seen = [*seen, request.get()]
        request.set("kernel")
        return check_later(seen) if suspends else seen

    async def check_later(seen):
        await asyncio.sleep(0)
        assert request.get() == await ag.to_thread(request.get) == "kernel"
        return seen

    async def serve(name):
        request.set(name)
        return (await session.run(graph))["out"], request.get()

    g = ag.GraphBuilder()
    seen = g.const([])
    for _ in range(3):
        seen = g.call(swap, seen, runs_on=runs_on)
    graph = g.build({"out": seen})
    async with ag.Session() as session:
        assert await asyncio.gather(serve("a"), serve("b")) == [(["a"] * 3, "a"), (["b"] * 3, "b")]


async def test_timeouts_task_groups_and_anyio_scopes_work_inside_kernels():
    async def times_out(*_):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await forever()

    async def group_fails(*_):
        async def child():
            raise KeyError

        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(child())
                group.create_task(forever())

    async def moves_on(*_):
        with anyio.move_on_after(0) as scope:
            await forever()
        async with anyio.create_task_group() as group:
            group.start_soon(forever)
            group.cancel_scope.cancel()
        assert scope.cancelled_caught

    async def is_undisturbed(*_):
        await settle(3)
        assert asyncio.current_task().cancelling() == 0

    g = ag.GraphBuilder()
    value = g.call(identity)
    for kernel in [times_out, group_fails, moves_on] * 2:
        value = g.call(is_undisturbed, g.call(kernel, value))
    assert await run_once(g.build({"out": value})) == {"out": None}
