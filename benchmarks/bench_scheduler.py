"""The scheduler against a plain loop, and against graphlib with a task per node."""

import asyncio
import graphlib
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

import asyncgert as ag
from benchmarks.harness import Figure, interleave, ratio
from benchmarks.shapes import SHAPES, Shape, build, expected, never_suspends, sinks, suspends_once

SIZE = 1000


def plain_loop(shape: Shape, kernel):
    wanted = sinks(shape)

    async def run():
        values = [0] * len(shape)
        for index, inputs in enumerate(shape):
            values[index] = await kernel(*[values[source] for source in inputs])
        return [values[index] for index in wanted]

    return run


def task_per_node(shape: Shape, kernel):
    wanted, edges = sinks(shape), dict(enumerate(shape))

    async def run():
        values = [0] * len(shape)
        sorter = graphlib.TopologicalSorter(edges)
        sorter.prepare()
        finished = asyncio.Queue()
        tasks = []

        async def node(index):
            values[index] = await kernel(*[values[source] for source in shape[index]])
            finished.put_nowait(index)

        while sorter.is_active():
            tasks += [asyncio.create_task(node(index)) for index in sorter.get_ready()]
            sorter.done(await finished.get())
        return [values[index] for index in wanted]

    return run


@contextmanager
def open_session(runner: asyncio.Runner, **options) -> Iterator[ag.Session]:
    session = runner.run(ag.Session(**options).__aenter__())
    try:
        yield session
    finally:
        runner.run(session.__aexit__(None, None, None))


def ours(runner: asyncio.Runner, session: ag.Session, shape: Shape, kernel):
    executor = runner.run(session.load(build(shape, kernel)))

    async def run():
        return list((await executor.run()).values())

    return run


def checked_engine(runner: asyncio.Runner, run, shape: Shape, repeats: int):
    """Times `run` from inside the loop, and checks its answer."""
    answer = expected(shape)

    async def sample():
        start = time.perf_counter()
        for _ in range(repeats):
            result = await run()
        elapsed = time.perf_counter() - start
        assert result == answer
        return elapsed / repeats

    return lambda: runner.run(sample())


def figures() -> Iterator[Figure]:
    for loop, factory in ("asyncio", asyncio.new_event_loop), ("uvloop", uvloop.new_event_loop):
        has_targets = loop == "asyncio"
        with asyncio.Runner(loop_factory=factory) as runner, open_session(runner) as session:
            for kernel in never_suspends, suspends_once:
                for name, make in SHAPES.items():
                    shape = make(SIZE)
                    runs = {
                        "ours": ours(runner, session, shape, kernel),
                        "plain": plain_loop(shape, kernel),
                        "graphlib": task_per_node(shape, kernel),
                    }
                    samples = interleave(
                        {k: checked_engine(runner, v, shape, 3) for k, v in runs.items()}, 25
                    )
                    what = f"{loop}, {kernel.__name__.replace('_', ' ')}, {name}"
                    is_bare = kernel is never_suspends
                    yield Figure(f"{what}: a node", statistics.median(samples["ours"]) / SIZE * 1e6, "us")
                    yield Figure(
                        f"{what}: faster than graphlib",
                        ratio(samples, "graphlib", "ours"),
                        at_least=12 if has_targets and is_bare else None,
                    )
                    yield Figure(
                        f"{what}: time of a plain loop",
                        ratio(samples, "ours", "plain"),
                        at_most=(1.3 if is_bare else 1.6) if has_targets else None,
                    )
