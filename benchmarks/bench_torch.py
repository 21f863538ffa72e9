"""What `check_torch` adds to an operator, and whether a long run's memory stays flat."""

import gc
import statistics
import sys
import time
from collections.abc import Iterator

import torch

import asyncgert as ag
from benchmarks.harness import Figure, interleave

OPERATORS = 2000
STEPS = 10_000
WARM_STEPS = 2000  # by which the trace, and the record of stream switches, have reached their bounds


def add_many(device: str) -> float:
    x = torch.ones(8, device=device)
    start = time.perf_counter()
    for _ in range(OPERATORS):
        torch.add(x, x)
    return time.perf_counter() - start


def checked_adds() -> float:
    seconds = []
    report = ag.check_torch(lambda: seconds.append(add_many("cuda")))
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
    samples = interleave(
        {"plain": lambda: min(add_many("cpu") for _ in range(3)), "checked": checked_adds}, 9
    )
    pairs = list(zip(samples["checked"], samples["plain"], strict=True))
    added = statistics.median((checked - plain) / plain for checked, plain in pairs)
    yield Figure("check_torch: time added to an operator, in plain torch.add calls", added, at_most=100)
    yield Figure("check_torch: one checked torch.add", min(samples["checked"]) / OPERATORS * 1e6, "us")
    live = live_blocks_of_a_long_run()
    what = f"check_torch: live Python memory blocks after {STEPS:,} steps, over {WARM_STEPS:,}"
    yield Figure(what, live[STEPS] / live[WARM_STEPS], at_most=1.1)
