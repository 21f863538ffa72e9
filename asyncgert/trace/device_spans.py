"""The spans of the virtual clock.

An operation starts once it has been enqueued and all that it follows has ended. Whichever of those came last
is what its span comes `after`. If that was the enqueueing, it is the operation that the host had waited for.

The record of an event is a marker: it has no span, so a link to it leads on to the work before it:

    stream a:  copy, record(e)
    stream b:  wait(e), matmul        matmul is after the wait, and the wait is blocked by copy

A rank's part in a collective has a span for moving the data, and before that one for any wait for the others:

    rank 0:  |= f =|.. wait ..|= all_reduce =|
    rank 1:  |======= g ======|= all_reduce =|        the wait is blocked by g

A replay has a span around its operations. To links, its two ends are markers, so paths go through the work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from asyncgert.hooks import CollectivePart
from asyncgert.trace.failures import brief_location
from asyncgert.trace.host_spans import HostSpans
from asyncgert.trace.model import SpanTable
from asyncgert.trace.recorder import DEVICE_KINDS, DeviceRecord


class _Wait(NamedTuple):
    """Of a part in a collective, for the other ranks."""

    start: float
    record: DeviceRecord


def add_device_spans(
    records: Iterable[DeviceRecord],
    findings: Iterable[tuple[int, tuple[int, ...], str]],
    host: HostSpans,
    spans: SpanTable,
) -> None:
    """Each finding is a log's number, the ids of its operations, and a text."""
    texts: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    for number, ids, text in findings:
        for id in dict.fromkeys(ids):
            texts[number, id].append(text)
    groups: defaultdict[int, list[DeviceRecord]] = defaultdict(list)
    for record in sorted(records, key=attrgetter("id")):
        groups[record.device.number].append(record)
    orders = {number: _Order(group) for number, group in groups.items()}

    @cache  # so that the spans of one line share a dict
    def describe(source: str, nbytes: int | None) -> dict[str, Any]:
        return {"source": source} if nbytes is None else {"source": source, "bytes": nbytes}

    def start_of(piece: DeviceRecord | _Wait) -> float:
        return piece.start if isinstance(piece, _Wait) else orders[piece.device.number].starts[piece.id]

    pieces = [piece for order in orders.values() for piece in chain(order.replays, order.pieces)]
    for piece in sorted(pieces, key=start_of):
        record = piece.record if isinstance(piece, _Wait) else piece
        start, kind = start_of(piece), _kind(record) if piece is record else "collective-wait"
        number, name, details = record.device.number, record.name, describe(record.source, record.nbytes)
        order, names = orders[number], record.device.names(record.stream.peer)
        outcome = record.outcome  # read before `end`, as another thread may be setting `end` and then this
        end, own_id, span_ids = max(start, _end(record)), record.id, order.span_ids
        if (replayed := record.replayed) is not None:
            details = {
                **details,
                "inside": f"replay {replayed.graph}",
                "replayed_at": brief_location(replayed.site),
                "captured_on": str(replayed.captured_on),
            }
        if kind == "replay":  # findings name a replay by its first operation
            own_id, span_ids = order.replay_begins.get(own_id, own_id), order.replay_ids
        elif record.collective is not None:
            part = order.parts[own_id]
            details = {**details, **_describe_part(part)}
            if kind == "collective-wait":
                name, span_ids = f"{name} waits for other ranks", order.wait_ids
                if part.began is not None:
                    end, outcome = min(end, part.began), outcome if part.absent else "ok"
        if outcome == "failed":
            details = {**details, **(record.failure or {})}
        if found := texts.get((number, own_id)):
            details = {**details, "finding": "\n".join(found)}
        track, run = record.stream.name + names.suffix, host.run(record.run)
        span_ids[own_id] = spans.add(
            name, kind, track, start, end, run, outcome, record.enqueued, details, (), 1, names.device
        )
    for order in orders.values():
        order.link(spans)


def has_waited(record: DeviceRecord) -> bool:
    """Whether it is a part in a collective that gets a span for its wait."""
    part = record.part
    return part is not None and part.arrived is not None and part.arrived < _began(record, part)


def _kind(record: DeviceRecord) -> str:
    return DEVICE_KINDS[record.kind] if record.collective is None else "collective"


def _describe_part(part: CollectivePart) -> dict[str, Any]:
    details = {"communicator": part.communicator, "rank": part.rank, "meetings": list(part.meetings)}
    if part.absent and part.arrived is not None:
        details["absent"] = f"rank{'s' if len(part.absent) > 1 else ''} {', '.join(map(str, part.absent))}"
    return details


