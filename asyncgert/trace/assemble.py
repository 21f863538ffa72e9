"""From a Recorder's records to linked spans."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

from asyncgert.hooks import Wait
from asyncgert.trace.device_spans import add_device_spans, has_waited
from asyncgert.trace.host_spans import HostSpans
from asyncgert.trace.model import MemorySample, Recording, SpanTable
from asyncgert.trace.recorder import DEVICE_KINDS, DeviceRecord, Record, Recorder


def assemble(recorder: Recorder) -> Recording:
    """Safe from any thread while runs go on, since each collection is copied in one step."""
    records, findings, spans = kept_records(recorder), recorder.findings.copy(), SpanTable()
    host = HostSpans(recorder, spans)
    host.add(record for record in records if not isinstance(record, DeviceRecord))
    add_device_spans((each for each in records if isinstance(each, DeviceRecord)), findings, host, spans)
    return Recording(
        spans,
        sorted(host.runs.values(), key=attrgetter("start", "id")),
        [
            MemorySample(log.names(peer).memory, time, int(size), log.names(peer).device)
            for log, peer, time, size in recorder.memory.copy()
        ],
        [text for _, _, text in findings],
    )


def kept_records(recorder: Recorder) -> list[Record]:
    """The records to show, within the bound. Markers get no span, so they do not count towards it.

    What is under way is preferred, kernels first and the oldest first, so that a stuck kernel is shown and
    not the queue behind it.
    """
    # Copied before the ended ones. A record that ends in between is then in both copies, and not in neither.
    under_way: list[Record] = sorted(recorder.running.copy(), key=attrgetter("start"))
    under_way += recorder.open.copy().values()
    seen = set(under_way)
    ended = [record for record in recorder.records.copy() if record not in seen]
    markers: list[Record] = [marker for marker in recorder.markers.copy() if marker not in seen]
    unfinished: list[Record] = []
    for record in under_way:
        is_marker = isinstance(record, DeviceRecord) and record.kind not in DEVICE_KINDS
        (markers if is_marker else unfinished).append(record)
    if recorder.bound is not None:
        unfinished, room = _fitting(unfinished, recorder.bound)
        ended = _fitting(reversed(ended), room)[0][::-1]
    ended += unfinished + markers
    return ended


def _fitting(records: Iterable[Record], room: int) -> tuple[list[Record], int]:
    """The first of them whose spans fit in `room`, and the room that is left."""
    kept = []
    for record in records:
        is_member = isinstance(record, Wait) and record.kind == "batch"
        is_part = isinstance(record, DeviceRecord) and record.collective and has_waited(record)
        needed = 2 if is_member or is_part else 1  # a wait, and then the work
        if needed > room:
            break
        kept.append(record)
        room -= needed
    return kept, room
