"""The spans of the wall clock, and the runs that they belong to.

Records are taken in order of start, so whatever a span came after already has its span. A kernel comes after
its wait for keys if it had one, and that, or else the kernel, after the kernel that made it ready:

    producer <-after- "consumer waits for db" <-after- consumer
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple

from asyncgert.hooks import Execution, NodeInfo, Production, RunInfo, UserSpan, Wait
from asyncgert.trace.failures import brief_location
from asyncgert.trace.model import SpanTable, TracedRun
from asyncgert.trace.recorder import KeyWait, Record, Recorder
from asyncgert.trace.steps import StepRecord


class _SharedPart(NamedTuple):
    """A member's wait for the execution itself. In a batch, a wait for its start comes first."""

    wait: Wait
    start: float


def _with_shared_parts(
    records: Iterable[Execution | UserSpan | Wait | KeyWait | StepRecord],
) -> Iterator[Any]:
    for record in records:
        if not isinstance(record, Wait) or record.kind != "cache":
            yield record
        if isinstance(record, Wait) and (start := record.start if record.kind == "cache" else record.began):
            yield _SharedPart(record, start)


class HostSpans:
    def __init__(self, recorder: Recorder, spans: SpanTable) -> None:
        self._recorder, self._spans = recorder, spans
        self._now = perf_counter()
        self._origin = recorder.origin or self._now
        self.runs: dict[RunInfo, TracedRun] = {}
        self._kernels: defaultdict[RunInfo, dict[int, int]] = defaultdict(dict)  # ids, by execution number
        self._last_waits: dict[Execution, int] = {}
        self._details: dict[int, dict[str, Any]] = {}  # shared by all of a node's spans
        self._threads: dict[int, str] = {}
        self._failures = dict(recorder.failures.copy())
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
            outcome, details = record.outcome, record.failure or {}
            run = TracedRun(record.id, info.graph, info.part, label, start, end, outcome, parent, details)
            self.runs[info] = run
        return run

    def add(self, records: Iterable[Execution | UserSpan | Wait | KeyWait | StepRecord]) -> None:
        spans, releasers, members = self._spans, {}, {}
        for record in sorted(_with_shared_parts(records), key=attrgetter("start")):
            if isinstance(record, Execution):
                self._kernel(record)
            elif isinstance(record, _SharedPart):
                members[self._shared(record)] = record.wait.shared
            elif isinstance(record, Wait):
                (self._batch_wait if record.kind == "batch" else self._flow_wait)(record)
            elif isinstance(record, KeyWait):
                releasers[self._wait(record)] = record.released_by
            elif isinstance(record, StepRecord):
                self._span(record, record.name, "step", record.track, None, record.details)
            else:
                details = {"inside": record.execution.node.name}
                self._span(record, record.name, "user", "user", record.execution, details)
        for wait, releaser in releasers.items():
            if isinstance(releaser, Execution):
                spans.blocked_by[wait] = self._kernels[releaser.run].get(releaser.number)
        for member, shared in members.items():
            if shared is not None:  # its last attempt ended the wait
                spans.blocked_by[member] = max(self._kernels[shared].values(), default=None)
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
        if execution.run.members:
            details = {**details, "batch": execution.run.members}
        elif isinstance(execution, Production) and execution.end is not None:
            details = {**details, "items": execution.items}
        span = self._span(execution, node.name, "kernel", track, execution, details)
        self._follow(span, execution)
        self._kernels[execution.run][execution.number] = span

    def _wait(self, wait: KeyWait) -> int:
        waiter = wait.waiter if isinstance(wait.waiter, Execution) else None
        name = f"{waiter.node.name if waiter else wait.waiter} waits for {', '.join(wait.keys)}"
        details: dict[str, Any] = {"keys": list(wait.keys), "holders": list(map(_name, wait.holders))}
        if wait.rates:
            details["rates"] = list(wait.rates)
        if wait.released_by is not None:
            details["released_by"] = _name(wait.released_by)
        # A node waits for its keys before it starts. A wait after that is a critical section's, inside it.
        is_inside_kernel = waiter is not None and 0 < waiter.start <= wait.start
        if waiter is not None and is_inside_kernel and waiter.node.keys:
            details["holding"] = list(waiter.node.keys)
        span = self._span(wait, name, "key-wait", "key waits", waiter, details)
        if waiter is not None and not is_inside_kernel:
            self._follow(span, waiter)
            self._last_waits[waiter] = span
        return span

    def _batch_wait(self, wait: Wait) -> None:
        execution, spans = wait.execution, self._spans
        details = {"keys": list(execution.node.keys)} if execution.node.keys else {}
        name = f"{execution.node.name} waits for its batch"
        span = self._span(wait, name, "batch-wait", "batch waits", execution, details)
        if wait.began is not None:
            spans.end[span], spans.outcome[span], spans.details[span] = self._time(wait.began), "ok", details
        self._follow(span, execution)
        self._last_waits[execution] = self._kernels[execution.run][execution.number] = span

    def _shared(self, part: _SharedPart) -> int:
        wait, execution, spans = part.wait, part.wait.execution, self._spans
        fact = (
            {"batch": wait.shared.members} if wait.shared and wait.shared.members else {"cache": wait.detail}
        )
        details = {**_describe(execution.node), **fact}
        span = self._span(wait, execution.node.name, "shared", "shared calls", execution, details)
        spans.start[span] = spans.ready[span] = self._time(part.start)
        spans.end[span] = max(spans.end[span], spans.start[span])
        self._follow(span, execution)
        self._kernels[execution.run][execution.number] = span
        return span

    def _flow_wait(self, wait: Wait) -> None:
        kernel = wait.execution.node.name
        name = f"{kernel} waits for {wait.detail if wait.kind == 'flow' else 'its readers'}"
        self._span(wait, name, "flow-wait", "flow waits", wait.execution, {"inside": kernel})

    def _follow(self, span: int, execution: Execution) -> None:
        """Link `span`, a kernel or its wait for keys, to what let it start."""
        spans = self._spans
        after = self._last_waits.pop(execution, self._kernels[execution.run].get(execution.cause))
        if after is not None:
            spans.after[span], spans.ready[span] = after, min(spans.start[span], spans.end[after])
        elif execution.cause == 0 and (run := spans.run[span]) and self._recorder.bound is None:
            spans.ready[span] = run.start  # with a bound we cannot tell: its key wait may have been dropped

    def _span(
        self, record: Record, name: str, kind: str, track: str, of: Execution | None, details: dict[str, Any]
    ) -> int:
        outcome = record.outcome  # read before `end`, as another thread may be setting `end` and then this
        start = self._time(record.start)
        end = max(start, self._time(record.end))
        if outcome == "failed":
            details = {**details, **self._failures.get(record, {})}
        run, position, attempt = (self.run(of.run), of.position, of.attempt) if of else (None, (), 1)
        return self._spans.add(name, kind, track, start, end, run, outcome, start, details, position, attempt)

    def _time(self, seconds: float | None) -> float:
        return round(((self._now if seconds is None else seconds) - self._origin) * 1e9) / 1000


def _describe(node: NodeInfo) -> dict[str, Any]:
    details: dict[str, Any] = {"type": node.type, "source": brief_location(node.location)}
    if node.compute_node is not None:
        details["operator"] = node.compute_node
    if node.keys:
        details["keys"] = list(node.keys)
    return details


def _name(party: Execution | str) -> str:
    if isinstance(party, str):
        return party
    return party.node.name if party.run.label is None else f"{party.node.name} of {party.run.label}"
