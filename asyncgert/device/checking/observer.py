"""The observer that puts each of a device's operations before the checker.

Most operations are judged as they are enqueued, since all that they follow is known by then. Three kinds are
*held* until they have run: a callback, whose accesses show only then; a wait for a notify or a flag, since
only then is it known which record releases it; and the end of a collective, which follows the other ranks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from asyncgert.device.checking.collectives import CollectiveChecking
from asyncgert.device.checking.counterparts import ById, Counterparts
from asyncgert.device.collectives.meeting import Part
from asyncgert.device.core.monitor import Monitor
from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.device.core.signal import Signal
from asyncgert.device.events import Marker
from asyncgert.device.memory.buffer import Allocation
from asyncgert.device.owners.owner import Owner, current_owner
from asyncgert.errors import DeadlockError
from asyncgert.hooks import Observer
from asyncgert.listeners import Listeners
from asyncgert.ordering.bits import Bit, FlagBit, NotifyBit
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.findings import Finding, replay_sites
from asyncgert.waiting.waitfor import Party

_FEW = 16
# All other kinds are plainly enqueued. A "record_stream" needs nothing: the allocation keeps its marks.
_OWN_RULES = frozenset(
    ["synchronize", "query", "read", "write", "alloc", "free", "collective", "record_stream"]
)


class Checking(Counterparts, Monitor):
    def __init__(self, host: Owner, observers: Listeners[Observer]) -> None:
        Counterparts.__init__(self)
        self.checker.on_finding(partial(_announce, host, observers))
        self._collectives = CollectiveChecking(self.checker, self)
        self._bits: ById[Bit] = ById()
        self._order = self.checker.order
        self._is_halted = False
        self._last_of_closed: list[CheckedOp] = []  # of closed streams, until the host has waited for them
        self._room = _FEW
        # The device drops a closed blocking stream from the default-stream rule when its work ends. That
        # depends on timing, and order must not, so the next operation on the default stream follows these.
        self._before_default: list[CheckedOp] = []

    def submitted(self, op: Any) -> None:
        if self._is_halted:
            return
        kind = op.kind
        if kind not in _OWN_RULES:
            self._enqueued(op)
        elif kind in ("synchronize", "query"):
            self._order.host_waited([earlier.checked for earlier in op.after])
        elif kind in ("read", "write"):
            self._host_access(op)
        elif kind == "alloc":
            self.add_memory(op.subject)
        elif kind == "free":
            marked = [self.stream_of(stream) for stream in op.subject.used_on]
            self.checker.free(op.subject.checked, self.new_op(op), marked)
        elif kind == "collective":
            self._collectives.called(op, self._followed_by(op))

    def finished(self, op: Any) -> None:
        checked = op.checked
        if not self._is_halted and checked.missing:
            released_by: Sequence[CheckedOp] = ()
            if op.kind == "collective":
                released_by = self._collectives.starts_needed(op.subject)
            elif _waits_for_bit(op, checked):
                released_by = [op.after[0].checked]
            self.checker.release(checked, released_by)

    def stream_was_closed(self, stream: StreamState) -> None:
        if self._is_halted:
            return
        self.checker.pools.close(self.stream_of(stream))
        if len(self._last_of_closed) > self._room:
            self._forget_settled_streams()
        if stream.last is not None:
            self._last_of_closed.append(last := stream.last.checked)
            if stream.is_blocking:
                self._before_default.append(last)

    def still_needs_stream(self, stream: StreamState) -> bool:
        return not (self._is_halted or stream.last is None or stream.last.checked.is_settled)

    def event_was_read(self, event: Any) -> None:
        event.unused_record = None

    def work_was_dropped(self, op: Operation) -> None:
        if not self._is_halted:
            checked = op.checked
            checked.accesses = ()
            if checked.interval is not None:
                checked.interval.start.accesses = ()
                checked.interval = None
            if _waits_for_bit(op, checked) and op.action is not None:  # it will end without a record
                checked.role, checked.bit = "work", None
            elif op.kind == "collective":
                self._collectives.dropped(op.subject)

    def memory_was_replayed(self, kind: str, allocation: Allocation) -> None:
        if not self._is_halted:
            memory: Any = allocation.checked
            replay = memory.graph_pool.replay
            (replay.allocate if kind == "alloc" else replay.free)(memory)

    def pool_was_released(self, pool: Any) -> None:
        self.graph_pool(pool).is_released = True

    def bug_was_found(self, finding: Finding) -> None:
        self.checker.report(finding)

    def device_has_halted(self) -> None:
        self._is_halted = True
        self.checker.bits.conclude()  # for a trace, which never asks for the findings

    def deadlock_was_found(self, error: DeadlockError, parties: Iterable[Party]) -> None:
        """Make `error` a finding that names the operations at which `parties` stand."""
        ops: list[Operation] = []
        parts: list[Part] = []
        for party in parties:
            if isinstance(party, StreamState) and party.queue:
                ops.append(head := party.queue[0])
                if isinstance(party.blocker, Signal) and not self._is_halted:
                    checked = head.checked
                    if _waits_for_bit(head, checked):
                        checked.bit.judge_stuck(checked)
            elif isinstance(party, Signal) and party.absorbed is not None:
                ops.append(party.absorbed)
            elif isinstance(party, Part) and not self._is_halted:
                parts.append(party)
        error.finding = self._collectives.judge_stuck(parts) or Finding(
            "deadlock",
            ops=tuple(op.name for op in ops),
            fix=error.remedy,
            message=error.problem,
            sites=(*(op.site for op in ops), *replay_sites(ops)),
            op_ids=tuple(op.id for op in ops),
        )
        self.checker.report(error.finding)

    def _followed_by(self, op: Operation) -> list[CheckedOp]:
        after = [earlier.checked for earlier in op.after]
        if self._before_default and op.stream.is_default:
            device = op.stream.device_index
            after += [
                last for last in self._before_default if last.stream.device == device and not last.is_settled
            ]
            self._before_default = [last for last in self._before_default if last.stream.device != device]
        return after

    def _enqueued(self, op: Operation) -> None:
        checked = self.new_op(op)
        op.checked = checked
        after = self._followed_by(op) if op.after or self._before_default else ()
        held = op.kind == "callback"
        if op.reads or op.writes:
            self.touch(checked, op.reads, op.writes)
        elif op.kind in ("record", "wait", "reset"):
            held = self._give_role(checked, op)
        elif op.kind == "replay":
            self.graph_pool(op.subject).begin_replay(checked)
        elif op.kind == "end_replay":
            self.graph_pool(op.subject).end_replay(checked)
        self._order.enqueue(checked, after, held)

    def _give_role(self, checked: CheckedOp, op: Operation) -> bool:
        """For a record, a wait or a reset. Returns whether it must be held until it has run."""
        is_wait = op.kind == "wait"
        checked.role = "wait" if is_wait else "record"
        if not isinstance(op.subject, Marker):  # but a stream, as in `wait_stream`
            return False
        marker = op.subject
        if marker.signal is not None:
            self._give_bit(checked, op.kind, marker)
            return is_wait
        if is_wait and marker.latest_record is None:
            self.checker.empty_wait(marker.name, checked)
        elif not is_wait and marker.unused_record is not None:
            self.checker.replaced_record(marker.name, marker.unused_record, checked)
        marker.unused_record = None if is_wait else checked
        return False

    def _give_bit(self, checked: CheckedOp, kind: str, marker: Marker) -> None:
        bits, new = self.checker.bits, NotifyBit if marker.kind == "notify" else FlagBit
        checked.bit = self._bits.get(id(marker)) or self._bits.put(marker, new(marker.name, bits))
        if kind == "record":
            checked.role = "set"
            bits.records_enqueued += 1
        else:
            checked.role = "clear" if kind == checked.bit.cleared_by else "pass"
        self.checker.saw_bits = True

    def _host_access(self, op: Operation) -> None:
        """A `read` or `write` of pinned memory. Inside a callback, it is an access of that callback."""
        stream = op.stream
        if stream.id < 0:
            checked = self.new_op(op)
            self.touch(checked, op.reads, op.writes)
            self._order.host_acts(checked)
        elif stream.queue and stream.queue[0].kind == "callback":
            self.touch(stream.queue[0].checked, op.reads, op.writes)

    def _forget_settled_streams(self) -> None:
        """Done each time that the list has doubled, so that streams can come and go without end."""
        for last in self._last_of_closed:
            if last.is_settled:
                last.stream.forget_past()
        self._last_of_closed = [last for last in self._last_of_closed if not last.is_settled]
        self._before_default = [last for last in self._before_default if not last.is_settled]
        self._room = _FEW + 2 * len(self._last_of_closed)


def _announce(host: Owner, observers: Listeners[Observer], finding: Finding) -> None:
    if observers.methods["bug_was_listed"]:
        owner = (current_owner() or host).nearest_live(host)
        observers.tell("bug_was_listed", finding.op_ids, str(finding), owner.run)


def _waits_for_bit(op: Operation, checked: CheckedOp) -> bool:
    return op.kind == "wait" and checked.role in ("pass", "clear")
