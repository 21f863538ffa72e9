"""What went wrong in a trace: runs that failed, and why, and collectives that could not end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from asyncgert.text import counted
from asyncgert.trace.model import CLOCKS, OVERLAYS, SpanTable, TracedRun
from asyncgert.trace.tables import NO_TABLE, Row, Table, and_more, describe, grouped, ranking


class Trouble:
    """Among the spans `ids` and their `runs`."""

    def __init__(self, spans: SpanTable, ids: Sequence[int], runs: list[TracedRun]) -> None:
        self._spans = spans
        self._failed_runs = [run for run in runs if run.outcome == "failed"]
        # An overlay fails along with the span that it lies on.
        failed = [id for id in ids if spans.outcome[id] == "failed" and spans.kind[id] not in OVERLAYS]
        self._by_run: defaultdict[TracedRun | None, list[int]] = defaultdict(list)
        for id in failed:
            self._by_run[spans.run[id]].append(id)
        self._outside_runs = self._by_run.pop(None, [])
        self._retried = {spans.after[id] for id in ids if spans.attempt[id] > 1} if failed else set()
        unmet = [id for id in ids if spans.kind[id] == "collective" and "absent" in spans.details[id]]
        # The first on each track, as later ones follow from that.
        self._unmet = [own[0] for own in grouped(unmet, spans.track).values()]

    def counts(self, findings: int) -> str:
        """Such as "1 failed run, 2 findings". Empty if all is well."""
        counts = [
            (len(self._failed_runs), "failed run", None),
            (len(self._outside_runs), "failure outside any run", "failures outside any run"),
            (len(self._unmet), "collective that lacks a rank", "collectives that lack a rank"),
            (findings, "finding", None),
        ]
        return ", ".join(counted(*count) for count in counts if count[0])

    def failures(self, most: int) -> Table:
        """A row for each failed run, and for each failed span that has no run."""
        spans, rows = self._spans, []
        for run in self._failed_runs[:most]:
            culprit = self._culprit(run)
            name = "" if culprit is None else str(spans.unlinked(culprit))
            rows.append(Row([str(run), name, *_why(run.details)], run if culprit is None else culprit))
        for id in self._outside_runs[: most - len(rows)]:
            rows.append(Row(["", str(spans.unlinked(id)), *_why(spans.details[id])], id))
        note = and_more(len(self._failed_runs) + len(self._outside_runs) - len(rows))
        return Table("Failures", ["run", "span", *_WHY.values()], [], rows, note)

    def unmet_collectives(self, most: int) -> Table:
        spans, rows = self._spans, []
        for id in self._unmet[:most]:
            facts = (spans.details[id].get(key, "") for key in ("communicator", "absent", "source"))
            rows.append(Row([describe(spans.unlinked(id)), spans.track[id], *facts], id))
        names = ["collective", "stream", "communicator", "lacks", "called at"]
        return Table("Collectives that lack a rank", names, [], rows, and_more(len(self._unmet) - len(rows)))

    def survived(self) -> Table:
        """Such as attempts that a retry or a fallback made good. They cost time, but are no trouble."""
        spans = self._spans
        groups: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for run, ids in self._by_run.items():
            for id in ids if run is not None and run.outcome != "failed" else ():
                groups[spans.name[id], *_why(spans.details[id])[:2]].append(id)
        if not groups:
            return NO_TABLE

        def row(names: tuple[str, ...], group: list[int]) -> list[str]:
            return [*names, f"{len(group):,}"]

        title, names = "Failures that did not fail their run", ["span", "error", "raised at"]
        return ranking(title, names, ["count"], groups, row, lambda id: 1)

    def _culprit(self, run: TracedRun) -> int | None:
        """The span whose exception the run raised. An older trace cannot tell, so the first to fail."""
        spans = self._spans

        def innocence(id: int) -> tuple[bool, bool, bool, float]:
            has_other_error = _why(spans.details[id]) != _why(run.details)
            return has_other_error, id in self._retried, CLOCKS[spans.kind[id]] == "virtual", spans.end[id]

        return min(self._by_run.get(run, ()), key=innocence, default=None)


_WHY = {"error": "error", "raised_at": "raised at", "message": "message"}  # details, and their headers


def _why(details: Mapping[str, Any]) -> list[str]:
    return [details.get(key, "") for key in _WHY]
