"""The one bit behind a notify, a flag event or an injected stall.

An ordinary event pairs a wait with a record when the wait is *enqueued*. A signal pairs them only when they
*execute*: a record sets the bit, and a wait parks its stream until the bit is set. So a wait may come first,
and which record releases it depends on timing. A notify's wait clears the bit, and a flag's does not.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

from asyncgert.device.core.engine import Engine
from asyncgert.device.core.operation import Operation, SignalHandle, StreamCount, StreamState
from asyncgert.waiting.waitfor import Party


class Signal(Party):
    """`record`, `wait` and `reset` are the actions of those operations."""

    def __init__(self, engine: Engine, what: str, owner: Any, *, wait_clears: bool) -> None:
        self.owner = owner  # of the call that made it
        self.recording = StreamCount()  # the records that are queued
        self.waiting: OrderedDict[StreamState, None] = OrderedDict()  # a dict is slow to empty from its front
        self.absorbed: Operation | None = None  # the latest record that found the bit already set
        self._engine = engine
        self._what = what
        self._wait_clears = wait_clears
        self._set_by: Operation | None = None
        self._cleared_by: Operation | None = None

    def record(self, op: Operation) -> bool:
        self.recording.remove(op.stream)
        if self._set_by is None:
            self._set_by = op
        else:
            self.absorbed = op
        while self.waiting and self._set_by is not None:
            stream = next(iter(self.waiting))
            self._pair(stream.queue[0], op)
            self.let_go(stream)
        return True

    def wait(self, op: Operation) -> bool:
        if self._set_by is None:
            self.waiting[op.stream] = None
            self._engine.park(op.stream, self)
        else:
            # It now follows that record, so its end has to be worked out again.
            self._pair(op, self._set_by)
            op.action = None
            self._engine.begin(op.stream)
        return False

    def reset(self, op: Operation) -> bool:
        if self._set_by is not None:
            self._set_by, self._cleared_by = None, op
        return True

    def let_go(self, stream: StreamState, not_before: float = 0) -> None:
        del self.waiting[stream]
        self._engine.unpark(stream, not_before)

    def _pair(self, wait: Operation, record: Operation) -> None:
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


def signal_of(op: Operation) -> Signal | None:
    """The one that a queued record, wait or reset acts on."""
    return op.subject.signal if isinstance(op.subject, SignalHandle) else None


def _located(op: Operation) -> str:
    return f"the {op.kind} at {op.where} on stream {op.stream.name!r}"
