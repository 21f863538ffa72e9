"""Placing spans in rows, for both viewers.

A track is what spans ran on, such as a thread or a stream. Those of its spans that overlap in time cannot
share a row, so a track is drawn as one or more lanes.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush

from asyncgert.trace.model import CLOCKS, Clock, SpanTable, TracedRun

_RANKS = {"event loop": 0, "user": 1, "pool": 2, "key waits": 4}  # threads are 3, and streams 5


@dataclass(frozen=True, slots=True)
class TrackLayout:
    name: str
    clock: Clock
    lanes: list[list[int]]  # of span ids


def tracks(spans: SpanTable) -> list[TrackLayout]:
    """The host's tracks and then the streams, each in order of first use."""
    groups: dict[tuple[Clock, str], list[int]] = {}
    for id, (kind, track) in enumerate(zip(spans.kind, spans.track, strict=True)):
        groups.setdefault((CLOCKS[kind], track), []).append(id)
    order = sorted(groups, key=lambda key: _RANKS.get(key[1], 3) if key[0] == "wall" else 5)
    return [
        TrackLayout(name, clock, _pack(groups[clock, name], spans.start, spans.end)) for clock, name in order
    ]


def run_lanes(runs: list[TracedRun]) -> list[list[int]]:
    """A run is given by its index in `runs`."""
    return _pack(range(len(runs)), [run.start for run in runs], [run.end for run in runs])


def _pack(items: Iterable[int], starts: list[float], ends: list[float]) -> list[list[int]]:
    """Put each item, in order of start, in the first lane that is free."""
    lanes: list[list[int]] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []  # a heap of each lane's end and number
    for item in items:
        start = nanoseconds(starts[item])
        while busy and busy[0][0] <= start:
            heappush(free, heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = heappop(free)
        lanes[lane].append(item)
        heappush(busy, (nanoseconds(ends[item]), lane))
    return lanes


def nanoseconds(microseconds: float) -> int:
    return round(microseconds * 1000)
