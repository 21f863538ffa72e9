"""A run as the exhaustive search sees it: a list of turns, each with what it touched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from asyncgert.ranges import RangeMap

Access = tuple[Hashable, int, int, bool]  # what, from which byte to which, and whether it is written
HOST_PROCESS = 0


def process_of(actor: int) -> int:
    """A process is a sequence of turns that the search never takes for independent of each other.

    Each stream is one. All of the host's tasks, threads and callbacks together are one more.
    """
    return min(actor, HOST_PROCESS)


class Footprint:
    """What a turn touched. Two conflict if one writes what the other touches; only then does order matter."""

    def __init__(self) -> None:
        self.accesses: set[Access] = set()
        self.is_everything = False  # it conflicts with every other
        # The same accesses, by what and whether it is written. It is filled when it is first needed.
        self._index: defaultdict[tuple[Hashable, bool], RangeMap[bool]] = defaultdict(RangeMap)

    def add(self, what: Hashable, writes: bool, start: int = 0, end: int = 1) -> None:
        self.accesses.add((what, start, end, writes))
        self._index.clear()

    def include(self, other: Footprint) -> None:
        self.accesses |= other.accesses
        self.is_everything |= other.is_everything
        self._index.clear()

    def conflicts(self, other: Footprint) -> bool:
        """The cost goes by the size of `other`, so one large footprint can be held against many."""
        if self.is_everything or other.is_everything:
            return True
        index = self._index
        if not index:
            for what, start, end, writes in self.accesses:
                index[what, writes].assign([(start, end)], True)
        return any(
            index[what, True].overlapping(start, end)
            or (writes and index[what, False].overlapping(start, end))
            for what, start, end, writes in other.accesses
        )


@dataclass(eq=False, slots=True)
class Turn:
    """What one actor did between two choices of who goes next. It is known by its position in the run."""

    actor: int
    causes: list[int]  # earlier turns without which it could not have been taken
    footprint: Footprint = field(default_factory=Footprint)
