"""What tracing adds to a node, what a span takes in memory, and how saving and analysis grow."""

import asyncio
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import asyncgert as ag
from benchmarks.bench_scheduler import SIZE, checked_engine, open_session, plain_loop
from benchmarks.harness import (
    Figure,
    cpu_growth,
    growth,
    growth_without_collector,
    interleave,
    timed,
    traced_memory,
)
from benchmarks.shapes import SHAPES, build, never_suspends
from tests.device.crowds import run_with_a_trace_each


def ours(executor: ag.Executor, get_trace):
    async def run():
        return list((await executor.run(trace=get_trace())).values())

    return run


def overhead(runner: asyncio.Runner, session: ag.Session) -> Iterator[Figure]:
    for name, make in SHAPES.items():
        shape = make(SIZE)
        executor = runner.run(session.load(build(shape, never_suspends)))

        bounded = ag.Trace(max_spans=SIZE)
        runs = {
            "plain": plain_loop(shape, never_suspends),
            "untraced": ours(executor, lambda: None),
            "a trace": ours(executor, ag.Trace),
            "a full bounded trace": ours(executor, lambda bounded=bounded: bounded),
        }
        samples = interleave({key: checked_engine(runner, run, shape, 3) for key, run in runs.items()}, 25)
        for what in "a trace", "a full bounded trace":
            rounds = zip(samples[what], samples["untraced"], samples["plain"], strict=True)
            added = statistics.median((traced - untraced) / plain for traced, untraced, plain in rounds)
            yield Figure(f"{name}: {what} adds, in plain-loop nodes", added, at_most=2)


async def record_kernels(session: ag.Session, trace: ag.Trace, count: int, graph: ag.ExecuteGraph) -> None:
    for number in range(count // SIZE):
        await session.run(graph, trace=trace, label=f"request {number}")


async def record_launches(trace: ag.Trace, count: int) -> None:
    async with ag.Device(trace=trace) as device:
        streams, event = [device.stream() for _ in range(4)], device.event()
        for step in range(count // 10):
            stream = streams[step % 4]
            stream.wait(event)
            for _ in range(9):
                stream.launch(None, duration=1.5)
            stream.record(event)
            if step % 100 == 0:
                await device.synchronize()


def figures() -> Iterator[Figure]:
    what = "5,000 / 500 overlapping runs on one device, with a trace each"
    jobs = partial(run_with_a_trace_each, 500), partial(run_with_a_trace_each, 5000)
    yield from growth(what, *jobs)
    yield growth_without_collector(what, *jobs)

    with asyncio.Runner() as runner, open_session(runner) as session:
        yield from overhead(runner, session)

        graph, count = build(next(iter(SHAPES.values()))(SIZE), never_suspends), 20_000
        runner.run(session.run(graph))
        for what, record in {
            "a kernel's span": lambda trace: record_kernels(session, trace, count, graph),
            "a device's span": lambda trace: record_launches(trace, count),
        }.items():
            with traced_memory() as memory:
                runner.run(record(trace := ag.Trace()))
                size = memory()[0]
            yield Figure(f"{what} in memory", size / len(trace.spans), "bytes", at_most=300)

        traces = {count: ag.Trace() for count in (100_000, 1_000_000)}
        for count, trace in traces.items():
            runner.run(record_kernels(session, trace, count * 4 // 5, graph))
            runner.run(record_launches(trace, count // 5))

    with tempfile.TemporaryDirectory() as folder:
        for what, work, rounds in [
            ("saving", lambda trace: trace.save(Path(folder, "run.json")), 1),
            ("the summary, with both critical paths", ag.Trace.summary, 3),
        ]:
            small, large = (partial(work, trace) for trace in traces.values())
            yield cpu_growth(f"{what}, 100,000 to a million spans", small, large, rounds)
            yield Figure(f"{what}: a span", 10 * timed(small)(), "us")
