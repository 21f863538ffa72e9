"""The spans of the virtual clock.

An operation starts once it has been enqueued and all that it follows has ended. Whichever of those came last
is what its span comes `after`. If that was the enqueueing, it is the operation that the host had waited for.

The record of an event is a marker: it has no span, so a link to it leads on to the work before it:

    stream a:  copy, record(e)
    stream b:  wait(e), matmul        matmul is after the wait, and the wait is blocked by copy
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from typing import Any

from asyncgert.trace.host_spans import HostSpans
from asyncgert.trace.model import SpanTable, on_device
from asyncgert.trace.recorder import DEVICE_KINDS, DeviceRecord


def add_device_spans(
    records: Iterable[DeviceRecord],
    findings: Iterable[tuple[int, tuple[int, ...], str]],
    host: HostSpans,
    spans: SpanTable,
) -> None:
    """Each finding is a device's number, the ids of its operations, and a text."""
    texts: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    for device, ids, text in findings:
        for id in ids:
            texts[device, id].append(text)
    groups: defaultdict[int, list[DeviceRecord]] = defaultdict(list)
    for record in sorted(records, key=attrgetter("id")):
        groups[record.device.number].append(record)
    orders = {number: _Order(group) for number, group in groups.items()}

    @cache  # so that the spans of one line share a dict
    def describe(source: str, nbytes: int | None) -> dict[str, Any]:
        return {"source": source} if nbytes is None else {"source": source, "bytes": nbytes}

    work = [record for group in groups.values() for record in group if record.kind in DEVICE_KINDS]
    for record in sorted(work, key=lambda record: orders[record.device.number].starts[record.id]):
        device, details = record.device.number, describe(record.source, record.nbytes)
        if found := texts.get((device, record.id)):
            details = {**details, "finding": "\n".join(found)}
        kind, track = DEVICE_KINDS[record.kind], on_device(record.stream_name, device)
        start, run = orders[device].starts[record.id], host.run(record.run)
        outcome = record.outcome  # read before `end`, as another thread may be setting `end` and then this
        end = max(start, _end(record))
        span = spans.add(record.name, kind, track, start, end, run, outcome, record.enqueued, details)
        orders[device].span_ids[record.id] = span
    for order in orders.values():
        order.link(spans)


class _Order:
    """When each of one device's records started, and which other one it came after."""

    def __init__(self, records: list[DeviceRecord]) -> None:
        self._records = {record.id: record for record in records}
        self._follows: dict[int, int] = {}
        self.starts: dict[int, float] = {}  # of those that get a span
        self.span_ids: dict[int, int] = {}
        last: dict[int, DeviceRecord] = {}
        for record in records:
            before, last[record.stream] = last.get(record.stream), record
            # A wait starts when its stream reaches it. What it waits for decides only its end.
            others = [before] if record.kind == "wait" else [before, *map(self._records.get, record.after)]
            latest = max(filter(None, others), key=_end, default=None)
            is_decisive = latest is not None and _end(latest) >= record.enqueued
            self._follows[record.id] = latest.id if latest and is_decisive else record.enqueued_after
            if record.kind in DEVICE_KINDS:
                self.starts[record.id] = _start(record, max(record.enqueued, _end(latest) if latest else 0))

    def link(self, spans: SpanTable) -> None:
        for id, span in self.span_ids.items():
            record = self._records[id]
            spans.after[span] = self._work_behind(self._follows[id])
            if record.kind == "wait" and (
                awaited := list(filter(None, map(self._records.get, record.after)))
            ):
                release = max(awaited, key=_end)
                spans.blocked_by[span] = self._work_behind(release.id)
                where = f"{release.name} on {release.stream_name} ({release.source})"
                spans.details[span] = {
                    **spans.details[span],
                    "released_by": where,
                    "released_at": release.end,
                }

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


def _end(record: DeviceRecord) -> float:
    return max(record.device.clock.now, record.enqueued) if record.end is None else record.end
