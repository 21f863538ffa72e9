import asyncio
import itertools

import pytest

import asyncgert as ag
from tests.helpers import (
    assert_nothing_left,
    cancel,
    every_task,
    forever,
    identity,
    in_virtual_time,
    now,
    settle,
    text_of,
)


def graph_of(kernel):
    g = ag.GraphBuilder("job")
    return g.build({"out": g.call(kernel, g.feed("x"))})


async def sleep(seconds):
    await asyncio.sleep(abs(seconds))
    if seconds < 0:
        raise OSError(seconds)
    return seconds


async def from_async(items):
    for item in items:
        yield item


def feeds_for(values):
    return ({"x": value} for value in values)


@pytest.mark.parametrize("wrap", [list, iter, from_async])
@in_virtual_time
async def test_it_yields_in_the_order_of_completion(wrap):
    async with ag.Session() as session:
        executor = await session.load(graph_of(sleep))
        async with executor.each(
            wrap(feeds_for([5, 1, -2, 1.5])), limit=3, return_exceptions=True
        ) as results:
            seen = [(now(), feeds["x"], repr(outputs)) async for feeds, outputs in results]
    assert seen == [
        (1, 1, "{'out': 1}"),
        (2, -2, "OSError(-2)"),
        (2.5, 1.5, "{'out': 1.5}"),
        (5, 5, "{'out': 5}"),
    ]


async def test_it_reads_no_further_than_its_limit_ahead():
    numbers, tasks = itertools.count(), every_task()
    async with ag.Session() as session:
        async with (await session.load(graph_of(identity))).each(feeds_for(numbers), limit=4) as results:
            for _ in range(3):
                await anext(results)
            await settle()
        assert next(numbers) == 7 and every_task() == tasks


@in_virtual_time
async def test_a_slow_source_does_not_hold_back_results_and_its_error_comes_last():
    async def source():
        yield {"x": 1}
        yield {"x": 20}
        await asyncio.sleep(10)
        raise OSError("connection lost")

    seen = []
    async with ag.Session() as session:
        with pytest.raises(OSError, match="connection lost") as caught:
            async with (await session.load(graph_of(sleep))).each(
                source(), return_exceptions=True
            ) as results:
                async for _ in results:
                    seen.append(now())
    assert seen == [1, 20] and "'job' had read 2 items" in text_of(caught.value)


@in_virtual_time
async def test_a_failure_names_its_item_and_leaving_cancels_the_rest():
    async with ag.Session() as session:
        executor = await session.load(graph_of(sleep))
        with pytest.raises(OSError) as caught:
            async with executor.each(feeds_for([100, -1, 100])) as results:
                await anext(results)
        assert "item 1 of the source" in text_of(caught.value) and now() == 1
        assert_nothing_left(session)


@pytest.mark.parametrize("turns", range(8))
async def test_a_cancellation_at_any_moment_leaves_nothing(turns):
    async def consume():
        async with executor.each(from_async(feeds_for(range(9))), limit=3) as results:
            await anext(results)

    async with ag.Session() as session:
        executor, tasks = await session.load(graph_of(forever)), every_task()
        task = asyncio.ensure_future(consume())
        await settle(turns)
        await cancel(task)
        assert every_task() == tasks and session.stats().runs == 0


@in_virtual_time
async def test_a_drain_loses_no_item():
    values, seen = iter([1, 2, 3, 4]), []
    async with ag.Session() as session:
        executor = await session.load(graph_of(sleep))
        with pytest.raises(ag.StateError, match="draining"):
            async with executor.each(feeds_for(values), limit=2) as results:
                await settle()
                await session.drain()
                async for feeds, _ in results:
                    seen.append(feeds["x"])
    assert (seen, list(values)) == ([1, 2], [3, 4])


async def test_bad_arguments():
    async with ag.Session() as session:
        executor = await session.load(graph_of(identity))
        for source, options in ({"x": 1}, {}), (5, {}), ([], {"limit": 0}), ([], {"feeds": 1}):
            with pytest.raises(ag.ArgumentError):
                executor.each(source, **options)
        with pytest.raises(ag.StateError, match="async with"):
            aiter(executor.each([]))
        async with executor.each([1, None, {"y": 1}], return_exceptions=True) as results:
            assert [type(error) async for _, error in results] == [ag.FeedError] * 3


async def test_a_source_may_fill_one_dict_again_and_again():
    def source():
        feeds = {}
        for feeds["x"] in range(5):
            yield feeds

    async with ag.Session() as session, (await session.load(graph_of(identity))).each(source()) as results:
        assert [outputs["out"] async for _, outputs in results] == list(range(5))


@pytest.mark.parametrize("source", [[], [None, {"y": 1}, {"x": 1}]])
async def test_it_makes_no_task_through_the_loops_factory(source):
    """An eager one would end a task before it has been listed."""
    loop, made = asyncio.get_running_loop(), []
    async with ag.Session() as session:
        executor = await session.load(graph_of(identity))
        loop.set_task_factory(
            lambda loop, work, **options: made.append(work) or asyncio.Task(work, **options)
        )
        try:
            async with executor.each(source, return_exceptions=True) as results:
                assert len([result async for result in results]) == len(source)
        finally:
            loop.set_task_factory(None)
    assert not made


async def test_a_source_that_fails_as_it_is_closed_is_logged(caplog):
    async def source():
        try:
            yield {"x": 1}
            await forever()
        finally:
            raise OSError("cursor")

    async with ag.Session() as session, (await session.load(graph_of(identity))).each(source()) as results:
        await anext(results)
    assert "OSError: cursor" in caplog.text
