"""A line of waiters, sorted by their `order`, which anyone may leave at any time."""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush
from typing import Any

Order = tuple[int, float, int]  # (0 under held keys and else 1, -priority, arrival)


class Line:
    """Most waiters come in order, and join a queue. The others go in a heap, at a logarithmic cost.

    Who leaves stays in either until it reaches the front.
    """

    __slots__ = ("_entries", "_heap", "_queue", "first")

    def __init__(self) -> None:
        self.first: Any = None  # a waiter, or None
        self._entries: dict[Any, tuple[Order, Any]] = {}
        self._queue: deque[tuple[Order, Any]] = deque()
        self._heap: list[tuple[Order, Any]] = []

    def add(self, waiter: Any) -> None:
        self._entries[waiter] = entry = waiter.order, waiter
        if not self._queue or self._queue[-1][0] < entry[0]:
            self._queue.append(entry)
        else:
            heappush(self._heap, entry)
        if not self.has_one_before(waiter):
            self.first = waiter

    def remove(self, waiter: Any) -> None:
        del self._entries[waiter]
        # Those who gave up must not pile up behind the first.
        if len(self._queue) + len(self._heap) > 2 * len(self._entries) + 1:
            self._queue, self._heap = deque(sorted(self._entries.values())), []
        if waiter is self.first:
            self._find_first()

    def has_one_before(self, waiter: Any) -> bool:
        return self.first is not None and bool(self.first.order < waiter.order)

    def _find_first(self) -> None:
        queue, heap = self._queue, self._heap
        while queue and self._entries.get(queue[0][1]) is not queue[0]:
            queue.popleft()
        while heap and self._entries.get(heap[0][1]) is not heap[0]:
            heappop(heap)
        if heap and not (queue and queue[0][0] < heap[0][0]):
            self.first = heap[0][1]
        else:
            self.first = queue[0][1] if queue else None
