import asyncio

import pytest

import asyncgert as ag
from tests.helpers import Gate, ThreadGate, assert_nothing_left, fail, identity, note, release, settle, single


@pytest.mark.parametrize("max_concurrency", [None, 1])
@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute"])
async def test_each_output_comes_as_soon_as_it_is_ready(runs_on, max_concurrency):
    g, log, gate = ag.GraphBuilder(), [], Gate() if runs_on == "loop" else ThreadGate()
    quick = g.call(abs, -1, runs_on=runs_on)
    slow = g.call(gate.wait, 2, quick, runs_on=runs_on)
    with g.last():
        g.call(note, log, "last", g.call(settle))
    graph = g.build({"slow": slow, "quick": quick, "fed": g.feed("x")})
    async with ag.Session() as session:
        executor = await session.load(graph, max_concurrency=max_concurrency)
        async with executor.stream({"x": 0}) as outputs:
            assert [await anext(outputs), await anext(outputs)] == [("fed", 0), ("quick", 1)]
            gate.open()
            assert [output async for output in outputs] == [("slow", 2)]
            assert log == ["last"]
            assert [output async for output in outputs] == []


async def test_leaving_early_cancels_the_run():
    g, log = ag.GraphBuilder(), []
    resource = g.call(identity, "r")
    g.guard(resource, release, log)
    graph = g.build({"first": g.call(len, resource), "never": g.call(Gate().wait, resource, keys=["k"])})
    async with ag.Session() as session:
        async with (await session.load(graph)).stream() as outputs:
            async for output in outputs:
                assert output == ("first", 1)
                break
        assert log == ["release r"]
        assert_nothing_left(session)


@pytest.mark.parametrize("reads_on", [True, False])
async def test_an_error_comes_after_the_outputs_before_it_and_is_never_lost(reads_on):
    g, error = ag.GraphBuilder(), KeyError()
    first = g.call(identity, 1)
    async with ag.Session() as session:
        executor = await session.load(g.build({"first": first, "second": g.call(fail, error, first)}))
        with pytest.raises(KeyError) as caught:
            async with executor.stream() as outputs:
                await settle()
                assert await anext(outputs) == ("first", 1)
                if reads_on:
                    await anext(outputs)
                    pytest.fail("the iterator did not raise")
    assert caught.value is error


async def test_wrong_feeds_and_deadlocks_are_raised_as_for_a_run():
    async with ag.Session() as session:
        executor = await session.load(single(identity, keys=["k"]))
        with pytest.raises(ag.FeedError):
            async with executor.stream({"x": 1}):
                pytest.fail("the block was entered")
        with pytest.raises(ag.DeadlockError):
            async with session.critical_section("k"), executor.stream() as outputs:
                await anext(outputs)


async def test_no_error_passes_for_the_end_of_the_outputs_or_hides_behind_the_blocks():
    async with ag.Session() as session:
        executor = await session.load(single(fail, StopAsyncIteration()))
        with pytest.raises(ag.KernelError, match="StopAsyncIteration"):
            async with executor.stream() as outputs:
                await anext(outputs)
        with pytest.raises(KeyError, match="the streamed run had failed too"):
            async with executor.stream():
                await settle()
                raise KeyError


async def test_the_run_is_under_way_on_entry_so_an_unload_waits_for_it():
    async def client():
        async with executor.stream() as outputs:
            assert len(session.snapshot().runs) == 1
            return [each async for each in outputs]

    async with ag.Session() as session:
        executor = await session.load(single(identity, 7))
        assert await asyncio.gather(client(), executor.unload()) == [[("out", 7)], None]


async def test_leaving_at_once_runs_no_kernel_but_releases_the_feeds():
    g, log = ag.GraphBuilder(), []
    file = g.feed("file")
    g.guard(file, release, g.const(log))
    g.call(note, g.const(log), "ran", file)
    async with ag.Session() as session:
        async with (await session.load(g.build())).stream({"file": "f"}):
            pass
        assert log == ["release f"] and not session.snapshot().runs
