"""What went wrong and where the time went, as tables that the terminal and the page both show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from asyncgert.text import counted, printable
from asyncgert.trace.device_tables import device_tables
from asyncgert.trace.host_tables import host_tables, slowest_runs
from asyncgert.trace.model import CLOCKS, Recording, TracedRun
from asyncgert.trace.runs import RunTree
from asyncgert.trace.tables import MOST_ROWS, Table, extent_of, path_table, show_time
from asyncgert.trace.trouble import Trouble


@dataclass(frozen=True)
class Summary:
    headline: str
    trouble: str  # the counts of all that the next two list
    trouble_tables: list[Table]
    findings: list[str]
    tables: list[Table]

    def __str__(self) -> str:
        head = printable(self.headline) + (self.trouble and f"\nTrouble: {self.trouble}")
        findings = ["Finding: " + "\n  ".join(map(printable, text.split("\n"))) for text in self.findings]
        return "\n\n".join([head, *map(str, self.trouble_tables), *findings, *map(str, self.tables)])


class Summariser:
    """Does once what takes a pass over the whole recording, since a page summarises thousands of runs."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._findings = list(dict.fromkeys(recording.findings))
        self._peaks: Counter[str] = Counter()
        for sample in recording.memory:
            self._peaks[sample.device] = max(self._peaks[sample.device], sample.in_use)

    @cached_property
    def tree(self) -> RunTree:
        return RunTree(self._recording)

    def summarise(self, run: TracedRun | None = None, most_troubles: int = MOST_ROWS) -> Summary:
        spans = self._recording.spans
        ids: Sequence[int] = range(len(spans)) if run is None else self.tree.spans_within(run)
        runs = self._recording.runs if run is None else self.tree.runs_within(run)
        on_host = [id for id in ids if CLOCKS[spans.kind[id]] == "wall"]
        on_device = ids[len(on_host) :]  # the wall clock's spans come first
        trouble = Trouble(spans, ids, runs)
        tables = [
            slowest_runs(runs),
            trouble.survived(),
            path_table(spans, on_host, "wall"),
            path_table(spans, on_device, "virtual"),
            *host_tables(spans, on_host),
            *device_tables(spans, on_device, self._peaks),
        ]
        facts = [f"{counted(len(ids), 'span')} in {counted(len(runs), 'run')}"]
        if on_host or runs:
            facts.append(f"{show_time(extent_of(spans, on_host, runs))} by the wall clock")
        if on_device:
            facts.append(f"{show_time(extent_of(spans, on_device))} by the virtual clock")
        if self._peaks and run is None:
            facts.append(f"at most {max(self._peaks.values()):,} bytes of device memory")
        if unfinished := sum(spans.outcome[id] == "unfinished" for id in ids):
            facts.append(f"{unfinished:,} unfinished")
        return Summary(
            ("" if run is None else f"{run}: ") + ", ".join(facts),
            trouble.counts(len(self._findings)),
            _with_rows([trouble.failures(most_troubles), trouble.unmet_collectives(most_troubles)]),
            self._findings,
            _with_rows(tables),
        )


def _with_rows(tables: Iterable[Table]) -> list[Table]:
    return [table.without_blanks() for table in tables if table.rows]
