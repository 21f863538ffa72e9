"""Events and notifies: what streams record and wait for."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Literal

from asyncgert.device.operation import Operation
from asyncgert.device.quota import Quota
from asyncgert.device.signal import Signal
from asyncgert.device.title import Title
from asyncgert.device.waits import poll, synchronize
from asyncgert.errors import DeviceArgumentError, StateError

if TYPE_CHECKING:
    from asyncgert.device.engine import Engine
    from asyncgert.ordering.bits import Bit
    from asyncgert.ordering.clocks import CheckedOp

EventKind = Literal["default", "strict", "flag"]


class Marker:
    """What an Event and a Notify have in common."""

    def __init__(self, engine: Engine, name: str, kind: str, quota: Quota | None, made: Operation) -> None:
        self.name = name
        self.kind = kind
        self._engine = engine
        self._quota = quota
        self._title = Title(self, made, None if quota is None else quota.release)
        self._latest: Operation | None = None
        self._signal: Signal | None = None
        self._bit: Bit | None = None  # these two are the checker's
        self._unused_record: CheckedOp | None = None  # the latest, until someone waits for it or asks
        if kind in ("flag", "notify"):
            self._signal = Signal(f"{kind} {name!r}", made.owner, wait_clears=kind == "notify")
        if quota is not None:
            quota.holders[self._title] = None

    def close(self) -> None:
        """Give its slot back at once. Records and waits that are already queued go on."""
        if not self._engine.closed:
            self._engine.admit()
            self._title.end("it was closed")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class Notify(Marker):
    """One bit. A record sets it; a wait blocks its stream until it is set, and clears it."""


class Event(Marker):
    """A point in a stream's work: that of its latest record."""

    def query(self) -> bool:
        """Whether the latest record has been reached. A false answer moves the clock by one step."""
        self._engine.admit()
        if self._latest is None and self.kind != "default":
            return False
        return poll(self._engine, self, self._heed())

    def synchronize(self) -> Coroutine[Any, Any, None]:
        """Wait for the record that is the latest now, if there is one. See `Stream.synchronize`."""
        return synchronize(self._engine, self, f"event {self.name!r}", lambda: [self._heed()])

    def elapsed_time(self, end: Event) -> float:
        """Virtual milliseconds from this event's latest record to that of `end`."""
        if not isinstance(end, Event) or end._engine is not self._engine:
            raise DeviceArgumentError(f"`elapsed_time` needs an Event of the same device, not {end!r}")
        begin = self._time()
        return (end._time() - begin) / 1000

    def _heed(self) -> Operation | None:
        self._unused_record = None
        return self._latest

    def _time(self) -> float:
        self._heed()
        if self._latest is None:
            raise DeviceArgumentError(f"event {self.name!r} was never recorded; record it on a stream first")
        if self._latest.end is None:
            raise StateError(f"event {self.name!r} has not been reached yet; await its `synchronize()` first")
        return self._latest.end
