"""The queue and the clock: a discrete-event simulation, which peers share.

Each stream is a queue, and only its head can run. A head is *ready* once all that it follows has ended. Its
end is then known, and it goes into a heap. `run` takes the earliest from the heap, moves the clock there,
performs its action, and looks at the next operation of that stream:

    a:  fill (5 us), record e        ready: fill, to end at 5
    b:  wait e, copy (2 us)          b is blocked, and watches the record

At 5 `fill` runs, and the record ends. That resumes b, whose wait ends at 5 and whose copy runs at 7.

A stream may also wait for what is no operation: a notify, a callback, an event slot or the other ranks of a
collective. It is then *parked*, until that thing calls `unpark`. Only parked streams can be in a deadlock.

- A stream with work is either in `ready` or has a `blocker`, and never both.
- An operation takes effect whole, at its end.
- Times follow from what an operation waited for, and not from `now`. So a stream that a slow callback held up
  carries on from the virtual moment at which it stopped.
- The engine never moves by itself. The driver, a poll or the explorer calls `run`.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from heapq import heappop, heappush, heappushpop
from typing import Any, Generic, TypeVar

from asyncgert.device.core.monitor import Monitor
from asyncgert.device.core.operation import Action, Operation, StreamState
from asyncgert.device.core.timing import SeededTiming, Timing
from asyncgert.hooks import Observer
from asyncgert.listeners import Listeners
from asyncgert.waiting.waitfor import Party

T = TypeVar("T")
Ready = tuple[float, int, Operation]  # when it would end, and its id to break ties
_FEW_STREAMS = 16
_WAITS = frozenset(["wait", "stall"])


class Engine:
    def __init__(self, timing: Timing | None) -> None:
        self.timing = timing  # None lets the durations decide
        self.now: float = 0
        self.count = 0  # of the operations so far
        self.stream_ids = itertools.count()
        self.marker_ids = itertools.count(1)
        self.allocation_ids = itertools.count(1)
        self.ready: list[Ready] = []  # a heap, unless there is a timing
        self.parked: dict[StreamState, None] = {}
        self.slotless = 0  # records that are in line for an event slot
        self.has_groups = False  # whether a communicator has been made
        self.captures: dict[Any, None] = {}  # those under way
        self.any_tainted = False  # whether failed work has left some buffer wrong
        self.thread: int | None = None  # the one that may call its devices
        self.running = False
        self.budget = 0  # how many more operations `run` may end
        self.wake: Callable[[], object] = lambda: None  # tells the driver that there may be more to do
        self.observers: Listeners[Observer] = Listeners(Monitor, what="device observer")
        self.from_threads: deque[Operation] = deque()  # host accesses that observers have yet to hear of
        self._horizon: float = 0
        self._named: Counter[str] = Counter()

    def new_name(self, kind: str) -> str:
        self._named[kind] += 1
        return f"{kind}{self._named[kind]}"

    def begin(self, stream: StreamState) -> None:
        """Make the stream's head ready, or let it watch the first unfinished operation that it follows."""
        op = stream.queue[0]
        start = stream.time if stream.time > op.enqueued else op.enqueued
        for earlier in op.after:
            if earlier.end is None:
                stream.blocker = earlier.stream
                earlier.watch(stream)
                if earlier is not op.after[-1]:
                    stream.unvisited = list(reversed(op.after))
                return
            if earlier.end > start:
                start = earlier.end
        heappush(self.ready, (start + op.duration, op.id, op))

    def _resume(self, stream: StreamState) -> None:
        """What blocked it has ended. To scan a long `after` from its start each time would be quadratic."""
        while stream.unvisited:
            earlier = stream.unvisited.pop()
            if earlier.end is None:
                stream.blocker = earlier.stream
                earlier.watch(stream)
                return
        stream.blocker = None
        self.begin(stream)

    def run(self, horizon: float) -> None:
        """End operations until the next would pass `horizon`, or `budget` is spent.

        Under a timing, ends are not in order of duration, so a finite horizon means one operation.
        """
        ready = self.ready
        self._horizon = horizon
        self.running = True
        try:
            if self.timing is None and ready:
                self._end_operations(heappop(ready), just_one=False)
            while self.timing is not None and ready and self.budget > 0:
                end, id, op = ready.pop(self.timing.choose([entry[2] for entry in ready]))
                self.now = max(self.now, end)
                self._end_operations((self.now, id, op), just_one=True)
                if self._horizon != math.inf:
                    break
        finally:
            self.running = False

    def _end_operations(self, entry: Ready | None, just_one: bool) -> None:
        # The hot loop. `entry` is the one ready operation that is outside the heap. A stream's next operation
        # goes there directly, which saves a call of `begin`, and joins a push and a pop into one.
        ready, observers = self.ready, self.observers
        while entry is not None:
            end, _, op = entry
            if end > self.now:
                if end > self._horizon:
                    break
                self.now = end
            entry = None
            if op.action is None or op.action(op):
                op.end = end
                if observers.members:
                    self._tell_finished(op, end)
                stream = op.stream
                stream.time = end
                queue = stream.queue
                queue.popleft()
                if queue:
                    head = queue[0]
                    if head.after or head.enqueued > end:
                        self.begin(stream)
                    else:
                        entry = end + head.duration, head.id, head
                # An event or a stream may keep this operation, which must not keep data or history alive.
                op.after = op.reads = op.writes = ()
                op.subject = op.action = None
                if op.watchers is not None:
                    watchers, op.watchers = op.watchers, None
                    for watcher in watchers:
                        if isinstance(watcher, StreamState):
                            self._resume(watcher)
                        else:
                            watcher(op)
            self.budget -= 1
            if just_one or self.budget <= 0:
                break
            if entry is not None:
                entry = heappushpop(ready, entry)
            elif ready:
                entry = heappop(ready)
        if entry is not None:
            heappush(ready, entry)

    def pause(self) -> None:
        """Let `run` finish the present instant and no more."""
        self._horizon = self.now

    def run_now(self, horizon: float) -> None:
        """Run from inside a call of the host, and not from the driver."""
        self.budget = sys.maxsize
        self.run(horizon)
        self.wake()

    def run_ahead(self) -> None:
        """Let the timing end operations that the host has not asked for, as a real device would."""
        while self.ready and self.timing is not None and self.timing.runs_ahead():
            self.run_now(self.now)

    def park(self, stream: StreamState, blocker: Party) -> None:
        stream.blocker = blocker
        self.parked[stream] = None
        self.pause()

    def unpark(self, stream: StreamState, not_before: float = 0) -> None:
        """Let the operation that parked `stream` end."""
        self.restart(stream, None, max(0, not_before - max(stream.time, stream.queue[0].enqueued)))

    def restart(self, stream: StreamState, action: Action | None, duration: float) -> None:
        """Let the operation that parked `stream` go on, with a new action and duration."""
        del self.parked[stream]
        op = stream.queue[0]
        op.action, op.duration = action, duration
        self._resume(stream)
        self.wake()

    def unfinished(self, operations: Iterable[Operation | None], *, to_wait: bool = False) -> list[Operation]:
        """Use this, and not `op.end`, where the host acts on the answer: the explorer must see each look."""
        pending = []
        for op in filter(None, operations):
            if self.timing is not None:
                self.timing.consulted(op, to_wait)
            if op.end is None:
                pending.append(op)
        return pending

    def when_finished(
        self, operations: Iterable[Operation | None], then: Callable[[T], object], argument: T
    ) -> None:
        """Call `then(argument)` once `operations` have all ended, which may be now. This moves no clock."""
        _Countdown(self, operations, then, argument)(None)

    def is_still_needed(self, stream: StreamState) -> bool:
        """Whether some observer needs this closed stream."""
        return any(needs(stream) for _, needs in self.observers.methods["still_needs_stream"])

    def may_forget(self, stream: StreamState) -> bool:
        """Whether `stream` is closed, and nothing needs to wait for its work or be ordered after it."""
        if not stream.closed or stream.queue:
            return False
        # The explorer must see every look at an operation, and its schedules count the calls that follow.
        return isinstance(self.timing, SeededTiming | None) and not self.is_still_needed(stream)

    def tell(self, event: str, op: Operation) -> None:
        # A task can learn that its thread has ended without the loop turning, and must not overtake it.
        if self.from_threads:
            self.tell_from_threads()
        if op.label is None:
            op.label = op.find_name()  # the name must outlive the subject that it comes from
        for observer, method in self.observers.methods[event]:  # `Listeners.tell`, less one call
            try:
                method(op)
            except Exception:
                self.observers.disable(observer, event)

    def tell_from_threads(self) -> None:
        for op in [self.from_threads.popleft() for _ in range(len(self.from_threads))]:
            self.tell("submitted", op)

    def _tell_finished(self, op: Operation, end: float) -> None:
        if op.kind in _WAITS:  # these last from when their stream reached them
            op.duration = end - max(op.enqueued, op.stream.time)
        self.tell("finished", op)


class _Countdown(Generic[T]):
    """One object, where closures would leave the cycle collector several to walk while work is queued."""

    __slots__ = ("_argument", "_engine", "_operations", "_then")

    def __init__(
        self, engine: Engine, operations: Iterable[Operation | None], then: Callable[[T], object], argument: T
    ) -> None:
        self._engine, self._operations, self._then, self._argument = engine, operations, then, argument

    def __call__(self, ended: Operation | None) -> None:
        if pending := self._engine.unfinished(self._operations):
            self._operations = tuple(pending[:-1])
            pending[-1].watch(self)
        else:
            self._then(self._argument)


class StreamMap(dict[StreamState, T]):
    """Something for each stream that was used. It drops closed streams that no longer matter.

    A run or a buffer may outlive any number of streams, and a stream does not know which maps have it. So a
    map sweeps itself each time that it has doubled.
    """

    _room = _FEW_STREAMS

    def put(self, stream: StreamState, value: T, engine: Engine) -> None:
        if len(self) > self._room:
            for other in list(filter(engine.may_forget, self)):
                del self[other]
            self._room = _FEW_STREAMS + 2 * len(self)
        self[stream] = value
