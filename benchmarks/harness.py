"""Paired measurement and reporting, shared by every suite."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

Samples = dict[str, list[float]]


def timed(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> Callable[[], float]:
    """Turn `work` into an engine: a function that does it once and returns the seconds taken."""

    def engine() -> float:
        start = clock()
        work()
        return clock() - start

    return engine


def interleave(engines: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Sample each engine once a round, so that the machine's drift hits all of them alike."""
    samples: Samples = {name: [] for name in engines}
    for engine in engines.values():
        engine()
    names = list(engines)
    for _ in range(rounds):
        gc.collect()
        for name in names:
            samples[name].append(engines[name]())
        names.reverse()
    return samples


def ratio(samples: Samples, numerator: str, denominator: str) -> float:
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(samples[numerator], samples[denominator], strict=True))


@dataclass(frozen=True)
class Figure:
    """One line of the report. A suite is a module whose `figures()` yields these."""

    what: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self) -> str:
        bounds = [(">=", self.at_least), ("<=", self.at_most)]
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        verdict = f"{target:8} {'met' if self.met else 'MISSED'}" if target else ""
        return f"{self.what:72} {self.value:10.2f} {self.unit:6} {verdict}".rstrip()


@contextmanager
def traced_memory() -> Iterator[Callable[[], tuple[int, int]]]:
    """Yield a function that gives the bytes allocated in the block: those still alive, and the peak."""
    gc.collect()
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()


Job = Callable[[], object]


def cpu_growth(what: str, small: Job, large: Job, rounds: int = 5, at_most: float | None = 12) -> Figure:
    """Compare a job with one ten times its size, which runs between two batches of five small ones."""

    def seconds(job: Job, times: int) -> float:
        gc.collect()
        return timed(lambda: [job() for _ in range(times)], time.process_time)()

    small()
    before, ratios = seconds(small, 5), []
    for _ in range(rounds):
        took, after = seconds(large, 1), seconds(small, 5)
        ratios.append(10 * took / (before + after))
        before = after
    return Figure(f"{what}: CPU", statistics.median(ratios), at_most=at_most)


def growth_without_collector(what: str, small: Job, large: Job) -> Figure:
    """For work that is all alive at once, which each full pass of the cycle collector walks."""
    gc.disable()
    try:
        return cpu_growth(f"{what}, cycle collector off", small, large)
    finally:
        gc.enable()


def growth(what: str, small: Job, large: Job, rounds: int = 5) -> Iterator[Figure]:
    """Of CPU time, and of the peak of memory."""
    yield cpu_growth(what, small, large, rounds)
    peaks = []
    for job in small, large:
        with traced_memory() as memory:
            job()
            peaks.append(memory()[1])
    yield Figure(f"{what}: memory", peaks[1] / peaks[0], at_most=12)
