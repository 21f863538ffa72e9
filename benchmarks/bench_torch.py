"""What `check_torch` adds to a training step and to an operator, and whether its memory stays flat."""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import asyncgert as ag
from benchmarks.harness import Figure, interleave, ratio

OPERATORS = 1000
STEPS = 10_000
WARM_STEPS = 2000  # by which the trace has reached its bound
TRAINING_STEPS = 10


class EmptyFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class EmptyOperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # as in the check's own mode. Otherwise torch puts a slow wrapper around each operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def train(device: str) -> float:
    """The CPU time of some steps after the first. The model is so small that its arithmetic hides nothing."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    batch, target = torch.randn(2, 4, 16, 32, device=device)

    def step() -> None:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), target)
        loss.backward()
        optimizer.step()

    step()
    start = time.thread_time()
    for _ in range(TRAINING_STEPS):
        step()
    return time.thread_time() - start


def train_in_empty_modes() -> float:
    """The least that a check which sees each function and each operator could take."""
    with EmptyFunctionMode(), EmptyOperatorMode():
        return train("cpu")


def checked(program: Callable[[str], float]) -> float:
    seconds = []
    report = ag.check_torch(lambda: seconds.append(program("cuda")))
    assert not report.findings and not report.unchecked
    return seconds[0]


def add_many(device: str, sizes: int) -> float:
    """With many sizes in turn, no result can take over the buffer of a recent one."""
    inputs = [torch.ones(8 + size, device=device) for size in range(sizes)] * (OPERATORS // sizes)
    start = time.perf_counter()
    for x in inputs:
        torch.add(x, x)
    return time.perf_counter() - start


def plain_adds(sizes: int) -> float:
    return statistics.mean(add_many("cpu", sizes) for _ in range(20))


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
    torch.set_num_threads(1)
    samples = interleave({"empty": train_in_empty_modes, "checked": partial(checked, train)}, 9)
    what = "check_torch: a small transformer's training step, over two empty modes"
    yield Figure(what, ratio(samples, "checked", "empty"), at_most=3)
    for what, sizes in ("one size", 1), ("20 sizes in turn", 20):
        checked_adds = partial(checked, partial(add_many, sizes=sizes))
        samples = interleave({"plain": partial(plain_adds, sizes), "checked": checked_adds}, 7)
        added = ratio(samples, "checked", "plain") - 1
        yield Figure(f"check_torch: time added to torch.add, in plain calls; {what}", added, at_most=100)
    live = live_blocks_of_a_long_run()
    what = f"check_torch: live Python memory blocks after {STEPS:,} steps, over {WARM_STEPS:,}"
    yield Figure(what, live[STEPS] / live[WARM_STEPS], at_most=1.1)
