"""All that other folders may use of a device, besides its public classes.

A program only enqueues and waits. The runtime, the explorer and the PyTorch front end also decide when the
device moves and whose work a call is, so they get `DeviceControls`. An import-linter contract keeps them out
of the folder's other modules, which can therefore change freely.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Literal

from asyncgert.device.capture import refuse_host_wait
from asyncgert.device.checking import Checking
from asyncgert.device.collectives.calls import Call
from asyncgert.device.collectives.communicator import Communicator, enqueue_part, refuse_repeats
from asyncgert.device.core.operation import Joint, Operation, StreamState
from asyncgert.device.core.signal import signal_of
from asyncgert.device.core.timing import Timing
from asyncgert.device.core.waits import HostWait
from asyncgert.device.device import Device, checking_of
from asyncgert.device.events import Event
from asyncgert.device.faults import Described
from asyncgert.device.memory.allocator import ALIGNMENT, round_up
from asyncgert.device.memory.buffer import Allocation, Buffer, HostBuffer, Operand, host_access
from asyncgert.device.memory.layout import Strided
from asyncgert.device.owners.owner import Fault, Owner, current_owner, owner_context
from asyncgert.device.stream import Stream
from asyncgert.device.sync import drain_owner
from asyncgert.errors import DeadlockError, StateError
from asyncgert.hooks import Observer, Replayed
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.edits import Site
from asyncgert.ordering.reuse import CheckedMemory
from asyncgert.ranges import Ranges
from asyncgert.source import users_line
from asyncgert.waiting.waitfor import Party, deadlock_error

__all__ = [
    "ALIGNMENT",
    "Blame",
    "Call",
    "Described",
    "DeviceControls",
    "Fault",
    "Operand",
    "Operation",
    "Owner",
    "Region",
    "StreamState",
    "Strided",
    "Timing",
    "current_owner",
    "device_of",
    "owner_context",
    "refuse_repeats",
    "round_up",
]


class DeviceControls:
    """A view of one device from the inside. It has no state of its own, so make one wherever it is needed."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.host = device.state.host  # the outermost owner
        self._state = state = device.state
        self._driver, self._engine = state.driver, state.engine

    @property
    def call_count(self) -> int:
        """How many calls the device has had, which is the `id` of the latest."""
        return self._engine.count

    @property
    def observers(self) -> Sequence[Observer]:
        return self._engine.observers.members

    @property
    def has_faulted(self) -> bool:
        return any(peer.faults.first is not None for peer in self._state.peers)

    def stream_id(self, stream: Stream) -> int:
        return stream.state.id

    def has_event(self, event: Event) -> bool:
        return event.device_state.engine is self._engine

    def move_event(self, event: Event, stream: Stream) -> None:
        """Give an event that has never been recorded, and is no flag, to the device of `stream`."""
        event.device_state = stream.state.device

    # Moving the clock

    def take_over(self, timing: Timing, loop: asyncio.AbstractEventLoop) -> None:
        """From now on the device moves only by `end_one` or where a call needs it, as `timing` says."""
        self._engine.timing, self._engine.wake = timing, lambda: None
        self._driver.loop, self._driver.deadlocks.wait_timeout = loop, None

    def hold_clock_while(self, host_is_busy: Callable[[], bool]) -> None:
        """The device does not move by itself while this is true, as the host is about to enqueue more."""
        self._driver.host_is_busy = host_is_busy

    def move_to_this_thread(self) -> None:
        """For a caller with a lock of its own, under which several threads act as one host."""
        self._engine.thread = threading.get_ident()

    def end_one(self) -> None:
        """End the ready operation that the timing chooses."""
        self._engine.run_now(self._engine.now)

    def end_all(self) -> None:
        """End all the work that can end. The host learns nothing from this, so it gives no order."""
        self._engine.run_now(math.inf)
        while self._engine.ready:  # it pauses wherever a stream parks
            self._engine.run_now(math.inf)

    @property
    def ready(self) -> Sequence[tuple[float, int, Operation]]:
        """The operations that could end next, in no order, each after its nominal end and its id."""
        return self._engine.ready

    @property
    def is_wanted(self) -> bool:
        """Whether a task waits for the device, or a callback is queued."""
        return bool(self._driver.waits.wanted)

    @property
    def is_running(self) -> bool:
        """Whether the caller is inside the end of an operation."""
        return self._engine.running

    # What waits for what

    @property
    def wait_count(self) -> int:
        """How many waits of the host are under way."""
        return len(self._driver.waits.active)

    @property
    def event_limit(self) -> float:
        return self._state.event_slots.limit

    def uses_signal(self, op: Operation) -> bool:
        """Whether it sets, clears or waits for the bit of a notify or a flag."""
        return signal_of(op) is not None

    def met_by(self, op: Operation) -> list[Operation]:
        """For a rank's part in a collective: the parts whose start its end follows. Empty until its own."""
        part: Joint = op.subject
        return part.met

    def followers(self, op: Operation) -> tuple[int, bool]:
        """How many waits of the host watch it, and whether other work does, such as giving a block back."""
        others = [watcher for watcher in op.watchers or () if not isinstance(watcher, StreamState)]
        waits = sum(isinstance(watcher, HostWait) for watcher in others)
        return waits, len(others) > waits

    def parked_operations(self) -> list[Operation]:
        """Those at which streams wait for a signal, a callback or an event slot, the oldest first."""
        return sorted((stream.queue[0] for stream in self._engine.parked), key=lambda op: op.id)

    def fail_deadlocked_waits(self) -> bool:
        """Fail the host's waits that no later call could end. False if there are none."""
        before = self.wait_count
        if before and self._engine.parked:
            self._driver.deadlocks.search()
        return self.wait_count != before

    def fail_stuck_waits(self, why: str) -> bool:
        """Fail those too that only a later call could end. False if there are none."""
        return self._driver.deadlocks.fail_stuck_waits(why)

    # What an owner has

    def has_work(self, owner: Owner) -> bool:
        return bool(self._engine.unfinished(owner.last.values()))

    async def drain(self, owner: Owner) -> DeadlockError | None:
        """Let its work end. What cannot end is dropped, and the reason is returned."""
        return await drain_owner(self._state, owner)

    def share_work(self, owner: Owner, other: Owner) -> None:
        """Make `other` wait for its work too."""
        for stream, op in owner.last.items():
            if stream not in other.last or other.last[stream].id < op.id:
                other.last.put(stream, op, self._engine)

    def tell_waited(self, owner: Owner) -> None:
        """Tell observers that the host now follows its work, as after a synchronise."""
        self._state.tell_waited(owner, owner.last.values())

    def raise_fault(self, owner: Owner) -> None:
        """Raise its first unreported fault, or the one that has ended all work."""
        for device in dict.fromkeys(stream.device for stream in owner.last) or [self._state]:
            device.faults.raise_first(owner, owner.latest_fault)

    def serve_leases(self) -> None:
        """Look at the line for leases again, since a holder has begun to wait or has ended."""
        for peer in self._state.peers:
            peer.handle.lender.serve()

    def reconsider_waits(self) -> None:
        """An owner has begun to stop, so it may now give up on work that it was waiting for."""
        self._driver.deadlocks.search_soon()

    def take_back(self, owner: Owner, successor: Owner | None) -> None:
        """End its leases and all that it made, except that a `successor` gets what is still referred to."""
        with ExitStack() as paused:
            for peer in self._state.peers:
                paused.enter_context(peer.handle.lender.paused())
            for loan in list(owner.loans):
                loan.lender.release(loan)
            for resource in list(owner.resources):
                if successor is None or resource.is_abandoned:
                    resource.end(f"{owner} made it and then failed; make lasting ones in `g.init()`")
                else:
                    successor.adopt(resource)

    # The allocator

    def segments(self) -> dict[tuple[int, int], list[Allocation]]:
        return self.device.memory.segments()

    def watch_segments(self, tell: Callable[[int], object]) -> None:
        """`tell` gets the size of each that is reserved, and minus that of each that is released."""
        self.device.memory.allocator.on_segment = tell

    def limit_memory(self, nbytes: int) -> None:
        self.device.memory.allocator.limit = nbytes

    # Captures

    def capture_of(self, stream: Stream) -> object | None:
        """The capture that it takes part in now, as something to compare."""
        branch = stream.state.branch
        return None if branch is None else branch.capture

    def abandon_captures(self) -> None:
        """End those that are under way, as failures."""
        for capture in list(self._engine.captures):
            capture.end(capture.site, StateError("it never ended"))

    def refuse_in_capture(self, stream: Stream, name: str, problem: str, fix: str) -> None:
        """Spoil the capture that `stream` takes part in, because of the caller's call `name`, and raise."""
        stream.state.branch.capture.refuse(self._state.host_call(name).site, name, problem, fix)

    def refuse_wait_in_capture(self, what: Stream | Event | Device) -> None:
        """Raise where `what.synchronize()` would, for a caller that waits by polling."""
        device, subject = (what.state, None) if isinstance(what, Device) else (self._state, what)
        refuse_host_wait("synchronize", device.host_call("synchronize").site, device, subject)

    # Standing in for ranks that run elsewhere

    def set_caller(self, device: Device, host: Party) -> None:
        """A collective that lacks a call of `device` waits for `host`."""
        device.state.caller = host

    def numbered_by_device(self, communicator: Communicator) -> Communicator:
        """Let its messages give each rank's device index, and not its place in the list."""
        communicator.group.numbers = [device.index for device in communicator.devices]
        return communicator

    def declare_part(
        self,
        communicator: Communicator,
        stream: Stream,
        calls: Sequence[Call],
        site: Site,
        replayed: Replayed | None,
    ) -> Operation:
        """Enqueue a rank's collective, or its batch of transfers, without any bytes."""
        return enqueue_part(communicator.group, stream, calls, site, replayed)

    def declare_wait(self, stream: Stream, earlier: Operation, site: Site) -> None:
        def prepare(op: Operation) -> None:
            op.after = (earlier,)

        stream.state.device.submit(
            stream.state, "wait", site, None, prepare, label=f"wait for {earlier.name}"
        )

    def report_deadlock(self, parties: Sequence[Party], why: str) -> DeadlockError:
        """For one that the caller has found. The checker lists it."""
        error = deadlock_error(parties, "", why)
        self._engine.observers.tell("deadlock_was_found", error, parties)
        return error

    # The checker

    @cached_property
    def _checking(self) -> Checking:
        return checking_of(self.device)

    @property
    def is_checked(self) -> bool:
        return self.device.checking is not None

    @property
    def checker(self) -> Checker:
        return self._checking.checker

    def checked_memory(self, buffer: Buffer) -> CheckedMemory:
        memory: CheckedMemory = buffer.allocation.checked
        return memory

    def checked_stream(self, stream: StreamState) -> CheckedStream:
        return self._checking.stream_of(stream)

    def latest_checked_op(self, what: Stream | Event) -> CheckedOp | None:
        """That of a stream's latest operation, or of an event's latest record."""
        last = what.state.last if isinstance(what, Stream) else what.latest_record
        return None if last is None else self.checked_op(last)

    def checked_op(self, op: Operation) -> CheckedOp:
        checked: CheckedOp = op.checked
        return checked

    def declare_launch(
        self,
        stream: Stream,
        name: str,
        reads: Sequence[Buffer],
        writes: Sequence[Buffer],
        duration: float,
        subject: object = None,
        prepare: Callable[[Operation], None] | None = None,
    ) -> None:
        """`stream.launch(None, ...)` under a `Blame`, for a caller whose arguments need no checking."""
        stream.state.device.submit(
            stream.state, "launch", ("", 0), subject, prepare, None, name, duration, (*reads,), (*writes,)
        )

    def declare_host_memory(self, nbytes: int, name: str) -> HostBuffer:
        """`device.alloc_host`, for a caller that keeps the values itself. It takes no real memory."""
        self._state.admit()
        allocation = Allocation(nbytes, "uint8", name, self._state.host_stream, users_line())
        allocation.tell(allocation.made)
        return HostBuffer(allocation, Strided.dense(allocation.shape))

    def erase_mark(self, buffer: Buffer, stream: Stream) -> None:
        """Undo `buffer.record_stream(stream)`."""
        buffer.allocation.used_on.pop(stream.state, None)

    def host_access(self, buffer: Buffer, kind: Literal["read", "write"]) -> None:
        """Tell observers that the host touches these bytes now."""
        host_access(buffer, kind)


def device_of(buffer: Buffer) -> Device:
    device: Device = buffer.allocation.device.handle
    return device


class Blame(Owner):
    """While this is in `owner_context`, each call gets this `site`, and this `label` if it has no name."""

    def __init__(self, controls: DeviceControls) -> None:
        super().__init__(controls.host)
        self.site = "", 0
        self.label: str | None = None

    def owner_of(self, op: Operation, host: Owner) -> Owner:
        op.site = self.site
        op.label = op.label or self.label
        return host


class Region(Buffer):
    """Any bytes of a buffer, for a caller that keeps the values itself and only declares what is touched."""

    __slots__ = ()

    def __init__(self, whole: Buffer, ranges: Ranges) -> None:
        super().__init__(whole.allocation, whole.layout, whole)
        self.known_ranges = ranges

    def move_to(self, ranges: Ranges) -> None:
        """For a captured launch that touches other bytes in each replay."""
        self.known_ranges = ranges
