"""The device, as its users see it."""

from __future__ import annotations

import asyncio
import itertools
import random
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from operator import index
from typing import Any, Protocol, Self, get_args

from numpy.typing import DTypeLike

from asyncgert.device.buffer import Buffer, HostBuffer
from asyncgert.device.callback import Callback
from asyncgert.device.checking import Checking
from asyncgert.device.engine import Engine
from asyncgert.device.events import Event, EventKind, Notify
from asyncgert.device.inject import Injector
from asyncgert.device.lease import Lease, Lender
from asyncgert.device.memory import Allocation, Memory, MemoryStats, Shape
from asyncgert.device.operation import Lane, Operation, when_finished
from asyncgert.device.profile import DeviceProfile
from asyncgert.device.quota import Quota
from asyncgert.device.stream import Stream
from asyncgert.device.timing import SeededTiming
from asyncgert.device.title import Title
from asyncgert.device.waits import HostWait, end_all_waits, synchronize
from asyncgert.errors import DeadlockError, DeviceArgumentError, Error, StateError
from asyncgert.hooks import Observer
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.findings import Finding
from asyncgert.waiting.outlast import wait_out


@dataclass(frozen=True)
class Usage:
    """What counts against the profile's limits now. The default stream is one of the streams."""

    streams: int
    events: int
    notifies: int
    memory: MemoryStats


class Traced(Protocol):
    """An `ag.Trace`."""

    def device_observer(self) -> Observer: ...


