"""Placing spans in rows, for both viewers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import TypeVar

from asyncgert.trace.model import Clock, Span, Timeline, TracedRun

T = TypeVar("T", Span, TracedRun)


@dataclass(frozen=True, slots=True)
class Track:
    name: str
    clock: Clock
    lanes: list[list[Span]]


def tracks(timeline: Timeline) -> list[Track]:
    """The host's tracks and then the streams, each in order of name."""
    groups: dict[tuple[Clock, str], list[Span]] = {}
    for span in timeline.spans:
        groups.setdefault((span.clock, span.track), []).append(span)
    order = sorted(groups, key=lambda key: (key[0] != "wall", key[1] == "key waits", _natural(key[1])))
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


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
