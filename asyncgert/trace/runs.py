"""Finding a run of a trace, and what belongs to it."""

from __future__ import annotations

from asyncgert.errors import TraceError
from asyncgert.trace.model import Recording, TracedRun


def find_run(recording: Recording, wanted: TracedRun | str | int) -> TracedRun:
    """By the run itself, its id or its label. Of several with one label, the slowest."""
    key = str(wanted)
    if isinstance(wanted, TracedRun):  # every trace counts its runs from 1
        found = [
            run for run in recording.runs if (run.id, run.start, str(run)) == (wanted.id, wanted.start, key)
        ]
        if not found:
            raise TraceError(f"the run {key!r} is of another trace, or this bounded one has dropped it")
    else:
        found = [run for run in recording.runs if str(run) == key]
        numbered = [run for run in recording.runs if run.id == wanted]
        if found and numbered and found != numbered:
            raise TraceError(
                f"{wanted} is the label of one run and the id of another; pass {key!r} or one of `trace.runs`"
            )
        found = found or numbered
    if not found:
        slowest = sorted(recording.runs, key=lambda run: -run.duration)[:5]
        known = f"its slowest are {[str(run) for run in slowest]}" if slowest else "it has no runs"
        raise TraceError(f"the trace has no run {wanted!r}; {known}")
    return max(found, key=lambda run: run.duration)


def runs_within(recording: Recording, outer: TracedRun) -> list[TracedRun]:
    """`outer` and its nested runs."""
    found = {outer.id: outer}
    for run in recording.runs:
        if run.parent is not None and run.parent.id in found:
            found[run.id] = run
    return list(found.values())


def spans_by_run(recording: Recording) -> dict[int, list[int]]:
    """The ids of each run's spans, with those of its nested runs."""
    own: dict[int, list[int]] = {run.id: [] for run in recording.runs}
    for id, run in enumerate(recording.spans.run):
        while run is not None:
            own[run.id].append(id)
            run = run.parent
    return own
