"""Sending many requests at once, and saying how fast they were."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter

import numpy as np

from asyncgert.cli.terminal import progress_bar, say


async def send(request: Callable[[int], Awaitable[object]], count: int, concurrency: int) -> None:
    """Await `request(number)` for each number, and print the throughput and latencies."""
    numbers = iter(range(count))
    latencies: list[float] = []

    async def client() -> None:
        for number in numbers:
            sent = perf_counter()
            await request(number)
            latencies.append(perf_counter() - sent)
            show_done(len(latencies))

    with progress_bar("requests", count) as show_done:
        start = perf_counter()
        try:
            async with asyncio.TaskGroup() as clients:
                for _ in range(min(concurrency, count)):
                    clients.create_task(client())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        elapsed = perf_counter() - start

    p50, p90, p99, worst = np.percentile(latencies, [50, 90, 99, 100]) * 1000
    say(f"requests    {count} in {elapsed:.3f} s, {min(concurrency, count)} at a time")
    say(f"throughput  {count / elapsed:.1f} a second")
    say(f"latency     p50 {p50:.2f} ms, p90 {p90:.2f} ms, p99 {p99:.2f} ms, max {worst:.2f} ms")
