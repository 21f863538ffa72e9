"""The device, as its users see it."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from operator import index
from typing import Any, Protocol, Self, get_args

from numpy.typing import DTypeLike

from asyncgert.arguments import plain
from asyncgert.device.checking import Checking
from asyncgert.device.core.driver import Driver, running_loop
from asyncgert.device.core.operation import StreamState
from asyncgert.device.core.timing import SeededTiming
from asyncgert.device.events import Event, EventKind, Notify
from asyncgert.device.inject import Injector
from asyncgert.device.lease import Lease, Lender
from asyncgert.device.memory.buffer import Allocation, Buffer, HostBuffer, Shape
from asyncgert.device.memory.layout import Strided
from asyncgert.device.memory.manager import DeviceMemory, MemoryStats
from asyncgert.device.profile import DeviceProfile
from asyncgert.device.replay import default_pool
from asyncgert.device.state import DeviceHandle, DeviceState
from asyncgert.device.stream import Stream
from asyncgert.device.sync import drain_device, synchronize
from asyncgert.errors import DeviceArgumentError, Error, StateError
from asyncgert.hooks import Observer
from asyncgert.ordering.findings import Finding
from asyncgert.source import users_line
from asyncgert.waiting.outlast import wait_out


@dataclass(frozen=True)
class Usage:
    """What counts against the profile's limits now. The default stream is one of the streams."""

    streams: int
    """Those that are open."""
    events: int
    """The slots that flags, leased events and unfinished records hold."""
    notifies: int
    """Those that are open."""
    memory: MemoryStats
    """Bytes in use, and their peaks."""


class Traced(Protocol):
    """An `ag.Trace`."""

    def device_observer(self) -> Observer: ...


