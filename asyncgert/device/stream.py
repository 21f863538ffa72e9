"""The host's handle on one queue of work. Each method checks its arguments, and submits a command."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from asyncgert.device.callback import prepare_callback
from asyncgert.device.capture import GraphPool
from asyncgert.device.core.driver import running_loop
from asyncgert.device.core.operation import Operation, StreamHandle, StreamState
from asyncgert.device.events import Event, Marker, Notify, prepare_record, prepare_reset, prepare_wait
from asyncgert.device.launch import checked_operands, execute, inject_failure, sized
from asyncgert.device.memory.buffer import Operand, device_with
from asyncgert.device.owners.owner import Resource
from asyncgert.device.replay import CapturedGraph
from asyncgert.device.state import DeviceState
from asyncgert.device.sync import admit_query, poll, synchronize
from asyncgert.errors import DeviceArgumentError, StateError
from asyncgert.source import users_line

_NOTHING = ()
_TOO_LONG = 2**53  # microseconds, or 285 years. A float clock would no longer count each of them.


class Stream(StreamHandle):
    """A FIFO queue on a device. Except for `synchronize`, its methods enqueue and return."""

    def __init__(self, device: DeviceState, name: str | None, call: Operation) -> None:
        self._device = device
        self.state = device.open_stream(name)
        self.device = device.handle
        """The `Device` that it is on."""
        self.name = f"stream{self.state.id}" if name is None else name
        """What errors, findings and traces call it. For a peer's, they add `:` and that peer's index."""
        self.resource = Resource(self, call, device.close_stream, self.state)
        device.stream_quota.holders[self.resource] = None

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
        self._check_marker(event)
        self._device.submit(self.state, "record", users_line(), event, prepare_record)

    def wait(self, event: Event | Notify) -> None:
        """Hold back later work until the event's record, the latest at this moment, has been reached.

        A notify or a flag event instead holds it back until its bit is set, by whichever record. Any of
        them may be a peer's.
        """
        self._check_marker(event, or_peers=True)
        if event.latest_record is None and event.kind == "strict" and event.captured is None:
            raise DeviceArgumentError(
                f"stream {self.name!r} cannot wait for the strict event {event.name!r}, which was never "
                "recorded; record it first"
            )
        self._device.submit(self.state, "wait", users_line(), event, prepare_wait)

    def reset(self, event: Event) -> None:
        """Enqueue the clearing of a flag event."""
        self._check_marker(event)
        if event.kind != "flag":
            raise DeviceArgumentError(
                f'{event!r} cannot be reset; record it again, or use `device.event(kind="flag")`'
            )
        self._device.submit(self.state, "reset", users_line(), event, prepare_reset)

    def wait_stream(self, other: Stream) -> None:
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
        self._device.submit(self.state, "callback", users_line(), fn, prepare_callback, label=name)

    def capture(self, name: str | None = None, pool: GraphPool | None = None) -> CapturedGraph:
        """In `with stream.capture() as graph:`, work is recorded and does not run.

        That holds for this stream, and for those that join it by waiting for its events. Memory that is
        allocated for them comes from a pool of the graph's own, or from `pool`.

        Raises:
            CaptureError: A call is illegal during a capture, or a stream has not been joined at the end.
        """
        self._device.admit(self.state)
        return CapturedGraph(self.state, name, pool)

    def replay(self, graph: CapturedGraph) -> None:
        """Enqueue a graph's work, on the captured buffers. It also follows the graph's earlier replays."""
        self._device.admit(self.state)
        if not isinstance(graph, CapturedGraph):
            raise DeviceArgumentError(
                f"expected a graph from `with stream.capture() as graph`, not {graph!r}"
            )
        graph.replay_on(self.state)

    @property
    def is_capturing(self) -> bool:
        """Whether its work is now being recorded into a graph."""
        return self.state.branch is not None

    def query(self) -> bool:
        """Whether all the queued work has ended. A false answer moves the clock by one step."""
        admit_query(self._device, self)
        return poll(self._device, self, self.state.last)

    def synchronize(self) -> Coroutine[Any, Any, None]:
        """Wait for the work that is queued now.

        Cancelling stops the wait only: the work stays queued, and its buffers stay in use.

        Raises:
            DeviceError: The caller's work failed, on any stream.
            DeadlockError: The wait can never end.
        """
        return synchronize(self._device, self, f"stream {self.state.name!r}", lambda: [self.state.last])

    def close(self) -> None:
        """Give the stream back at once. Its queued work still runs."""
        if self.state.is_default:
            raise DeviceArgumentError("the default stream cannot be closed; close the device instead")
        if not self._device.closed:
            self._device.admit()
            if self.state.branch is not None:
                problem = f"stream {self.state.name!r} is closed while it is being captured"
                self.state.branch.capture.refuse(users_line(), "close", problem, "close it after the capture")
            self.resource.end("it was closed")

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

    def _check_marker(self, event: object, or_peers: bool = False) -> None:
        if isinstance(event, Marker) and event.device_state is self._device and not event.resource.ended:
            return
        self._device.admit(self.state)  # a closed stream or device is the more useful thing to report
        if not isinstance(event, Marker):
            hint = "; to wait for a stream, use `wait_stream`" if isinstance(event, Stream) else ""
            raise DeviceArgumentError(f"expected an Event or a Notify, not {event!r}{hint}")
        if event.device_state not in (self._device.peers if or_peers else [self._device]):
            raise DeviceArgumentError(
                f"{event!r} belongs to another device than stream {self.name!r}; make one on this device"
            )
        if event.resource.ended:
            raise StateError(f"{event!r} can no longer be used: {event.resource.ended}")

    def __repr__(self) -> str:
        return f"<Stream {self.state.name!r}>"


def enqueue_wait_stream(
    stream: StreamState, other: Stream, site: tuple[str, int], label: str | None = None
) -> None:
    device: DeviceState = stream.device
    device.admit(stream)
    awaited = device.checked_stream(other, or_peers=True)
    awaited.device.submit(awaited, "record", site, other)
    device.submit(stream, "wait", site, other, _prepare_wait_stream, label=label, is_admitted=True)


def _prepare_wait_stream(op: Operation) -> None:
    op.after = (op.subject.state.last,)  # the record that was enqueued there just before
