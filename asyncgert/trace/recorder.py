"""Listening to runs and devices.

This runs inside every traced kernel and device call, so it only puts small records in queues. `assemble`
turns them into spans when somebody reads the trace.

A record is in `running` or `open` while it is under way, and then moves to `records`. It is added to
the new place before it leaves the old, so a thread that reads meanwhile never misses it. Without a bound, a
kernel's record goes straight to `records`. Records refer to each other by number. If they held references,
one kept record would keep all earlier ones alive, and a bounded trace would grow.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncgert.hooks import (
    Collective,
    CollectivePart,
    DeviceOperation,
    Execution,
    KeyRequest,
    Observer,
    Replayed,
    RunInfo,
    SectionOwner,
    Subscriber,
    UserSpan,
    Wait,
    describe_node,
    describe_section,
    errors_only,
    needs_ahead,
    outcome_of,
)
from asyncgert.trace.devices import DeviceNames, peer_names
from asyncgert.trace.failures import Failure, brief_location, describe_failure
from asyncgert.trace.steps import StepRecord

_MOST_HOLDERS = 4  # a key may admit thousands
DEVICE_KINDS = {
    "launch": "launch",
    "copy": "copy",
    "callback": "callback",
    "wait": "event-wait",
    "stall": "event-wait",
    "collective": "collective",
    "end_replay": "replay",  # the last to end, so a bounded trace keeps it for as long as its operations
}
_MARKERS = ("record", "reset", "replay")  # queued like work, but they take no time and get no span
HOST_WAIT = "synchronize"  # a marker that only a rank's trace has


@dataclass(slots=True)
class RunRecord:
    id: int
    start: float
    end: float | None = None
    outcome: str = "unfinished"
    failure: Failure | None = None


@dataclass(slots=True, eq=False)
class KeyWait:
    waiter: Execution | str  # a kernel, or in words a batch or a critical section outside any kernel
    keys: tuple[str, ...]  # those that it lacked
    rates: tuple[str, ...]  # those of them that had a slot, but no units
    holders: tuple[Execution | str, ...]
    start: float
    end: float | None = None
    outcome: str = "unfinished"
    released_by: Execution | str | None = None


class StreamRecord(NamedTuple):
    id: int
    name: str
    peer: int  # which of the log's devices it is on


stream_record = lru_cache(maxsize=4096)(StreamRecord)  # so that a stream's operations share one
_HOST_STREAM = StreamRecord(-1, "host", 0)


@dataclass(slots=True, eq=False)
class DeviceRecord:
    device: DeviceLog
    id: int
    kind: str
    name: str
    stream: StreamRecord
    run: RunInfo | None
    source: str
    nbytes: int | None  # of a copy
    enqueued_after: int  # the operation whose end had brought the clock to `enqueued`
    enqueued: float
    replayed: Replayed | None = None
    collective: Collective | CollectivePart | None = None  # the device's own object, until it has ended
    after: tuple[int, ...] = ()
    start: float = 0
    end: float | None = None
    outcome: str = "unfinished"
    failure: Failure | None = None

    @property
    def part(self) -> CollectivePart | None:
        collective = self.collective
        return (
            collective
            if collective is None or isinstance(collective, CollectivePart)
            else collective.progress
        )


Record = Execution | UserSpan | Wait | KeyWait | DeviceRecord | StepRecord


class Recorder(Subscriber):
    """With a bound, the records that ended first are dropped first, so a stuck kernel stays in view."""

    def __init__(self, bound: int | None, keeps_messages: bool = False) -> None:
        self.bound, self.keeps_messages = bound, keeps_messages
        self.origin: float | None = None
        self.records: deque[Record] = deque(maxlen=bound)
        self.running: set[Execution | UserSpan | Wait] = (
            set()
        )  # a set, since a dict is slow with many removals
        self.open: dict[KeyRequest | DeviceOperation | DeviceRecord, KeyWait | DeviceRecord] = {}
        self.runs: WeakKeyDictionary[RunInfo, RunRecord] = WeakKeyDictionary()  # while a record names them
        self.kept_runs: dict[RunInfo, None] = {}  # keeps them in `runs`; with a bound, only until they end
        self.blocking: deque[tuple[Execution, float]] = deque(maxlen=bound)
        self.failures: deque[tuple[Record, Failure]] = deque(maxlen=bound)  # of the host's records
        self.markers: deque[DeviceRecord] = deque(maxlen=bound)
        self.memory: deque[tuple[DeviceLog, int, float, int]] = deque(maxlen=bound)  # peer, time, bytes
        self.findings: deque[tuple[int, tuple[int, ...], str]] = deque(maxlen=bound)
        self.devices = 0  # how many it has seen, without their peers
        self.jobs = 0  # how many sets of ranks have been merged into it
        self._run_ids = itertools.count(1)
        # The scheduler writes a kernel's times into its Execution, so keeping that object is all it takes.
        # Built-in methods stand in for ours here, which saves a Python call for each kernel.
        if bound is None:
            self.execute_start = self.records.append  # type: ignore[method-assign, assignment]
        else:
            self.execute_start = self.running.add  # type: ignore[method-assign, assignment]
            self.execute_end = self.span_end  # type: ignore[method-assign, assignment]

    @errors_only
    def execute_end(self, execution: Execution, error: BaseException | None) -> None:
        self.note_failure(execution, error)

    def span_start(self, span: UserSpan | Wait) -> None:
        self.running.add(span)

    def span_end(self, span: UserSpan | Wait | Execution, error: BaseException | None) -> None:
        if error is not None:
            self.note_failure(span, error)
        self.records.append(span)
        self.running.remove(span)

    def wait_start(self, wait: Wait) -> None:
        self.span_start(wait)

    def wait_end(self, wait: Wait, error: BaseException | None) -> None:
        self.span_end(wait, error)

    def model_start(self, run: RunInfo) -> None:
        self.runs[run] = RunRecord(next(self._run_ids), self._now())
        self.kept_runs[run] = None

    def model_end(self, run: RunInfo, error: BaseException | None) -> None:
        record = self.runs[run]
        record.end, record.failure, record.outcome = self._now(), self.describe(error), outcome_of(error)
        if self.bound is not None:
            del self.kept_runs[run]

    @needs_ahead(_MOST_HOLDERS)
    def key_wait_start(self, request: KeyRequest, ahead: Sequence[KeyRequest]) -> None:
        keys = request.names
        if len(keys) > 1:
            taken = {name for other in ahead for name in other.names}.union(request.paced_by)
            keys = tuple([name for name in keys if name in taken])
        holders = tuple(map(_party, ahead[:_MOST_HOLDERS]))
        unnamed = (
            "a critical section" if isinstance(request.owner, str) else f"a batch of {request.owner.name}"
        )
        self.open[request] = KeyWait(
            request.execution or unnamed, keys, request.paced_by, holders, self._now()
        )

    def key_wait_end(self, request: KeyRequest, released_by: KeyRequest | None) -> None:
        wait = self.open[request]
        assert isinstance(wait, KeyWait)
        wait.end = self._now()
        wait.outcome = "ok" if request.active else "cancelled" if request.error is None else "failed"
        wait.released_by = None if released_by is None else _party(released_by)
        if request.error is not None:  # it has yet to be raised, at the line that asked for the keys
            self.note_failure(wait, request.error, getattr(request.owner, "location", None))
        self.records.append(wait)
        del self.open[request]

    def loop_blocked(self, execution: Execution, seconds: float) -> None:
        self.blocking.append((execution, seconds))

    def describe(self, error: BaseException | None, site: tuple[str, int] | None = None) -> Failure | None:
        """None unless `error` is a failure."""
        if error is None or outcome_of(error) != "failed":
            return None
        return describe_failure(error, self.keeps_messages, site)

    def note_failure(
        self, record: Record, error: BaseException | None, site: tuple[str, int] | None = None
    ) -> None:
        """Have the span of one of the host's records say why it failed, if it did."""
        if (failure := self.describe(error, site)) is not None:
            self.failures.append((record, failure))

    def add_steps(self, steps: Sequence[StepRecord]) -> None:
        """A replay's, in order, once it has ended. They began before all else."""
        self.records += steps
        self.origin = min(self.origin or steps[0].start, steps[0].start) if steps else self.origin

    def add_device(self) -> int:
        """The number of a device that is new to this trace."""
        self.devices += 1
        return self.devices

    def _now(self) -> float:
        now = perf_counter()
        if self.origin is None:
            self.origin = now
        return now


