"""The host's handle on one queue of work."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from numbers import Real
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncgert.device.buffer import Operand, is_on_device
from asyncgert.device.callback import Callback
from asyncgert.device.events import Event, Marker, Notify
from asyncgert.device.inject import failing
from asyncgert.device.operation import Action, Lane, Operation, Work, function_name, when_finished
from asyncgert.device.title import Title
from asyncgert.device.waits import poll, synchronize
from asyncgert.device.work import check_launch, run_copy, run_launch
from asyncgert.errors import DeviceArgumentError, StateError

if TYPE_CHECKING:
    from asyncgert.device.device import Device

_NOTHING = ()
_TOO_LONG = 2.0**53  # microseconds, or 285 years. A float clock would no longer count each of them.


class Stream:
    """A FIFO queue on a device. Except for `synchronize`, its methods enqueue and return."""

    def __init__(self, device: Device, lane: Lane, made: Operation) -> None:
        self.device = device
        self.name = lane.name
        self._lane = lane
        self._engine = lane.engine
        self._title = Title(self, made, partial(device._retire, lane))

    def launch(
        self,
        fn: Callable[..., object] | None,
        reads: Iterable[Operand] = _NOTHING,
        writes: Iterable[Operand] = _NOTHING,
        duration: float = 1,
        name: str | None = None,
    ) -> None:
        """Enqueue `fn(*reads, *writes)`, which gets NumPy arrays, the reads read-only.

        It runs whole, on the event loop, at the end of its `duration` in virtual microseconds.
        """
        engine = self._engine
        if get_ident() != engine.trusted or self._lane.closed:
            self._admit()
        if not ((type(duration) is int or type(duration) is float) and 0 <= duration < _TOO_LONG):
            duration = self._microseconds(duration)
        if fn is None and reads is _NOTHING and writes is _NOTHING and engine.trusted is not None:
            engine.submit(Operation(), self._lane, "launch", None, None, name, duration)
            return
        work = check_launch(engine, fn, reads, writes)
        action: Action = run_launch
        if engine.launch_failures:
            error = engine.launch_failures.strikes(function_name(fn, "launch") if name is None else name)
            if error is not None:
                action = failing(error)
        engine.submit(work, self._lane, "launch", fn, action, name, duration)

    def copy(self, src: Operand, dst: Operand, name: str | None = None) -> None:
        """Enqueue a copy of bytes. The source is read when the copy executes, and not now."""
        engine = self._engine
        self._admit()
        work = check_launch(engine, None, (src,), (dst,))
        if src.nbytes != dst.nbytes:
            raise DeviceArgumentError(
                f"cannot copy {_sized(src)} to {_sized(dst)}; slice one of them, so that the sizes are equal"
            )
        within = is_on_device(src) and is_on_device(dst)
        bandwidth = engine.profile.memory_bandwidth if within else engine.profile.copy_bandwidth
        engine.submit(work, self._lane, "copy", None, run_copy, name, src.nbytes / bandwidth)

    def record(self, event: Event | Notify) -> None:
        """Enqueue a record, which is reached when all the work before it has ended."""
        engine = self._engine
        self._admit_marker(event)
        op = Operation()
        action: Action | None = None
        if event._signal is not None:
            event._signal.recording.add(self._lane)
            action = event._signal.record
        elif event._quota is None:
            action = engine.event_slots.take_for(op, self._lane, event)
        event._latest = op
        engine.submit(op, self._lane, "record", event, action)

    def wait(self, event: Event | Notify) -> None:
        """Hold back later work until the event's record, the latest at this moment, has been reached.

        A notify or a flag event instead holds it back until its bit is set, by whichever record.
        """
        engine = self._engine
        self._admit_marker(event)
        if event._latest is None and event.kind == "strict":
            raise DeviceArgumentError(
                f"stream {self.name!r} cannot wait for the strict event {event.name!r}, which was never "
                "recorded; record it first"
            )
        if event._signal is not None:
            engine.submit(Operation(), self._lane, "wait", event, event._signal.wait)
        else:
            after = () if event._latest is None else (event._latest,)
            engine.submit(Operation(), self._lane, "wait", event, None, None, 0, after)

    def reset(self, event: Event) -> None:
        """Enqueue the clearing of a flag event."""
        self._admit_marker(event)
        if event.kind != "flag" or event._signal is None:
            raise DeviceArgumentError(
                f'{event!r} cannot be reset; record it again, or use `device.event(kind="flag")`'
            )
        self._engine.submit(Operation(), self._lane, "reset", event, event._signal.reset)

    def wait_stream(self, other: Stream) -> None:
        """Hold back later work until all that is now queued on `other` has ended."""
        self._admit()
        record = Operation()
        self._engine.submit(record, self.device._lane_of(other), "record", other)
        self._engine.submit(Operation(), self._lane, "wait", other, after=(record,))

    def callback(self, fn: Callable[[], object], name: str | None = None) -> None:
        """Enqueue a host function, plain or async. Later work waits for it, and it takes no virtual time.

        It runs on the event loop without anyone having to synchronise, and must not call the device.
        """
        engine, lane = self._engine, self._lane
        self._admit()
        if not callable(fn):
            raise DeviceArgumentError(
                f"a callback must be a function, not {fn!r}; pass it without calling it"
            )
        loop = asyncio._get_running_loop()
        if loop is None:
            raise StateError("a callback runs on the event loop, so enqueue it from a coroutine")
        op = Work()
        engine.driver.want(lane)
        engine.submit(op, lane, "callback", fn, Callback(op, lane, loop).start, name)
        when_finished([op], engine.driver.satisfied, lane)

    def query(self) -> bool:
        """Whether all the queued work has ended. A false answer moves the clock by one step."""
        self._engine.admit()
        return poll(self._engine, self, self._lane.last)

    def synchronize(self) -> Coroutine[Any, Any, None]:
        """Wait for the work that is queued now.

        Cancelling stops the wait only: the work stays queued, and its buffers stay in use.

        Raises:
            DeviceError: The caller's work failed, on any stream.
            DeadlockError: The wait can never end.
        """
        return synchronize(self._engine, self, f"stream {self.name!r}", lambda: [self._lane.last])

    def close(self) -> None:
        """Give the stream back at once. Its queued work still runs."""
        if self is self.device.default_stream:
            raise DeviceArgumentError("the default stream cannot be closed; close the device instead")
        if not self._engine.closed:
            self._engine.admit()
            self._title.end("it was closed")

    def _microseconds(self, duration: object) -> float:
        """A float, since the clock would otherwise take on a NumPy scalar's type, and round or overflow."""
        if isinstance(duration, np.ndarray) and duration.ndim == 0:
            duration = duration.item()
        with suppress(OverflowError):
            if isinstance(duration, Real) and 0 <= float(duration) < _TOO_LONG:
                return float(duration)
        raise DeviceArgumentError(
            f"a launch on stream {self.name!r} has the duration {duration!r}; "
            "give a number of microseconds, from 0 to less than 2**53"
        )

    def _admit(self) -> None:
        engine = self._engine
        engine.admit()
        if engine.faults.fatal is not None and engine.profile.on_fault == "stop":
            raise engine.faults.fatal.error()
        self._lane.require_open()

    def _admit_marker(self, event: object) -> None:
        if get_ident() != self._engine.trusted or self._lane.closed:
            self._admit()
        if not isinstance(event, Marker):
            hint = "; to wait for a stream, use `wait_stream`" if isinstance(event, Stream) else ""
            raise DeviceArgumentError(f"expected an Event or a Notify, not {event!r}{hint}")
        if event._engine is not self._engine:
            raise DeviceArgumentError(
                f"{event!r} belongs to another device than stream {self.name!r}; make one on this device"
            )
        if event._title.ended:
            raise StateError(f"{event!r} can no longer be used: {event._title.ended}")

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"


def _sized(operand: Operand) -> str:
    name = getattr(operand, "name", None)
    what = "an array" if name is None else repr(name)
    return f"{what} ({operand.dtype}{list(operand.shape)}, {operand.nbytes} bytes)"
