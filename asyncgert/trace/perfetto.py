"""The saved form: Chrome trace JSON for Perfetto, whose events' `args` hold the rest of each span."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, TextIO

from asyncgert.trace.lanes import nanoseconds, pack, tracks
from asyncgert.trace.model import WAITS, Span, Timeline, TracedRun

FORMAT = 1
_HOST, _DEVICE = 1, 2  # process ids
Event = dict[str, Any]


def write(timeline: Timeline, file: TextIO) -> None:
    header = {"format": FORMAT, "spans": len(timeline.spans), "findings": timeline.findings}
    file.write(f'{{"asyncgert": {json.dumps(header)},\n"traceEvents": [\n')
    events, separator = _events(timeline), ""
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=float).encode
    while batch := list(islice(events, 1000)):
        file.write(separator + encode(batch)[1:-1])
        separator = ",\n"
    file.write("\n]}\n")


def _events(timeline: Timeline) -> Iterator[Event]:
    tids = count(10)  # clear of 0, which Perfetto reads as the process id
    yield _metadata("process_name", _HOST, 0, name="host (wall clock)")
    for number, runs in enumerate(pack(timeline.runs), 1):
        tid = next(tids)
        yield from _lane_names(_HOST, tid, "runs", number)
        for run in runs:
            yield _run_event(run, tid)

    spans = timeline.spans.linked()
    places, layout = [(0, 0)] * len(spans), tracks(spans)
    if timeline.memory or any(track.clock == "virtual" for track in layout):
        yield _metadata("process_name", _DEVICE, 0, name="device (virtual clock)")
    for track in layout:
        for number, lane in enumerate(track.lanes, 1):
            place = _HOST if track.clock == "wall" else _DEVICE, next(tids)
            yield from _lane_names(*place, track.name, number)
            for span in lane:
                places[span.id] = place
    yield from _span_events(spans, places)

    for name, time, size in timeline.memory:
        yield {"ph": "C", "name": name, "pid": _DEVICE, "ts": time, "args": {"bytes": size}}
    for text in timeline.findings:
        yield {"ph": "i", "s": "g", "cat": "finding", "name": text, "pid": _HOST, "ts": 0}


def _span_events(spans: list[Span], places: list[tuple[int, int]]) -> Iterator[Event]:
    """A flow event binds to the slice on top at its time, so each comes straight after the slice it means.

    For that, the slices are in the order that Perfetto sorts them in.
    """
    ends: dict[int, list[tuple[str, int]]] = {}
    for flow, (source, target) in enumerate(_arrows(spans), 1):
        ends.setdefault(source.id, []).append(("s", flow))
        ends.setdefault(target.id, []).append(("f", flow))
    for span in sorted(spans, key=lambda span: (nanoseconds(span.start), -span.end)):
        event = _span_event(span, *places[span.id])
        yield event
        for phase, flow in ends.pop(span.id, ()):
            yield _flow_event(phase, flow, event["ts"], *places[span.id])


def _arrows(spans: list[Span]) -> Iterator[tuple[Span, Span]]:
    """An arrow points at a slice's start, so one that ends a wait goes to the work behind the wait.

    Perfetto cannot tell apart slices that start together, so a span of no length hands its arrows back.
    """
    behind = {span.after.id: span for span in reversed(spans) if span.after and span.after.kind in WAITS}
    stand_ins: dict[int, Span] = {}
    for span in spans:
        if span.start == span.end and span.after is not None:
            stand_ins[span.id] = stand_ins.get(span.after.id, span.after)
    for span in spans:
        is_stream_order = span.clock == "virtual" and span.after and span.after.track == span.track
        links = (None if is_stream_order else span.after, span), (span.blocked_by, behind.get(span.id, span))
        for source, target in links:
            source = source and stand_ins.get(source.id, source)
            if source and target.start - source.start >= 0.001:
                yield source, target


def _span_event(span: Span, pid: int, tid: int) -> Event:
    args: dict[str, Any] = {"id": span.id, "track": span.track, "outcome": span.outcome, **span.details}
    if span.run is not None:
        args["run"] = span.run.id
        if span.run.label is not None:
            args["label"] = span.run.label
    if span.ready != span.start:
        args["ready"] = span.ready
    if span.position:
        args["position"] = span.position
    if span.attempt > 1:
        args["attempt"] = span.attempt
    if span.after is not None:
        args["after"] = span.after.id
    if span.blocked_by is not None:
        args["blocked_by"] = span.blocked_by.id
    return _slice(span.name, span.kind, pid, tid, span.start, span.end, args)


def _run_event(run: TracedRun, tid: int) -> Event:
    args = {"id": run.id, "graph": run.graph, "part": run.part, "outcome": run.outcome}
    if run.label is not None:
        args["label"] = run.label
    if run.parent is not None:
        args["parent"] = run.parent.id
    return _slice(str(run), "run", _HOST, tid, run.start, run.end, args)


def _slice(name: str, kind: str, pid: int, tid: int, start: float, end: float, args: dict[str, Any]) -> Event:
    # Perfetto rounds `ts` and `dur` apart, which could make neighbours overlap.
    first, last = nanoseconds(start), nanoseconds(end)
    if first / 1000 != start or last / 1000 != end:
        args["exact"] = start, end
    ts, dur = first / 1000, (last - first) / 1000
    return {"ph": "X", "name": name, "cat": kind, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def _flow_event(phase: str, id: int, ts: float, pid: int, tid: int) -> Event:
    return {"ph": phase, "name": "then", "cat": "flow", "id": id, "pid": pid, "tid": tid, "ts": ts, "bp": "e"}


def _lane_names(pid: int, tid: int, track: str, number: int) -> Iterator[Event]:
    yield _metadata(
        "thread_name", pid, tid, name=(track or "unnamed") + (f" /{number}" if number > 1 else "")
    )
    yield _metadata("thread_sort_index", pid, tid, sort_index=tid)


def _metadata(what: str, pid: int, tid: int, **args: Any) -> Event:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args}
