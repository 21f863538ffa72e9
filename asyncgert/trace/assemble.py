"""From a Recorder's records to linked spans."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from time import perf_counter
from typing import Any

from asyncgert.hooks import Execution, NodeInfo, RunInfo, UserSpan
from asyncgert.trace.model import Span, Timeline, TracedRun
from asyncgert.trace.recorder import DEVICE_KINDS, DeviceRecord, KeyWait, Record, Recorder, source

_by_start = attrgetter("start")


def assemble(recorder: Recorder) -> Timeline:
    """Safe from any thread while runs go on, since each collection is copied in one step."""
    under_way: list[Record] = [*recorder.running, *recorder.open.values()]
    records = list(dict.fromkeys(chain(recorder.records.copy(), under_way)))
    markers = [
        record
        for record in dict.fromkeys(chain(recorder.markers.copy(), under_way))
        if isinstance(record, DeviceRecord) and record.kind not in DEVICE_KINDS
    ]
    if under_way:
        spanless = set(markers)
        records = [record for record in records if record not in spanless]
        if recorder.bound is not None and len(records) > recorder.bound:
            records = _within(recorder.bound, records, [each for each in under_way if each not in spanless])

    host = _Host(recorder)
    spans = host.spans(record for record in records if not isinstance(record, DeviceRecord))
    device = _Device(host, recorder.findings.copy())
    spans += device.spans([record for record in records if isinstance(record, DeviceRecord)] + markers)
    for index, span in enumerate(spans):
        span.id = index
    return Timeline(
        spans,
        sorted(host.runs.values(), key=attrgetter("start", "id")),
        [(_on_device("memory", each.number), time, int(size)) for each, time, size in recorder.memory.copy()],
        [text for _, _, text in recorder.findings.copy()],
    )


def _within(bound: int, records: list[Record], under_way: list[Record]) -> list[Record]:
    """Of what is under way the oldest stays, kernels first: a stuck one, and not the queue behind it."""
    kept, unfinished = under_way[:bound], set(under_way)
    ended = [record for record in records if record not in unfinished]
    return ended[len(ended) + len(kept) - bound :] + kept


class _Host:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._now = perf_counter()
        self._origin = recorder.origin or self._now
        self.runs: dict[RunInfo, TracedRun] = {}
        self._kernels: dict[tuple[RunInfo, int], Span] = {}
        self._last_waits: dict[Execution, Span] = {}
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

    def spans(self, records: Iterable[Execution | UserSpan | KeyWait]) -> list[Span]:
        spans, waits = [], []
        for record in sorted(records, key=_by_start):
            if isinstance(record, Execution):
                spans.append(self._kernel(record))
            elif isinstance(record, KeyWait):
                spans.append(self._wait(record))
                waits.append((spans[-1], record.released_by))
            else:
                details = {"inside": record.execution.node.name}
                spans.append(self._span(record, record.name, "user", "user", record.execution, details))
        for span, releaser in waits:
            if isinstance(releaser, Execution):
                span.blocked_by = self._kernels.get((releaser.run, releaser.number))
        for execution, seconds in self._recorder.blocking.copy():
            if kernel := self._kernels.get((execution.run, execution.number)):
                total = kernel.details.get("loop_blocked", 0) + round(seconds * 1e6)
                kernel.details = {**kernel.details, "loop_blocked": total}
        return spans

    def _kernel(self, execution: Execution) -> Span:
        node = execution.node
        if node.runs_on in ("loop", "pool"):
            track = "event loop" if node.runs_on == "loop" else "pool"
        else:
            track = self._threads.setdefault(execution.thread, f"thread {len(self._threads) + 1}")
        details = self._details.get(id(node)) or self._details.setdefault(id(node), _describe(node))
        span = self._span(execution, node.name, "kernel", track, execution, details)
        self._follow(span, execution)
        self._kernels[execution.run, execution.number] = span
        return span

    def _wait(self, wait: KeyWait) -> Span:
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

    def _follow(self, span: Span, execution: Execution) -> None:
        span.after = self._last_waits.pop(execution, None) or self._kernels.get(
            (execution.run, execution.cause)
        )
        if span.after is not None:
            span.ready = min(span.start, span.after.end)
        elif execution.cause == 0 and span.run is not None and self._recorder.bound is None:
            span.ready = span.run.start  # under a bound, its key wait may have been dropped

    def _span(
        self, record: Record, name: str, kind: str, track: str, of: Execution | None, details: dict[str, Any]
    ) -> Span:
        outcome = record.outcome  # first, since a thread sets it after the end
        start = self._time(record.start)
        end = max(start, self._time(record.end))
        if of is None:
            return Span(0, name, kind, track, start, end, None, outcome, start, details)
        run = self.run(of.run)
        return Span(0, name, kind, track, start, end, run, outcome, start, details, of.position, of.attempt)

    def _time(self, seconds: float | None) -> float:
        return round(((self._now if seconds is None else seconds) - self._origin) * 1e9) / 1000


class _Device:
    """Records have no span, so a link to one leads on to the work that the record itself came after."""

    def __init__(self, host: _Host, findings: Iterable[tuple[int, tuple[int, ...], str]]) -> None:
        self._host = host
        self._findings: dict[tuple[int, int], list[str]] = {}
        for device, ids, text in findings:
            for id in ids:
                self._findings.setdefault((device, id), []).append(text)
        self._details: dict[tuple[str, int | None], dict[str, Any]] = {}

    def spans(self, records: list[DeviceRecord]) -> list[Span]:
        devices: dict[int, list[DeviceRecord]] = {}
        for record in sorted(records, key=attrgetter("id")):
            devices.setdefault(record.device.number, []).append(record)
        return sorted(chain.from_iterable(map(self._link, devices.values())), key=_by_start)

    def _link(self, records: list[DeviceRecord]) -> list[Span]:
        by_id = {record.id: record for record in records}
        spans = {record.id: self._span(record) for record in records if record.kind in DEVICE_KINDS}
        last: dict[int, DeviceRecord] = {}
        follows: dict[int, int] = {}
        for record in records:
            before, last[record.stream] = last.get(record.stream), record
            others = [before] if record.kind == "wait" else [before, *map(by_id.get, record.after)]
            latest = max(filter(None, others), key=_end, default=None)
            is_decisive = latest is not None and _end(latest) >= record.enqueued
            follows[record.id] = latest.id if latest and is_decisive else record.gate
            free = max(record.enqueued, _end(latest) if latest else 0)
            # The device gives a start as the end less the duration, which may miss by a rounding error.
            if (span := spans.get(record.id)) and (
                record.end is None or abs(span.start - free) < span.end * 1e-12
            ):
                span.start = min(span.end, free)

        def work_behind(id: int) -> Span | None:
            passed = []
            while id in follows and id not in spans:
                passed.append(id)
                id = follows[id]
            follows.update(dict.fromkeys(passed, id))  # so that a long row of records is walked once
            return spans.get(id)

        for id, span in spans.items():
            record = by_id[id]
            span.after = work_behind(follows[id])
            if record.kind == "wait" and (awaited := list(filter(None, map(by_id.get, record.after)))):
                release = max(awaited, key=_end)
                span.blocked_by = work_behind(release.id)
                where = f"{release.name} on {release.stream_name} ({release.source})"
                span.details = {**span.details, "released_by": where, "released_at": release.end}
        return list(spans.values())

    def _span(self, record: DeviceRecord) -> Span:
        details = self._details.get((record.source, record.nbytes))
        if details is None:
            details = self._details[record.source, record.nbytes] = {"source": record.source}
            if record.nbytes is not None:
                details["bytes"] = record.nbytes
        if texts := self._findings.get((record.device.number, record.id)):
            details = {**details, "finding": "\n".join(texts)}
        kind, track = DEVICE_KINDS[record.kind], _on_device(record.stream_name, record.device.number)
        run, outcome = self._host.run(record.run), record.outcome
        return Span(
            0, record.name, kind, track, record.start, _end(record), run, outcome, record.enqueued, details
        )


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
