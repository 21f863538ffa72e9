"""Tells the checker of a device's operations, in the checker's terms."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncgert.device.buffer import Array, Buffer
from asyncgert.device.events import Marker
from asyncgert.device.layout import Strided
from asyncgert.device.operation import Lane, Operation
from asyncgert.hooks import Observer
from asyncgert.ordering import bits
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.reuse import CheckedMemory
from asyncgert.ranges import Ranges

if TYPE_CHECKING:
    from asyncgert.device.memory import Allocation

_FEW = 16


class Checking(Observer):
    """What it knows of an operation, a lane, an event or an allocation is kept on that, and ends with it."""

    def __init__(self, host: Lane) -> None:
        self.checker = Checker()
        self.stopped = False  # by the close or a fatal fault, after which no queued work does anything
        self._order = self.checker.order
        self._numbers = itertools.count(1)
        self._arrays: dict[int, tuple[weakref.ref[Array], CheckedMemory]] = {}
        # The engine forgets a closed stream when its work ends, which depends on timing. Order must not.
        self._last_of_closed: list[Operation] = []
        self._room = _FEW
        self._before_default: list[CheckedOp] = []
        host.track = self._order.host

    def opened(self, lane: Lane) -> None:
        lane.track = CheckedStream(next(self._numbers), str(lane.name))

    def closed(self, lane: Lane) -> None:
        if self.stopped:
            return
        self.checker.pools.close(lane.track)
        if len(self._last_of_closed) > self._room:
            self.last_of_closed_streams()
        if lane.last is not None:
            self._last_of_closed.append(lane.last)
            if lane.is_blocking:
                self._before_default.append(lane.last.step)

    def last_of_closed_streams(self) -> list[Operation]:
        """Those that the host has not yet waited for. The others are dropped here."""
        for op in self._last_of_closed:
            if op.step.is_settled:
                op.step.stream.forget_past()
        self._last_of_closed = [op for op in self._last_of_closed if not op.step.is_settled]
        self._before_default = [step for step in self._before_default if not step.is_settled]
        self._room = _FEW + 2 * len(self._last_of_closed)
        return self._last_of_closed

    def host_has_waited_for(self, lane: Lane) -> bool:
        return self.stopped or lane.last is None or lane.last.step.is_settled

    def dropped(self, op: Operation) -> None:
        if not self.stopped:
            op.step.accesses.clear()
            if _waits_for_bit(op) and op.action is not None:  # it will end without a record
                op.step.role = "work"

    def stuck(self, op: Operation) -> None:
        """`op` is a wait for a bit, at which a deadlock has been found."""
        if not self.stopped and _waits_for_bit(op):
            op.step.bit.judge_stuck(op.step)

    def submitted(self, op: Any) -> None:
        if self.stopped:
            return
        kind = op.kind
        if kind in ("synchronize", "query"):
            self._order.host_waited([earlier.step for earlier in op.after])
        elif kind in ("read", "write"):
            self._host_access(op)
        elif kind == "alloc":
            self._allocated(op.subject)
        elif kind == "free":
            self.checker.free(op.subject.checked, _step(op), [lane.track for lane in op.subject.used_on])
        elif kind != "record_stream":  # the allocation keeps its marks for the free
            self._enqueued(op)

    def finished(self, op: Any) -> None:
        if not self.stopped and op.step.missing:
            self.checker.release(op.step, op.after[0].step if _waits_for_bit(op) else None)

    def _enqueued(self, op: Operation) -> None:
        step = op.step = _step(op)
        after = [earlier.step for earlier in op.after] if op.after else []
        if self._before_default and op.stream.is_default:
            after += self._before_default
            self._before_default = []
        held = op.kind == "callback"
        if op.reads or op.writes:
            self._touch(step, op)
        elif op.kind in ("record", "wait", "reset"):
            held = self._ordering(step, op)
        self._order.enqueue(step, after, held)

    def _ordering(self, step: CheckedOp, op: Operation) -> bool:
        """Give a record, a wait or a reset its role. Returns whether it must be held until it has run."""
        marker = op.subject
        if not isinstance(marker, Marker):  # a stream, in `wait_stream`
            step.role = "wait" if op.kind == "wait" else "record"
        elif marker._signal is not None:
            kind = bits.NotifyBit if marker.kind == "notify" else bits.FlagBit
            marker._bit = step.bit = marker._bit or kind(marker.name, self.checker.bits)
            if op.kind == "record":
                step.role = "set"
                self.checker.bits.records_enqueued += 1
            else:
                step.role = "clear" if op.kind == step.bit.cleared_by else "pass"
            self.checker.saw_bits = True
            return op.kind == "wait"
        elif op.kind == "wait":
            step.role, marker._unused_record = "wait", None
            if marker._latest is None:
                self.checker.empty_wait(marker.name, step)
        else:
            if marker._unused_record is not None:
                self.checker.replaced_record(marker.name, marker._unused_record, step)
            step.role, marker._unused_record = "record", step
        return False

    def _host_access(self, op: Operation) -> None:
        lane = op.stream
        if lane.track.is_host:
            step = _step(op)
            self._touch(step, op)
            self._order.host_acts(step)
        elif lane.queue and lane.queue[0].kind == "callback":
            self._touch(lane.queue[0].step, op)

    def _allocated(self, allocation: Allocation) -> None:
        pool = None if allocation.pinned else allocation.pool.track
        allocation.checked = CheckedMemory(str(allocation.name), allocation.nbytes, allocation.address, pool)
        self.checker.pools.allocate(allocation.checked)

    def _touch(self, step: CheckedOp, op: Operation) -> None:
        touch = self.checker.touch
        for operands, writes in (op.writes, True), (op.reads, False):
            for operand in operands:
                if isinstance(operand, Buffer):
                    touch(step, operand.allocation.checked, operand.byte_ranges(), writes)
                else:
                    touch(step, *self._locate(operand), writes)

    def _locate(self, operand: Array) -> tuple[CheckedMemory, Ranges]:
        whole = _outermost(operand)
        key, arrays = id(whole), self._arrays
        if key not in arrays:
            name = f"the {whole.dtype}{list(whole.shape)} array"
            arrays[key] = weakref.ref(whole, lambda _: arrays.pop(key)), CheckedMemory(name)
        return arrays[key][1], _ranges_within(whole, operand)


def _step(op: Operation) -> CheckedOp:
    return CheckedOp(op.stream.track, op.name, op.site, op.id)


def _waits_for_bit(op: Operation) -> bool:
    return op.kind == "wait" and op.step.role in ("pass", "clear")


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
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[1]]
    shape, strides = zip(*axes, (view.itemsize, 1), strict=True)
    return Strided(offset, shape, strides).ranges(1)
