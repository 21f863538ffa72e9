"""The critical path: from the span that ended last, back through whatever let each one go on."""

from __future__ import annotations

from collections.abc import Iterator

from asyncgert.errors import TraceError
from asyncgert.trace.model import WAITS, Clock, Span, Timeline, TracedRun


def critical_path(spans: list[Span], clock: Clock | None) -> list[Span]:
    """The path through `spans`. A wait stays on it only if what ended the wait is not one of them."""
    if clock is None:
        clock = "virtual" if any(span.clock == "virtual" for span in spans) else "wall"
    own = [span for span in spans if span.clock == clock and span.kind != "user"]
    if not own:
        return []
    own_ids, first_start = {span.id for span in own}, min(span.start for span in own)
    span: Span | None = max(own, key=lambda span: (span.end, span.kind not in WAITS, span.id))
    path: list[Span] = []
    seen, failures = set(), _failures(own)
    while span is not None and span.end >= first_start and span.id not in seen:
        seen.add(span.id)
        blocker = span.blocked_by
        if span.kind in WAITS and span.end == span.start and span.outcome == "ok":
            span = span.after
        elif failure := _cancelled_by(span, path[-1] if path else None, failures):
            span = failure
        elif blocker and blocker.end <= span.end and (blocker.id in own_ids or span.id not in own_ids):
            span = blocker
        else:
            if span.id in own_ids:
                path.append(span)
            # Clean-up may follow a node that never ran, and then names that node's cause.
            failure = _last_failure(failures, span, span.start)
            span = failure if failure and (span.after is None or span.after.end < failure.end) else span.after
    return path[::-1]


def _failures(spans: list[Span]) -> dict[int, list[Span]]:
    """What may have ended each failed run. An attempt that another followed did not."""
    retried = {span.after.id for span in spans if span.attempt > 1 and span.after}
    failures: dict[int, list[Span]] = {}
    for span in spans:
        has_failed = span.outcome == "failed" and span.clock == "wall"  # a stream goes on after a fault
        if has_failed and span.run and span.run.outcome == "failed" and span.id not in retried:
            failures.setdefault(span.run.id, []).append(span)
    return failures


def _cancelled_by(span: Span, following: Span | None, failures: dict[int, list[Span]]) -> Span | None:
    """The failure that cut `span` short, unless it is on the path for keeping another run waiting."""
    if span.outcome != "cancelled" or (following and following.run is not span.run):
        return None
    return _last_failure(failures, span, span.end)


def _last_failure(failures: dict[int, list[Span]], span: Span, by: float) -> Span | None:
    if span.run is None or span.run.id not in failures:
        return None
    earlier = [other for other in failures[span.run.id] if other.end <= by and other is not span]
    return max(earlier, key=lambda failure: failure.end, default=None)


def spans_by_run(timeline: Timeline) -> dict[int, list[Span]]:
    """Each run's spans, with those of its nested runs."""
    own: dict[int, list[Span]] = {run.id: [] for run in timeline.runs}
    for span in timeline.spans:
        for run in lineage(span.run):
            own[run.id].append(span)
    return own


def lineage(run: TracedRun | None) -> Iterator[TracedRun]:
    while run is not None:
        yield run
        run = run.parent


def find_run(timeline: Timeline, wanted: TracedRun | str | int) -> TracedRun:
    """By the run itself, its id or its label. Of several with one label, the slowest."""
    key = str(wanted)
    if isinstance(wanted, TracedRun):  # every trace counts its runs from 1
        found = [
            run for run in timeline.runs if (run.id, run.start, str(run)) == (wanted.id, wanted.start, key)
        ]
        if not found:
            raise TraceError(f"the run {key!r} is of another trace, or this bounded one has dropped it")
    else:
        found = [run for run in timeline.runs if str(run) == key]
        numbered = [run for run in timeline.runs if run.id == wanted]
        if found and numbered and found != numbered:
            raise TraceError(
                f"{wanted} is the label of one run and the id of another; pass {key!r} or one of `trace.runs`"
            )
        found = found or numbered
    if not found:
        slowest = sorted(timeline.runs, key=lambda run: -run.duration)[:5]
        known = f"its slowest are {[str(run) for run in slowest]}" if slowest else "it has no runs"
        raise TraceError(f"the trace has no run {wanted!r}; {known}")
    return max(found, key=lambda run: run.duration)
