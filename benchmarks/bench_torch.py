"""What `check_torch` adds to an operator, and whether a long run's memory stays flat."""

import gc
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial

import torch

import asyncgert as ag
from benchmarks.harness import Figure, interleave, ratio

OPERATORS = 1000
STEPS = 10_000
WARM_STEPS = 2000  # by which the trace has reached its bound


def add_many(device: str, sizes: int) -> float:
    """With many sizes in turn, no result can take over the buffer of a recent one."""
    inputs = [torch.ones(8 + size, device=device) for size in range(sizes)] * (OPERATORS // sizes)
    start = time.perf_counter()
    for x in inputs:
        torch.add(x, x)
    return time.perf_counter() - start


def plain_adds(sizes: int) -> float:
    return statistics.mean(add_many("cpu", sizes) for _ in range(20))


def checked_adds(sizes: int) -> float:
    seconds = []
    report = ag.check_torch(lambda: seconds.append(add_many("cuda", sizes)))
    assert not report.findings and not report.unchecked
    return seconds[0]


def live_blocks_of_a_long_run() -> dict[int, int]:
    """Upload on a side stream, compute and differentiate, and never synchronise."""
    live = {}

    def program() -> None:
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        weight = torch.ones(8, device="cuda", requires_grad=True)
        source = torch.ones(8, pin_memory=True)
        for step in range(1, STEPS + 1):
            with torch.cuda.stream(side):
                batch = source.cuda(non_blocking=True)
            main.wait_event(side.record_event())
            batch.record_stream(main)
            weight.dot(batch).backward()
            if step in (WARM_STEPS, STEPS):
                torch.cuda.synchronize()
                gc.collect()
                live[step] = sys.getallocatedblocks() - before

    gc.collect()
    before = sys.getallocatedblocks()
    report = ag.check_torch(program)
    assert not report.findings and not report.unchecked
    return live


def figures() -> Iterator[Figure]:
    for what, sizes in ("one size", 1), ("20 sizes in turn", 20):
        samples = interleave(
            {"plain": partial(plain_adds, sizes), "checked": partial(checked_adds, sizes)}, 7
        )
        added = ratio(samples, "checked", "plain") - 1
        yield Figure(f"check_torch: time added to torch.add, in plain calls; {what}", added, at_most=100)
    live = live_blocks_of_a_long_run()
    what = f"check_torch: live Python memory blocks after {STEPS:,} steps, over {WARM_STEPS:,}"
    yield Figure(what, live[STEPS] / live[WARM_STEPS], at_most=1.1)
