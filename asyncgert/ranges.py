"""Sets of bytes, or of moments, as ranges. A range is `(start, stop)`, and does not include its stop."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ranges = Sequence[tuple[int, int]]  # sorted; none is empty, and none overlaps another
Number = TypeVar("Number", int, float)
Value = TypeVar("Value")


def merged(ranges: Iterable[tuple[Number, Number]]) -> list[tuple[Number, Number]]:
    """What `ranges` cover, sorted, with those that touch or overlap joined."""
    joined: list[tuple[Number, Number]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        else:
            joined.append((start, stop))
    return joined


def merged_runs(starts: NDArray[Any], length: int) -> Ranges:
    """`merged` at NumPy's speed, for a view's many ranges of one length. `starts` may have any shape."""
    if not starts.size:
        return []
    starts = np.sort(starts, axis=None)
    gaps = np.flatnonzero(starts[1:] > starts[:-1] + length)
    firsts, lasts = starts[np.append(0, gaps + 1)], starts[np.append(gaps, -1)]
    return list(zip(firsts.tolist(), (lasts + length).tolist(), strict=True))


class RangeMap(list[tuple[int, int, Value]]):
    """A value for each of some ranges, as a sorted list of `(start, stop, value)` that do not overlap.

    After `assign([(0, 8)], "a")` and `assign([(2, 4)], "b")` it is `[(0, 2, "a"), (2, 4, "b"), (4, 8, "a")]`.
    """

    __slots__ = ()

    def overlapping(self, start: int, stop: int) -> list[tuple[int, int, Value]]:
        """The entries that overlap `start:stop`, uncut."""
        first, end = self._window(start, stop, 0)
        return self[first:end]

    def assign(self, ranges: Ranges, value: Value | None) -> None:
        """Give `ranges` this value. With None, remove them."""
        if not ranges:
            return
        start, stop = ranges[0]
        if len(ranges) == 1 and (not self or (start <= self[0][0] and self[-1][1] <= stop)):
            self[:] = () if value is None else ((start, stop, value),)
            return
        # A strided view has many ranges, so the list is spliced only once: `rebuilt` replaces `begin:done`.
        rebuilt: list[tuple[int, int, Value]] = []
        begin = done = self._window(start, stop, 0)[0]
        for start, stop in ranges:
            first, end = self._window(start, stop, done)
            rebuilt += self[done:first]
            done = end
            if first < end:
                low, _, old = self[first]
                if low < start:
                    rebuilt.append((low, start, old))
                _, high, old = self[end - 1]
                if high > stop:  # what sticks out stays in the list, where the next range may cut it again
                    done -= 1
                    self[done] = stop, high, old
            if value is not None:
                rebuilt.append((start, stop, value))
        self[begin:done] = rebuilt

    def _window(self, start: int, stop: int, low: int) -> tuple[int, int]:
        """The slice of the entries, from index `low` on, that overlap `start:stop`."""
        first = bisect_left(self, (start,), low)
        if first > low and self[first - 1][1] > start:
            first -= 1
        return first, bisect_left(self, (stop,), first)
