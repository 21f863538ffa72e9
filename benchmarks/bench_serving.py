"""Batches, rates, overload, flows and `each`, beside plain asyncio written by hand."""

import asyncio
import gc
import math
import statistics
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import suppress

import psutil
import uvloop

import asyncgert as ag
from benchmarks import minilm_load
from benchmarks.bench_scheduler import open_session
from benchmarks.harness import Figure, interleave, ratio, timed
from benchmarks.shapes import suspends_once

RATE, BURST = 500, 5
HOLDERS, SERVICE_TIME, MAX_WAITING, OVERLOAD_SECONDS = 4, 0.02, 20, 4
ITEMS, BUFFER = 10_000, 16
EACH_LIMIT = 64


def one_call(kernel, **options) -> ag.ExecuteGraph:
    g = ag.GraphBuilder()
    return g.build({"out": g.call(kernel, g.feed("x"), **options)})


# Rates


class Bucket:
    def __init__(self) -> None:
        self.lock, self.level, self.level_at = asyncio.Lock(), BURST, -math.inf

    async def take(self) -> None:
        async with self.lock:
            while True:
                now = asyncio.get_running_loop().time()
                self.level, self.level_at = min(BURST, self.level + (now - self.level_at) * RATE), now
                if self.level >= 1:
                    break
                await asyncio.sleep((1 - self.level) / RATE)
            self.level -= 1


def bucket_needed(readings: list[tuple[float, int, int, float]]) -> float:
    """The least burst that allows them. Each is a time, a count before and after some calls, and a time."""
    lowest, needed = math.inf, 0.0
    for earlier, count_before, count_after, later in readings:
        lowest = min(lowest, count_before - RATE * earlier)
        needed = max(needed, count_after - RATE * later - lowest)
    return round(needed, 6)


