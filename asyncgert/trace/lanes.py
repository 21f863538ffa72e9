"""Placing spans in rows, for both viewers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import TypeVar

from asyncgert.trace.model import Clock, Span, TracedRun

T = TypeVar("T", Span, TracedRun)
_RANKS = {"event loop": 0, "user": 1, "pool": 2, "key waits": 4}  # threads go in the gap


@dataclass(frozen=True, slots=True)
class Track:
    name: str
    clock: Clock
    lanes: list[list[Span]]


def tracks(spans: list[Span]) -> list[Track]:
    """The host's tracks and then the streams, each in order of first use."""
    groups: dict[tuple[Clock, str], list[Span]] = {}
    for span in spans:
        groups.setdefault((span.clock, span.track), []).append(span)
    order = sorted(groups, key=lambda key: _RANKS.get(key[1], 3) if key[0] == "wall" else 5)
    return [Track(name, clock, pack(groups[clock, name])) for clock, name in order]


def pack(items: Iterable[T]) -> list[list[T]]:
    """Put each item, in order of start, in the first lane that is free."""
    lanes: list[list[T]] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []
    for item in items:
        start = nanoseconds(item.start)
        while busy and busy[0][0] <= start:
            heappush(free, heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = heappop(free)
        lanes[lane].append(item)
        heappush(busy, (nanoseconds(item.end), lane))
    return lanes


def nanoseconds(microseconds: float) -> int:
    return round(microseconds * 1000)
