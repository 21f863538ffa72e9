"""Promises 4 and 5."""

import asyncio
import dataclasses

import anyio
import pytest

import asyncgert as ag
from tests.helpers import (
    Gate,
    assert_nothing_left,
    cancel,
    fail,
    forever,
    identity,
    note,
    release,
    run_once,
    settle,
    single,
)


async def logs_its_cancellation(log, entry):
    try:
        await forever()
    finally:
        await settle(3)
        log.append(entry)


async def test_the_very_exception_is_raised_with_the_node_and_its_line():
    g, error, log = ag.GraphBuilder("shop"), KeyError("sku"), []
    g.call(logs_its_cancellation, log, "sibling stopped")
    with g.compute_node("checkout"):
        g.call(note, log, "consumer ran", g.call(fail, error, name="price"))
    graph = g.build()
    async with ag.Session() as session:
        for _ in range(2):
            with pytest.raises(KeyError) as caught:
                await session.run(graph)
    assert caught.value is error
    line = test_the_very_exception_is_raised_with_the_node_and_its_line.__code__.co_firstlineno + 4
    assert error.__notes__ == [
        f"raised by node 'price' of 'checkout' (added at {__file__}:{line}) in graph 'shop'"
    ]
    assert log == ["sibling stopped"] * 2


async def test_further_errors_become_notes_not_a_group():
    async def fails_when_cancelled():
        try:
            await forever()
        finally:
            raise OSError("second")

    g = ag.GraphBuilder()
    for number in range(15):
        g.call(fails_when_cancelled, name=f"other{number}")
    g.call(fail, ValueError("first"))
    with pytest.raises(ValueError, match=r"(?s)'other0'.*also failed: OSError: second.*5 more nodes"):
        await run_once(g.build())


async def test_an_exception_that_refuses_notes_is_still_raised():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    with pytest.raises(Frozen):
        await run_once(single(fail, Frozen(404)))


@pytest.mark.parametrize("kind", [SystemExit, GeneratorExit])
@pytest.mark.parametrize("where", ["kernel", "keyed kernel", "items"])
async def test_base_exceptions_reach_the_caller_after_clean_up(kind, where):
    class Items:
        def __iter__(self):
            raise kind

    g, log = ag.GraphBuilder(), []
    resource = g.call(identity, "r")
    g.guard(resource, release, log)
    if where == "items":
        g.map(lambda item: item, g.call(identity, Items(), resource))
    else:
        g.call(fail, kind(), resource, keys=["k"] * (where == "keyed kernel"))
    with pytest.raises(kind):
        await run_once(g.build())
    assert log == ["release r"]


@pytest.mark.interpreted
async def test_an_interrupt_between_two_kernels_ends_the_run(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("asyncgert.scheduler.run.Run.phase_ended", interrupted)
    with pytest.raises(KeyboardInterrupt):
        await run_once(single(identity))


async def test_end_of_sequence_passes_through_untouched():
    with pytest.raises(ag.EndOfSequence) as caught:
        await run_once(single(fail, ag.EndOfSequence()))
    assert not hasattr(caught.value, "__notes__")


async def awaits_a_cancelled_future():
    future = asyncio.get_running_loop().create_future()
    asyncio.get_running_loop().call_soon(future.cancel)
    await future


async def cancels_its_own_task():
    asyncio.current_task().cancel()


def raises_cancelled_in_a_thread():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    "kernel", [awaits_a_cancelled_future, cancels_its_own_task, raises_cancelled_in_a_thread]
)
async def test_a_stray_cancellation_fails_the_run(kernel):
    g, log = ag.GraphBuilder(), []
    g.call(logs_its_cancellation, log, "c cancelled")
    g.call(note, log, "b ran", g.call(kernel, name="a"))
    async with ag.Session() as session:
        with pytest.raises(ag.KernelError, match="node 'a'"):
            await session.run(g.build())
        assert_nothing_left(session)
    assert log == ["c cancelled"]


@pytest.mark.parametrize("how", ["once", "twice", "anyio"])
async def test_cancelling_a_request_stops_its_nested_graph(how):
    log, gate = [], Gate()

    async def step(count):
        log.append("start")
        try:
            await gate.wait()
        finally:
            await settle(10)
            log.append("cleaned up")

    g = ag.GraphBuilder()
    g.while_loop(lambda n: g.const(True), lambda n: (g.call(step, n, keys=["inner"]),), (0,))
    scope = anyio.CancelScope()

    async def request():
        with scope:
            await session.run(single(session.run, g.build(), keys=["outer"]))

    async with ag.Session() as session:
        task = asyncio.create_task(request())
        await gate.entered.wait()
        (scope if how == "anyio" else task).cancel()
        if how == "twice":
            await settle(6)
            task.cancel()
        await asyncio.wait([task])
        assert scope.cancelled_caught if how == "anyio" else task.cancelled()
        assert log == ["start", "cleaned up"]
        assert_nothing_left(session)


async def test_a_native_cancellation_is_not_swallowed_by_an_anyio_scope():
    g, gate, scope = ag.GraphBuilder(), Gate(), anyio.CancelScope()
    g.guard(g.call(identity), gate.wait)

    async def request():
        with scope:
            await run_once(g.build())

    task = asyncio.create_task(request())
    await gate.entered.wait()
    scope.cancel()
    await settle()
    task.cancel()
    await settle()
    gate.open()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_guarders_wait_for_their_keys_and_run_although_one_raises(caplog):
    g, log, gate = ag.GraphBuilder(), [], Gate()
    first, second = g.call(identity, OSError("close failed")), g.call(identity, "second")
    g.guard(first, fail)
    g.guard(second, release, log, keys=["k"])
    g.guard(g.call(gate.wait, "never made", first, second), release, log, keys=["k"])
    async with ag.Session() as session:
        async with session.critical_section("k"):
            task = asyncio.create_task(session.run(g.build()))
            await gate.entered.wait()
            for _ in range(2):
                task.cancel()
                await settle()
            assert not task.done() and not log
        await cancel(task)
    assert log == ["release second"]
    assert "close failed" in caplog.text


async def test_a_kernel_that_swallows_its_cancellation_has_produced_its_value():
    async def stubborn():
        try:
            await gate.wait()
        except asyncio.CancelledError:
            return "late"

    g, log, gate = ag.GraphBuilder(), [], Gate()
    value = g.call(stubborn)
    g.guard(value, release, log)
    g.call(note, log, "consumer ran", value)
    task = asyncio.create_task(run_once(g.build()))
    await gate.entered.wait()
    await cancel(task)
    assert log == ["release late"]


@pytest.mark.parametrize("turns", range(12))
def test_shutting_the_loop_down_mid_run_releases_what_was_made(turns, caplog):
    g, log = ag.GraphBuilder(), []
    resource = g.call(note, log, "r")
    g.guard(resource, release, log)
    for _ in range(4):
        g.call(forever, resource)

    async def main():
        task = asyncio.create_task(run_once(g.build()))
        await settle(turns)
        return task

    assert asyncio.run(main()).cancelled()
    assert log in ([], ["r", "release r"])
    assert not caplog.records


@pytest.mark.parametrize("result", [(1, 2, 3), 7])
async def test_a_wrong_number_of_results_names_the_node(result):
    g = ag.GraphBuilder()
    g.call(identity, result, outputs=2, name="pair")
    with pytest.raises(ag.KernelError, match=r"(?s)tuple of 2 values.*'pair'"):
        await run_once(g.build())