class Device:
    """A simulated accelerator. It is usable at once; `async with`, or its session, drains and closes it.

    With `check`, it lists the program's ordering bugs in `findings`. With a `seed`, any operation may be
    delayed past any other that is not ordered after it. A `trace` gets a span for every operation.
    `wait_timeout` is how many seconds a wait may go without progress before it counts as a deadlock.
    """

    def __init__(
        self,
        profile: str | DeviceProfile = "ascend",
        check: bool = False,
        seed: int | None = None,
        trace: Traced | None = None,
        wait_timeout: float | None = 30,
    ) -> None:
        self.profile = profile if isinstance(profile, DeviceProfile) else DeviceProfile.named(profile)
        if wait_timeout is not None and not (isinstance(wait_timeout, Real) and wait_timeout >= 0):
            raise DeviceArgumentError(
                f"`wait_timeout` must be seconds, 0 or more, or None, not {wait_timeout!r}"
            )
        if seed is not None and not hasattr(seed, "__index__"):
            raise DeviceArgumentError(f"`seed` must be an integer or None, not {seed!r}")
        if not isinstance(check, bool):
            raise DeviceArgumentError(f"`check` must be True or False, not {check!r}")
        if trace is not None and not hasattr(trace, "device_observer"):
            raise DeviceArgumentError(f"`trace` must be an ag.Trace() or None, not {trace!r}")
        self._seed = None if seed is None else index(seed)
        self._engine = engine = Engine(
            self.profile, None if self._seed is None else SeededTiming(self._seed), wait_timeout
        )
        self._streams = Quota("streams", self.profile.max_streams)
        self._notifies = Quota("notifies", self.profile.max_notifies)
        self._memory = Memory(self)
        self._lender = Lender(self)
        self._stream_ids = itertools.count()
        self._marker_ids = itertools.count(1)
        self.inject = Injector(self)
        if check:
            engine.checking = Checking(engine.host_lane)
            self.add_observer(engine.checking)
        self.default_stream = self._add_stream("default", engine.host_call("create"))
        if trace is not None:
            self.add_observer(trace.device_observer())
        engine.bind(self)

    @cached_property
    def rng(self) -> random.Random:
        """Random numbers that follow from the `seed`, or under `explore` from the schedule."""
        return random.Random(self._seed)

    @property
    def findings(self) -> list[Finding]:
        """The ordering bugs so far, each listed once."""
        return self._checker().findings

    @property
    def warnings(self) -> list[Finding]:
        """What is suspect or wasteful so far, though it may be harmless."""
        return self._checker().warnings

    @property
    def now(self) -> float:
        """The virtual time in microseconds."""
        return self._engine.now

    @property
    def healthy(self) -> bool:
        """False once a fault has ended all work, which only some profiles let it do."""
        return self._engine.faults.fatal is None

    @property
    def first_error(self) -> Error | None:
        """The first fault since the device was made, whoever it was reported to."""
        first = self._engine.faults.first
        return None if first is None else first.error()

    def usage(self) -> Usage:
        events = self._engine.event_slots.in_use
        return Usage(self._streams.in_use, events, self._notifies.in_use, self._memory.stats())

    def stream(self, name: str | None = None, blocking: bool = False) -> Stream:
        """A new queue. If the profile has that rule, a `blocking` one is ordered with the default stream."""
        self._engine.admit()
        self._streams.require(name or "another stream")
        stream = self._add_stream(name, self._engine.host_call("create"))
        if blocking and self.profile.default_stream_blocks:
            self._engine.default_rule.include(stream._lane, self.default_stream._lane)
        return stream

    def event(self, name: str | None = None, *, kind: EventKind = "default") -> Event:
        """A wait before any record does nothing; is refused if `"strict"`; and blocks if `"flag"`."""
        engine = self._engine
        engine.admit()
        if kind not in get_args(EventKind):
            raise DeviceArgumentError(f"an event's kind is one of {get_args(EventKind)}, not {kind!r}")
        name = f"event{next(self._marker_ids)}" if name is None else name
        if kind == "flag":
            engine.event_slots.require(name)
        return Event(
            engine, name, kind, engine.event_slots if kind == "flag" else None, engine.host_call("create")
        )

    def notify(self, name: str | None = None) -> Notify:
        self._engine.admit()
        name = f"notify{next(self._marker_ids)}" if name is None else name
        self._notifies.require(name)
        return Notify(self._engine, name, "notify", self._notifies, self._engine.host_call("create"))

    async def lease(self, streams: int = 0, events: int = 0) -> Lease:
        """Take new streams and events all at once, queueing while other leases have too many of them."""
        self._engine.admit()
        return await self._lender.lend(streams, events, self._engine.host_call("create"))

    def alloc(
        self,
        shape: Shape,
        dtype: DTypeLike = "float32",
        stream: Stream | None = None,
        name: str | None = None,
    ) -> Buffer:
        """Memory from `stream`'s pool. It holds whatever its last user left, or NaN and -1 if it is new."""
        self._engine.admit()
        pool = self._lane_of(self.default_stream if stream is None else stream)
        return self._memory.place(Allocation(self._memory, shape, dtype, name, pool))

    async def alloc_when_ready(
        self,
        shape: Shape,
        dtype: DTypeLike = "float32",
        stream: Stream | None = None,
        name: str | None = None,
    ) -> Buffer:
        """Like `alloc`, but if queued work holds back the memory that has been freed, await that work."""
        self._engine.admit()
        pool = self._lane_of(self.default_stream if stream is None else stream)
        return await self._memory.place_waiting(Allocation(self._memory, shape, dtype, name, pool))

    def alloc_host(self, shape: Shape, dtype: DTypeLike = "float32", name: str | None = None) -> HostBuffer:
        """Pinned memory. It counts against no limit, and needs no `free`."""
        self._engine.admit()
        return self._memory.pin(Allocation(self._memory, shape, dtype, name, self._engine.host_lane))

    def free(self, buffer: Buffer) -> None:
        """Give the block back to its stream's pool now. Work already queued on that stream is still safe."""
        self._engine.admit()
        self._memory.free(buffer, self._engine.host_call("free"))

    def empty_cache(self) -> None:
        """Release the cached memory that no queued work can touch."""
        self._engine.admit()
        self._memory.allocator.release_idle()

    def synchronize(self) -> Coroutine[Any, Any, None]:
        """Wait for the work that is queued now on every stream. See `Stream.synchronize`."""
        return synchronize(self._engine, None, "the device", self._last_operations)

    def add_observer(self, observer: Observer) -> None:
        self._engine.observers += (observer,)
        self._engine.trusted = None

    def remove_observer(self, observer: Observer) -> None:
        self._engine.observers = tuple(other for other in self._engine.observers if other is not observer)

    async def aclose(self) -> None:
        """Refuse new work, finish what is queued (or drop it, if cancelled), and raise unreported errors."""
        await self._close(drain=True)

    async def __aenter__(self) -> Self:
        self._engine.bind(self)
        return self

    async def __aexit__(self, exc_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            await self._close(drain=error is None or isinstance(error, Exception))
        except Error as further:
            if error is None:
                raise
            error.add_note(f"closing the device also failed: {further}")

    async def _close(self, drain: bool) -> None:
        engine = self._engine
        if engine.closed:
            return
        engine.admit()
        engine.closed, engine.trusted = True, None
        self._lender.close()
        known = set(engine.driver.reported)
        try:
            if drain:
                last = [lane.last for lane in engine.lanes]
                await HostWait(engine, last, "the device to close", hopeless=self._no_call_can_come).wait()
                engine.tell_waited(engine.host, self._last_operations())
        except DeadlockError:
            if not known.issuperset(lane.queue[0].id for lane in engine.parked):
                raise
        finally:
            end_all_waits(engine.driver)
            engine.stop_checking()
            callbacks = engine.drop(lambda op: True)
            self._memory.close()
            if callbacks:
                await wait_out(asyncio.gather(*callbacks, return_exceptions=True))
        fault, engine.host.unreported = engine.host.unreported, None
        if fault is not None:
            raise fault.error()

    def _checker(self) -> Checker:
        checking = self._engine.checking
        if checking is None:
            raise StateError("this device is not being checked; make it with `ag.Device(check=True)`")
        if checking not in self._engine.observers:
            raise StateError(
                "the checker failed, so there is no verdict; please report the error that it logged"
            )
        return checking.checker

    def _last_operations(self) -> list[Operation | None]:
        engine = self._engine
        closed = () if engine.checking is None else engine.checking.last_of_closed_streams()
        return [*(lane.last for lane in engine.lanes), *closed]

    def _no_call_can_come(self, lane: Lane) -> bool:
        """At close only a running callback is still worth waiting for, and not if it has timed out before."""
        engine = self._engine
        return not any(
            isinstance(other.blocker, Callback) and other.queue[0].id not in engine.driver.reported
            for other in engine.parked
        )

    def _add_stream(self, name: str | None, made: Operation) -> Stream:
        number = next(self._stream_ids)
        lane = Lane(self._engine, number, f"stream{number}" if name is None else name)
        self._engine.lanes[lane] = None
        if self._engine.checking is not None:
            self._engine.checking.opened(lane)
        stream = Stream(self, lane, made)
        self._streams.holders[stream._title] = None
        return stream

    def _retire(self, lane: Lane, title: Title) -> None:
        lane.closed = title.ended
        if self._engine.checking is not None:
            self._engine.checking.closed(lane)
        when_finished([lane.last], self._forget, lane)
        self._streams.release(title)

    def _forget(self, lane: Lane) -> None:
        del self._engine.lanes[lane]
        self._engine.default_rule.forget(lane)
        self._memory.allocator.share(lane)

    def _lane_of(self, stream: object) -> Lane:
        if not isinstance(stream, Stream):
            raise DeviceArgumentError(f"expected a Stream, not {stream!r}; make one with `device.stream()`")
        if stream.device is not self:
            raise DeviceArgumentError(f"{stream!r} belongs to another device; make one on this device")
        stream._lane.require_open()
        return stream._lane

    def __repr__(self) -> str:
        return f"<Device {self.profile.name!r} at {self.now:g} us{', closed' if self._engine.closed else ''}>"
