"""The methods of a `Stream` that enqueue. Each checks its arguments, and submits a command.

They are in a base class since a compiled class cannot be changed, and users' tests may patch `Stream`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Real

import numpy as np

from asyncgert.device.callback import prepare_callback
from asyncgert.device.core.driver import running_loop
from asyncgert.device.core.operation import Operation, StreamHandle, StreamState
from asyncgert.device.events import Event, Marker, Notify, prepare_record, prepare_reset, prepare_wait
from asyncgert.device.launch import checked_operands, execute, inject_failure, sized
from asyncgert.device.memory.buffer import Operand, device_with
from asyncgert.device.state import DeviceState
from asyncgert.errors import DeviceArgumentError, StateError
from asyncgert.source import users_line

_NOTHING = ()
_TOO_LONG = 2**53  # microseconds, or 285 years. A float clock would no longer count each of them.


class Commands(StreamHandle):
    _device: DeviceState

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
        device = self._device
        if not ((type(duration) is int or type(duration) is float) and 0 <= duration < _TOO_LONG):
            duration = self._microseconds(duration)
        if fn is not None and not callable(fn):
            raise DeviceArgumentError(f"a launch needs a plain function, or None for no work, not {fn!r}")
        reads = () if reads is _NOTHING else checked_operands(device, reads, "reads")
        writes = () if writes is _NOTHING else checked_operands(device, writes, "writes")
        prepare = inject_failure if device.launch_failures else None
        action = execute if fn is not None or reads or writes else None
        device.submit(self.state, "launch", users_line(), fn, prepare, action, name, duration, reads, writes)

    def copy(self, src: Operand, dst: Operand, name: str | None = None) -> None:
        """Enqueue a copy of bytes, which may be a peer's. The source is read when the copy executes."""
        device, profile = self._device, self._device.profile
        reads = checked_operands(device, [src], "reads", reaches_peers=True)
        writes = checked_operands(device, [dst], "writes", reaches_peers=True)
        if src.nbytes != dst.nbytes:
            raise DeviceArgumentError(
                f"cannot copy {sized(src)} to {sized(dst)}; slice one of them, so that the sizes are equal"
            )
        start, end = device_with(src), device_with(dst)
        if start is None or end is None:
            duration = src.nbytes / profile.copy_bandwidth
        else:
            duration = src.nbytes / (profile.memory_bandwidth if start is end else profile.link_bandwidth)
        device.submit(self.state, "copy", users_line(), None, None, execute, name, duration, reads, writes)

    def record(self, event: Event | Notify) -> None:
        """Enqueue a record, which is reached when all the work before it has ended."""
        self._checked_marker(event)
        self._device.submit(self.state, "record", users_line(), event, prepare_record)

    def wait(self, event: Event | Notify) -> None:
        """Hold back later work until the event's record, the latest at this moment, has been reached.

        A notify or a flag event instead holds it back until its bit is set, by whichever record. Any of
        them may be a peer's.
        """
        marker = self._checked_marker(event, True)
        if marker.latest_record is None and marker.kind == "strict" and marker.captured is None:
            raise DeviceArgumentError(
                f"stream {self.state.name!r} cannot wait for the strict event {event.name!r}, which was "
                "never recorded; record it first"
            )
        self._device.submit(self.state, "wait", users_line(), event, prepare_wait)

    def reset(self, event: Event) -> None:
        """Enqueue the clearing of a flag event."""
        if self._checked_marker(event).kind != "flag":
            raise DeviceArgumentError(
                f'{event!r} cannot be reset; record it again, or use `device.event(kind="flag")`'
            )
        self._device.submit(self.state, "reset", users_line(), event, prepare_reset)

    def wait_stream(self, other: StreamHandle) -> None:
        """Hold back later work until all that is now queued on `other`, which may be a peer's, has ended."""
        enqueue_wait_stream(self.state, other, users_line())

    def callback(self, fn: Callable[[], object], name: str | None = None) -> None:
        """Enqueue a host function, plain or async. Later work waits for it, and it takes no virtual time.

        It runs on the event loop without anyone having to synchronise, and must not call the device.
        """
        self._device.admit(self.state)
        if not callable(fn):
            raise DeviceArgumentError(
                f"a callback must be a function, not {fn!r}; pass it without calling it"
            )
        if running_loop() is None:
            raise StateError("a callback runs on the event loop, so enqueue it from a coroutine")
        self._device.submit(self.state, "callback", users_line(), fn, prepare_callback, None, name)

    def _microseconds(self, duration: object) -> float:
        """A float, since the clock would otherwise take on a NumPy scalar's type, and round or overflow."""
        if isinstance(duration, np.ndarray) and duration.ndim == 0:
            duration = duration.item()
        with suppress(OverflowError):
            if isinstance(duration, Real) and 0 <= float(duration) < _TOO_LONG:
                return float(duration)
        raise DeviceArgumentError(
            f"a launch on stream {self.state.name!r} has the duration {duration!r}; "
            "give a number of microseconds, from 0 to less than 2**53"
        )

    def _checked_marker(self, event: object, or_peers: bool = False) -> Marker:
        if isinstance(event, Marker):
            marker = event
            if marker.device_state is self._device and not marker.resource.ended:
                return marker
        self._device.admit(self.state)  # a closed stream or device is the more useful thing to report
        if not isinstance(event, Marker):
            hint = "; to wait for a stream, use `wait_stream`" if isinstance(event, StreamHandle) else ""
            raise DeviceArgumentError(f"expected an Event or a Notify, not {event!r}{hint}")
        if event.device_state not in (self._device.peers if or_peers else [self._device]):
            raise DeviceArgumentError(
                f"{event!r} belongs to another device than stream {self.state.name!r}; "
                "make one on this device"
            )
        if event.resource.ended:
            raise StateError(f"{event!r} can no longer be used: {event.resource.ended}")
        return event


def enqueue_wait_stream(
    stream: StreamState, other: StreamHandle, site: tuple[str, int], label: str | None = None
) -> None:
    device: DeviceState = stream.device
    device.admit(stream)
    awaited = device.checked_stream(other, or_peers=True)
    awaited.device.submit(awaited, "record", site, other)
    device.submit(stream, "wait", site, other, _prepare_wait_stream, None, label, 0, (), (), True)


def _prepare_wait_stream(op: Operation) -> None:
    op.after = (op.subject.state.last,)  # the record that was enqueued there just before
