"""All that other folders may use of a device, besides its public classes.

A program only enqueues and waits. The runtime, the explorer and the PyTorch front end also decide when the
device moves and whose work a call is, so they get `DeviceControls`. An import-linter contract keeps them out
of the folder's other modules, which can therefore change freely.
"""

from __future__ import annotations

import asyncio
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from asyncgert.device.allocator import ALIGNMENT, round_up
from asyncgert.device.buffer import Buffer, HostBuffer, Operand
from asyncgert.device.device import Device
from asyncgert.device.driver import Driver
from asyncgert.device.events import Event
from asyncgert.device.faults import Described, Fault
from asyncgert.device.layout import Strided
from asyncgert.device.operation import Lane as StreamState
from asyncgert.device.operation import Operation
from asyncgert.device.owner import Owner, current_owner, owner_context
from asyncgert.device.stream import Stream
from asyncgert.device.timing import Timing
from asyncgert.device.waits import fail_stuck_waits, review
from asyncgert.hooks import Observer
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.reuse import CheckedMemory
from asyncgert.ranges import Ranges

__all__ = [
    "ALIGNMENT",
    "Blame",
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
    "owner_context",
    "round_up",
]


class Followers(NamedTuple):
    """What the end of an operation sets going, besides the streams that wait for it."""

    waits: int  # of the host
    other_work: bool  # such as giving a block back, or forgetting a closed stream


class _PassiveDriver(Driver):
    def wake(self) -> None:
        """The device moves only when it is told to."""


class DeviceControls:
    """A view of one device from the inside. It has no state of its own, so make one wherever it is needed."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.state = self._engine = device._engine

    @property
    def call_count(self) -> int:
        """How many calls the device has had, which is the `id` of the latest."""
        return self._engine.count

    @property
    def observers(self) -> Sequence[Observer]:
        return self._engine.observers

    @property
    def has_faulted(self) -> bool:
        return self._engine.faults.first is not None

    def stream_id(self, stream: Stream) -> int:
        return stream._lane.id

    def has_event(self, event: Event) -> bool:
        return event._engine is self._engine

    # Moving the clock

    def take_over(self, timing: Timing, loop: asyncio.AbstractEventLoop) -> None:
        """From now on the device moves only by `end_one` or where a call needs it, as `timing` says."""
        engine = self._engine
        engine.driver, engine.timing, engine.trusted = _PassiveDriver(engine, None), timing, None
        engine.driver.loop = loop

    def hold_clock_while(self, host_is_busy: Callable[[], bool]) -> None:
        """The device does not move by itself while this is true, as the host is about to enqueue more."""
        self._engine.driver.host_is_busy = host_is_busy

    def move_to_this_thread(self) -> None:
        """For a caller with a lock of its own, under which several threads act as one host."""
        self._engine.thread = threading.get_ident()

    def end_one(self) -> None:
        """End the ready operation that the timing chooses."""
        self._engine.run_now(self._engine.now)

    def end_all(self) -> None:
        """End all the work that can end. The host learns nothing from this, so it gives no order."""
        self._engine.run_now(math.inf)

    @property
    def ready(self) -> Sequence[tuple[float, int, Operation]]:
        """The operations that could end next, in no order, each after its nominal end and its id."""
        return self._engine.ready

    @property
    def is_wanted(self) -> bool:
        """Whether a task waits for the device, or a callback is queued."""
        return bool(self._engine.driver.wanted)

    @property
    def is_running(self) -> bool:
        """Whether the caller is inside the end of an operation."""
        return self._engine.running

    # What waits for what

    @property
    def wait_count(self) -> int:
        """How many waits of the host are under way."""
        return len(self._engine.driver.waits)

    @property
    def event_limit(self) -> float:
        return self._engine.event_slots.limit

    def uses_signal(self, op: Operation) -> bool:
        """Whether it sets, clears or waits for the bit of a notify or a flag."""
        return getattr(op.subject, "_signal", None) is not None

    def followers(self, op: Operation) -> Followers:
        calls = [c for c in op.watchers or () if not isinstance(getattr(c, "__self__", None), StreamState)]
        waits = sum(isinstance(call, functools.partial) for call in calls)
        return Followers(waits, len(calls) > waits)

    def parked_operations(self) -> list[Operation]:
        """Those at which streams wait for a signal, a callback or an event slot, the oldest first."""
        return sorted((lane.queue[0] for lane in self._engine.parked if lane.queue), key=lambda op: op.id)

    def fail_deadlocked_waits(self) -> bool:
        """Fail the host's waits that no later call could end. False if there are none."""
        before = self.wait_count
        if before and self._engine.parked:
            review(self._engine.driver)
        return self.wait_count != before

    def fail_stuck_waits(self, why: str) -> bool:
        """Fail those too that only a later call could end. False if there are none."""
        return fail_stuck_waits(self._engine.driver, why)

    # Leases

    def serve_leases(self) -> None:
        """Look at the line for leases again, since a holder has begun to wait or has ended."""
        self.device._lender.serve()

    def take_back(self, owner: Owner, successor: Owner | None) -> None:
        """End its leases and all that it made, except that a `successor` gets what is still referred to."""
        lender = self.device._lender
        with lender.paused():
            for loan in list(owner.loans):
                lender.release(loan)
            for title in list(owner.titles):
                if successor is None or title.is_abandoned:
                    title.end(f"{owner} made it and then failed; make lasting ones in `g.init()`")
                else:
                    successor.adopt(title)

    # The checker

    @property
    def is_checked(self) -> bool:
        return self._engine.checking is not None

    @property
    def checker(self) -> Checker:
        return self.device._checker()

    def checked_memory(self, buffer: Buffer) -> CheckedMemory:
        return buffer.allocation.checked

    def checked_stream(self, stream: StreamState) -> CheckedStream:
        return stream.track

    def latest_checked_op(self, stream: Stream) -> CheckedOp | None:
        last = stream._lane.last
        return None if last is None else last.step

    def host_access(self, buffer: Buffer, kind: Literal["read", "write"]) -> None:
        """Tell observers that the host touches these bytes now."""
        HostBuffer._access(buffer, kind)  # type: ignore[arg-type]


class Blame(Owner):
    """While this is in `owner_context`, each call gets this `site`, and this `label` if it has no name."""

    def __init__(self, controls: DeviceControls) -> None:
        super().__init__(controls.state, None)
        self.site = "", 0
        self.label: str | None = None

    def claim(self, op: Operation) -> Owner:
        op.code = self.site
        op.label = op.label or self.label
        return self.engine.host


class Region(Buffer):
    """Any bytes of a buffer, for a caller that keeps the values itself and only declares what is touched."""

    __slots__ = ()

    def __init__(self, whole: Buffer, ranges: Ranges) -> None:
        super().__init__(whole.allocation, whole._layout, whole)
        self._ranges = ranges