async def delivered(call, calls: int = 500, clients: int = 50) -> float:
    """Calls a second, beyond the burst."""

    async def client():
        for _ in range(calls // clients):
            await call()

    await asyncio.sleep(0.05)  # in which a bucket could overfill
    start = time.perf_counter()
    await asyncio.gather(*[client() for _ in range(clients)])
    return (calls - BURST) / (time.perf_counter() - start)


def rates(loop_name: str, loop_factory) -> Iterator[Figure]:
    limits, grants, starts, bucket = {"api": ag.Limit(rate=RATE, burst=BURST)}, [], [], Bucket()
    with asyncio.Runner(loop_factory=loop_factory) as runner, open_session(runner, limits=limits) as session:
        clock = runner.get_loop().time

        def count_grants():
            earlier, count = clock(), session.stats().keys["api"].granted
            grants.append((earlier, count, count, clock()))

        async def kernel(_):
            now = clock()
            starts.append((now, len(starts), len(starts) + 1, now))
            count_grants()

        async def ours():
            count_grants()
            await executor.run({"x": None})

        executor = runner.run(session.load(one_call(kernel, keys=["api"])))
        engines = {
            "ours": lambda: runner.run(delivered(ours)),
            "asyncio": lambda: runner.run(delivered(bucket.take)),
        }
        samples = interleave(engines, 1)
    assert grants[-1][1] == len(starts)
    what, bounds = f"500 a second, {loop_name}", {"at_least": 0.98 * RATE, "at_most": 1.02 * RATE}
    yield Figure(f"{what}: delivered", samples["ours"][0], "/s", **bounds)
    yield Figure(f"{what}: delivered by a bucket in asyncio", samples["asyncio"][0], "/s")
    yield Figure(f"{what}: the bucket that its grants needed", bucket_needed(grants), "", at_most=BURST)
    yield Figure(f"{what}: the same by its kernels' starts", bucket_needed(starts), "")


# Overload


async def upstream(payload):
    await asyncio.sleep(SERVICE_TIME)


def semaphore_service(max_waiting: float):
    slots, admitted = asyncio.Semaphore(HOLDERS), 0

    async def serve(feeds):
        nonlocal admitted
        if admitted >= HOLDERS + max_waiting:
            raise ag.OverloadedError("the queue is full", "upstream")
        admitted += 1
        try:
            async with slots:
                await upstream(feeds)
        finally:
            admitted -= 1

    return serve


async def flood(serve) -> tuple[float, int, float]:
    """Offer ten times the capacity, whatever the answers.

    Returns the admitted requests' 99th percentile of latency, the objects gained after the first second, and
    the share of the capacity that was served.
    """
    capacity, latencies, blocks = HOLDERS / SERVICE_TIME, array("d"), array("q")
    offered, tasks = round(10 * capacity), set()

    async def request(due):
        with suppress(ag.OverloadedError):
            await serve({"x": bytes(10_000)})
            latencies.append(time.perf_counter() - due)

    gc.collect()
    start = time.perf_counter()
    for number in range(offered * OVERLOAD_SECONDS):
        due = start + number / offered
        if (early := due - time.perf_counter()) > 0:
            await asyncio.sleep(early)
        tasks.add(task := asyncio.create_task(request(due)))
        task.add_done_callback(tasks.discard)
        if number % (offered // 10) == 0:
            blocks.append(sys.getallocatedblocks())
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    gained = statistics.median_low(blocks[-10:]) - statistics.median_low(blocks[:10])
    return statistics.quantiles(latencies, n=100)[-1], gained, len(latencies) / capacity / OVERLOAD_SECONDS


def overload() -> Iterator[Figure]:
    full_queue = SERVICE_TIME * (MAX_WAITING / HOLDERS + 1)
    limits = {"upstream": ag.Limit(HOLDERS, max_waiting=MAX_WAITING)}
    with asyncio.Runner() as runner, open_session(runner, limits=limits) as session:
        for name, serve, slowest, most in [
            ("ours", runner.run(session.load(one_call(upstream, keys=["upstream"]))).run, 1.25, 1000),
            ("a Semaphore and a count", semaphore_service(MAX_WAITING), None, None),
            ("a Semaphore alone", semaphore_service(math.inf), None, None),
        ]:
            latency, gained, served = runner.run(flood(serve))
            what = f"10x overload, {name}"
            yield Figure(f"{what}: p99 over a full queue's time", latency / full_queue, at_most=slowest)
            yield Figure(f"{what}: memory gained", gained, "objects", at_most=most)
            yield Figure(f"{what}: share of the capacity served", served, "")


# Flows


async def eager_items():
    for item in range(ITEMS):
        yield item


async def suspending_items():
    for item in range(ITEMS):
        await asyncio.sleep(0)
        yield item


async def add_up(items) -> int:
    total = 0
    async for item in items:
        total += item
    return total


async def through_a_queue(generator) -> int:
    queue, total = asyncio.Queue(BUFFER), 0

    async def produce():
        async for item in generator():
            await queue.put(item)
        await queue.put(None)

    producer = asyncio.create_task(produce())
    while (item := await queue.get()) is not None:
        total += item
    await producer
    return total


async def through_a_reader(executor: ag.Executor) -> int:
    return (await executor.run())["total"]


async def through_stream(executor: ag.Executor) -> int:
    total = 0
    async with executor.stream() as outputs:
        async for _, item in outputs:
            total += item
    return total


def cpu_engine(runner: asyncio.Runner, answer: int, work, *args):
    def check():
        assert runner.run(work(*args)) == answer

    return timed(check, time.process_time)


def flows() -> Iterator[Figure]:
    with asyncio.Runner() as runner, open_session(runner) as session:
        for kind, generator in ("never suspends", eager_items), ("suspends", suspending_items):
            g, h = ag.GraphBuilder(), ag.GraphBuilder()
            read = g.build({"total": g.call(add_up, g.produce(generator, buffer=BUFFER))})
            streamed = h.build({"item": h.produce(generator, buffer=BUFFER)})
            jobs = {
                "a reader": (through_a_reader, runner.run(session.load(read))),
                "stream": (through_stream, runner.run(session.load(streamed))),
                "queue": (through_a_queue, generator),
            }
            engines = {name: cpu_engine(runner, sum(range(ITEMS)), *job) for name, job in jobs.items()}
            samples = interleave(engines, 7)
            for name in "a reader", "stream":
                what = f"a flow that {kind}, to {name}: CPU of a Queue's item"
                yield Figure(what, ratio(samples, name, "queue"), at_most=1.5)


# Many items


async def source(count: int):
    for number in range(count):
        yield {"x": number}


async def with_each(executor: ag.Executor, count: int, on_item=None) -> int:
    total = 0
    async with executor.each(source(count), EACH_LIMIT) as results:
        async for feeds, outputs in results:
            total += outputs["out"]
            if on_item is not None:
                on_item(feeds["x"])
    return total


async def with_tasks(count: int) -> int:
    total, places = 0, asyncio.Semaphore(EACH_LIMIT)

    async def run(feeds):
        nonlocal total
        result = await suspends_once(feeds["x"])
        total += result
        places.release()

    async with asyncio.TaskGroup() as group:
        async for feeds in source(count):
            await places.acquire()
            group.create_task(run(feeds))
    return total


def many_items(few: int = 5000, many: int = 1_000_000) -> Iterator[Figure]:
    with asyncio.Runner() as runner, open_session(runner) as session:
        executor, answer = runner.run(session.load(one_call(suspends_once))), sum(range(few + 1))
        engines = {
            "each": cpu_engine(runner, answer, with_each, executor, few),
            "tasks": cpu_engine(runner, answer, with_tasks, few),
        }
        samples = interleave(engines, 5)
        yield Figure("each: CPU for an item", 1e6 * statistics.median(samples["each"]) / few, "us")
        yield Figure("each: CPU of a task for each item, with a Semaphore", ratio(samples, "each", "tasks"))

        blocks, resident, process = array("q"), array("q"), psutil.Process()

        def measure(number):
            if number % 499 == 0:  # a prime, so that it meets every phase of the runs that come and go
                blocks.append(sys.getallocatedblocks())
                resident.append(process.memory_info().rss)

        assert runner.run(with_each(executor, many, measure)) == sum(range(many + 1))
    tenth = len(blocks) // 10
    objects, size = (max(each[-tenth:]) - max(each[:tenth]) for each in (blocks, resident))
    yield Figure("each over a million items: memory gained", objects, "objects", at_most=1000)
    yield Figure("each over a million items: resident memory gained", size / 2**20, "MiB", at_most=1)


def figures() -> Iterator[Figure]:
    yield from rates("stock loop", asyncio.new_event_loop)
    yield from rates("uvloop", uvloop.new_event_loop)
    yield from overload()
    yield from flows()
    yield from many_items()
    yield from minilm_load.figures()
