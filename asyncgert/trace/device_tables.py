"""The summary's tables of the virtual clock."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from asyncgert.ranges import merged
from asyncgert.trace.devices import clock_of, in_order
from asyncgert.trace.model import OVERLAYS, WAITS, SpanTable
from asyncgert.trace.tables import (
    NO_TABLE,
    Row,
    Table,
    extent_of,
    grouped,
    percent,
    ranking,
    show_time,
    time_by_name,
)

_NO_WORK = (*WAITS, *OVERLAYS)
Interval = tuple[float, float]


def device_tables(spans: SpanTable, ids: Sequence[int], peaks: Counter[str]) -> Iterator[Table]:
    """`peaks` has the most bytes that each device had in use."""
    if not ids:
        return
    kinds, by_device = grouped(ids, spans.kind), grouped(ids, spans.device)
    extents = _clock_extents(spans, by_device)
    yield time_by_name(spans, _work(spans, ids), "Time by device work (virtual clock)", "work", "queued")
    yield time_by_name(spans, kinds.get("replay", []), "Time by replay (virtual clock)", "replay", "queued")
    yield _collectives(spans, kinds.get("collective", []))
    yield _devices(spans, by_device, extents, peaks)
    yield _streams(spans, ids, extents)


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
        times = [show_time(sum(map(spans.duration, ids))) for ids in (group, waits)]
        return [*names, max(late, key=late.__getitem__, default=""), f"{len(group):,}", *times]

    def whole_time(id: int) -> float:
        return sum(map(spans.duration, [id, *wait_of(id)]))

    names, figures = ["collective", "communicator", "mostly waits for"], ["calls", "moving", "waiting"]
    return ranking("Collectives (virtual clock)", names, figures, groups, row, whole_time)


def _devices(
    spans: SpanTable, groups: dict[str, list[int]], extents: dict[str, float], peaks: Counter[str]
) -> Table:
    """Only if some share a clock. Those that held the others up for longest come first."""
    if len(set(map(clock_of, groups))) == len(groups):
        return NO_TABLE
    waits = {
        device: [id for id in groups[device] if spans.kind[id] == "collective-wait"]
        for device in in_order(groups)
    }
    caused: defaultdict[str, list[int]] = defaultdict(list)
    for id in chain.from_iterable(waits.values()):
        caused[spans.details[id].get("late_device", "")].append(id)

    def row(device: str, caused: list[int]) -> list[str]:
        used = _length(_covered(spans, _work(spans, groups[device])))
        times = [show_time(_length(_covered(spans, ids))) for ids in (waits[device], caused)]
        return [device, show_time(used), percent(used, extents[device]), *times, f"{peaks[device]:,}"]

    figures = ["busy", "use", "waiting for ranks", "waited for", "peak bytes"]
    by_cause = {each: caused[each] for each in waits}
    table = ranking("Devices (virtual clock)", ["device"], figures, by_cause, row, spans.duration)
    # The waits that a device caused are on other devices, and its row should lead to work of its own.
    own = {device: max(_work(spans, ids) or ids, key=spans.duration) for device, ids in groups.items()}
    return replace(table, rows=[Row(cells, own[cells[0]]) for cells, _ in table.rows])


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
        shares = percent(used, extents[device]), percent(overlapped, used)
        waiting = _length(_covered(spans, [id for id in group if spans.kind[id] in WAITS]))
        return [name, f"{len(_work(spans, group)):,}", show_time(used), *shares, show_time(waiting)]

    def time_at_work(id: int) -> float:
        return 0 if spans.kind[id] in _NO_WORK else spans.duration(id)

    figures = ["work", "busy", "use", "overlap", "waiting"]
    return ranking("Streams (virtual clock)", ["stream"], figures, groups, row, time_at_work)


def _clock_extents(spans: SpanTable, by_device: dict[str, list[int]]) -> dict[str, float]:
    """For each device, how long its clock ran. Only the times of one clock can be compared."""
    by_clock: defaultdict[str, list[int]] = defaultdict(list)
    for device, ids in by_device.items():
        by_clock[clock_of(device)] += ids
    extents = {clock: extent_of(spans, ids) for clock, ids in by_clock.items()}
    return {device: extents[clock_of(device)] for device in by_device}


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
