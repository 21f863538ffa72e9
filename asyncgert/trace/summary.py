"""Where the time went, as tables that the terminal and the page both show."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from operator import attrgetter
from typing import TypeVar

from asyncgert.ranges import merged
from asyncgert.text import columns, counted, printable
from asyncgert.trace.critical import critical_path
from asyncgert.trace.devices import clock_of, in_order
from asyncgert.trace.model import CLOCKS, OVERLAYS, WAITS, Clock, Recording, Span, SpanTable, TracedRun
from asyncgert.trace.runs import runs_within, spans_by_run

_MOST_ROWS = 12
_NO_WORK = (*WAITS, *OVERLAYS)
Interval = tuple[float, float]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Table:
    title: str
    names: Sequence[str]  # the headers of the columns of text
    figures: Sequence[str]  # and of the columns of numbers, which come after those
    rows: list[list[str]]
    note: str = ""

    def __str__(self) -> str:
        body = columns([[*self.names, *self.figures], *self.rows], len(self.figures))
        return "\n  ".join([self.title, *body, *([self.note] if self.note else [])])


@dataclass(frozen=True)
class Summary:
    headline: str
    findings: list[str]
    tables: list[Table]

    def __str__(self) -> str:
        findings = ["Finding: " + "\n  ".join(map(printable, text.split("\n"))) for text in self.findings]
        return "\n\n".join([printable(self.headline), *findings, *map(str, self.tables)])


def summarise(recording: Recording, run: TracedRun | None = None) -> Summary:
    spans = recording.spans
    ids = range(len(spans)) if run is None else spans_by_run(recording)[run.id]
    runs = recording.runs if run is None else runs_within(recording, run)
    on_host = [id for id in ids if CLOCKS[spans.kind[id]] == "wall"]
    on_device = ids[len(on_host) :]  # the wall clock's spans come first
    kinds, by_device = _grouped(ids, spans.kind), _grouped(on_device, spans.device)
    kernels, extents = kinds.get("kernel", []), _clock_extents(spans, by_device)
    tables = [
        _unmet(spans, kinds.get("collective", [])),
        _slowest_runs(runs),
        _path_table(spans, on_host, "wall"),
        _path_table(spans, on_device, "virtual"),
        _time_by_name(spans, kernels, "Time by kernel (wall clock)", "kernel", "ready"),
        _time_by_name(spans, kinds.get("user", []), "Time by user span (wall clock)", "span", None),
        _contention(spans, kinds.get("key-wait", [])),
        _loop_blockers(spans, kernels),
        _time_by_name(
            spans, _work(spans, on_device), "Time by device work (virtual clock)", "work", "queued"
        ),
        _time_by_name(spans, kinds.get("replay", []), "Time by replay (virtual clock)", "replay", "queued"),
        _collectives(spans, kinds.get("collective", [])),
        _devices(recording, by_device, extents),
        _streams(spans, on_device, extents),
    ]
    facts = [f"{counted(len(ids), 'span')} in {counted(len(runs), 'run')}"]
    if on_host or runs:
        facts.append(f"{_time(_extent(spans, on_host, runs))} by the wall clock")
    if on_device:
        facts.append(f"{_time(_extent(spans, on_device))} by the virtual clock")
    if recording.memory and run is None:
        facts.append(f"at most {max(each.in_use for each in recording.memory):,} bytes of device memory")
    if unfinished := sum(spans.outcome[id] == "unfinished" for id in ids):
        facts.append(f"{unfinished:,} unfinished")
    headline = ("" if run is None else f"{run}: ") + ", ".join(facts)
    return Summary(headline, recording.findings, [table for table in tables if table.rows])


def _time(microseconds: float) -> str:
    for unit, size in ("s", 1e6), ("ms", 1e3):
        if microseconds >= size:
            return f"{microseconds / size:,.2f} {unit}"
    return f"{microseconds:.4g} us" if microseconds >= 0.001 else "0 us"


def _slowest_runs(runs: list[TracedRun]) -> Table:
    slowest = heapq.nlargest(5, runs, key=attrgetter("duration"))
    rows = [[str(run), run.graph, run.outcome, _time(run.duration)] for run in slowest]
    note = ""
    if len(runs) > len(rows):
        median = sorted(run.duration for run in runs)[len(runs) // 2]
        note = f"The median of all {len(runs):,} is {_time(median)}."
    return Table("Slowest runs", ["run", "graph", "outcome"], ["time"], rows, note)


def _path_table(spans: SpanTable, ids: Sequence[int], clock: Clock) -> Table:
    path = critical_path(spans, ids, clock)
    title, duration = f"Critical path ({clock} clock)", spans.duration
    if not path:
        return Table(title, [], [], [])
    extent, longest = _extent(spans, path), heapq.nlargest(_MOST_ROWS, path, key=duration)
    if len(longest) < len(path):
        longest = [id for id in longest if duration(id) >= duration(longest[0]) / 100]
    rows = [
        [
            _describe(span),
            str(span.run or ""),
            span.track,
            *map(_time, [span.start - spans.start[path[0]], span.duration]),
        ]
        for span in map(spans.unlinked, filter(set(longest).__contains__, path))
    ]
    note = f"{counted(len(path), 'span')} over {_time(extent)}"
    if (gaps := extent - sum(map(duration, path))) >= 0.001:
        note += f", with {_time(gaps)} between them"
    note += "." if len(path) == len(rows) else "; only the longest are listed."
    name, group = max(_grouped(path, spans.name).items(), key=lambda item: sum(map(duration, item[1])))
    if len(group) > 1:
        note += f" The {len(group):,} of {name!r} take {_percent(sum(map(duration, group)), extent)}."
    return Table(title, ["span", "run", "track"], ["offset", "time"], rows, note)


def _describe(span: Span) -> str:
    return str(span) if span.outcome == "ok" else f"{span}, {span.outcome}"


def _time_by_name(spans: SpanTable, ids: list[int], title: str, what: str, delay: str | None) -> Table:
    """`delay` is the header of a last column, with the total time from `ready` to `start`."""

    def row(name: str, group: list[int]) -> list[str]:
        total = sum(map(spans.duration, group))
        times = [total, total / len(group), max(map(spans.duration, group))]
        if delay:
            times.append(sum(spans.start[id] - spans.ready[id] for id in group))
        return [name, f"{len(group):,}", *map(_time, times)]

    figures = ["calls", "total", "mean", "longest", *([delay] if delay else [])]
    return _ranking(title, [what], figures, _grouped(ids, spans.name), row, spans.duration)


def _contention(spans: SpanTable, waits: list[int]) -> Table:
    details, duration = spans.details, spans.duration
    keys: dict[str, list[int]] = {}
    for wait in waits:
        for key in details[wait]["keys"]:
            keys.setdefault(key, []).append(wait)

    def behind(wait: int) -> list[str]:
        blocker = spans.blocked_by[wait]
        return details[wait]["holders"][:1] if blocker is None else [spans.name[blocker]]

    def row(key: str, group: list[int]) -> list[str]:
        holders = Counter(name for wait in group for name in behind(wait))
        times = sum(map(duration, group)), max(map(duration, group))
        held_by = ", ".join(name for name, _ in holders.most_common(2))
        return [key, held_by, f"{len(group):,}", *map(_time, times)]

    figures = ["waits", "total", "longest"]
    table = _ranking("Contention by key", ["key", "mostly behind"], figures, keys, row, duration)
    # If a key's holders were waiting for another key, raising the first one's limit will not help.
    inner: Counter[tuple[str, str]] = Counter()
    for wait in waits:
        for pair in product(details[wait].get("holding", ()), details[wait]["keys"]):
            inner[pair] += round(duration(wait))
    notes = [
        f"Holders of {outer!r} waited {_time(time)} for {key!r}, which may be the real limit."
        for (outer, key), time in inner.most_common(2)
        if outer in keys
    ]
    return replace(table, note=" ".join([table.note, *notes]).strip())


def _loop_blockers(spans: SpanTable, kernels: list[int]) -> Table:
    def blocked(id: int) -> float:
        return float(spans.details[id]["loop_blocked"])

    def row(name: str, group: list[int]) -> list[str]:
        times = sum(map(blocked, group)), max(map(blocked, group))
        return [name, spans.details[group[0]]["source"], f"{len(group):,}", *map(_time, times)]

    groups = _grouped([id for id in kernels if "loop_blocked" in spans.details[id]], spans.name)
    title = "Kernels that blocked the event loop"
    return _ranking(title, ["kernel", "added at"], ["calls", "total", "longest"], groups, row, blocked)


def _streams(spans: SpanTable, ids: Sequence[int], extents: dict[str, float]) -> Table:
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for id in ids:
        groups[spans.device[id], spans.track[id]].append(id)
    busy = {stream: _covered(spans, _work(spans, group)) for stream, group in groups.items()}
    by_device: defaultdict[str, list[Interval]] = defaultdict(list)
    for (device, _), intervals in busy.items():
        by_device[device] += intervals
    # When two of a device's streams worked at once.
    shared = {device: list(_covered_twice(intervals)) for device, intervals in by_device.items()}

    def row(stream: tuple[str, str], group: list[int]) -> list[str]:
        (device, name), used = stream, _length(busy[stream])
        overlapped = _length(_covered_twice([*busy[stream], *shared[device]]))
        shares = _percent(used, extents[device]), _percent(overlapped, used)
        waiting = _length(_covered(spans, [id for id in group if spans.kind[id] in WAITS]))
        return [name, f"{len(_work(spans, group)):,}", _time(used), *shares, _time(waiting)]

    def time_at_work(id: int) -> float:
        return 0 if spans.kind[id] in _NO_WORK else spans.duration(id)

    figures = ["work", "busy", "use", "overlap", "waiting"]
    return _ranking("Streams (virtual clock)", ["stream"], figures, groups, row, time_at_work)


def _clock_extents(spans: SpanTable, by_device: dict[str, list[int]]) -> dict[str, float]:
    """For each device, how long its clock ran. Only the times of one clock can be compared."""
    by_clock: defaultdict[str, list[int]] = defaultdict(list)
    for device, ids in by_device.items():
        by_clock[clock_of(device)] += ids
    extents = {clock: _extent(spans, ids) for clock, ids in by_clock.items()}
    return {device: extents[clock_of(device)] for device in by_device}


def _devices(recording: Recording, groups: dict[str, list[int]], extents: dict[str, float]) -> Table:
    """Only if some share a clock. Those that held the others up for longest come first."""
    spans, title = recording.spans, "Devices (virtual clock)"
    if len(set(map(clock_of, groups))) == len(groups):
        return Table(title, [], [], [])
    waits = {
        device: [id for id in groups[device] if spans.kind[id] == "collective-wait"]
        for device in in_order(groups)
    }
    caused: defaultdict[str, list[int]] = defaultdict(list)
    for id in chain.from_iterable(waits.values()):
        caused[spans.details[id].get("late_device", "")].append(id)
    peaks: Counter[str] = Counter()
    for sample in recording.memory:
        peaks[sample.device] = max(peaks[sample.device], sample.in_use)

    def row(device: str, caused: list[int]) -> list[str]:
        used = _length(_covered(spans, _work(spans, groups[device])))
        times = [_time(_length(_covered(spans, ids))) for ids in (waits[device], caused)]
        return [device, _time(used), _percent(used, extents[device]), *times, f"{peaks[device]:,}"]

    figures = ["busy", "use", "waiting for ranks", "waited for", "peak bytes"]
    return _ranking(title, ["device"], figures, {each: caused[each] for each in waits}, row, spans.duration)


def _collectives(spans: SpanTable, parts: list[int]) -> Table:
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for id in parts:
        groups[spans.name[id], spans.details[id].get("communicator", "")].append(id)

    def wait_of(id: int) -> list[int]:
        after = spans.after[id]
        return [after] if after is not None and spans.kind[after] == "collective-wait" else []

    def row(names: tuple[str, str], group: list[int]) -> list[str]:
        waits = [wait for id in group for wait in wait_of(id)]
        late: defaultdict[str, float] = defaultdict(float)
        for wait in waits:
            if "late_device" in spans.details[wait]:
                late[spans.details[wait]["late_device"]] += spans.duration(wait)
        times = [_time(sum(map(spans.duration, ids))) for ids in (group, waits)]
        return [*names, max(late, key=late.__getitem__, default=""), f"{len(group):,}", *times]

    def whole_time(id: int) -> float:
        return sum(map(spans.duration, [id, *wait_of(id)]))

    names, figures = ["collective", "communicator", "mostly waits for"], ["calls", "moving", "waiting"]
    return _ranking("Collectives (virtual clock)", names, figures, groups, row, whole_time)


def _unmet(spans: SpanTable, parts: list[int]) -> Table:
    """The first on each track, as later ones follow from that."""
    unmet = [id for id in parts if "absent" in spans.details[id]]
    firsts = [ids[0] for ids in _grouped(unmet, spans.track).values()]
    rows = [
        [
            _describe(spans.unlinked(id)),
            spans.track[id],
            *(spans.details[id].get(key, "") for key in ("communicator", "absent", "source")),
        ]
        for id in firsts[:_MOST_ROWS]
    ]
    note = f"And {len(firsts) - len(rows):,} more." if len(firsts) > len(rows) else ""
    names = ["collective", "stream", "communicator", "lacks", "called at"]
    return Table("Collectives that lack a rank", names, [], rows, note)


def _ranking(
    title: str,
    names: list[str],
    figures: list[str],
    groups: dict[Key, list[int]],
    row: Callable[[Key, list[int]], list[str]],
    weight: Callable[[int], float],
) -> Table:
    """A table with a `row` for each of the groups of spans whose total `weight` is greatest."""
    heaviest = heapq.nlargest(_MOST_ROWS, groups, key=lambda name: sum(map(weight, groups[name])))
    note = f"And {len(groups) - len(heaviest):,} more." if len(groups) > len(heaviest) else ""
    return Table(title, names, figures, [row(name, groups[name]) for name in heaviest], note)


def _grouped(ids: Sequence[int], column: list[str]) -> dict[str, list[int]]:
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for id in ids:
        groups[column[id]].append(id)
    return groups


def _work(spans: SpanTable, ids: Sequence[int]) -> list[int]:
    return [id for id in ids if spans.kind[id] not in _NO_WORK]


def _covered(spans: SpanTable, ids: list[int]) -> list[Interval]:
    """The time that they cover. Overlapping runs may each have a stream of the same name."""
    return merged((spans.start[id], spans.end[id]) for id in ids)


def _covered_twice(intervals: Iterable[Interval]) -> Iterator[Interval]:
    """The time that at least two of them cover."""
    reached = reported = -float("inf")
    for start, end in sorted(intervals):
        if (first := max(start, reported)) < (last := min(end, reached)):
            yield first, last
            reported = last
        reached = max(reached, end)


def _length(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in intervals)


def _extent(spans: SpanTable, ids: Sequence[int], runs: Sequence[TracedRun] = ()) -> float:
    """From the first start to the last end."""
    starts = chain(map(spans.start.__getitem__, ids), (run.start for run in runs))
    ends = chain(map(spans.end.__getitem__, ids), (run.end for run in runs))
    return max(ends) - min(starts)


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"
