"""One trace for ranks that ran in processes of their own.

Each rank sends its records, and `merge_ranks` adds them to a trace as if the ranks had been peers: under one
clock, with ids that do not clash, and with the times that they would have had by waiting for each other.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from asyncgert.trace.assemble import kept_records
from asyncgert.trace.devices import rank_names
from asyncgert.trace.recorder import (
    DEVICE_KINDS,
    HOST_WAIT,
    DeviceClock,
    DeviceLog,
    DeviceRecord,
    stream_record,
)
from asyncgert.trace.retiming import retime
from asyncgert.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class RankRecords:
    """What a rank's trace holds of its device. It pickles, and refers to nothing that is alive."""

    records: list[DeviceRecord]
    memory: list[tuple[int, float, int]]  # the peer, the time and the bytes in use
    findings: list[tuple[tuple[int, ...], str]]  # the ids of the operations, and the text
    now: float


def rank_records(trace: Trace) -> RankRecords:
    """Those of the device that `trace` observed last, with its peers. The host's spans are left out."""
    recorder = trace.recorder()
    number, detached = recorder.devices, DeviceLog(None, 0, DeviceClock())
    own = [each for each in kept_records(recorder) if isinstance(each, DeviceRecord)]
    own = [record for record in own if record.device.number == number]
    return RankRecords(
        [replace(record, device=detached, run=None, collective=record.part) for record in own],
        [(peer, time, size) for log, peer, time, size in recorder.memory.copy() if log.number == number],
        [(ids if of == number else (), text) for of, ids, text in recorder.findings.copy()],
        max((record.device.clock.now for record in own), default=0),
    )


def merge_ranks(
    trace: Trace,
    ranks: Mapping[int, RankRecords],
    findings: Iterable[tuple[str, Mapping[int, Iterable[int]]]] = (),
    hung: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Add one job to `trace`. Ranks may be missing, as when one was killed.

    `findings` join those of the ranks. Each is a text and, by rank, the ids of its operations. Equal texts
    are listed once. `hung` has the meetings that can never end, each with the ranks that it lacks. Their
    parts and all that follows them are shown as unfinished, even if a rank's own device ended them.
    """
    recorder = trace.recorder()
    recorder.jobs += 1
    job = _Job(DeviceLog(None, -recorder.jobs, DeviceClock()), ranks)
    by_rank = {rank: job.adopt(rank) for rank in sorted(ranks)}
    host_waits = {rank: _host_waits(own) for rank, own in by_rank.items()}  # before their times change
    now = max((each.now for each in ranks.values()), default=0)
    now = job.log.clock.now = retime(by_rank.values(), hung or {}, now)

    records = [record for own in by_rank.values() for record in own if record.kind != HOST_WAIT]
    ended = sorted((record for record in records if record.end is not None), key=attrgetter("end"))
    recorder.markers.extend([record for record in ended if record.kind not in DEVICE_KINDS])
    recorder.records.extend([record for record in ended if record.kind in DEVICE_KINDS])
    unfinished = sorted((record for record in records if record.end is None), key=attrgetter("start", "id"))
    recorder.open.update({record: record for record in unfinished})  # a bound keeps the first: the stuck ones

    samples = [
        (job.log, job.id(rank, peer), _host_time(host_waits[rank], time, now), size)
        for rank in by_rank
        for peer, time, size in ranks[rank].memory
    ]
    recorder.memory.extend(sorted(samples, key=lambda sample: sample[2]))

    marked: dict[str, list[int]] = {}
    own_findings = [(text, {rank: ids}) for rank in by_rank for ids, text in ranks[rank].findings]
    for text, ids_by_rank in (*own_findings, *findings):
        ids = [job.id(rank, id) for rank, own in ids_by_rank.items() if rank in ranks for id in own]
        marked.setdefault(text, []).extend(ids)
    recorder.findings.extend([(job.log.number, tuple(ids), text) for text, ids in marked.items()])


class _Job:
    """Gives the operations, streams and devices of all ranks numbers that are unique in one log."""

    def __init__(self, log: DeviceLog, ranks: Mapping[int, RankRecords]) -> None:
        self.log, self._ranks = log, ranks
        self._size = max(ranks, default=0) + 1

    def id(self, rank: int, own: int) -> int:
        """For the rank's own number of an operation, a stream or a peer."""
        return own * self._size + rank

    def adopt(self, rank: int) -> list[DeviceRecord]:
        """Copies of the rank's records, as this log's."""
        own = self._ranks[rank]
        used = {each.stream.peer for each in own.records if each.kind != HOST_WAIT}
        used.update(peer for peer, _, _ in own.memory)
        for peer in used:
            names = rank_names(-self.log.number, rank, peer if len(used) > 1 else None)
            self.log.known_names[self.id(rank, peer)] = names
        return [self._adopted(rank, record) for record in own.records]

    def _adopted(self, rank: int, record: DeviceRecord) -> DeviceRecord:
        part, replayed, stream = record.part, record.replayed, record.stream
        if part is not None and record.kind == "collective":  # among this rank's own peers
            part = replace(part, meetings=tuple(f"{each} in rank {rank}" for each in part.meetings))
        return replace(
            record,
            device=self.log,
            id=self.id(rank, record.id),
            stream=stream_record(self.id(rank, stream.id), stream.name, self.id(rank, stream.peer)),
            enqueued_after=self.id(rank, record.enqueued_after),
            after=tuple([self.id(rank, id) for id in record.after]),
            replayed=replayed and replace(replayed, id=self.id(rank, replayed.id)),
            collective=part,
        )


def _host_waits(records: list[DeviceRecord]) -> list[tuple[float, DeviceRecord]]:
    """In order, each with the time at which it ended by the rank's own clock."""
    waits = sorted((each for each in records if each.kind == HOST_WAIT), key=attrgetter("enqueued", "id"))
    return [(wait.enqueued, wait) for wait in waits]


def _host_time(waits: list[tuple[float, DeviceRecord]], time: float, now: float) -> float:
    """Where a time of a rank's host has moved to."""
    if not (count := bisect_right(waits, time, key=lambda wait: wait[0])):
        return time
    end = waits[count - 1][1].end
    return max(time, now if end is None else end)
