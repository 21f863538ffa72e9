"""From a Recorder's records to linked spans."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from time import perf_counter
from typing import Any

from asyncgert.hooks import Execution, NodeInfo, RunInfo, UserSpan
from asyncgert.trace.model import SpanTable, Timeline, TracedRun
from asyncgert.trace.recorder import DEVICE_KINDS, DeviceRecord, KeyWait, Record, Recorder, source

_by_start = attrgetter("start")


def assemble(recorder: Recorder) -> Timeline:
    """Safe from any thread while runs go on, since each collection is copied in one step."""
    records, findings, spans = _records(recorder), recorder.findings.copy(), SpanTable()
    host = _Host(recorder, spans)
    host.add(record for record in records if not isinstance(record, DeviceRecord))
    _Devices(host, spans, findings).add(record for record in records if isinstance(record, DeviceRecord))
    return Timeline(
        spans,
        sorted(host.runs.values(), key=attrgetter("start", "id")),
        [(_on_device("memory", each.number), time, int(size)) for each, time, size in recorder.memory.copy()],
        [text for _, _, text in findings],
    )


def _records(recorder: Recorder) -> list[Record]:
    """Of what is under way the oldest stays, kernels first: a stuck one, and not the queue behind it."""
    # These first, so that one which ends meanwhile is seen twice and not never.
    under_way: list[Record] = [
        *sorted(recorder.running.copy(), key=_by_start),
        *recorder.open.copy().values(),
    ]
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


class _Host:
    def __init__(self, recorder: Recorder, spans: SpanTable) -> None:
        self._recorder, self._spans = recorder, spans
        self._now = perf_counter()
        self._origin = recorder.origin or self._now
        self.runs: dict[RunInfo, TracedRun] = {}
        self._kernels: defaultdict[RunInfo, dict[int, int]] = defaultdict(dict)  # ids, by execution number
        self._last_waits: dict[Execution, int] = {}
        self._details: dict[int, dict[str, Any]] = {}  # shared by all of a node's spans
        self._threads: dict[int, str] = {}
        for info in list(recorder.kept_runs):
            self.run(info)

    def run(self, info: RunInfo | None) -> TracedRun | None:
        if info is None:
            return None
        run = self.runs.get(info)
        if run is None and (record := self._recorder.runs.get(info)) is not None:
            label = None if info.label is None else str(info.label)
            start, end = self._time(record.start), self._time(record.end)
            parent = self.run(info.parent.run if info.parent else None)
            run = TracedRun(record.id, str(info.graph), info.part, label, start, end, record.outcome, parent)
            self.runs[info] = run
        return run

    def add(self, records: Iterable[Execution | UserSpan | KeyWait]) -> None:
        spans, releasers = self._spans, {}
        for record in sorted(records, key=_by_start):
            if isinstance(record, Execution):
                self._kernel(record)
            elif isinstance(record, KeyWait):
                releasers[self._wait(record)] = record.released_by
            else:
                details = {"inside": record.execution.node.name}
                self._span(record, record.name, "user", "user", record.execution, details)
        for wait, releaser in releasers.items():
            if isinstance(releaser, Execution):
                spans.blocked_by[wait] = self._kernels[releaser.run].get(releaser.number)
        for execution, seconds in self._recorder.blocking.copy():
            if (kernel := self._kernels[execution.run].get(execution.number)) is not None:
                total = spans.details[kernel].get("loop_blocked", 0) + round(seconds * 1e6)
                spans.details[kernel] = {**spans.details[kernel], "loop_blocked": total}

    def _kernel(self, execution: Execution) -> None:
        node = execution.node
        if node.runs_on in ("loop", "pool"):
            track = "event loop" if node.runs_on == "loop" else "pool"
        else:
            track = self._threads.setdefault(execution.thread, f"thread {len(self._threads) + 1}")
        details = self._details.get(id(node)) or self._details.setdefault(id(node), _describe(node))
        span = self._span(execution, node.name, "kernel", track, execution, details)
        self._follow(span, execution)
        self._kernels[execution.run][execution.number] = span

    def _wait(self, wait: KeyWait) -> int:
        waiter = wait.waiter if isinstance(wait.waiter, Execution) else None
        name = f"{waiter.node.name if waiter else 'a critical section'} waits for {', '.join(wait.keys)}"
        details: dict[str, Any] = {"keys": list(wait.keys), "holders": list(map(_name, wait.holders))}
        if wait.released_by is not None:
            details["released_by"] = _name(wait.released_by)
        is_inside_kernel = waiter is not None and 0 < waiter.start <= wait.start
        if waiter is not None and is_inside_kernel and waiter.node.keys:
            details["holding"] = list(waiter.node.keys)
        span = self._span(wait, name, "key-wait", "key waits", waiter, details)
        if waiter is not None and not is_inside_kernel:
            self._follow(span, waiter)
            self._last_waits[waiter] = span
        return span

    def _follow(self, span: int, execution: Execution) -> None:
        spans = self._spans
        after = self._last_waits.pop(execution, self._kernels[execution.run].get(execution.cause))
        if after is not None:
            spans.after[span], spans.ready[span] = after, min(spans.start[span], spans.end[after])
        elif execution.cause == 0 and (run := spans.run[span]) and self._recorder.bound is None:
            spans.ready[span] = run.start  # under a bound, its key wait may have been dropped

    def _span(
        self, record: Record, name: str, kind: str, track: str, of: Execution | None, details: dict[str, Any]
    ) -> int:
        outcome = record.outcome  # first, since a thread sets it after the end
        start = self._time(record.start)
        end = max(start, self._time(record.end))
        run, position, attempt = (self.run(of.run), of.position, of.attempt) if of else (None, (), 1)
        return self._spans.add(name, kind, track, start, end, run, outcome, start, details, position, attempt)

    def _time(self, seconds: float | None) -> float:
        return round(((self._now if seconds is None else seconds) - self._origin) * 1e9) / 1000


class _Device:
    """One device's records, by their ids.

    A marker has no span, so a link to one leads on to the work that the marker itself came after.
    """

    def __init__(self, records: list[DeviceRecord]) -> None:
        self._records = {record.id: record for record in records}
        self._follows: dict[int, int] = {}
        self.starts: dict[int, float] = {}  # of those that get a span
        self.span_ids: dict[int, int] = {}
        last: dict[int, DeviceRecord] = {}
        for record in records:
            before, last[record.stream] = last.get(record.stream), record
            others = [before] if record.kind == "wait" else [before, *map(self._records.get, record.after)]
            latest = max(filter(None, others), key=_end, default=None)
            is_decisive = latest is not None and _end(latest) >= record.enqueued
            self._follows[record.id] = latest.id if latest and is_decisive else record.gate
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
        passed = []
        while id in self._follows and id not in self.span_ids:
            passed.append(id)
            id = self._follows[id]
        for marker in passed:  # so that a long row of markers is walked once
            self._follows[marker] = id
        return self.span_ids.get(id)


class _Devices:
    def __init__(
        self, host: _Host, spans: SpanTable, findings: Iterable[tuple[int, tuple[int, ...], str]]
    ) -> None:
        self._host, self._spans = host, spans
        self._findings: dict[tuple[int, int], list[str]] = {}
        for device, ids, text in findings:
            for id in ids:
                self._findings.setdefault((device, id), []).append(text)
        self._details: dict[tuple[str, int | None], dict[str, Any]] = {}

    def add(self, records: Iterable[DeviceRecord]) -> None:
        groups: defaultdict[int, list[DeviceRecord]] = defaultdict(list)
        for record in sorted(records, key=attrgetter("id")):
            groups[record.device.number].append(record)
        devices = {number: _Device(group) for number, group in groups.items()}
        work = [record for group in groups.values() for record in group if record.kind in DEVICE_KINDS]
        for record in sorted(work, key=lambda record: devices[record.device.number].starts[record.id]):
            device = devices[record.device.number]
            device.span_ids[record.id] = self._span(record, device.starts[record.id])
        for device in devices.values():
            device.link(self._spans)

    def _span(self, record: DeviceRecord, start: float) -> int:
        details = self._details.get((record.source, record.nbytes))
        if details is None:
            details = self._details[record.source, record.nbytes] = {"source": record.source}
            if record.nbytes is not None:
                details["bytes"] = record.nbytes
        if texts := self._findings.get((record.device.number, record.id)):
            details = {**details, "finding": "\n".join(texts)}
        kind, track = DEVICE_KINDS[record.kind], _on_device(record.stream_name, record.device.number)
        run, outcome = self._host.run(record.run), record.outcome
        end = max(start, _end(record))
        return self._spans.add(record.name, kind, track, start, end, run, outcome, record.enqueued, details)


def _start(record: DeviceRecord, free: float) -> float:
    """`free` is when nothing held it back any more."""
    # The device gives a start as the end less the duration, which may miss by a rounding error.
    if record.end is None or abs(record.start - free) < record.end * 1e-12:
        return min(_end(record), free)
    return record.start


def _end(record: DeviceRecord) -> float:
    return max(record.device.now, record.enqueued) if record.end is None else record.end


def _on_device(name: str, number: int) -> str:
    return name if number == 1 else f"{name} (device {number})"


def _describe(node: NodeInfo) -> dict[str, Any]:
    details: dict[str, Any] = {"type": node.type, "source": source(node.location)}
    if node.compute_node is not None:
        details["operator"] = str(node.compute_node)
    if node.keys:
        details["keys"] = list(node.keys)
    return details


def _name(party: Execution | str) -> str:
    if isinstance(party, str):
        what, at, site = party.partition(" at ")
        return what + at + os.path.basename(site)  # as in `source`
    return party.node.name if party.run.label is None else f"{party.node.name} of {party.run.label}"
