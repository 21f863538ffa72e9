"""Where the time went, as tables that the terminal and the page both show."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter

from asyncgert.text import printable
from asyncgert.trace.critical import critical_path, lineage, spans_by_run
from asyncgert.trace.model import WAITS, Clock, Span, Timeline, TracedRun

_MOST_ROWS = 12
_duration = attrgetter("duration")
Interval = tuple[float, float]


@dataclass(frozen=True)
class Table:
    title: str
    names: Sequence[str]  # the headers of the columns of text
    figures: Sequence[str]  # and of the columns of numbers, which come after those
    rows: list[list[str]]
    note: str = ""

    def __str__(self) -> str:
        lines = [[*self.names, *self.figures], *[list(map(printable, row)) for row in self.rows]]
        for column in range(len(lines[0])):
            width = max(len(line[column]) for line in lines)
            for line in lines:
                line[column] = (str.ljust if column < len(self.names) else str.rjust)(line[column], width)
        body = ["  ".join(line).rstrip() for line in lines]
        return "\n  ".join([self.title, *body, *([self.note] if self.note else [])])


@dataclass(frozen=True)
class Summary:
    headline: str
    findings: list[str]
    tables: list[Table]

    def __str__(self) -> str:
        findings = ["Finding: " + "\n  ".join(map(printable, text.split("\n"))) for text in self.findings]
        return "\n\n".join([printable(self.headline), *findings, *map(str, self.tables)])


def summarise(timeline: Timeline, run: TracedRun | None = None) -> Summary:
    spans = timeline.spans if run is None else spans_by_run(timeline)[run.id]
    runs = [other for other in timeline.runs if run is None or run in lineage(other)]
    kinds = _grouped(spans, attrgetter("kind"))
    kernels = kinds.get("kernel", [])
    on_device = [span for span in spans if span.clock == "virtual"]
    tables = [
        _slowest_runs(runs),
        _path(spans, "wall"),
        _path(spans, "virtual"),
        _time_by_name("Time by kernel (wall clock)", "kernel", "ready", kernels),
        _time_by_name("Time by user span (wall clock)", "span", None, kinds.get("user", [])),
        _contention(kinds.get("key-wait", [])),
        _loop_blockers(kernels),
        _time_by_name("Time by device work (virtual clock)", "work", "queued", _work(on_device)),
        _streams(on_device),
    ]
    facts = [f"{_count(len(spans), 'span')} in {_count(len(runs), 'run')}"]
    on_host: list[Span | TracedRun] = [*runs, *[span for span in spans if span.clock == "wall"]]
    if on_host:
        facts.append(f"{show_time(_extent(on_host))} by the wall clock")
    if on_device:
        facts.append(f"{show_time(_extent(on_device))} by the virtual clock")
    if timeline.memory and run is None:
        facts.append(f"at most {max(size for _, _, size in timeline.memory):,} bytes of device memory")
    if unfinished := sum(span.outcome == "unfinished" for span in spans):
        facts.append(f"{unfinished:,} unfinished")
    headline = ("" if run is None else f"{run}: ") + ", ".join(facts)
    return Summary(headline, timeline.findings, [table for table in tables if table.rows])


def show_time(microseconds: float) -> str:
    for unit, size in ("s", 1e6), ("ms", 1e3):
        if microseconds >= size:
            return f"{microseconds / size:,.2f} {unit}"
    return f"{microseconds:.4g} us" if microseconds >= 0.001 else "0 us"


def _slowest_runs(runs: list[TracedRun]) -> Table:
    slowest = heapq.nlargest(5, runs, key=_duration)
    rows = [[str(run), run.graph, run.outcome, show_time(run.duration)] for run in slowest]
    note = ""
    if len(runs) > len(rows):
        median = sorted(map(_duration, runs))[len(runs) // 2]
        note = f"The median of all {len(runs):,} is {show_time(median)}."
    return Table("Slowest runs", ["run", "graph", "outcome"], ["time"], rows, note)


def _path(spans: list[Span], clock: Clock) -> Table:
    path = critical_path(spans, clock)
    title = f"Critical path ({clock} clock)"
    if not path:
        return Table(title, [], [], [])
    extent, longest = _extent(path), heapq.nlargest(_MOST_ROWS, path, key=_duration)
    if len(longest) < len(path):
        longest = [span for span in longest if span.duration >= longest[0].duration / 100]
    shown = {span.id for span in longest}
    rows = [
        [
            _describe(span),
            str(span.run or ""),
            span.track,
            *map(show_time, [span.start - path[0].start, span.duration]),
        ]
        for span in path
        if span.id in shown
    ]
    note = f"{_count(len(path), 'span')} over {show_time(extent)}"
    if (gaps := extent - sum(map(_duration, path))) >= 0.001:
        note += f", with {show_time(gaps)} between them"
    note += "." if len(path) == len(rows) else "; only the longest are listed."
    name, group = max(
        _grouped(path, attrgetter("name")).items(), key=lambda item: sum(map(_duration, item[1]))
    )
    if len(group) > 1:
        note += f" The {len(group):,} of {name!r} take {_percent(sum(map(_duration, group)), extent)}."
    return Table(title, ["span", "run", "track"], ["offset", "time"], rows, note)


def _describe(span: Span) -> str:
    return str(span) if span.outcome == "ok" else f"{span}, {span.outcome}"


def _time_by_name(title: str, what: str, delay: str | None, spans: list[Span]) -> Table:
    def row(name: str, group: list[Span]) -> list[str]:
        total = sum(map(_duration, group))
        times = [total, total / len(group), max(map(_duration, group))]
        if delay:
            times.append(sum(span.start - span.ready for span in group))
        return [name, f"{len(group):,}", *map(show_time, times)]

    figures = ["calls", "total", "mean", "longest", *([delay] if delay else [])]
    return _ranking(title, [what], figures, _grouped(spans, attrgetter("name")), row)


def _contention(waits: list[Span]) -> Table:
    keys: dict[str, list[Span]] = {}
    for wait in waits:
        for key in wait.details["keys"]:
            keys.setdefault(key, []).append(wait)

    def row(key: str, group: list[Span]) -> list[str]:
        holders = Counter(
            wait.blocked_by.name if wait.blocked_by else wait.details["holders"][0]
            for wait in group
            if wait.blocked_by or wait.details["holders"]
        )
        times = sum(map(_duration, group)), max(map(_duration, group))
        held_by = ", ".join(name for name, _ in holders.most_common(2))
        return [key, held_by, f"{len(group):,}", *map(show_time, times)]

    table = _ranking("Contention by key", ["key", "mostly behind"], ["waits", "total", "longest"], keys, row)
    inner: Counter[tuple[str, str]] = Counter()
    for wait in waits:
        for pair in product(wait.details.get("holding", ()), wait.details["keys"]):
            inner[pair] += round(wait.duration)
    notes = [
        f"Holders of {outer!r} waited {show_time(time)} for {key!r}, which may be the real limit."
        for (outer, key), time in inner.most_common(2)
        if outer in keys
    ]
    return replace(table, note=" ".join([table.note, *notes]).strip())


def _loop_blockers(kernels: list[Span]) -> Table:
    def blocked(span: Span) -> float:
        return float(span.details["loop_blocked"])

    def row(name: str, group: list[Span]) -> list[str]:
        times = sum(map(blocked, group)), max(map(blocked, group))
        return [name, str(group[0].details["source"]), f"{len(group):,}", *map(show_time, times)]

    groups = _grouped([span for span in kernels if "loop_blocked" in span.details], attrgetter("name"))
    title = "Kernels that blocked the event loop"
    return _ranking(title, ["kernel", "added at"], ["calls", "total", "longest"], groups, row, blocked)


def _streams(spans: list[Span]) -> Table:
    groups = _grouped(spans, attrgetter("track"))
    busy = {name: _merged(_work(group)) for name, group in groups.items()}
    shared = list(_covered_twice(interval for intervals in busy.values() for interval in intervals))
    extent = _extent(spans) if spans else 0

    def row(name: str, group: list[Span]) -> list[str]:
        used = _length(busy[name])
        overlapped = _length(_covered_twice([*busy[name], *shared]))
        waiting = _length(_merged([span for span in group if span.kind in WAITS]))
        shares = _percent(used, extent), _percent(overlapped, used)
        return [name, f"{len(_work(group)):,}", show_time(used), *shares, show_time(waiting)]

    figures = ["work", "busy", "use", "overlap", "waiting"]
    return _ranking("Streams (virtual clock)", ["stream"], figures, groups, row, _time_at_work)


def _ranking(
    title: str,
    names: list[str],
    figures: list[str],
    groups: dict[str, list[Span]],
    row: Callable[[str, list[Span]], list[str]],
    weight: Callable[[Span], float] = _duration,
) -> Table:
    heaviest = heapq.nlargest(_MOST_ROWS, groups, key=lambda name: sum(map(weight, groups[name])))
    note = f"And {len(groups) - len(heaviest):,} more." if len(groups) > len(heaviest) else ""
    return Table(title, names, figures, [row(name, groups[name]) for name in heaviest], note)


def _grouped(spans: list[Span], key: Callable[[Span], str]) -> dict[str, list[Span]]:
    groups: dict[str, list[Span]] = {}
    for span in spans:
        groups.setdefault(key(span), []).append(span)
    return groups


def _work(spans: list[Span]) -> list[Span]:
    return [span for span in spans if span.kind not in WAITS]


def _time_at_work(span: Span) -> float:
    return 0 if span.kind in WAITS else span.duration


def _merged(spans: list[Span]) -> list[Interval]:
    """The time that they cover. Overlapping runs may each have a stream of the same name."""
    merged: list[Interval] = []
    for start, end in sorted((span.start, span.end) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _covered_twice(intervals: Iterable[Interval]) -> Iterator[Interval]:
    reached = reported = -float("inf")
    for start, end in sorted(intervals):
        if (first := max(start, reported)) < (last := min(end, reached)):
            yield first, last
            reported = last
        reached = max(reached, end)


def _length(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in intervals)


def _extent(items: Sequence[Span | TracedRun]) -> float:
    return max(item.end for item in items) - min(item.start for item in items)


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
