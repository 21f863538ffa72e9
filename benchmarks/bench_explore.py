"""What a schedule costs, and how many each strategy needs to find a planted bug."""

import asyncio
import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

import asyncgert as ag
from benchmarks.harness import Figure, growth, interleave, ratio, timed

SEEDS, MOST_SCHEDULES = 15, 2000


async def twenty_operations(device):
    """Four rounds of: produce, record, wait, consume, and the wait that frees the buffer again."""
    a, b, ready = device.stream("a"), device.stream("b"), device.event()
    x, y = device.alloc(8, stream=a), device.alloc(8, stream=b)
    for value in range(4):
        a.launch(lambda out, value=value: out.fill(value), writes=[x])
        a.record(ready)
        b.wait(ready)
        b.launch(np.negative, reads=[x], writes=[y])
        a.wait_stream(b)
    await device.synchronize()


async def ping_pong(rounds, device):
    """Two streams hand one buffer back and forth."""
    a, b = device.stream(), device.stream()
    x = device.alloc(8, stream=a)
    for _ in range(rounds):
        a.launch(None, writes=[x])
        b.wait_stream(a)
        b.launch(None, reads=[x])
        a.wait_stream(b)
    await device.synchronize()


async def planted(depth, steps, device):
    """It fails only if `depth` orders all hold among the steps of two tasks. Under asyncio they alternate."""
    log = []

    async def task(name):
        for step in range(steps):
            await asyncio.sleep(0)
            log.append((name, step))

    await asyncio.gather(task("a"), task("b"))
    orders = [(("b", 1), ("a", 1)), (("a", 2), ("b", 2)), (("b", steps - 1), ("a", 3))]
    assert not all(log.index(first) < log.index(second) for first, second in orders[:depth])


async def late_producer(steps, device):
    """Depth 1, but far from the default: one task must lag behind all of the other."""
    done = []

    async def task(name, count):
        for _ in range(count):
            await asyncio.sleep(0)
        done.append(name)

    await asyncio.gather(task("producer", 1), task("consumer", steps))
    assert done[0] == "producer"


BUGS = {
    "depth 1": partial(late_producer, 16),
    "depth 2": partial(planted, 2, 10),
    "depth 3": partial(planted, 3, 10),
}


def run_plainly(scenario) -> None:
    async def main():
        async with ag.Device() as device:
            await scenario(device)

    asyncio.run(main())


class _Found(Exception):
    pass


def schedules_needed(scenario, strategy: str, seed: int = 0, most: int = MOST_SCHEDULES) -> float:
    """How many runs it takes until the scenario's assertion fails; infinity if over `most`."""
    runs, has_failed = 0, False

    async def watched(device):
        nonlocal runs, has_failed
        runs += 1
        try:
            await scenario(device)
        except AssertionError:
            has_failed = True

    def stop_if_failed(count):
        if has_failed:
            raise _Found

    try:
        if strategy == "asyncio":
            for count in range(most):
                run_plainly(watched)
                stop_if_failed(count)
        else:
            ag.explore(watched, most, seed, strategy, progress=stop_if_failed)
    except _Found:
        return runs
    return float("inf")


def figures() -> Iterator[Figure]:
    engines = {"asyncio": timed(lambda: [run_plainly(twenty_operations) for _ in range(50)])}
    for strategy in "pct", "random":
        engines[strategy] = timed(partial(ag.explore, twenty_operations, 50, strategy=strategy))
    samples = interleave(engines, 15)
    for strategy in "pct", "random":
        what = f"one {strategy} schedule of 20 operations / one unchecked asyncio.run"
        yield Figure(what, ratio(samples, strategy, "asyncio"), at_most=3)
    yield Figure("one pct schedule of 20 operations", min(samples["pct"]) / 50 * 1e6, "us")

    small, large = (
        partial(ag.explore, partial(ping_pong, rounds), 3, strategy="exhaustive") for rounds in (50, 500)
    )
    yield from growth("an exhaustive search of 50 to 500 rounds between two streams", small, large)

    for name, bug in BUGS.items():
        for strategy in "asyncio", "random", "pct", "exhaustive":
            seeds = range(SEEDS if strategy in ("random", "pct") else 1)
            needed = statistics.median(schedules_needed(bug, strategy, seed) for seed in seeds)
            yield Figure(
                f"schedules to find a bug of {name}: {strategy} (median; inf is over 2,000)", needed, ""
            )