class Device(DeviceHandle):
    """A simulated accelerator. It is usable at once; `async with`, or its session, drains and closes it.

    With `check`, it lists the program's ordering bugs in `findings`. With a `seed`, any operation may be
    delayed past any other that is not ordered after it. A `trace` gets a span for every operation, and the
    findings. `wait_timeout` is how many seconds a wait may go without progress before it is a deadlock.
    """

    def __init__(
        self,
        profile: str | DeviceProfile = "ascend",
        check: bool = False,
        seed: int | None = None,
        trace: Traced | None = None,
        wait_timeout: float | None = 30,
    ) -> None:
        profile = profile if isinstance(profile, DeviceProfile) else DeviceProfile.named(profile)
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
        seed = None if seed is None else index(seed)
        driver = Driver(None if seed is None else SeededTiming(seed), plain(wait_timeout))
        state = DeviceState(self, profile, driver)
        self._set_up(state, Checking(state.host, state.engine.observers) if check else None, seed)
        if self.checking is not None:
            self.add_observer(self.checking)
        if trace is not None:
            self.add_observer(trace.device_observer())
        self._bind()

    def _set_up(self, state: DeviceState, checking: Checking | None, seed: int | None) -> None:
        self.state, self.checking, self._seed = state, checking, seed
        self.profile = state.profile
        """Its rules, limits and rates, as a `DeviceProfile`."""
        self.index = state.index
        """Its place among its peers. The first has 0."""
        self.lender = Lender(state)
        self.memory = DeviceMemory(state)
        self.inject = Injector(state)
        """Failures on request: `launch_failure`, `alloc_failure` and `stall`."""
        self.default_stream = Stream(state, "default", state.host_call("create"))
        """The stream that every device starts with. It cannot be closed."""
        self.default_stream.state.is_default = True

    def add_peer(self) -> Device:
        """One more device of this profile, with its own streams, memory, limits and faults.

        Peers share the clock, the seed, the observers and the findings, and they close together.
        """
        state, peer = self.state, Device.__new__(Device)
        state.admit()
        Device._set_up(peer, DeviceState(peer, self.profile, state.driver, state.peers), self.checking, None)
        return peer

    @property
    def peers(self) -> tuple[Device, ...]:
        """It and all its peers, by index."""
        return tuple(state.handle for state in self.state.peers)

    @cached_property
    def rng(self) -> random.Random:
        """Random numbers that follow from the `seed`, or under `explore` from the schedule."""
        return self.peers[0].rng if self.index else random.Random(self._seed)

    @property
    def findings(self) -> list[Finding]:
        """The ordering bugs so far, each listed once."""
        return checking_of(self).checker.findings

    @property
    def warnings(self) -> list[Finding]:
        """What is suspect or wasteful so far, though it may be harmless."""
        return checking_of(self).checker.warnings

    @property
    def now(self) -> float:
        """The virtual time in microseconds."""
        return self.state.engine.now

    @property
    def healthy(self) -> bool:
        """False once a fault has ended all work, which only some profiles let it do."""
        return self.state.faults.fatal is None

    @property
    def first_error(self) -> Error | None:
        """The first fault since the device was made, whoever it was reported to."""
        first = self.state.faults.first
        return None if first is None else first.error()

    def usage(self) -> Usage:
        """How many `streams`, `events` and `notifies` are in use, and the bytes of `memory`."""
        events = self.state.event_slots.in_use
        return Usage(
            self.state.stream_quota.in_use, events, self.state.notify_quota.in_use, self.memory.stats()
        )

    def stream(self, name: str | None = None, blocking: bool = False) -> Stream:
        """A new queue. If the profile has that rule, a `blocking` one is ordered with the default stream."""
        self.state.admit()
        self.state.stream_quota.require(name or "another stream")
        stream = Stream(self.state, name, self.state.host_call("create"))
        if blocking and self.profile.default_stream_blocks:
            self.state.default_rule.include(stream.state, self.default_stream.state)
        return stream

    def event(self, name: str | None = None, *, kind: EventKind = "default") -> Event:
        """A wait before any record does nothing; is refused if `"strict"`; and blocks if `"flag"`.

        A graph records and waits for an `"external"` event in each replay, and so is ordered with other work.
        """
        state = self.state
        state.admit()
        if kind not in get_args(EventKind):
            raise DeviceArgumentError(f"an event's kind is one of {get_args(EventKind)}, not {kind!r}")
        name = f"event{next(state.engine.marker_ids)}" if name is None else name
        if kind == "flag":
            state.event_slots.require(name)
        return Event(
            state, name, kind, state.event_slots if kind == "flag" else None, state.host_call("create")
        )

    def notify(self, name: str | None = None) -> Notify:
        """A new notify. Each record of it releases one wait, which may have been enqueued first."""
        self.state.admit()
        name = f"notify{next(self.state.engine.marker_ids)}" if name is None else name
        self.state.notify_quota.require(name)
        return Notify(self.state, name, "notify", self.state.notify_quota, self.state.host_call("create"))

    async def lease(self, streams: int = 0, events: int = 0) -> Lease:
        """Take new streams and events all at once, queueing while other leases have too many of them."""
        self.state.admit()
        return await self.lender.lend(streams, events, self.state.host_call("create"))

    def alloc(
        self,
        shape: Shape,
        dtype: DTypeLike = "float32",
        stream: Stream | None = None,
        name: str | None = None,
    ) -> Buffer:
        """Memory from `stream`'s pool. It holds whatever its last user left, or NaN and -1 if it is new."""
        return self.memory.place(Allocation(shape, dtype, name, self._pool(stream), users_line()))

    async def alloc_when_ready(
        self,
        shape: Shape,
        dtype: DTypeLike = "float32",
        stream: Stream | None = None,
        name: str | None = None,
    ) -> Buffer:
        """Like `alloc`, but if queued work holds back the memory that has been freed, await that work."""
        return await self.memory.place_waiting(
            Allocation(shape, dtype, name, self._pool(stream), users_line())
        )

    def alloc_host(self, shape: Shape, dtype: DTypeLike = "float32", name: str | None = None) -> HostBuffer:
        """Pinned memory. It counts against no limit, and needs no `free`."""
        self.state.admit()
        allocation = Allocation(shape, dtype, name, self.state.host_stream, users_line())
        allocation.elements()  # now, because a thread may be the first to use it
        allocation.tell(allocation.made)
        return HostBuffer(allocation, Strided.dense(allocation.shape))

    def free(self, buffer: Buffer) -> None:
        """Give the block back to its stream's pool now. Work already queued on that stream is still safe."""
        self.state.admit()
        self.memory.free(buffer, self.state.host_call("free", site=users_line()))

    def empty_cache(self) -> None:
        """Release the cached memory that no queued work can touch."""
        self.state.admit()
        self.memory.allocator.release_idle()

    def synchronize(self) -> Coroutine[Any, Any, None]:
        """Wait for the work that is queued now on this device alone. See `Stream.synchronize`."""
        return synchronize(self.state, None, "the device", self.state.last_operations)

    def add_observer(self, observer: Observer) -> None:
        """Show every later operation to an `ag.Observer`."""
        observers = self.state.engine.observers
        observers.replace((*observers.members, observer))

    def remove_observer(self, observer: Observer) -> None:
        """Show it no more. Nothing happens if it was not observing."""
        self.state.engine.observers.remove(observer)

    async def aclose(self) -> None:
        """Refuse new work, finish what is queued (or drop it, if cancelled), and raise unreported errors."""
        await self._close(drain=True)

    async def __aenter__(self) -> Self:
        self._bind()
        return self

    async def __aexit__(self, exc_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            await self._close(drain=error is None or isinstance(error, Exception))
        except Error as further:
            if error is None:
                raise
            error.add_note(f"closing the device also failed: {further}")

    def _bind(self) -> None:
        if (loop := running_loop()) is not None:
            self.state.driver.bind(loop)
            self.state.admit()
            if chooser := getattr(loop, "asyncgert_chooser", None):
                chooser.device_bound(self.peers[0])

    async def _close(self, drain: bool) -> None:
        state = self.state
        if state.closed:
            return
        state.admit()
        peers = self.peers
        for peer in peers:
            peer.state.closed = True
            peer.lender.close()
        try:
            if drain:
                await drain_device(state)
        finally:
            state.driver.deadlocks.fail_all_waits()
            state.engine.observers.tell("device_has_halted")
            callbacks = [task for peer in peers for task in peer.state.drop(lambda op: True)]
            for peer in peers:
                peer.memory.close()
            if callbacks:
                await wait_out(asyncio.gather(*callbacks, return_exceptions=True))
        for fault in [peer.state.host.take_fault() for peer in peers]:
            if fault is not None and not fault.was_raised:
                raise fault.error()

    def _pool(self, stream: Stream | None) -> StreamState:
        self.state.admit()
        if stream is None:
            return default_pool(self.state, self.default_stream.state)
        return self.state.checked_stream(stream)

    def __repr__(self) -> str:
        name = f"{self.profile.name}:{self.index}" if self.index else self.profile.name
        return f"<Device {name!r} at {self.now:g} us{', closed' if self.state.closed else ''}>"


def checking_of(device: Device) -> Checking:
    if device.checking is None:
        raise StateError("this device is not being checked; make it with `ag.Device(check=True)`")
    if device.checking not in device.state.engine.observers.members:
        raise StateError("the checker failed, so there is no verdict; please report the error that it logged")
    return device.checking
