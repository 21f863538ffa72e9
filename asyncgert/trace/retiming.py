"""The times that ranks would have had, if their collectives had waited for each other.

A rank in a process of its own has its own clock, by which a collective begins as soon as its stream reaches
it. Here the records are played again, each once all that it follows has ended, and a collective once all its
ranks have arrived. Work keeps its duration, and moves only if something that it follows does:

    rank 0:  |f|sum|h|           becomes     |f|.....|sum|h|
    rank 1:  |== g ==|sum|                   |== g ==|sum|

If ranks call collectives in opposite orders, they would wait for ever. The part that arrived first then goes
on alone, so that the rest is still shown.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from operator import attrgetter

from asyncgert.hooks import CollectivePart
from asyncgert.trace.recorder import HOST_WAIT, DeviceRecord


def retime(ranks: Iterable[list[DeviceRecord]], hung: Mapping[str, Sequence[int]], now: float) -> float:
    """Change the records in place, and return where `now` has moved to.

    Their ids, and those of their streams, are unique among all ranks.
    """
    play = _Play(hung)
    for records in ranks:
        play.add(records)
    play.run()
    return play.stop(now)


class _Play:
    def __init__(self, hung: Mapping[str, Sequence[int]]) -> None:
        self._hung = hung
        self._records: dict[int, DeviceRecord] = {}
        self._before: dict[DeviceRecord, DeviceRecord] = {}  # on its stream
        self._host_wait: dict[DeviceRecord, DeviceRecord] = {}  # the host's latest, when it was enqueued
        self._followers: defaultdict[DeviceRecord, list[DeviceRecord]] = defaultdict(list)
        self._lacks: dict[DeviceRecord, int] = {}  # how many of those that it follows have not ended
        self._ready: list[DeviceRecord] = []
        self._ended: set[DeviceRecord] = set()
        self._replay_starts: dict[int, float] = {}  # by stream
        self._seats: Counter[str] = Counter()  # how many parts each meeting has
        self._arrivals: defaultdict[str, list[DeviceRecord]] = defaultdict(list)
        self._durations: dict[DeviceRecord, float] = {}  # of the parts that wait, and will end
        self._waiting: list[tuple[float, int]] = []  # a heap of their arrivals and ids

    def add(self, records: list[DeviceRecord]) -> None:
        """One rank's."""
        self._records.update((record.id, record) for record in records)
        last: dict[int, DeviceRecord] = {}
        host_wait = None
        for record in sorted(records, key=attrgetter("enqueued", "id")):
            if record.stream.id in last:
                self._before[record] = last[record.stream.id]
            if host_wait is not None:
                self._host_wait[record] = host_wait
            last[record.stream.id] = record
            if record.kind == HOST_WAIT:
                host_wait = record
            follows = list(
                filter(None, [self._before.get(record), self._host_wait.get(record), *self._after(record)])
            )
            self._lacks[record] = len(follows)
            for earlier in follows:
                self._followers[earlier].append(record)
            if not follows:
                self._ready.append(record)
            if record.collective is not None:
                self._seats.update(set(_part(record).meetings))

    def run(self) -> None:
        while self._ready or self._waiting:
            if self._ready:
                self._reach(self._ready.pop())
            elif (record := self._records[heappop(self._waiting)[1]]) in self._durations:
                self._begin(record)

    def stop(self, now: float) -> float:
        """Leave what has not ended unfinished, with the time at which it got stuck as its `start`."""
        now = max(now, max(map(_end, self._ended), default=0))
        for record in self._records.values():
            if record not in self._ended:
                record.end, record.outcome = None, "unfinished"
            if not self._lacks[record]:
                continue
            record.start = math.inf
            if (host_wait := self._host_wait.get(record)) and host_wait not in self._ended:
                record.enqueued = now  # its host would not have got this far
            if (part := record.part) is not None:
                record.collective = CollectivePart(part.communicator, part.rank, part.meetings)
        return now

    def _after(self, record: DeviceRecord) -> list[DeviceRecord]:
        return [self._records[id] for id in record.after if id in self._records]

    def _reach(self, record: DeviceRecord) -> None:
        """All that it follows has ended."""
        host_wait, before = self._host_wait.get(record), self._before.get(record)
        if host_wait is not None and _end(host_wait) > record.enqueued:
            record.enqueued, record.enqueued_after = _end(host_wait), host_wait.enqueued_after
        reached = max(record.enqueued, _end(before) if before else 0)
        latest = max(self._after(record), key=_end, default=None)
        free = max(reached, _end(latest) if latest else 0)
        if record.collective is not None:
            self._arrive(record, free)
        elif record.end is None:
            record.start = free
        elif record.kind == HOST_WAIT:  # which passes on what the host goes on after
            if latest is not None and _end(latest) >= reached:
                record.enqueued_after = latest.id
            self._finish(record, free, free)
        elif record.kind == "wait":
            self._finish(record, max(record.start, reached), max(record.end, free))
        elif record.kind == "end_replay":
            self._finish(
                record, self._replay_starts.pop(record.stream.id, record.start), max(record.end, free)
            )
        else:
            delay = max(0, free - record.start)
            self._finish(record, record.start + delay, max(free, record.end + delay))

    def _arrive(self, record: DeviceRecord, time: float) -> None:
        part = _part(record)
        absent = sorted({rank for meeting in part.meetings for rank in self._hung.get(meeting, ())})
        if record.end is not None and not any(meeting in self._hung for meeting in part.meetings):
            self._durations[record] = record.end - (record.start if part.began is None else part.began)
            time = max(time, record.start)
            heappush(self._waiting, (time, record.id))
        record.start = time
        record.collective = CollectivePart(
            part.communicator, part.rank, part.meetings, time, absent=tuple(absent) or part.absent
        )
        for meeting in dict.fromkeys(part.meetings):
            self._arrivals[meeting].append(record)
        for meeting in filter(self._is_met, part.meetings):
            for other in self._arrivals[meeting]:
                if other in self._durations and all(map(self._is_met, _part(other).meetings)):
                    self._begin(other)

    def _is_met(self, meeting: str) -> bool:
        return len(self._arrivals[meeting]) == self._seats[meeting]

    def _begin(self, record: DeviceRecord) -> None:
        part = _part(record)
        others = (other for meeting in part.meetings for other in self._arrivals[meeting])
        last = max(others, key=attrgetter("start"), default=record)  # a part's `start` is its arrival
        record.collective = replace(part, began=last.start, last_rank=_part(last).rank, last_id=last.id)
        self._finish(record, record.start, last.start + self._durations.pop(record))

    def _finish(self, record: DeviceRecord, start: float, end: float) -> None:
        record.start, record.end = start, end
        self._ended.add(record)
        if record.kind == "replay":
            self._replay_starts[record.stream.id] = end
        for follower in self._followers.pop(record, ()):
            self._lacks[follower] -= 1
            if not self._lacks[follower]:
                self._ready.append(follower)


def _part(record: DeviceRecord) -> CollectivePart:
    assert isinstance(record.collective, CollectivePart)
    return record.collective


def _end(record: DeviceRecord) -> float:
    assert record.end is not None
    return record.end
