"""Placing spans in rows, for both viewers.

A track is what spans ran on, such as a thread or a stream. Those of its spans that overlap in time cannot
share a row, so a track is drawn as one or more lanes. Each device's tracks make a group.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count

from asyncgert.trace.devices import clock_of, in_order
from asyncgert.trace.model import Clock, Recording, SpanTable, TracedRun

_WAITS = ("key waits", "batch waits", "shared calls", "flow waits")
_RANKS = {"event loop": 0, "user": 1, "pool": 2, **dict(zip(_WAITS, count(4)))}  # threads are 3


@dataclass(frozen=True, slots=True)
class TrackLayout:
    name: str
    device: str  # empty on the host
    lanes: list[list[int]]  # of span ids
    replays: list[list[int]]  # lanes of their own, as they are drawn around or above the others

    @property
    def clock(self) -> Clock:
        return "virtual" if self.device else "wall"


def devices(recording: Recording) -> list[str]:
    """Those that have a span or memory."""
    return in_order(filter(None, [*recording.spans.device, *(each.device for each in recording.memory)]))


def tracks(spans: SpanTable) -> list[TrackLayout]:
    """The host's tracks and then each device's streams, in order of first use."""
    groups: dict[tuple[str, str], list[int]] = {}
    for id, key in enumerate(zip(spans.device, spans.track, strict=True)):
        groups.setdefault(key, []).append(id)
    places = {device: place for place, device in enumerate(in_order(device for device, _ in groups))}

    def lanes(ids: list[int], of_replays: bool) -> list[list[int]]:
        return _pack([id for id in ids if (spans.kind[id] == "replay") is of_replays], spans.start, spans.end)

    order = sorted(groups, key=lambda key: (1, places[key[0]]) if key[0] else (0, _RANKS.get(key[1], 3)))
    return [
        TrackLayout(name, device, lanes(groups[device, name], False), lanes(groups[device, name], True))
        for device, name in order
    ]


def meetings(spans: SpanTable) -> list[list[int]]:
    """For each collective or transfer, the spans of its ranks, by start."""
    found: dict[tuple[str, str], list[int]] = {}
    for id, kind in enumerate(spans.kind):
        if kind == "collective":
            for meeting in dict.fromkeys(spans.details[id].get("meetings", ())):
                found.setdefault((clock_of(spans.device[id]), meeting), []).append(id)
    return [ids for ids in found.values() if len(ids) > 1]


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