@dataclass(slots=True)
class DeviceClock:
    """How far a device has got. All the traces that follow it share this."""

    now: float = 0
    moved_by: int = 0  # the operation whose end brought it there


@dataclass(slots=True, eq=False)
class DeviceLog:
    """The part of one trace that has one clock: a device and its peers, or the ranks of a job."""

    recorder: Recorder | None  # until it is closed
    number: int  # up from 1 for devices, and down from -1 for jobs
    clock: DeviceClock
    in_use: dict[int, int] = field(default_factory=dict)  # bytes, by peer
    known_names: dict[int, DeviceNames] = field(default_factory=dict)

    def names(self, peer: int) -> DeviceNames:
        return self.known_names.get(peer) or self.known_names.setdefault(peer, peer_names(self.number, peer))

    def count_bytes(self, peer: int, change: int, time: float) -> None:
        if change and self.recorder is not None:
            in_use = self.in_use[peer] = self.in_use.get(peer, 0) + change
            self.recorder.memory.append((self, peer, time, in_use))

    def close(self) -> None:
        """A buffer or a stuck operation may outlive its run. It must not keep the trace, nor add to it."""
        self.recorder, self.clock = None, replace(self.clock)


class DeviceRecorder(Observer):
    """Writes each of a device's operations to the logs that want it.

    One observer serves the traces of all runs. With one each, every operation would visit every trace.
    """

    def __init__(self, of_everything: Recorder | None = None) -> None:
        self.of_everything = of_everything
        self.clock = DeviceClock()
        self.logs_by_run: dict[RunInfo | None, Sequence[DeviceLog]] = {}
        self._default_logs: Sequence[DeviceLog] = ()
        if of_everything is not None:
            self._default_logs = [DeviceLog(of_everything, of_everything.add_device(), self.clock)]
        self._queued: dict[DeviceOperation, Sequence[DeviceLog]] = {}
        self._dropped: set[DeviceOperation] = set()  # of those
        self._allocated: dict[int, Sequence[DeviceLog]] = {}
        self._replay_starts: dict[int, float] = {}  # by stream, while one is under way
        self._is_a_rank = False  # whether it has seen a collective with other processes

    def submitted(self, op: DeviceOperation) -> None:
        kind, clock = op.kind, self.clock
        if kind in ("synchronize", "query"):
            # Several operations may end at this instant. The host goes on because of one that it waited for.
            clock.moved_by = next((other.id for other in op.after if other.end == clock.now), clock.moved_by)
            if self._is_a_rank:
                self._note_host_wait(op)
        elif kind == "free":
            for log in self._allocated.pop(op.subject.id, ()):
                log.count_bytes(op.subject.pool.device_index, -op.subject.nbytes, op.enqueued)
        elif not (logs := self.logs_by_run.get(op.run, self._default_logs)):
            return
        elif kind == "alloc" and not op.subject.pinned:
            self._allocated[op.subject.id] = logs
            for log in logs:
                log.count_bytes(op.subject.pool.device_index, op.subject.nbytes, op.enqueued)
        elif kind in DEVICE_KINDS or kind in _MARKERS:
            self._queued[op] = logs
            nbytes = getattr(op.reads[0], "nbytes", None) if kind == "copy" else None
            stream, collective = op.stream, op.subject if kind == "collective" else None
            if isinstance(part := op.subject, CollectivePart):  # copied, as a subclass may hold values
                collective = CollectivePart(part.communicator, part.rank, tuple(part.meetings))
                self._is_a_rank = True
            for log in logs:
                assert log.recorder is not None
                log.recorder.open[op] = DeviceRecord(
                    log,
                    op.id,
                    kind,
                    str(op.name),
                    stream_record(stream.id, str(stream.name), stream.device_index),
                    op.run,
                    brief_location(op.site),
                    nbytes,
                    clock.moved_by,
                    op.enqueued,
                    op.replayed,
                    collective,
                )

    def _note_host_wait(self, op: DeviceOperation) -> None:
        """A wait that took no time here may take some once the ranks are merged, so all are kept."""
        now, after = max(self.clock.now, op.enqueued), tuple([other.id for other in op.after])
        for log in self._default_logs:
            assert log.recorder is not None
            wait = DeviceRecord(log, op.id, HOST_WAIT, HOST_WAIT, _HOST_STREAM, None, "", None, 0, now)
            wait.after, wait.start, wait.end = after, now, now
            log.recorder.markers.append(wait)

    def work_was_dropped(self, op: DeviceOperation) -> None:
        if op in self._queued:
            self._dropped.add(op)

    def bug_was_listed(self, op_ids: tuple[int, ...], text: str, run: RunInfo | None) -> None:
        """`run` made the call that showed it. Other runs' traces get it if it names their queued work."""
        logs = [*self._default_logs, *self.logs_by_run.get(run, ())]
        if self.logs_by_run:
            logs += [log for op, own in self._queued.items() if op.id in op_ids for log in own]
        for log in dict.fromkeys(logs):
            if log.recorder is not None:
                log.recorder.findings.append((log.number, op_ids, text))

    def finished(self, op: DeviceOperation) -> None:
        kind, start, end = op.kind, op.start, op.end
        assert end is not None
        if end > self.clock.now:
            self.clock.now, self.clock.moved_by = end, op.id
        if kind == "replay":
            self._replay_starts[op.stream.id] = end
        elif kind == "end_replay":
            start = self._replay_starts.pop(op.stream.id, start)
        outcome = outcome_of(op.error)
        if op in self._dropped:
            self._dropped.remove(op)
            outcome = "cancelled" if op.error is None else outcome
        for log in self._queued.pop(op, ()):
            recorder = log.recorder
            if recorder is not None and isinstance(record := recorder.open.get(op), DeviceRecord):
                record.after = tuple([other.id for other in op.after])
                if kind == "collective":
                    record.collective = part = op.subject.progress
                    outcome = "cancelled" if part.was_dropped else outcome
                if outcome == "failed":
                    record.failure = recorder.describe(op.error, op.site)
                record.start, record.end, record.outcome = start, end, outcome
                (recorder.markers if kind in _MARKERS else recorder.records).append(record)
                del recorder.open[op]


def _party(request: KeyRequest) -> Execution | str:
    """The kernel that asks or holds. One that no subscriber hears of, or a critical section, is described."""
    if request.execution:
        return request.execution
    if isinstance(owner := request.owner, str):
        return describe_section(brief_location(owner.location)) if isinstance(owner, SectionOwner) else owner
    return describe_node(owner.name, owner.compute_node, brief_location(owner.location))