class _Order:
    """When each of one log's records started, and which other one it came after."""

    def __init__(self, records: list[DeviceRecord]) -> None:
        self._records = {record.id: record for record in records}
        self._follows: dict[int, int] = {}
        self.pieces: list[DeviceRecord | _Wait] = []  # one for each span
        self.replays: list[DeviceRecord] = []  # apart, so that each is listed before its first operation
        self.starts: dict[int, float] = {}
        self.parts: dict[int, CollectivePart] = {}  # each is read once, as the device may be moving on
        self.replay_begins: dict[int, int] = {}  # the id of each replay's first operation, by its last's
        self.span_ids: dict[int, int] = {}  # of work, and of waits for events
        self.wait_ids: dict[int, int] = {}  # of waits for other ranks
        self.replay_ids: dict[int, int] = {}
        last: dict[int, DeviceRecord] = {}
        replaying: dict[int, DeviceRecord] = {}
        for record in records:
            kind, before, last[record.stream.id] = record.kind, last.get(record.stream.id), record
            # A wait starts when its stream reaches it. What it waits for decides only its end.
            others = [before] if kind == "wait" else [before, *map(self._records.get, record.after)]
            if record.replayed is not None:  # a branch's stream reaches its wait before the replay begins
                others.append(self._records.get(record.replayed.id))
            latest = max(filter(None, others), key=_end, default=None)
            is_decisive = latest is not None and _end(latest) >= record.enqueued
            self._follows[record.id] = latest.id if latest and is_decisive else record.enqueued_after
            if kind == "replay":
                replaying[record.stream.id] = record
            elif kind == "end_replay":
                self._add_replay(replaying.pop(record.stream.id, None), record)
            elif kind in DEVICE_KINDS:
                free = max(record.enqueued, _end(latest) if latest else 0)
                start = _start(record, free)
                if record.replayed is not None:
                    start = max(start, min(free, _end(record)))
                self.starts[record.id] = start
                self.pieces.append(record)
                if record.collective is not None:
                    self._add_part(record)

    def _add_replay(self, begin: DeviceRecord | None, end: DeviceRecord) -> None:
        if begin is not None:
            self.replay_begins[end.id] = begin.id
        self.starts[end.id] = _end(begin) if begin else min(_end(end), max(end.start, end.enqueued))
        self.replays.append(end)

    def _add_part(self, record: DeviceRecord) -> None:
        part = record.part
        assert part is not None
        self.parts[record.id] = part
        if part.arrived is not None:
            began = self.starts[record.id] = _began(record, part)
            if part.arrived < began:
                self.pieces.append(_Wait(part.arrived, record))

    def link(self, spans: SpanTable) -> None:
        for id, span in self.span_ids.items():
            record = self._records[id]
            spans.after[span] = self._work_behind(self._follows[id])
            if record.kind == "wait" and (
                awaited := list(filter(None, map(self._records.get, record.after)))
            ):
                release = max(awaited, key=_end)
                spans.blocked_by[span] = self._work_behind(release.id)
                where = f"{release.name} on {release.stream.name} ({release.source})"
                spans.details[span] = {
                    **spans.details[span],
                    "released_by": where,
                    "released_at": release.end,
                }
        for id, wait in self.wait_ids.items():
            self._link_wait(spans, wait, self.span_ids[id], self.parts[id])
        for id, span in self.replay_ids.items():
            if self._records[id].kind == "replay":
                spans.after[span] = self._work_behind(id)

    def _link_wait(self, spans: SpanTable, wait: int, moving: int, part: CollectivePart) -> None:
        spans.after[wait], spans.after[moving] = spans.after[moving], wait
        if part.last_id is None:
            return
        details = spans.details[wait] = {**spans.details[wait], "late_rank": part.last_rank}
        if (late := self._records.get(part.last_id)) is not None:
            spans.blocked_by[wait] = self._work_behind(self._follows[late.id])
            details["late_device"] = late.device.names(late.stream.peer).device

    def _work_behind(self, id: int) -> int | None:
        """The span of this operation or, for a marker, of the nearest work that it came after."""
        passed = []
        while id in self._follows and id not in self.span_ids:
            passed.append(id)
            id = self._follows[id]
        for marker in passed:  # so that a long row of markers is walked once
            self._follows[marker] = id
        return self.span_ids.get(id)


def _start(record: DeviceRecord, free: float) -> float:
    """`free` is when nothing held the operation back any more."""
    # The device gives a start as the end less the duration, which may miss by a rounding error.
    if record.end is None or abs(record.start - free) < record.end * 1e-12:
        return min(_end(record), free)
    return record.start


def _began(record: DeviceRecord, part: CollectivePart) -> float:
    return _end(record) if part.began is None else min(part.began, _end(record))


def _end(record: DeviceRecord) -> float:
    return max(record.device.clock.now, record.enqueued) if record.end is None else record.end
