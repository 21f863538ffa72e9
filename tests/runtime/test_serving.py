"""Limits, batches, flows, caches and `each` together: under the explorer, and with the collector off."""

import asyncio
import gc
import weakref
from contextlib import suppress

import pytest

import asyncgert as ag
from tests.helpers import identity, now, settle


def double(items):
    return [2 * item for item in items]


def count(up_to):
    yield from range(up_to)


async def double_async(items):
    return double(items)


async def count_async(up_to):
    for number in count(up_to):
        yield number


async def total(flow):
    return sum([item async for item in flow])


def service(is_plain):
    g = ag.GraphBuilder()
    options = {"batch": ag.Batch(2), "cache": ag.Cache({}), "keys": ["model"]}
    size = g.call(double if is_plain else double_async, g.feed("x"), **options)
    flow = g.produce(count if is_plain else count_async, size, buffer=1, keys=["llm"], timeout=60)
    totals = [g.call(identity, g.call(sum if is_plain else total, flow)) for _ in range(2)]
    return g.build({"n": flow, "totals": g.call(identity, totals)})


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("workers", [1, None])
def test_every_explored_schedule_gives_each_caller_its_answer(is_plain, workers):
    async def scenario(device):
        async def streamed():
            async with executor.stream({"x": 1}) as outputs:
                assert [output async for output in outputs] == [("n", 0), ("n", 1), ("totals", [1, 1])]

        async def ingested():
            async with executor.each([{"x": 1}, {"x": 2}]) as results:
                seen = {feeds["x"]: outputs["totals"] async for feeds, outputs in results}
            assert seen == {1: [1, 1], 2: [6, 6]}

        async with ag.Session(device=device, limits={"llm": ag.Limit(1, rate=0.1)}, threads=1) as session:
            executor = await session.load(service(is_plain), max_concurrency=workers)
            began = now()
            await asyncio.gather(streamed(), ingested())
            assert now() - began == pytest.approx(20, abs=0.01)

    assert not ag.explore(scenario, schedules=8 if is_plain else 30).findings


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_run_may_be_cancelled_at_any_point_of_an_explored_schedule(is_plain):
    async def scenario(device):
        async with ag.Session(device=device) as session:
            executor = await session.load(service(is_plain))
            leaving, staying = [asyncio.create_task(executor.run({"x": 1})) for _ in range(2)]
            await settle(12)
            leaving.cancel()
            assert await staying == {"n": [0, 1], "totals": [1, 1]}
            await session.drain()

    assert not ag.explore(scenario, schedules=15 if is_plain else 40).findings


def test_a_reader_that_hands_a_flow_to_a_task_is_clean_in_every_schedule():
    async def copied(flow):
        async for item in flow:
            yield item

    async def both(a, b):
        task = asyncio.create_task(total(b))
        return await total(a) + await task

    async def scenario(device):
        g = ag.GraphBuilder()
        flow = g.produce(count_async, 4, buffer=1)
        async with ag.Session() as session:
            assert await session.run(g.build({"out": g.call(both, g.produce(copied, flow), flow)})) == {
                "out": 12
            }

    assert not ag.explore(scenario, schedules=40).findings


class Value:
    def __init__(self, fails):
        self.fails = fails

    def checked(self):
        if self.fails:
            raise OSError
        return self


async def repeat(value):
    for _ in range(4):
        yield value
    value.checked()


async def collect(flow):
    return [item async for item in flow]


async def check_all(values):
    return [value.checked() for value in values]


async def refuse_all(values):
    return [OSError() for _ in values]


async def check(value):
    return len([value.checked()])


def graph_of(build):
    g = ag.GraphBuilder()
    return g.build({"out": build(g, g.feed("x"))})


async def run(executor, value):
    await executor.run({"x": value})


async def twice(executor, value):
    await asyncio.gather(run(executor, value), run(executor, value), return_exceptions=True)


async def stream(executor, value):
    async with executor.stream({"x": value}) as outputs:
        await collect(outputs)


async def leave_early(executor, value):
    async with executor.stream({"x": value}) as outputs:
        await anext(outputs)


async def stall(executor, value):
    async with executor.stream({"x": value}) as outputs:
        await settle()
        await collect(outputs)


async def each(executor, value):
    async with executor.each({"x": value} for _ in range(2)) as results:
        await collect(results)


async def each_of_a_bad_source(executor, value):
    async with executor.each({"x": value.checked()} for _ in range(2)) as results:
        await collect(results)


USES = {
    "flow": (run, lambda g, x: g.produce(repeat, x)),
    "reader": (run, lambda g, x: g.call(collect, g.produce(repeat, x, buffer=1))),
    "late reader": (run, lambda g, x: g.call(collect, flow := g.produce(repeat, x), after=[flow])),
    "stream": (stream, lambda g, x: g.produce(repeat, x, buffer=1)),
    "stream left early": (leave_early, lambda g, x: g.produce(repeat, x, buffer=2)),
    "stalled": (stall, lambda g, x: g.produce(repeat, x, buffer=1, max_pause=0)),
    "batch": (twice, lambda g, x: g.call(check_all, x, batch=ag.Batch(2), keys=["k"])),
    "batch of one": (run, lambda g, x: g.call(check_all, x, batch=ag.Batch(2))),
    "failed entry": (run, lambda g, x: g.call(refuse_all, x, batch=ag.Batch(2))),
    "refused batch": (twice, lambda g, x: g.call(check_all, x, batch=ag.Batch(1), keys=["no queue"])),
    "cache": (twice, lambda g, x: g.call(check, x, cache=ag.Cache({}, key=lambda _: 0))),
    "no digest": (run, lambda g, x: g.call(check, x, cache=ag.Cache({}))),
    "each": (each, lambda g, x: g.call(check, x)),
    "source": (each_of_a_bad_source, lambda g, x: g.call(check, x)),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("name", USES)
async def test_no_reference_cycle_keeps_a_callers_value(name, fails):
    use, build = USES[name]
    async with ag.Session(limits={"no queue": ag.Limit(max_waiting=0)}) as session:
        executor, value = await session.load(graph_of(build)), Value(fails)
        alive = weakref.ref(value)
        gc.disable()
        try:
            with suppress(OSError, ag.InputError):
                await use(executor, value)
            del value
            await settle()
            assert alive() is None
        finally:
            gc.enable()
