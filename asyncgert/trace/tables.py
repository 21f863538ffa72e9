"""What the summary's tables are made of, and those that both clocks have."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import NamedTuple, TypeVar

from asyncgert.text import columns, counted
from asyncgert.trace.critical import critical_path
from asyncgert.trace.model import Clock, Span, SpanTable, TracedRun

MOST_ROWS = 12
Key = TypeVar("Key")


class Row(NamedTuple):
    cells: list[str]
    target: int | TracedRun | None  # the span or the run that it leads to on the page


@dataclass(frozen=True)
class Table:
    title: str
    names: Sequence[str]  # the headers of the columns of text
    figures: Sequence[str]  # and of the columns of numbers, which come after those
    rows: list[Row]
    note: str = ""

    def without_blanks(self) -> Table:
        """Without the columns of text that no row fills, such as the runs of a device that has none."""
        used = [any(column) for column in zip(*(row.cells for row in self.rows), strict=True)]
        if all(used):
            return self
        rows = [Row(list(compress(cells, used)), target) for cells, target in self.rows]
        return replace(self, names=list(compress(self.names, used)), rows=rows)

    def __str__(self) -> str:
        body = columns([[*self.names, *self.figures], *(row.cells for row in self.rows)], len(self.figures))
        return "\n  ".join([self.title, *body, *([self.note] if self.note else [])])


NO_TABLE = Table("", [], [], [])  # one without rows is left out


def path_table(spans: SpanTable, ids: Sequence[int], clock: Clock) -> Table:
    path = critical_path(spans, ids, clock)
    title, duration = f"Critical path ({clock} clock)", spans.duration
    if not path:
        return NO_TABLE
    extent, longest = extent_of(spans, path), heapq.nlargest(MOST_ROWS, path, key=duration)
    if len(longest) < len(path):
        longest = [id for id in longest if duration(id) >= duration(longest[0]) / 100]
    rows = []
    for span in map(spans.unlinked, filter(set(longest).__contains__, path)):
        times = map(show_time, [span.start - spans.start[path[0]], span.duration])
        rows.append(Row([describe(span), str(span.run or ""), span.track, *times], span.id))
    note = f"{counted(len(path), 'span')} over {show_time(extent)}"
    if (gaps := extent - sum(map(duration, path))) >= 0.001:
        note += f", with {show_time(gaps)} between them"
    note += "." if len(path) == len(rows) else "; only the longest are listed."
    name, group = max(grouped(path, spans.name).items(), key=lambda item: sum(map(duration, item[1])))
    if len(group) > 1:
        note += f" The {len(group):,} of {name!r} take {percent(sum(map(duration, group)), extent)}."
    return Table(title, ["span", "run", "track"], ["offset", "time"], rows, note)


def time_by_name(
    spans: SpanTable, ids: list[int], title: str, what: str, delay: str | None, counts: str = "calls"
) -> Table:
    """`delay` is the header of a last column, with the total time from `ready` to `start`."""

    def row(name: str, group: list[int]) -> list[str]:
        total = sum(map(spans.duration, group))
        times = [total, total / len(group), max(map(spans.duration, group))]
        if delay:
            times.append(sum(spans.start[id] - spans.ready[id] for id in group))
        return [name, f"{len(group):,}", *map(show_time, times)]

    figures = [counts, "total", "mean", "longest", *([delay] if delay else [])]
    return ranking(title, [what], figures, grouped(ids, spans.name), row, spans.duration)


def ranking(
    title: str,
    names: list[str],
    figures: list[str],
    groups: dict[Key, list[int]],
    row: Callable[[Key, list[int]], list[str]],
    weight: Callable[[int], float],
) -> Table:
    """A table with a `row` for each of the groups of spans whose total `weight` is greatest.

    A row leads to the heaviest span of its group.
    """
    heaviest = heapq.nlargest(MOST_ROWS, groups, key=lambda name: sum(map(weight, groups[name])))
    rows = [Row(row(name, groups[name]), max(groups[name], key=weight, default=None)) for name in heaviest]
    return Table(title, names, figures, rows, and_more(len(groups) - len(rows)))


def and_more(count: int) -> str:
    return f"And {count:,} more." if count > 0 else ""


def grouped(ids: Sequence[int], column: list[str]) -> dict[str, list[int]]:
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for id in ids:
        groups[column[id]].append(id)
    return groups


def extent_of(spans: SpanTable, ids: Sequence[int], runs: Sequence[TracedRun] = ()) -> float:
    """From the first start to the last end."""
    starts = chain(map(spans.start.__getitem__, ids), (run.start for run in runs))
    ends = chain(map(spans.end.__getitem__, ids), (run.end for run in runs))
    return max(ends) - min(starts)


def describe(span: Span) -> str:
    return str(span) if span.outcome == "ok" else f"{span}, {span.outcome}"


def show_time(microseconds: float) -> str:
    for unit, size in ("s", 1e6), ("ms", 1e3):
        if microseconds >= size:
            return f"{microseconds / size:,.2f} {unit}"
    return f"{microseconds:.4g} us" if microseconds >= 0.001 else "0 us"


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"
