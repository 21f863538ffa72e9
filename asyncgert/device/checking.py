"""Tells the checker of a device's operations, in the checker's terms.

`ordering/` judges order, and knows nothing of devices. This observer gives it a counterpart of each thing
that it hears of: a `CheckedOp` for an operation, a `CheckedStream` for a stream, and a `CheckedMemory` for an
allocation or an array. The device knows nothing of those. They are kept here, each for as long as its
original lives.

Most operations are judged as they are enqueued, since all that they follow is known by then. Three kinds are
*held* until they have run: a callback, whose accesses show only then; a wait for a notify or a flag, since
only then is it known which record releases it; and the end of a collective, which follows the other ranks.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from asyncgert.device.collectives.meeting import Meeting, Part
from asyncgert.device.core.monitor import Monitor
from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.device.core.signal import Signal
from asyncgert.device.events import Marker
from asyncgert.device.memory.buffer import Allocation, Array, Buffer
from asyncgert.device.memory.layout import Strided
from asyncgert.errors import DeadlockError
from asyncgert.ordering.bits import Bit, FlagBit, NotifyBit
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.collectives import CheckedMeeting
from asyncgert.ordering.findings import Finding, replay_sites
from asyncgert.ordering.graph_pools import CheckedPool, GraphMemory
from asyncgert.ordering.reuse import CheckedMemory
from asyncgert.ranges import Ranges
from asyncgert.waiting.waitfor import Party

T = TypeVar("T")
_FEW = 16


class _KeyedRef(weakref.ref[Any]):
    __slots__ = ("key",)
    key: int


class _Counterparts(dict[int, T]):
    """Values by the `id` of an object, until that dies. `WeakKeyDictionary` is slower, and refuses arrays."""

    def __init__(self) -> None:
        self._refs: dict[int, _KeyedRef] = {}
        self._on_death = self._remove  # bound once

    def put(self, original: object, value: T) -> T:
        if (key := id(original)) not in self:
            self._refs[key] = ref = _KeyedRef(original, self._on_death)
            ref.key = key
        self[key] = value
        return value

    def _remove(self, ref: _KeyedRef) -> None:
        del self[ref.key], self._refs[ref.key]


class Checking(Monitor):
    def __init__(self) -> None:
        self.checker = Checker()
        self.ops: _Counterparts[CheckedOp] = _Counterparts()
        self.memories: _Counterparts[CheckedMemory] = _Counterparts()
        self._streams: _Counterparts[CheckedStream] = _Counterparts()
        # Of each event, its latest record, until someone waits for that or asks about it.
        self._unused_records: _Counterparts[CheckedOp | None] = _Counterparts()
        self._bits: _Counterparts[Bit] = _Counterparts()
        self._meetings: _Counterparts[CheckedMeeting] = _Counterparts()
        self._graph_pools: _Counterparts[CheckedPool] = _Counterparts()
        self._order = self.checker.order
        self._is_halted = False
        self._last_of_closed: list[CheckedOp] = []  # of closed streams, until the host has waited for them
        self._room = _FEW
        # The device drops a closed blocking stream from the default-stream rule when its work ends. That
        # depends on timing, and order must not, so the next operation on the default stream follows these.
        self._before_default: list[CheckedOp] = []

    def stream_of(self, stream: StreamState) -> CheckedStream:
        if known := self._streams.get(id(stream)):
            return known
        if stream.id < 0:
            return self._streams.put(stream, self._order.host)
        return self._streams.put(stream, CheckedStream(stream.id + 1, str(stream.name), stream.device_index))

    def submitted(self, op: Any) -> None:
        if self._is_halted:
            return
        kind = op.kind
        if kind in ("synchronize", "query"):
            self._order.host_waited([self.ops[id(earlier)] for earlier in op.after])
        elif kind in ("read", "write"):
            self._host_access(op)
        elif kind == "alloc":
            self._allocated(op.subject)
        elif kind == "free":
            marked = map(self.stream_of, op.subject.used_on)
            self.checker.free(self.memories[id(op.subject)], self._counterpart(op), marked)
        elif kind == "collective":
            self._called(op, op.subject)
        elif kind != "record_stream":  # the allocation keeps its marks for the free
            self._enqueued(op)

    def finished(self, op: Any) -> None:
        if not self._is_halted and (checked := self.ops[id(op)]).missing:
            if op.kind == "collective":
                self.checker.release(checked, self._starts_needed(op.subject))
            else:
                self.checker.release(
                    checked, [self.ops[id(op.after[0])]] if _waits_for_bit(op, checked) else ()
                )

    def stream_was_closed(self, stream: StreamState) -> None:
        if self._is_halted:
            return
        self.checker.pools.close(self.stream_of(stream))
        if len(self._last_of_closed) > self._room:
            self._forget_settled_streams()
        if stream.last is not None:
            self._last_of_closed.append(last := self.ops[id(stream.last)])
            if stream.is_blocking:
                self._before_default.append(last)

    def still_needs_stream(self, stream: StreamState) -> bool:
        return not (self._is_halted or stream.last is None or self.ops[id(stream.last)].is_settled)

    def event_was_read(self, event: object) -> None:
        self._unused_records.put(event, None)

    def work_was_dropped(self, op: Operation) -> None:
        if not self._is_halted:
            checked = self.ops[id(op)]
            checked.accesses.clear()
            if _waits_for_bit(op, checked) and op.action is not None:  # it will end without a record
                checked.role, checked.bit = "work", None
            elif op.kind == "collective":
                for meeting, _ in op.subject.seats:
                    self.checker.call_order.dropped(self._meetings[id(meeting)])

    def memory_was_replayed(self, kind: str, allocation: Allocation, stream: StreamState) -> None:
        if not self._is_halted:
            replay = self.checker.replay_alloc if kind == "alloc" else self.checker.replay_free
            replay(self.memories[id(allocation)], self.stream_of(stream))

    def pool_was_released(self, pool: Any) -> None:
        self._graph_pool(pool).is_released = True

    def bug_was_found(self, finding: Finding) -> None:
        self.checker.report(finding)

    def device_has_halted(self) -> None:
        self._is_halted = True

    def deadlock_was_found(self, error: DeadlockError, parties: Iterable[Party]) -> None:
        """Make `error` a finding that names the operations at which `parties` stand."""
        ops: list[Operation] = []
        meetings: list[Meeting] = []
        for party in parties:
            if isinstance(party, StreamState) and party.queue:
                ops.append(head := party.queue[0])
                if isinstance(party.blocker, Signal) and not self._is_halted:
                    checked = self.ops[id(head)]
                    if _waits_for_bit(head, checked):
                        checked.bit.judge_stuck(checked)
            elif isinstance(party, Signal) and party.absorbed is not None:
                ops.append(party.absorbed)
            elif isinstance(party, Part) and not self._is_halted:
                meetings += [meeting for meeting, _ in party.seats if meeting.is_awaited]
        for mismatch in filter(None, map(Meeting.mismatch, meetings)):  # which may be why a rank never came
            self.checker.report(mismatch)
        cycles = (self._meetings[id(meeting)].cycle for meeting in meetings)
        error.finding = next(filter(None, cycles), None) or Finding(
            "deadlock",
            ops=tuple(op.name for op in ops),
            fix=error.remedy,
            message=error.problem,
            sites=(*(op.site for op in ops), *replay_sites(ops)),
            op_ids=tuple(op.id for op in ops),
        )
        self.checker.report(error.finding)

    def _counterpart(self, op: Operation) -> CheckedOp:
        return CheckedOp(self.stream_of(op.stream), op.name, op.site, op.id, op.replayed)

    def _followed_by(self, op: Operation) -> list[CheckedOp]:
        after = [self.ops[id(earlier)] for earlier in op.after]
        if self._before_default and op.stream.is_default:
            device = op.stream.device_index
            after += [
                last for last in self._before_default if last.stream.device == device and not last.is_settled
            ]
            self._before_default = [last for last in self._before_default if last.stream.device != device]
        return after

    def _enqueued(self, op: Operation) -> None:
        checked = self.ops.put(op, self._counterpart(op))
        after = self._followed_by(op) if op.after or self._before_default else ()
        held = op.kind == "callback"
        if op.reads or op.writes:
            self._touch(checked, op)
        elif op.kind in ("record", "wait", "reset"):
            held = self._give_role(checked, op)
        elif op.kind in ("replay", "end_replay"):
            pool = self._graph_pool(op.subject)
            pool.is_released = False
            self.checker.begin_replay()
            self.checker.touch(checked, pool.whole, [(0, 1)], writes=True)
        self._order.enqueue(checked, after, held)

    def _called(self, op: Operation, part: Part) -> None:
        """A rank's part in a collective becomes a start and an end: see `ordering/collectives.py`."""
        start, end = self._counterpart(op), self.ops.put(op, self._counterpart(op))
        self._touch(start, op, only_reads=True)
        self._order.enqueue(start, self._followed_by(op), False)
        self._touch(end, op)
        if len(part.seats) > 1:
            self.checker.judge_batch(end)
        self._order.enqueue(end, (), True)
        for meeting, seat in part.seats:
            checked = self._meetings.get(id(meeting)) or self._meetings.put(
                meeting, self.checker.call_order.new_meeting(str(meeting), len(meeting.ranks))
            )
            checked.starts[seat.place] = start
            if not meeting.is_transfer:
                self.checker.call_order.called(checked, op.stream.device_index)
            if not (meeting.uncalled or meeting.fault) and seat.call.sources(seat.rank, 0) is None:
                group = part.group
                stream = self._streams.get(id(group)) or self._streams.put(
                    group, CheckedStream(group.id + 1, group.name)
                )
                checked.all_started = CheckedOp(stream, op.name, op.site, op.id, role="record")
                self._order.enqueue(checked.all_started, list(checked.starts.values()), False)

    def _starts_needed(self, part: Part) -> list[CheckedOp]:
        """What the end of `part` follows on other ranks. A meeting that has failed gives no order."""
        needed = []
        for meeting, seat in part.seats:
            checked = self._meetings[id(meeting)]
            if meeting.fault is None and checked.all_started is not None:
                needed.append(checked.all_started)
            elif meeting.fault is None:
                needed += [
                    checked.starts[place] for place in seat.call.sources(seat.rank, len(meeting.ranks)) or ()
                ]
        return needed

    def _graph_pool(self, pool: Any) -> CheckedPool:
        return self._graph_pools.get(id(pool)) or self._graph_pools.put(pool, CheckedPool(pool.name))

    def _give_role(self, checked: CheckedOp, op: Operation) -> bool:
        """For a record, a wait or a reset. Returns whether it must be held until it has run."""
        marker = op.subject
        if isinstance(marker, Marker) and marker.signal is not None:
            self._give_bit(checked, op.kind, marker)
            return op.kind == "wait"
        checked.role = "wait" if op.kind == "wait" else "record"
        if isinstance(marker, Marker):  # and not a stream, as in `wait_stream`
            if op.kind == "wait" and marker.latest_record is None:
                self.checker.empty_wait(marker.name, checked)
            elif op.kind == "record" and (unused := self._unused_records.get(id(marker))):
                self.checker.replaced_record(marker.name, unused, checked)
            self._unused_records.put(marker, checked if op.kind == "record" else None)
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
            checked = self._counterpart(op)
            self._touch(checked, op)
            self._order.host_acts(checked)
        elif stream.queue and stream.queue[0].kind == "callback":
            self._touch(self.ops[id(stream.queue[0])], op)

    def _allocated(self, allocation: Allocation) -> None:
        place = str(allocation.name), allocation.nbytes, allocation.address
        if (capture := allocation.capture) is not None:
            shared = self._graph_pool(capture.pool)
            self.memories.put(allocation, GraphMemory(*place, allocation.device.index, shared, capture.id))
            return
        pool = None if allocation.pinned else self.stream_of(allocation.pool)
        self.checker.pools.allocate(self.memories.put(allocation, CheckedMemory(*place, pool)))

    def _touch(self, checked: CheckedOp, op: Operation, only_reads: bool = False) -> None:
        touch, memories = self.checker.touch, self.memories
        for operands, writes in (() if only_reads else op.writes, True), (op.reads, False):
            for operand in operands:
                if isinstance(operand, Buffer):
                    touch(checked, memories[id(operand.allocation)], operand.byte_ranges(), writes)
                    continue
                whole = _outermost(operand)
                if id(whole) not in memories:
                    memories.put(whole, CheckedMemory(f"the {whole.dtype}{list(whole.shape)} array"))
                touch(checked, memories[id(whole)], _ranges_within(whole, operand), writes)

    def _forget_settled_streams(self) -> None:
        """Done each time that the list has doubled, so that streams can come and go without end."""
        for last in self._last_of_closed:
            if last.is_settled:
                last.stream.forget_past()
        self._last_of_closed = [last for last in self._last_of_closed if not last.is_settled]
        self._before_default = [last for last in self._before_default if not last.is_settled]
        self._room = _FEW + 2 * len(self._last_of_closed)


def _waits_for_bit(op: Operation, checked: CheckedOp) -> bool:
    return op.kind == "wait" and checked.role in ("pass", "clear")


def _outermost(array: Array) -> Array:
    """The array that `array` is a view of. Addresses would not do: a dead array's go to the next."""
    base = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            array = base
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return array


def _ranges_within(whole: Array, view: Array) -> Ranges:
    if not view.nbytes:
        return []
    if view is whole and view.flags.c_contiguous:
        return [(0, view.nbytes)]
    offset = view.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    # A layout of single bytes: one more axis runs along an element, and broadcast axes are left out.
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[1]]
    shape, strides = zip(*axes, (view.itemsize, 1), strict=True)
    return Strided(offset, shape, strides).ranges(1)
