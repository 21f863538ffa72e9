"""How time and memory grow with the size of a graph and with the number of runs."""

import asyncio
import gc
import sys
from collections.abc import Iterator
from functools import partial

import asyncgert as ag
from benchmarks.harness import (
    Figure,
    growth,
    growth_without_collector,
    traced_memory,
)
from benchmarks.shapes import SHAPES, Shape, build, layered, never_suspends, suspends_once


def build_load_and_run(shape: Shape) -> None:
    async def main():
        async with ag.Session() as session:
            await session.run(build(shape, never_suspends))

    asyncio.run(main())


def overlap_on_one_key(runs: int) -> None:
    g = ag.GraphBuilder()
    graph = g.build({"out": g.call(suspends_once, g.feed("x"), keys=["k"])})

    async def main():
        async with ag.Session() as session:
            executor = await session.load(graph)
            results = await asyncio.gather(*[executor.run({"x": x}) for x in range(runs)])
        assert results[-1] == {"out": runs}

    asyncio.run(main())


def close_with_runs_under_way(runs: int) -> None:
    """Their guarders share a key, so they end one by one."""

    async def serve(_, started):
        started.release()
        await asyncio.Event().wait()

    async def main():
        g, started = ag.GraphBuilder(), asyncio.Semaphore(0)
        connection = g.call(never_suspends, 0)
        g.guard(connection, suspends_once, keys=["db"])
        g.call(serve, connection, started)
        async with ag.Session() as session:
            executor = await session.load(g.build())
            ends = asyncio.gather(*[executor.run() for _ in range(runs)], return_exceptions=True)
            for _ in range(runs):
                await started.acquire()
        assert all(isinstance(end, ag.StateError) for end in await ends)

    asyncio.run(main())


def wide_key_beside_a_narrow_one(items: int) -> None:
    g = ag.GraphBuilder()
    graph = g.build({"out": g.map(lambda x: g.call(suspends_once, x, keys=["all", "host"]), range(items))})

    async def main():
        async with ag.Session(limits={"all": items // 2, "host": 2}) as session:
            assert len((await session.run(graph))["out"]) == items

    asyncio.run(main())


def nest_runs_under_keys(depth: int) -> None:
    async def descend(left):
        if left:
            await ag.current_session().run(graph, {"left": left - 1, "key": f"level {left}"})

    g = ag.GraphBuilder()
    graph = g.build({"out": g.call(descend, g.feed("left"), keys=[g.feed("key")])})

    async def main():
        async with ag.Session() as session:
            await session.run(graph, {"left": depth, "key": "top"})

    asyncio.run(main())


def nest_runs_that_wait(items: int) -> None:
    g = ag.GraphBuilder()
    inner = g.build({"out": g.call(suspends_once, 0, keys=["db"])})

    async def request(_):
        await ag.current_session().run(inner)

    g = ag.GraphBuilder()
    graph = g.build({"out": g.map(lambda item: g.call(request, item, keys=["requests"]), range(items))})

    async def main():
        async with ag.Session(limits={"requests": items // 2, "db": items // 8}) as session:
            await session.run(graph)

    asyncio.run(main())


async def bytes_per_loaded_node(shape: Shape) -> float:
    async with ag.Session() as session:
        with traced_memory() as memory:
            await session.load(build(shape, never_suspends))
            gc.collect()
            return memory()[0] / len(shape)


async def objects_gained_over_runs(runs: int) -> int:
    g = ag.GraphBuilder()
    resource = g.call(suspends_once, g.feed("x"), keys=["k"])
    g.guard(resource, never_suspends)
    graph = g.build({"out": g.cond(resource, lambda: g.call(never_suspends, resource), lambda: 0)})
    async with ag.Session() as session:
        executor = await session.load(graph)

        async def memory_after(count):
            for _ in range(count // 10):
                await asyncio.gather(*[executor.run({"x": x}) for x in range(10)])
            gc.collect()
            sys._clear_type_cache()  # the interpreter keeps up to 4,096 attribute names there
            return sys.getallocatedblocks()

        warm = await memory_after(1000)
        return await memory_after(runs) - warm


def figures() -> Iterator[Figure]:
    for name, make in SHAPES.items():
        small, large = (partial(build_load_and_run, make(size)) for size in (10_000, 100_000))
        yield from growth(f"{name}, 10,000 to 100,000 nodes, build + load + run", small, large)
    small, large = (partial(overlap_on_one_key, runs) for runs in (1_000, 10_000))
    yield from growth("1,000 to 10,000 overlapping runs on one key", small, large, rounds=9)
    yield growth_without_collector("the same", small, large)
    for what, job, size in [
        ("closing a session, 400 to 4,000 runs", close_with_runs_under_way, 400),
        ("a wide key beside a narrow one, 1,500 to 15,000 items", wide_key_beside_a_narrow_one, 1500),
        ("runs nested under keys, 100 to 1,000 deep", nest_runs_under_keys, 100),
        ("400 to 4,000 nested runs, which wait under a wide key", nest_runs_that_wait, 400),
    ]:
        yield from growth(what, partial(job, size), partial(job, 10 * size), rounds=9)
    per_node = asyncio.run(bytes_per_loaded_node(layered(10_000)))
    yield Figure("memory of a loaded graph, per node", per_node, "bytes", at_most=2000)
    gained = asyncio.run(objects_gained_over_runs(100_000))
    yield Figure("memory gained over 100,000 runs", gained, "objects", at_most=100)
