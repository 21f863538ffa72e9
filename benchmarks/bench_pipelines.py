"""`g.map` against `asyncio.gather` with a Semaphore, and the memory of run-time keys."""

import asyncio
import gc
import sys
from collections.abc import Iterator

import asyncgert as ag
from benchmarks.bench_scheduler import open_session
from benchmarks.harness import Figure, cpu_growth, interleave, ratio, timed
from benchmarks.shapes import never_suspends, suspends_once

ITEMS = 10_000


def mapping(limit: int) -> ag.ExecuteGraph:
    g = ag.GraphBuilder()
    return g.build({"out": g.map(lambda item: g.call(suspends_once, item), g.feed("items"), limit=limit)})


async def with_map(executor: ag.Executor, count: int, repeats: int = 1) -> None:
    for _ in range(repeats):
        assert (await executor.run({"items": range(count)}))["out"][-1] == count


async def with_gather(limit: int, count: int) -> None:
    semaphore = asyncio.Semaphore(limit)

    async def limited(item):
        async with semaphore:
            return await suspends_once(item)

    assert (await asyncio.gather(*map(limited, range(count))))[-1] == count


async def blocks_gained_over_keys(session: ag.Session, count: int) -> int:
    g = ag.GraphBuilder()
    g.map(lambda key: g.call(never_suspends, keys=[key]), g.feed("keys"))
    executor, batch = await session.load(g.build()), 1000
    blocks = []
    for start in range(0, count + batch, batch):
        await executor.run({"keys": map(str, range(start, start + batch))})
        if start in (0, count):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    return blocks[1] - blocks[0]


def figures() -> Iterator[Figure]:
    with asyncio.Runner() as runner, open_session(runner) as session:

        def engine(work, *args):
            return timed(lambda: runner.run(work(*args)))

        for limit in 1, 10, 100, ITEMS:
            executor = runner.run(session.load(mapping(limit)))
            engines = {"map": engine(with_map, executor, ITEMS), "gather": engine(with_gather, limit, ITEMS)}
            slowdown = ratio(interleave(engines, 7), "map", "gather")
            yield Figure(f"map over 10,000 items, limit {limit:,}: time of gather", slowdown, at_most=1)

        executor = runner.run(session.load(mapping(100)))
        small, large = (engine(with_map, executor, count) for count in (ITEMS, 10 * ITEMS))
        yield cpu_growth("map, 10,000 to 100,000 items", small, large, rounds=3)
        gained = runner.run(blocks_gained_over_keys(session, 1_000_000))
        yield Figure("memory gained over a million distinct run-time keys", gained, "objects", at_most=1000)
