"""Events and notifies: what streams record and wait for."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, Literal

from asyncgert.device.capture import Point
from asyncgert.device.core.operation import Operation, SignalHandle
from asyncgert.device.core.signal import Signal
from asyncgert.device.owners.owner import Resource
from asyncgert.device.owners.quota import Quota
from asyncgert.device.state import DeviceState
from asyncgert.device.sync import admit_query, poll, synchronize
from asyncgert.errors import DeviceArgumentError, StateError

EventKind = Literal["default", "strict", "flag", "external"]


class Marker(SignalHandle):
    """What an Event and a Notify have in common. One with a `quota` counts against it until closed."""

    def __init__(
        self, device: DeviceState, name: str, kind: str, quota: Quota | None, call: Operation
    ) -> None:
        self.name = name
        """What errors, findings and traces call it."""
        self.kind = kind
        """The `kind` that an event was made with, or `"notify"` for a notify."""
        self.device_state = device
        self.quota = quota
        self.resource = Resource(self, call, None if quota is None else quota.release)
        self.latest_record: Operation | None = None
        self.captured: Point | None = None  # in place of that, if a capture took its latest record
        self.unused_record: Any = None  # the checker's latest, until someone waits for that or asks about it
        self.signal: Signal | None = None
        if kind in ("flag", "notify"):
            self.signal = Signal(device.engine, f"{kind} {name!r}", call.owner, wait_clears=kind == "notify")
        if quota is not None:
            quota.holders[self.resource] = None

    def close(self) -> None:
        """Give its slot back at once. Records and waits that are already queued go on."""
        if not self.device_state.closed:
            self.device_state.admit()
            self.resource.end("it was closed")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class Notify(Marker):
    """One bit. A record sets it; a wait blocks its stream until it is set, and clears it."""


class Event(Marker):
    """A point in a stream's work: that of its latest record."""

    def query(self) -> bool:
        """Whether the latest record has been reached. A false answer moves the clock by one step."""
        admit_query(self.device_state, self)
        if self.latest_record is None and self.kind in ("strict", "flag"):
            return False
        return poll(self.device_state, self, _read(self))

    def synchronize(self) -> Coroutine[Any, Any, None]:
        """Wait for the record that is the latest now, if there is one. See `Stream.synchronize`."""
        return synchronize(self.device_state, self, f"event {self.name!r}", lambda: [_read(self)])

    def elapsed_time(self, end: Event) -> float:
        """Virtual milliseconds from this event's latest record to that of `end`."""
        if not isinstance(end, Event) or end.device_state is not self.device_state:
            raise DeviceArgumentError(f"`elapsed_time` needs an Event of the same device, not {end!r}")
        begin = _time(self)
        return (_time(end) - begin) / 1000


def _read(event: Event) -> Operation | None:
    event.device_state.engine.observers.tell("event_was_read", event)
    return event.latest_record


def _time(event: Event) -> float:
    if event.captured is not None:
        admit_query(event.device_state, event)
    record = _read(event)
    if record is None:
        raise DeviceArgumentError(f"event {event.name!r} was never recorded; record it on a stream first")
    if record.end is None:
        raise StateError(f"event {event.name!r} has not been reached yet; await its `synchronize()` first")
    return record.end


def prepare_record(op: Operation) -> None:
    marker: Marker = op.subject
    if marker.signal is not None:
        marker.signal.recording.add(op.stream)
        op.action = _record_signal
    elif marker.quota is None:
        marker.device_state.event_slots.take_for(op)
    marker.latest_record, marker.captured = op, None


def prepare_wait(op: Operation) -> None:
    marker: Marker = op.subject
    if marker.signal is not None:
        op.action = _wait_for_signal
    elif marker.latest_record is not None:
        op.after = (marker.latest_record,)


# A bound method for each operation would be one more object for the cycle collector to walk.
def _record_signal(op: Operation) -> Any:
    return op.subject.signal.record(op)


def _wait_for_signal(op: Operation) -> Any:
    return op.subject.signal.wait(op)


def prepare_reset(op: Operation) -> None:
    op.action = op.subject.signal.reset
