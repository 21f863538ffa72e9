"""The one bit behind a notify, a flag event or an injected stall."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from asyncgert.device.operation import Lane, LaneCount, Operation
from asyncgert.waiting.waitfor import Party

if TYPE_CHECKING:
    from asyncgert.device.owner import Owner


class Signal(Party):
    """Unlike an event, it pairs a wait with a record only when they execute. Its methods are actions."""

    def __init__(self, what: str, owner: Owner, *, wait_clears: bool) -> None:
        self.owner = owner
        self.recording = LaneCount()
        self._what = what
        self._wait_clears = wait_clears
        self._set_by: Operation | None = None
        self.absorbed: Operation | None = None
        self._cleared_by: Operation | None = None
        self.waiting: OrderedDict[Lane, None] = OrderedDict()  # a dict is slow to empty from its front

    def record(self, op: Operation) -> bool:
        self.recording.remove(op.stream)
        if self._set_by is None:
            self._set_by = op
        else:
            self.absorbed = op
        while self.waiting and self._set_by is not None:
            lane = next(iter(self.waiting))
            self._pass(lane.queue[0], op)
            self.let_go(lane)
        return True

    def wait(self, op: Operation) -> bool:
        lane = op.stream
        if self._set_by is None:
            self.waiting[lane] = None
            lane.engine.park(lane, self)
        else:
            self._pass(op, self._set_by)
            op.action = None
            lane.engine.begin(lane)
        return False

    def reset(self, op: Operation) -> bool:
        if self._set_by is not None:
            self._set_by, self._cleared_by = None, op
        return True

    def let_go(self, lane: Lane, not_before: float = 0) -> None:
        del self.waiting[lane]
        lane.engine.unpark(lane, not_before)

    def _pass(self, wait: Operation, record: Operation) -> None:
        wait.after = (record, *wait.after)
        if self._wait_clears:
            self._set_by, self._cleared_by = None, wait

    def blockers(self) -> Sequence[Collection[Party]]:
        # With no record queued, a later host call may still supply one: that is no cycle.
        return [self.recording] if self.recording else ()

    def __str__(self) -> str:
        if self.recording:
            return f"{self._what}, whose record is queued"
        text = f"{self._what}, which nothing queued will release"
        if self.absorbed is not None:
            return f"{text}; {_located(self.absorbed)} was absorbed, because the bit was already set"
        return text if self._cleared_by is None else f"{text}; {_located(self._cleared_by)} cleared it"


def _located(op: Operation) -> str:
    return f"the {op.kind} at {op.where} on stream {op.stream.name!r}"
