"""The device against SimPy, and how its cost grows with the number of operations and of streams."""

import asyncio
import random
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import simpy

import asyncgert as ag
from benchmarks.harness import Figure, cpu_growth, growth, growth_without_collector, interleave, ratio, timed
from tests.device.crowds import CROWDS, run_crowd

STREAMS = 4
EVENTS = 16
LAUNCH, RECORD, WAIT = range(3)
Program = list[tuple[int, int, int]]  # what, on which stream, and the duration or the event


def program(size: int) -> Program:
    """Two thirds launches; the rest are records, each followed by a wait on some stream."""
    rng = random.Random(0)
    steps: Program = []
    while len(steps) < size:
        steps += [(LAUNCH, rng.randrange(STREAMS), rng.randint(1, 10)) for _ in range(4)]
        event = rng.randrange(EVENTS)
        steps += [(RECORD, rng.randrange(STREAMS), event), (WAIT, rng.randrange(STREAMS), event)]
    return steps[:size]


async def submit(device: ag.Device, steps: Program, body: Callable[[], None] | None = None) -> float:
    streams = [device.stream() for _ in range(STREAMS)]
    events = [device.event() for _ in range(EVENTS)]
    for what, stream, value in steps:
        if what == LAUNCH:
            streams[stream].launch(body, duration=value)
        elif what == RECORD:
            streams[stream].record(events[value])
        else:
            streams[stream].wait(events[value])
    await device.synchronize()
    return device.now


def on_device(steps: Program, body: Callable[[], None] | None = None) -> float:
    return asyncio.run(submit(ag.Device(), steps, body))


def on_simpy(steps: Program, body: Callable[[], None] | None = None) -> float:
    env = simpy.Environment()

    def serve(store: simpy.Store) -> Iterator[simpy.Event]:
        while True:
            what, value = yield store.get()
            if what == LAUNCH:
                yield env.timeout(value)
                if body is not None:
                    body()
            elif what == RECORD:
                value.succeed()
            else:
                yield value

    stores = [simpy.Store(env) for _ in range(STREAMS)]
    for store in stores:
        env.process(serve(store))
    latest = {}
    for what, stream, value in steps:
        if what == RECORD:
            latest[value] = env.event()
        stores[stream].put((what, value if what == LAUNCH else latest[value]))
    env.run()
    return env.now


def in_batches(steps: Program, batches: int) -> None:
    device = ag.Device()
    with asyncio.Runner() as runner:
        for _ in range(batches):
            runner.run(submit(device, steps))


def bytes_kept(steps: Program) -> float:
    """What a live device still holds once it has finished `steps`."""
    device = ag.Device()
    tracemalloc.start()
    asyncio.run(submit(device, steps))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept


def small_runs(device: Callable[[], ag.Device | None]) -> float:
    """Runs of a ten-node graph that never touches the session's device."""

    async def add_one(value: int) -> int:
        return value + 1

    g = ag.GraphBuilder("chain")
    value = g.const(0)
    for _ in range(10):
        value = g.call(add_one, value)

    async def main() -> float:
        async with ag.Session(device=device()) as session:
            executor = await session.load(g.build({"value": value}))
            start = time.perf_counter()
            for _ in range(500):
                await executor.run()
            return time.perf_counter() - start

    return asyncio.run(main())


def against_simpy(steps: Program, body: Callable[[], None] | None, rounds: int) -> float:
    ends: set[float] = set()
    engines = {
        "simpy": timed(lambda: ends.add(on_simpy(steps, body)), time.process_time),
        "device": timed(lambda: ends.add(on_device(steps, body)), time.process_time),
    }
    samples = interleave(engines, rounds)
    assert len(ends) == 1, "the two simulators must agree on the end time"
    return ratio(samples, "simpy", "device")


def crowd_growth(check: bool) -> Iterator[Figure]:
    for crowd in CROWDS:
        job = partial(run_crowd, crowd, check=check)
        what = f"5,000 / 500, {crowd.__name__.replace('_', ' ')}"
        jobs = partial(job, 500), partial(job, 5000)
        yield from growth(what, *jobs)
        yield growth_without_collector(what, *jobs)


def figures() -> Iterator[Figure]:
    yield from crowd_growth(check=False)

    steps = program(100_000)
    gain = against_simpy(steps, None, 7)
    yield Figure("faster than SimPy with a Store per stream", gain, at_least=5)
    gain = against_simpy(steps, int, 7)
    yield Figure("the same, with each launch calling a function", gain, at_least=10)

    batch = steps[:10_000]
    small, large = (partial(in_batches, batch, count) for count in (10, 100))
    yield cpu_growth("a million operations over 100,000, synchronising every 10,000", small, large)
    small, large = (partial(on_device, each) for each in (steps, steps * 10))
    yield cpu_growth("the same, with all of them queued at once", small, large)
    yield Figure(
        "memory kept for each finished operation", bytes_kept(steps) / len(steps), "bytes", at_most=1
    )

    samples = interleave(
        {"with": lambda: small_runs(ag.Device), "without": lambda: small_runs(lambda: None)}, 15
    )
    yield Figure(
        "a ten-node host run, on a session with a device over one without", ratio(samples, "with", "without")
    )
