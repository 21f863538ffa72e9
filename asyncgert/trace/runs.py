"""Finding a run of a trace, and what belongs to it."""

from __future__ import annotations

from collections import defaultdict
from operator import attrgetter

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


class RunTree:
    """What belongs to each run: its own spans, its nested runs, and their spans."""

    def __init__(self, recording: Recording) -> None:
        self._nested: defaultdict[int, list[TracedRun]] = defaultdict(list)
        self._spans: defaultdict[int, list[int]] = defaultdict(list)
        for run in recording.runs:
            if run.parent is not None:
                self._nested[run.parent.id].append(run)
        for id, owner in enumerate(recording.spans.run):
            if owner is not None:
                self._spans[owner.id].append(id)

    def runs_within(self, outer: TracedRun) -> list[TracedRun]:
        """`outer` and its nested runs, in order of start."""
        found = [outer]
        for run in found:  # which grows
            found += self._nested.get(run.id, ())
        return sorted(found, key=attrgetter("start", "id"))

    def spans_within(self, outer: TracedRun) -> list[int]:
        return sorted(id for run in self.runs_within(outer) for id in self._spans.get(run.id, ()))
