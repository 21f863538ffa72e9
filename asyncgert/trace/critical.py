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
    path, seen = [], set()
    while span is not None and span.end >= first_start and span.id not in seen:
        seen.add(span.id)
        blocker = span.blocked_by
        if span.kind in WAITS and span.end == span.start and span.outcome == "ok":
            span = span.after
        elif blocker and blocker.end <= span.end and (blocker.id in own_ids or span.id not in own_ids):
            span = blocker
        else:
            if span.id in own_ids:
                path.append(span)
            span = span.after
    return path[::-1]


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
    key = wanted.id if isinstance(wanted, TracedRun) else wanted
    found = [run for run in timeline.runs if key in (run.id, str(run))]
    if not found:
        slowest = sorted(timeline.runs, key=lambda run: -run.duration)[:5]
        known = f"its slowest are {[str(run) for run in slowest]}" if slowest else "it has no runs"
        raise TraceError(f"the trace has no run {key!r}; {known}")
    return max(found, key=lambda run: run.duration)
