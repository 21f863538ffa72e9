"""A line of waiters, sorted by their `order`, which anyone may leave at any time."""

from __future__ import annotations

from heapq import heapify, heappop, heappush
from typing import Any

Order = tuple[int, float, int]  # (0 under held keys and else 1, -priority, arrival)


class Line:
    """Joining and leaving take logarithmic time: who leaves stays in the heap until it reaches the top."""

    __slots__ = ("_entries", "_heap", "first")

    def __init__(self) -> None:
        self.first: Any = None  # a waiter, or None
        self._entries: dict[Any, tuple[Order, Any]] = {}
        self._heap: list[tuple[Order, Any]] = []

    def add(self, waiter: Any) -> None:
        self._entries[waiter] = entry = waiter.order, waiter
        heappush(self._heap, entry)
        if self._heap[0] is entry:
            self.first = waiter

    def remove(self, waiter: Any) -> None:
        del self._entries[waiter]
        if len(self._heap) > 2 * len(self._entries):  # or those who gave up would pile up behind the first
            self._heap = list(self._entries.values())
            heapify(self._heap)
        self._find_first()

    def has_one_before(self, waiter: Any) -> bool:
        return self.first is not None and bool(self.first.order < waiter.order)

    def _find_first(self) -> None:
        heap = self._heap
        while heap and self._entries.get(heap[0][1]) is not heap[0]:
            heappop(heap)
        self.first = heap[0][1] if heap else None
