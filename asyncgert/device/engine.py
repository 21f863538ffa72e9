"""The discrete-event core: it queues operations and, when told to, ends them in order of virtual time."""

from __future__ import annotations

import asyncio
import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from heapq import heappop, heappush, heappushpop
from threading import get_ident
from typing import TYPE_CHECKING, Any

from asyncgert.device.callback import Callback, running_callback
from asyncgert.device.default_rule import DefaultStreamRule
from asyncgert.device.driver import Driver
from asyncgert.device.faults import Faults
from asyncgert.device.inject import FailurePlan
from asyncgert.device.operation import Action, Lane, Operation, Work
from asyncgert.device.owner import Owner, current_owner
from asyncgert.device.quota import EventSlots
from asyncgert.device.signal import Signal
from asyncgert.device.timing import SeededTiming, Timing
from asyncgert.errors import StateError
from asyncgert.waiting.waitfor import Party

if TYPE_CHECKING:
    from asyncgert.device.checking import Checking
    from asyncgert.device.profile import DeviceProfile
    from asyncgert.hooks import Observer

_log = logging.getLogger("asyncgert")
Entry = tuple[float, int, Operation]  # when it would end, and its id to break ties


class Engine:
    """Every lane of one device, and its clock.

    An operation takes effect at its end. Times follow from what an operation waited for, not from `now`, so
    a lane that a slow host callback held up carries on from the virtual moment at which it stopped.
    """

    def __init__(self, profile: DeviceProfile, timing: Timing | None, wait_timeout: float | None) -> None:
        self.profile = profile
        self.timing = timing
        self.now: float = 0
        self.count = 0  # operations created so far
        self.lanes: dict[Lane, None] = {}
        self.host_lane = Lane(self, -1, "host")  # never queued on: it names the host to observers
        self.ready: list[Entry] = []  # a heap of the lanes' heads
        self.parked: dict[Lane, None] = {}  # lanes waiting for something other than an earlier operation
        self.horizon: float = 0
        self.budget = 0
        self.from_threads: deque[Operation] = deque()  # host accesses that observers have yet to hear of
        self.observers: tuple[Observer, ...] = ()
        self.checking: Checking | None = None  # also one of the observers
        # By a call's code and instruction. Each entry holds its code, so that no other can take that id.
        self.sites: dict[tuple[int, int], tuple[object, tuple[str, int]]] = {}
        self.host = Owner(self, None)
        self.faults = Faults(self)
        self.driver = Driver(self, wait_timeout)
        self.event_slots = EventSlots(profile.max_events, self.lanes)
        self.default_rule = DefaultStreamRule()
        self.launch_failures = FailurePlan()
        self.alloc_failures = FailurePlan()
        self.closed = False
        self.running = False
        self.thread: int | None = None
        # The thread whose calls may take the short way, or None while anything out of the ordinary is on.
        self.trusted: int | None = None

    def admit(self) -> None:
        """Raise unless the caller may use the device now."""
        if get_ident() == self.trusted:
            return
        if self.closed:
            raise StateError("the device is closed; use it inside its `async with` or its session's")
        if self.thread is None:
            self.thread = get_ident()
        if self.thread != get_ident():
            raise StateError(
                "the device was called from another thread; call it on its event loop: "
                'make the kernel `async def`, or give it `runs_on="loop"`'
            )
        if callback := running_callback(self):
            raise StateError(
                f"the device was called from {callback}, which its stream is waiting for; "
                "let the callback wake a task, and make the call there"
            )
        if self.running:
            raise StateError(
                "the device was called from inside a launched function; it may only compute on its "
                "arguments: list the buffers in `reads` and `writes`, and enqueue further work from the host"
            )
        # A callback that is still going on has parked its lane.
        if not (self.parked or self.observers or self.timing or self.launch_failures or self.faults.fatal):
            self.trusted = self.thread

    def submit(
        self,
        op: Operation,
        lane: Lane,
        kind: str,
        subject: Any,
        action: Action | None = None,
        label: str | None = None,
        duration: float = 0,
        after: tuple[Operation, ...] = (),
        depth: int = 2,
    ) -> None:
        """Fill in and enqueue `op`, for a call that the user made `depth` frames above and `admit` let in."""
        op.id = self.count = self.count + 1
        op.stream = lane
        op.kind = kind
        op.subject = subject
        op.action = action
        op.label = label
        op.duration = duration
        op.after = after
        op.enqueued = self.now
        op.end = op.watchers = None
        caller = sys._getframe(depth)
        op.code = caller.f_code
        op.instruction = caller.f_lasti
        owner = current_owner()
        op.owner = self.host if owner is None else owner.claim(op)
        if lane is self.host_lane:
            return
        if op.owner is not self.host:
            op.owner.last.put(lane, op)
        if lane.is_blocking:
            op.after += self.default_rule.enqueue(op)
        lane.last = op
        queue = lane.queue
        queue.append(op)
        if self.trusted is None:
            self._submitted_with_care(op)
        elif len(queue) == 1:
            self.begin(lane)

    def _submitted_with_care(self, op: Operation) -> None:
        if self.faults.fatal is not None:
            self._disarm(op)
        if self.observers:
            self.tell("submitted", op)
        if len(op.stream.queue) == 1:
            self.begin(op.stream)
        if self.parked:
            self.driver.wake()
        if self.timing is not None:
            self.run_ahead()

    def begin(self, lane: Lane) -> None:
        """Make the lane's head ready, or let it wait for the first unfinished operation that it follows."""
        op = lane.queue[0]
        start = lane.time if lane.time > op.enqueued else op.enqueued
        for earlier in op.after:
            if earlier.end is None:
                lane.blocker = earlier.stream
                earlier.watch(lane.resume, lane)
                if earlier is not op.after[-1]:
                    lane.awaited = list(reversed(op.after))
                return
            if earlier.end > start:
                start = earlier.end
        heappush(self.ready, (start + op.duration, op.id, op))

    def run(self, horizon: float) -> None:
        """End operations until the next would pass `horizon`, or `budget` is spent.

        Under a Timing, ends are not in order of duration, so a finite horizon means one operation.
        """
        ready = self.ready
        self.horizon = horizon
        self.running, self.trusted = True, None
        try:
            if self.timing is None and ready:
                self._end_operations(heappop(ready), just_one=False)
            while self.timing is not None and ready and self.budget > 0:
                end, id, op = ready.pop(self.timing.choose([entry[2] for entry in ready]))
                self.now = max(self.now, end)
                self._end_operations((self.now, id, op), just_one=True)
                if self.horizon != math.inf:
                    break
        finally:
            self.running = False

    def _end_operations(self, entry: Entry | None, just_one: bool) -> None:
        # The hot loop. A lane's next operation is carried round in `entry`, which saves a call and a push.
        ready = self.ready
        while entry is not None:
            end, _, op = entry
            if end > self.now:
                if end > self.horizon:
                    break
                self.now = end
            entry = None
            if op.action is None or op.action(op):
                op.end = end
                if self.observers:
                    self._tell_finished(op, end)
                lane = op.stream
                lane.time = end
                queue = lane.queue
                queue.popleft()
                if queue:
                    head = queue[0]
                    if head.after or head.enqueued > end:
                        self.begin(lane)
                    else:
                        entry = end + head.duration, head.id, head
                # An event or a lane may keep this operation, which must not keep data or history alive.
                op.after = ()
                op.subject = op.action = None
                if type(op) is Work:
                    op.reads = op.writes = ()
                if op.watchers is not None:
                    watchers, op.watchers = op.watchers, None
                    for finished in watchers:
                        finished()
            self.budget -= 1
            if just_one or self.budget <= 0:
                break
            if entry is not None:
                entry = heappushpop(ready, entry)
            elif ready:
                entry = heappop(ready)
        if entry is not None:
            heappush(ready, entry)

    def _tell_finished(self, op: Operation, end: float) -> None:
        if op.kind in ("wait", "stall"):  # these last from when their stream reached them
            op.duration = end - max(op.enqueued, op.stream.time)
        self.tell("finished", op)

    def pause(self) -> None:
        """Let `run` finish the present instant and no more."""
        self.horizon = self.now

    def run_now(self, horizon: float) -> None:
        """Run from inside a host call, and not from the driver."""
        self.budget = sys.maxsize
        self.run(horizon)
        self.driver.wake()

    def run_ahead(self) -> None:
        while self.ready and self.timing is not None and self.timing.runs_ahead():
            self.run_now(self.now)

    def park(self, lane: Lane, blocker: Party) -> None:
        lane.blocker = blocker
        self.parked[lane] = None
        self.pause()

    def unpark(self, lane: Lane, not_before: float = 0) -> None:
        """Let the operation that parked `lane` end."""
        del self.parked[lane]
        op = lane.queue[0]
        op.action, op.duration = None, max(0, not_before - max(lane.time, op.enqueued))
        lane.resume()
        self.driver.wake()

    def drop(self, doomed: Callable[[Operation], bool]) -> list[asyncio.Task[object]]:
        """Make queued work do nothing and wait for nothing. Returns the callbacks that this has cancelled."""
        callbacks = []
        for lane in list(self.lanes):
            for op in filter(doomed, lane.queue):
                self._disarm(op)
            if lane in self.parked and doomed(lane.queue[0]):
                if isinstance(lane.blocker, Callback):
                    callbacks.append(lane.blocker.cancel())
                elif isinstance(lane.blocker, Signal):
                    lane.blocker.let_go(lane)
        return callbacks

    def _disarm(self, op: Operation) -> None:
        if op.kind not in ("record", "reset"):  # other work may be waiting for these
            self.faults.spoil_dropped(op)
            if self.checking is not None:
                self.checking.dropped(op)
            op.action, op.duration = None, 0

    def may_forget(self, lane: Lane) -> bool:
        """Whether `lane` is closed, and nothing needs to wait for its work or be ordered after it."""
        if not lane.closed or lane.queue:
            return False
        # The explorer must see every look at an operation, and its schedules count the calls that follow.
        if not isinstance(self.timing, SeededTiming | None):
            return False
        return self.checking is None or self.checking.host_has_waited_for(lane)

    def stop_checking(self) -> None:
        if self.checking is not None:
            self.checking.stopped = True

    def host_call(self, kind: str, subject: Any = None, depth: int = 2) -> Work:
        """Record something that the host does at once."""
        op = Work()
        self.submit(op, self.host_lane, kind, subject, depth=depth + 1)
        op.end = self.now
        return op

    def tell_from_threads(self) -> None:
        for op in [self.from_threads.popleft() for _ in range(len(self.from_threads))]:
            self.tell("submitted", op)

    def tell(self, method: str, op: Operation) -> None:
        # A task can learn that its thread has ended without the loop turning, and must not overtake it.
        if self.from_threads:
            self.tell_from_threads()
        for observer in self.observers:
            op.label = op.name  # it outlives the subject that it comes from
            try:
                getattr(observer, method)(op)
            except Exception:
                _log.exception("The device observer %r failed, and is now disabled.", observer)
                self.observers = tuple(other for other in self.observers if other is not observer)
                if observer is self.checking:
                    self.stop_checking()

    def tell_waited(self, owner: Owner, operations: Iterable[Operation | None]) -> None:
        """A run's end and the device's close order the host after `operations`, as a synchronise would."""
        if self.observers:
            call = self.host_call("synchronize")
            call.owner = owner
            call.after = tuple(op for op in operations if op is not None and op.end is not None)
            self.tell("submitted", call)

    def bind(self, device: object) -> None:
        """Belong to the running event loop's thread, unless another loop is using the device."""
        loop, earlier = asyncio._get_running_loop(), self.driver.loop
        if loop is not None:
            if earlier is None or earlier.is_closed():
                self.thread, self.trusted, self.driver.loop = get_ident(), None, loop
            self.admit()
            if chooser := getattr(loop, "asyncgert_chooser", None):
                chooser.device_bound(device)
