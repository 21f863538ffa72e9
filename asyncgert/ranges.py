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
# A value for each of some ranges, as a sorted list of `(start, stop, value)` that do not overlap. After
# assigning "a" to `[(0, 8)]` and "b" to `[(2, 4)]` it is `[(0, 2, "a"), (2, 4, "b"), (4, 8, "a")]`.
Entries = list[tuple[int, int, Value]]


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


def overlapping(entries: Entries[Value], start: int, stop: int) -> Entries[Value]:
    """The entries that overlap `start:stop`, uncut."""
    first, end = _window(entries, start, stop, 0)
    return entries[first:end]


def assign(entries: Entries[Value], ranges: Ranges, value: Value | None) -> None:
    """Give `ranges` this value. With None, remove them."""
    if not ranges:
        return
    start, stop = ranges[0]
    if len(ranges) == 1 and (not entries or (start <= entries[0][0] and entries[-1][1] <= stop)):
        if value is None:
            del entries[:]
        elif not entries:
            entries.append((start, stop, value))
        elif len(entries) == 1:
            entries[0] = start, stop, value
        else:
            entries[:] = ((start, stop, value),)
        return
    # A strided view has many ranges, so the list is spliced only once: `rebuilt` replaces `begin:done`.
    rebuilt: Entries[Value] = []
    begin = done = _window(entries, start, stop, 0)[0]
    for start, stop in ranges:
        first, end = _window(entries, start, stop, done)
        rebuilt += entries[done:first]
        done = end
        if first < end:
            low, _, old = entries[first]
            if low < start:
                rebuilt.append((low, start, old))
            _, high, old = entries[end - 1]
            if high > stop:  # what sticks out stays in the list, where the next range may cut it again
                done -= 1
                entries[done] = stop, high, old
        if value is not None:
            rebuilt.append((start, stop, value))
    entries[begin:done] = rebuilt


def _window(entries: Entries[Value], start: int, stop: int, low: int) -> tuple[int, int]:
    """The slice of the entries, from index `low` on, that overlap `start:stop`."""
    first = bisect_left(entries, (start,), low)
    if first > low and entries[first - 1][1] > start:
        first -= 1
    return first, bisect_left(entries, (stop,), first)


class RangeMap(list[tuple[int, int, Value]]):
    """`Entries` with those two as its methods."""

    __slots__ = ()

    overlapping = overlapping
    assign = assign
