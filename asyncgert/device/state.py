"""One device's own state, and the way in for every call on it.

The queue, the clock and the observers are in the core, which peers share. What is here belongs to one device:
its streams, limits, faults and owners. A public method only checks its arguments, which gives a `Command`.
`submit` does the rest: it checks that the caller may use the device, finds the owner, and enqueues.
During a capture it records the command instead.

Things that the host does at once, such as an allocation, become operations too, so that observers see all
calls in one order. They are on `host_stream`, which never queues anything.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

from asyncgert.device.callback import Callback, running_callback
from asyncgert.device.capture import Branch, GraphPool, divert
from asyncgert.device.core.default_rule import DefaultStreamRule
from asyncgert.device.core.driver import Driver
from asyncgert.device.core.engine import StreamMap
from asyncgert.device.core.operation import Action, Joint, Operation, Prepare, StreamHandle, StreamState
from asyncgert.device.core.signal import Signal
from asyncgert.device.faults import FailurePlan, Faults
from asyncgert.device.owners.owner import Owner, Resource, current_owner
from asyncgert.device.owners.quota import EventSlots, Quota
from asyncgert.device.profile import DeviceProfile
from asyncgert.errors import DeviceArgumentError, StateError
from asyncgert.source import users_line
from asyncgert.waiting.waitfor import Party


class DeviceState:
    def __init__(
        self, handle: Any, profile: DeviceProfile, driver: Driver, peers: list[DeviceState] | None = None
    ) -> None:
        self.handle = handle  # the user's `Device`
        self.peers = peers = peers or []  # one list for them all, with this one in it
        self.index = len(peers)
        self.profile = profile
        self.driver = driver
        self.engine = engine = driver.engine
        self.closed = False
        self.caller: Party | None = None  # who makes all its calls, if that is known
        self.host: Owner = Owner(peers[0].host if peers else None)
        peers.append(self)
        self.host_stream = StreamState(self, -1, "host")
        self.streams: dict[StreamState, None] = {}  # those that are open, or still have work
        self.stream_quota = Quota("streams", profile.max_streams)
        self.notify_quota = Quota("notifies", profile.max_notifies)
        self.event_slots = EventSlots(profile.max_events, engine, self.streams)
        self.default_rule = DefaultStreamRule()
        self.faults = Faults(engine, profile.on_fault != "continue", self._halt)
        self.launch_failures = FailurePlan()
        self.alloc_failures = FailurePlan()
        self.on_stream_done: Callable[[StreamState], object] = lambda stream: None
        self.on_pool_released: Callable[[GraphPool], object] = lambda pool: None
        self._branch_streams: dict[StreamState, dict[tuple[int, int], StreamState]] = {}
        self._still_needed: StreamMap[None] = StreamMap()  # closed and done, but an observer needs them

    def admit(self, stream: StreamState | None = None) -> None:
        """Raise unless the caller may use the device now, and may enqueue on `stream`."""
        if self.closed:
            raise StateError("the device is closed; use it inside its `async with` or its session's")
        engine = self.engine
        if engine.thread is None:
            engine.thread = get_ident()
        if engine.thread != get_ident():
            raise StateError(
                "the device was called from another thread; call it on its event loop: "
                'make the kernel `async def`, or give it `runs_on="loop"`'
            )
        if callback := running_callback(engine):
            raise StateError(
                f"the device was called from {callback}, which its stream is waiting for; "
                "let the callback wake a task, and make the call there"
            )
        if engine.running:
            raise StateError(
                "the device was called from inside a launched function; it may only compute on its "
                "arguments: list the buffers in `reads` and `writes`, and enqueue further work from the host"
            )
        if stream is not None:
            if self.faults.fatal is not None and self.profile.on_fault == "stop":
                raise self.faults.fatal.error()
            if stream.closed:
                raise _closed_error(stream)

    def submit(
        self,
        stream: StreamState,
        kind: str,
        site: tuple[str, int],
        subject: Any = None,
        prepare: Prepare | None = None,
        action: Action | None = None,
        label: str | None = None,
        duration: float = 0,
        reads: tuple[Any, ...] = (),
        writes: tuple[Any, ...] = (),
        is_admitted: bool = False,
    ) -> Operation:
        """Enqueue one execution of a `Command`, whose fields are the arguments from `kind` to `writes`."""
        engine, fatal = self.engine, self.faults.fatal
        # `admit` can only refuse in these cases. A callback is either running or has parked its stream.
        if not is_admitted and (
            engine.running
            or engine.parked
            or self.closed
            or stream.closed
            or fatal
            or engine.thread != get_ident()
        ):
            self.admit(stream)
        op = Operation()
        op.kind = kind
        op.site = site
        op.subject = subject
        op.prepare = prepare
        op.action = action
        op.label = label
        op.duration = duration
        op.reads = reads
        op.writes = writes
        op.stream = stream
        op.after = ()
        op.end = op.error = op.replayed = op.checked = op.watchers = None
        op.enqueued = engine.now
        host, owner = self.host, current_owner()
        op.owner = owner = host if owner is None else owner.owner_of(op, host)
        op.id = engine.count + 1
        if engine.captures and stream is not self.host_stream and divert(op):
            return op
        if prepare is not None:
            prepare(op)  # if this refuses, nothing has changed
        engine.count = op.id
        if stream is self.host_stream:
            return op
        if owner is not host:
            owner.last.put(stream, op, engine)
        if stream.is_blocking:
            op.after += self.default_rule.enqueue(op)
        stream.last = op
        queue = stream.queue
        was_idle = not queue
        queue.append(op)
        if engine.observers.members:
            engine.tell("submitted", op)
        if fatal is not None:
            self._disarm(op)
        if was_idle:
            engine.begin(stream)
        if engine.parked:  # a wait that was stuck may now have a way on
            engine.wake()
        if engine.timing is not None:
            engine.run_ahead()
        return op

    def host_call(self, kind: str, subject: Any = None, site: tuple[str, int] | None = None) -> Operation:
        """Begin something that the host does at once. Observers hear of it only from `tell_host_call`."""
        call = self.submit(self.host_stream, kind, site or users_line(), subject, is_admitted=True)
        call.end = self.engine.now
        return call

    def tell_host_call(self, call: Operation) -> None:
        if self.engine.observers.members:
            call.end = self.engine.now
            self.engine.tell("submitted", call)

    def tell_waited(self, owner: Owner, operations: Iterable[Operation | None]) -> None:
        """A run's end and the device's close order the host after `operations`, as a synchronise would."""
        if self.engine.observers.members:
            call = self.host_call("synchronize")
            call.owner = owner
            call.after = tuple(op for op in operations if op is not None and op.end is not None)
            self.tell_host_call(call)

    def drop(self, is_doomed: Callable[[Operation], bool]) -> list[asyncio.Task[object]]:
        """Make queued work do nothing and wait for nothing. Returns the callbacks that this has cancelled."""
        callbacks = []
        for stream in list(self.streams):
            for op in filter(is_doomed, stream.queue):
                self._disarm(op)
            if stream in self.engine.parked and is_doomed(stream.queue[0]):
                if isinstance(stream.blocker, Callback):
                    callbacks.append(stream.blocker.cancel())
                elif isinstance(stream.blocker, Signal):
                    stream.blocker.let_go(stream)
        return callbacks

    def _halt(self, failed: Operation) -> None:
        if all(peer.faults.fatal is not None for peer in self.peers):
            self.engine.observers.tell("device_has_halted")
        for op in [op for peer in self.peers for stream in peer.streams for op in stream.queue]:
            if isinstance(op.subject, Joint):
                op.subject.notice_halt()
        self._taint_for_peers(failed)
        self.drop(lambda op: op is not failed)

    def _taint_for_peers(self, op: Operation) -> None:
        """A halted device runs nothing more, but a peer could still read what `op` was to write."""
        if len(self.peers) > 1:
            self.faults.taint(op.writes, self.faults.fatal)

    def _disarm(self, op: Operation) -> None:
        if op.kind not in ("record", "reset"):  # other work may be waiting for these
            if self.faults.fatal is not None:
                self._taint_for_peers(op)
            elif op.writes and not self.closed:
                self.faults.taint_dropped(op)
            self.engine.observers.tell("work_was_dropped", op)
            op.action, op.duration = None, 0
            if isinstance(op.subject, Joint):
                op.subject.abandon()

    def open_stream(self, name: str | None) -> StreamState:
        number = next(self.engine.stream_ids)
        name = f"stream{number}" if name is None else name
        stream = StreamState(self, number, f"{name}:{self.index}" if self.index else name)
        self.streams[stream] = None
        return stream

    def branch_stream(self, stream: StreamState, branch: Branch) -> StreamState:
        """Where the replays on `stream` run a graph's branch. They never overlap, so all graphs share it."""
        device: DeviceState = branch.stream.device
        streams, key = self._branch_streams.setdefault(stream, {}), (device.index, branch.number)
        if key not in streams:
            name = stream.name.removesuffix(f":{device.index}")  # which `open_stream` adds again
            streams[key] = device.open_stream(f"branch {branch.number} of {name}")
        return streams[key]

    def close_stream(self, resource: Resource) -> None:
        """Its place in the quota is free at once, and the rest goes when its work has ended."""
        for stream in resource.state, *self._branch_streams.pop(resource.state, {}).values():
            stream.closed = resource.ended
            self.engine.observers.tell("stream_was_closed", stream)
            self.engine.when_finished([stream.last], stream.device.forget_stream, stream)
        self.stream_quota.release(resource)

    def forget_stream(self, stream: StreamState) -> None:
        """It is closed, and its work has ended."""
        del self.streams[stream]
        self.default_rule.forget(stream)
        if self.engine.is_still_needed(stream):
            self._still_needed.put(stream, None, self.engine)
        self.on_stream_done(stream)

    def last_operations(self) -> list[Operation | None]:
        """What a wait for the whole device follows.

        Whether a closed stream is done by now depends on timing, and the order that observers see must not.
        """
        self._still_needed = StreamMap(dict.fromkeys(filter(self.engine.is_still_needed, self._still_needed)))
        return [stream.last for stream in (*self.streams, *self._still_needed)]

    def checked_stream(self, stream: object, or_peers: bool = False) -> StreamState:
        """The state of a user's argument, which must be an open stream of this device, or of its peers."""
        if not isinstance(stream, StreamHandle):
            raise DeviceArgumentError(f"expected a Stream, not {stream!r}; make one with `device.stream()`")
        if stream.state.device is not self and not (or_peers and stream.state.device in self.peers):
            raise DeviceArgumentError(f"{stream!r} belongs to another device; make one on this device")
        if stream.state.closed:
            raise _closed_error(stream.state)
        return stream.state


class DeviceHandle:
    """What the modules below `Device` know of one."""

    state: DeviceState


def _closed_error(stream: StreamState) -> StateError:
    return StateError(f"stream {stream.name!r} takes no more work: {stream.closed}")
