"""The critical path: the chain of spans that decided when the work ended.

It starts at the span that ended last and goes backwards. From a span it goes to the one whose end let it
start (`after`). From a wait it goes to the work that ended the wait (`blocked_by`), since that work is what
to speed up. Here `b` waits for a key that `a` holds:

    a      |== a ==|
    b      |..wait.|== b ==|== c ==|      the path is a, b, c

A kernel that was cancelled did not decide anything, so the path goes from it to the failure that cancelled
it.

A batch or a cached call is a run of its own, with nothing before it. So from its start the path goes back to
the first call that waited for it, and on through that call's run.
"""

from __future__ import annotations

from collections.abc import Sequence

from asyncgert.trace.model import CLOCKS, OVERLAYS, WAITS, Clock, SpanTable


def critical_path(spans: SpanTable, ids: Sequence[int], clock: Clock | None) -> list[int]:
    """The path through `ids`. A wait stays on it only if what ended the wait is not one of them."""
    kind, start, end = spans.kind, spans.start, spans.end
    if clock is None:
        clock = "virtual" if any(CLOCKS[kind[id]] == "virtual" for id in ids) else "wall"
    own = [id for id in ids if CLOCKS[kind[id]] == clock and kind[id] not in OVERLAYS]
    if not own:
        return []
    own_ids, first_start = set(own), start[own[0]]
    id: int | None = max(own, key=lambda id: (end[id], kind[id] not in WAITS, id))
    path: list[int] = []
    # On a device a failure cancels nothing: the stream goes on with its queue.
    seen, failures = set(), _FailedSpans(spans, own if clock == "wall" else ())
    # By the id of a batch's or a cache's run. In reverse, so that the first is kept.
    callers = {
        run.id: id
        for id in reversed(own)
        if kind[id] == "shared"
        and (blocker := spans.blocked_by[id]) is not None
        and (run := spans.run[blocker])
    }
    while id is not None and end[id] >= first_start and id not in seen:
        seen.add(id)
        after, blocker = spans.after[id], spans.blocked_by[id]
        if after is None and callers and (run := spans.run[id]) and run.id in callers:
            after = spans.after[callers[run.id]]
        if kind[id] in WAITS and end[id] == start[id] and spans.outcome[id] == "ok":
            id = after  # it did not have to wait
        elif (failure := failures.that_cancelled(id, path[-1] if path else None)) is not None:
            id = failure
        elif blocker is not None and end[blocker] <= end[id] and (blocker in own_ids or id not in own_ids):
            id = blocker
        else:
            if id in own_ids:
                path.append(id)
            # After a failure, a guarder follows nodes that were skipped. What let it start is the failure.
            failure = failures.last_before(id, start[id])
            id = failure if failure is not None and (after is None or end[after] < end[failure]) else after
    return path[::-1]


class _FailedSpans:
    """The failed spans of each failed run, without the attempts that were retried."""

    def __init__(self, spans: SpanTable, ids: Sequence[int]) -> None:
        self._spans = spans
        self._by_run: dict[int, list[int]] = {}
        retried = {spans.after[id] for id in ids if spans.attempt[id] > 1}
        for id in ids:
            run = spans.run[id]
            if spans.outcome[id] == "failed" and run and run.outcome == "failed" and id not in retried:
                self._by_run.setdefault(run.id, []).append(id)

    def that_cancelled(self, id: int, following: int | None) -> int | None:
        """The failure that cancelled this span, if any. `following` is the span after it on the path.

        If that belongs to another run, this span held it up with a key, and so stays on the path.
        """
        spans = self._spans
        if spans.outcome[id] != "cancelled" or (
            following is not None and spans.run[following] is not spans.run[id]
        ):
            return None
        return self.last_before(id, spans.end[id])

    def last_before(self, id: int, time: float) -> int | None:
        run, end = self._spans.run[id], self._spans.end
        if run is None or run.id not in self._by_run:
            return None
        earlier = [other for other in self._by_run[run.id] if end[other] <= time and other != id]
        return max(earlier, key=end.__getitem__, default=None)
