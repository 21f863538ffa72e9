"""Which bytes of an allocation failed work was to write."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING

from asyncgert.device.layout import Ranges

if TYPE_CHECKING:
    from asyncgert.device.faults import Fault


class Spoilage:
    """Kept as ranges, not as a mask: the fault may be that the machine has no memory for so many bytes."""

    def __init__(self, fault: Fault) -> None:
        self._fault = fault  # the latest
        self._edges: list[int] = []  # ascending: where a spoiled range starts, where it stops, and so on

    def mark(self, ranges: Ranges, fault: Fault | None) -> None:
        """`ranges` were left wrong by `fault`, or with None are good again."""
        self._fault = fault or self._fault
        for start, stop in ranges:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            # An end of the range is an edge unless the bytes beyond it are already in the same state.
            ends = (start, first), (stop, last)
            self._edges[first:last] = [edge for edge, index in ends if index % 2 == (fault is None)]

    def fault_in(self, ranges: Ranges) -> Fault | None:
        for start, stop in ranges:
            first = bisect_right(self._edges, start)
            if first % 2 or first < bisect_left(self._edges, stop):
                return self._fault
        return None
