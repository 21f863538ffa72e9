"""The saved form: Chrome trace JSON, which Perfetto shows and `reading` loads.

The format knows processes, threads and slices. The host and each device are our processes, each lane is a
thread, and each span or run is a slice. Whatever the format has no field for goes in the slice's `args`. An
arrow between two slices is a pair of flow events.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, count, islice, pairwise
from typing import Any, TextIO

from asyncgert.trace.layout import TrackLayout, devices, meetings, nanoseconds, run_lanes, tracks
from asyncgert.trace.model import CLOCKS, WAITS, Recording, SpanTable, TracedRun

FORMAT = 2
_HOST, FIRST_DEVICE = 1, 2  # process ids. The header lists the devices in the order of theirs.
TraceEvent = dict[str, Any]


def write(recording: Recording, file: TextIO) -> None:
    names = devices(recording)
    header = {
        "format": FORMAT,
        "spans": len(recording.spans),
        "devices": names,
        "findings": recording.findings,
    }
    file.write(f'{{"asyncgert": {json.dumps(header)},\n"traceEvents": [\n')
    events, separator = _events(recording, dict(zip(names, count(FIRST_DEVICE)))), ""
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=float).encode
    while batch := list(islice(events, 1000)):
        file.write(separator + encode(batch)[1:-1])
        separator = ",\n"
    file.write("\n]}\n")


def _events(recording: Recording, pids: dict[str, int]) -> Iterator[TraceEvent]:
    tids = count(10 + len(pids))  # clear of the process ids, and of 0, which Perfetto reads as one of those
    yield _metadata("process_name", _HOST, 0, name="host (wall clock)")
    for number, lane in enumerate(run_lanes(recording.runs), 1):
        tid = next(tids)
        yield from _lane_names(_HOST, tid, "runs", number)
        for index in lane:
            yield _run_event(recording.runs[index], tid)

    spans = recording.spans
    places = [(0, 0)] * len(spans)
    for device, pid in pids.items():
        yield _metadata("process_name", pid, 0, name=f"{device} (virtual clock)")
        yield _metadata("process_sort_index", pid, 0, sort_index=pid)
    for track in tracks(spans):
        for number, lane in enumerate(_threads(spans, track), 1):
            place = pids.get(track.device, _HOST), next(tids)
            yield from _lane_names(*place, track.name, number)
            for id in lane:
                places[id] = place
    yield from _span_events(spans, places)

    for name, time, size, device in recording.memory:
        yield {"ph": "C", "name": name, "pid": pids[device], "ts": time, "args": {"bytes": size}}
    for text in recording.findings:
        yield {"ph": "i", "s": "g", "cat": "finding", "name": text, "pid": _HOST, "ts": 0}


def _threads(spans: SpanTable, track: TrackLayout) -> list[list[int]]:
    """Replays share the thread of their operations, so that they enclose them.

    That needs the slices to nest, which they may not if several streams have the track's name.
    """
    if len(track.lanes) == len(track.replays) == 1:
        [lane], [replays] = track.lanes, track.replays
        starts = [nanoseconds(spans.start[id]) for id in lane]
        edges = [nanoseconds(time) for id in replays for time in (spans.start[id], spans.end[id])]
        befores = [bisect_left(starts, edge) - 1 for edge in edges]
        if all(
            at < 0 or nanoseconds(spans.end[lane[at]]) <= edge
            for at, edge in zip(befores, edges, strict=True)
        ):
            return [replays + lane]
    return track.replays + track.lanes


def _span_events(spans: SpanTable, places: list[tuple[int, int]]) -> Iterator[TraceEvent]:
    """The slices, each followed by the ends of the arrows that touch it.

    Perfetto attaches a flow event to the latest slice that it has read on that thread. So the slices are
    written in the order that Perfetto sorts them in, and a flow event straight after the slice that it means.
    """
    order = sorted(
        range(len(spans)),
        key=lambda id: (nanoseconds(spans.start[id]), -spans.end[id], spans.kind[id] != "replay"),
    )
    rank = {id: index for index, id in enumerate(order)}
    across_ranks = (  # Perfetto cannot attach a flow to a slice of no length
        pairwise(sorted(filter(spans.duration, ids), key=rank.__getitem__)) for ids in meetings(spans)
    )
    ends: list[tuple[int, int, str, str]] = []
    flows = count(1)
    for name, arrows in ("then", _arrows(spans)), ("collective", chain.from_iterable(across_ranks)):
        for (source, target), flow in zip(arrows, flows, strict=False):
            ends += (rank[source], flow, "s", name), (rank[target], flow, "f", name)
    ends.sort(reverse=True)
    for index, id in enumerate(order):
        event = _span_event(spans, id, *places[id])
        yield event
        while ends and ends[-1][0] == index:
            _, flow, phase, name = ends.pop()
            yield _flow_event(name, phase, flow, event["ts"], *places[id])


def _arrows(spans: SpanTable) -> Iterator[tuple[int, int]]:
    """The source and the target of each arrow.

    An arrow points at a slice's start. One that means "this ended the wait" would point backwards, so it goes
    to the work that follows the wait. Perfetto cannot tell apart slices that start together, so the arrows
    from a span of no length start at the span before it.
    """
    behind: dict[int, int] = {}  # the work that follows each wait
    stand_ins: dict[int, int] = {}  # for each span of no length
    for id, after in enumerate(spans.after):
        if after is not None and spans.kind[after] in WAITS and spans.kind[id] != "replay":
            behind.setdefault(after, id)
        if after is not None and spans.duration(id) == 0:
            stand_ins[id] = stand_ins.get(after, after)
    for id, after in enumerate(spans.after):
        if spans.kind[id] == "replay":
            continue  # its first operation has the arrow
        if (
            after is not None
            and CLOCKS[spans.kind[id]] == "virtual"
            and spans.track[after] == spans.track[id]
        ):
            after = None  # a stream's own order needs no arrow
        for source, target in (after, id), (spans.blocked_by[id], behind.get(id, id)):
            if source is not None:
                source = stand_ins.get(source, source)
                if spans.start[target] - spans.start[source] >= 0.001:
                    yield source, target


def _span_event(spans: SpanTable, id: int, pid: int, tid: int) -> TraceEvent:
    span = spans.unlinked(id)
    args: dict[str, Any] = {"id": id, "track": span.track, "outcome": span.outcome, **span.details}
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
    if spans.after[id] is not None:
        args["after"] = spans.after[id]
    if spans.blocked_by[id] is not None:
        args["blocked_by"] = spans.blocked_by[id]
    return _slice(span.name, span.kind, pid, tid, span.start, span.end, args)


def _run_event(run: TracedRun, tid: int) -> TraceEvent:
    args = {"id": run.id, "graph": run.graph, "part": run.part, "outcome": run.outcome, **run.details}
    if run.label is not None:
        args["label"] = run.label
    if run.parent is not None:
        args["parent"] = run.parent.id
    return _slice(str(run), "run", _HOST, tid, run.start, run.end, args)


def _slice(
    name: str, kind: str, pid: int, tid: int, start: float, end: float, args: dict[str, Any]
) -> TraceEvent:
    # Perfetto rounds `ts` and `dur` separately, which could make neighbours overlap. So we round first.
    first, last = nanoseconds(start), nanoseconds(end)
    ts, dur = first / 1000, (last - first) / 1000
    if ts != start or end_of(ts, dur) != end:
        args["exact"] = start, end
    return {"ph": "X", "name": name, "cat": kind, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def end_of(ts: float, dur: float) -> float:
    return (nanoseconds(ts) + nanoseconds(dur)) / 1000


def _flow_event(name: str, phase: str, id: int, ts: float, pid: int, tid: int) -> TraceEvent:
    return {"ph": phase, "name": name, "cat": "flow", "id": id, "pid": pid, "tid": tid, "ts": ts, "bp": "e"}


def _lane_names(pid: int, tid: int, track: str, number: int) -> Iterator[TraceEvent]:
    yield _metadata(
        "thread_name", pid, tid, name=(track or "unnamed") + (f" /{number}" if number > 1 else "")
    )
    yield _metadata("thread_sort_index", pid, tid, sort_index=tid)


def _metadata(what: str, pid: int, tid: int, **args: Any) -> TraceEvent:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args}
