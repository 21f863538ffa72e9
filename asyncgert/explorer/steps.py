"""A run as the exhaustive search sees it: a list of steps, each with what it touched."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate

Access = tuple[Hashable, int, int, bool]  # what, from which byte to which, and whether it is written
HOST_PROCESS = 0


def process_of(actor: int) -> int:
    """Each stream is a process. All of the host's tasks, threads and callbacks are one more."""
    return min(actor, HOST_PROCESS)


class Footprint:
    """Two footprints conflict if one writes what the other touches. Only then can their order matter."""

    __slots__ = ("_sorted", "accesses", "is_everything")

    def __init__(self) -> None:
        self.accesses: set[Access] = set()
        self.is_everything = False
        # By what and whether it is written: the starts in order, and the furthest end up to each.
        self._sorted: dict[tuple[Hashable, bool], tuple[list[int], list[int]]] = {}

    def add(self, what: Hashable, writes: bool, start: int = 0, end: int = 1) -> None:
        self.accesses.add((what, start, end, writes))
        self._sorted.clear()

    def include(self, other: Footprint) -> None:
        self.accesses |= other.accesses
        self.is_everything |= other.is_everything
        self._sorted.clear()

    def conflicts(self, other: Footprint) -> bool:
        """The cost goes by the size of `other`, so one large footprint can be held against many."""
        if self.is_everything or other.is_everything:
            return True
        if not self._sorted:
            self._sort()
        return any(
            self._overlaps(what, True, start, end) or (writes and self._overlaps(what, False, start, end))
            for what, start, end, writes in other.accesses
        )

    def _sort(self) -> None:
        groups = defaultdict(list)
        for what, start, end, writes in self.accesses:
            groups[what, writes].append((start, end))
        for key, ranges in groups.items():
            starts, ends = zip(*sorted(ranges), strict=True)
            self._sorted[key] = list(starts), list(accumulate(ends, max))

    def _overlaps(self, what: Hashable, writes: bool, start: int, end: int) -> bool:
        starts, furthest = self._sorted.get((what, writes), ((), ()))
        count = bisect_left(starts, end)
        return count > 0 and furthest[count - 1] > start


@dataclass(eq=False, slots=True)
class Step:
    """One turn of an actor. Steps are known by their positions in the run."""

    actor: int
    causes: list[int]  # earlier steps without which it could not have been taken
    footprint: Footprint = field(default_factory=Footprint)
