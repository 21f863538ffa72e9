"""The summary's tables of the wall clock."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter

from asyncgert.trace.model import SHARED_PARTS, SpanTable, TracedRun
from asyncgert.trace.tables import Row, Table, grouped, ranking, show_time, time_by_name


def host_tables(spans: SpanTable, ids: Sequence[int]) -> Iterator[Table]:
    kinds = grouped(ids, spans.kind)
    if kernels := kinds.get("kernel"):
        yield time_by_name(spans, kernels, "Time by kernel (wall clock)", "kernel", "ready")
    if blocks := kinds.get("user"):
        yield time_by_name(spans, blocks, "Time by user span (wall clock)", "span", None)
    if waits := kinds.get("key-wait"):
        yield _contention(spans, waits)
    if calls := kinds.get("shared"):
        yield _batches(spans, [id for id in calls if "batch" in spans.details[id]])
        yield _caches(spans, [id for id in calls if "cache" in spans.details[id]])
    if waits := kinds.get("flow-wait"):
        yield time_by_name(spans, waits, "Waits in flows", "wait", None, counts="waits")
    if kernels:
        yield _loop_blockers(spans, kernels)


def slowest_runs(runs: list[TracedRun]) -> Table:
    """A batch or a cached call is a run too, but its time is already in those that waited for it."""
    runs = [run for run in runs if run.part not in SHARED_PARTS] or runs
    slowest = heapq.nlargest(5, runs, key=attrgetter("duration"))
    rows = [Row([str(run), run.graph, run.outcome, show_time(run.duration)], run) for run in slowest]
    note = ""
    if len(runs) > len(rows):
        median = sorted(run.duration for run in runs)[len(runs) // 2]
        note = f"The median of all {len(runs):,} is {show_time(median)}."
    return Table("Slowest runs", ["run", "graph", "outcome"], ["time"], rows, note)


def _contention(spans: SpanTable, waits: list[int]) -> Table:
    details, duration = spans.details, spans.duration
    keys: dict[str, list[int]] = {}
    for wait in waits:
        for key in details[wait]["keys"]:
            keys.setdefault(key, []).append(wait)

    def behind(wait: int, key: str) -> list[str]:
        blocker = spans.blocked_by[wait]
        if blocker is None and key in details[wait].get("rates", ()):
            return ["its rate"]
        return details[wait]["holders"][:1] if blocker is None else [spans.name[blocker]]

    def row(key: str, group: list[int]) -> list[str]:
        holders = Counter(name for wait in group for name in behind(wait, key))
        times = sum(map(duration, group)), max(map(duration, group))
        held_by = ", ".join(name for name, _ in holders.most_common(2))
        return [key, held_by, f"{len(group):,}", *map(show_time, times)]

    figures = ["waits", "total", "longest"]
    table = ranking("Contention by key", ["key", "mostly behind"], figures, keys, row, duration)
    # If a key's holders were waiting for another key, raising the first one's limit will not help.
    inner: Counter[tuple[str, str]] = Counter()
    for wait in waits:
        for pair in product(details[wait].get("holding", ()), details[wait]["keys"]):
            inner[pair] += round(duration(wait))
    notes = [
        f"Holders of {outer!r} waited {show_time(time)} for {key!r}, which may be the real limit."
        for (outer, key), time in inner.most_common(2)
        if outer in keys
    ]
    return replace(table, note=" ".join([table.note, *notes]).strip())


def _batches(spans: SpanTable, calls: list[int]) -> Table:
    """From the members' side, since the trace of one run may lack the batch's own kernel."""

    def time_to_start(id: int) -> float:
        after = spans.after[id]
        return spans.duration(after) if after is not None and spans.kind[after] == "batch-wait" else 0

    def row(name: str, group: list[int]) -> list[str]:
        sizes = [spans.details[id]["batch"] for id in group]
        mean_size = len(sizes) / sum(1 / size for size in sizes)  # each member is that share of a batch
        times = [sum(map(time, group)) / len(group) for time in (time_to_start, spans.duration)]
        return [name, f"{len(group):,}", f"{mean_size:,.1f}", f"{max(sizes):,}", *map(show_time, times)]

    figures = ["calls", "mean size", "largest", "mean wait", "mean time"]
    groups = grouped(calls, spans.name)
    return ranking(
        "Batches", ["node"], figures, groups, row, lambda id: time_to_start(id) + spans.duration(id)
    )


def _caches(spans: SpanTable, calls: list[int]) -> Table:
    def row(name: str, group: list[int]) -> list[str]:
        fates = Counter(spans.details[id]["cache"] for id in group)
        counts = len(group), fates["hit"], fates["joined"], fates["miss"]
        return [name, *(f"{count:,}" for count in counts), show_time(sum(map(spans.duration, group)))]

    figures = ["calls", "hits", "joined", "misses", "waiting"]
    return ranking("Caches", ["node"], figures, grouped(calls, spans.name), row, spans.duration)


def _loop_blockers(spans: SpanTable, kernels: list[int]) -> Table:
    def blocked(id: int) -> float:
        return float(spans.details[id]["loop_blocked"])

    def row(name: str, group: list[int]) -> list[str]:
        times = sum(map(blocked, group)), max(map(blocked, group))
        return [name, spans.details[group[0]]["source"], f"{len(group):,}", *map(show_time, times)]

    groups = grouped([id for id in kernels if "loop_blocked" in spans.details[id]], spans.name)
    title = "Kernels that blocked the event loop"
    return ranking(title, ["kernel", "added at"], ["calls", "total", "longest"], groups, row, blocked)
