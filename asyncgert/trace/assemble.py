"""From a Recorder's records to linked spans."""

from __future__ import annotations

from operator import attrgetter

from asyncgert.trace.device_spans import add_device_spans
from asyncgert.trace.host_spans import HostSpans
from asyncgert.trace.model import Recording, SpanTable, on_device
from asyncgert.trace.recorder import DEVICE_KINDS, DeviceRecord, Record, Recorder


def assemble(recorder: Recorder) -> Recording:
    """Safe from any thread while runs go on, since each collection is copied in one step."""
    records, findings, spans = _records(recorder), recorder.findings.copy(), SpanTable()
    host = HostSpans(recorder, spans)
    host.add(record for record in records if not isinstance(record, DeviceRecord))
    add_device_spans((each for each in records if isinstance(each, DeviceRecord)), findings, host, spans)
    return Recording(
        spans,
        sorted(host.runs.values(), key=attrgetter("start", "id")),
        [(on_device("memory", each.number), time, int(size)) for each, time, size in recorder.memory.copy()],
        [text for _, _, text in findings],
    )


def _records(recorder: Recorder) -> list[Record]:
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
        del unfinished[recorder.bound :]
        del ended[: max(0, len(ended) + len(unfinished) - recorder.bound)]
    ended += unfinished + markers
    return ended
