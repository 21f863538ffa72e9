"""A flow: the items of one generator, on their way to each of its readers.

Each reader has a queue of its own, and the producer puts every item in all of them. It pauses while a reader
that has started has `buffer` items in its queue:

    producer --> [a b c d]  a slow reader: with buffer=4 the producer is paused
             --> []         a fast reader, which waits

Both kinds of wait are in the wait-for graph. A reader waits for the producer's *progress*, and a pause waits
for the progress of each reader that is behind. Progress is a hold, so it cannot be made while the task that
produces or reads is itself waiting, for a key or on another flow. Only that one task counts: a kernel that
reads on while its other tasks wait is not stuck.
"""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextvars import Context
from time import perf_counter
from typing import Any, Protocol, Self

from asyncgert.errors import DeadlockError, InputError, StalledError, StateError
from asyncgert.graph import Node
from asyncgert.hooks import Execution, Wait
from asyncgert.scheduler.subscribers import Subscribers
from asyncgert.scheduler.threads import Threads
from asyncgert.waiting import holding
from asyncgert.waiting.holding import Hold, Progress
from asyncgert.waiting.key import check_new_wait
from asyncgert.waiting.waitfor import Party

REMEDY = (
    "A generator keeps its keys until it ends, and pauses while a reader is `buffer` items behind. Read "
    "flows in step, raise the buffer, or do not ask for the generator's keys while you read its flow."
)
_HANDOVER_SECONDS = 0.001


class FlowsRun(Protocol):
    """What a flow needs of its run."""

    loop: asyncio.AbstractEventLoop
    subscribers: Subscribers | None
    is_stopping: bool

    def allow_workers(self, more: int) -> None: ...
    def blocked_holds(self) -> tuple[Hold, ...]: ...


async def check_flow_wait(wait: Party) -> None:
    """Raise if it can never end. A task that has only just been given an iterator gets time to take it up."""
    try:
        check_new_wait(wait)
        return
    except DeadlockError:
        pass
    await asyncio.sleep(_HANDOVER_SECONDS)
    check_new_wait(wait)


class Attention:
    """The progress of whichever task is reading. A kernel may hand its iterator to a task of its own."""

    __slots__ = ("_task", "is_for_thread", "progress")

    def __init__(self, loop: asyncio.AbstractEventLoop, who: object, is_for_thread: bool = False) -> None:
        self.progress = Progress(loop, who, "has yet to read on", REMEDY)
        self.is_for_thread = is_for_thread  # whose waits are made for it by one task after another
        self._task: object = None

    def follow_current_task(self) -> None:
        before = self.progress
        if (task := asyncio.current_task(before.loop)) is not self._task and before.active:
            before.active = False
            self._task, self.progress = task, Progress(before.loop, before.subject, before.verb, REMEDY)
            holding.enter(self.progress, this_task_only=not self.is_for_thread)

    def end(self) -> None:
        self.progress.active, self._task = False, None


class _Waiter(Party):
    """One side of a flow, which sometimes waits for the other."""

    __slots__ = ("execution", "run", "woken")
    remedy = REMEDY

    def __init__(self, run: FlowsRun) -> None:
        self.run = run
        self.execution: Execution | None = None
        self.woken: asyncio.Future[None] | None = None  # until it is

    @property
    def is_waiting(self) -> bool:
        return self.woken is not None and not self.woken.done()

    def wake(self) -> None:
        woken, self.woken = self.woken, None
        if woken is not None and not woken.done():
            woken.set_result(None)

    async def wait(self, woken: asyncio.Future[None], may_be_stuck: bool, kind: Any, detail: str) -> None:
        run, holds, record = self.run, self.run.blocked_holds(), None
        for hold in holds:
            hold.waits[self] = None
        if run.subscribers is not None and self.execution is not None:
            run.subscribers.tell("wait_start", record := Wait(kind, self.execution, perf_counter(), detail))
        run.allow_workers(1)
        try:
            if may_be_stuck:
                await check_flow_wait(self)
            await woken
            self.check_woken()
        except BaseException as error:
            if record is not None and run.subscribers is not None:
                run.subscribers.end_wait(record, error)
            raise
        else:
            if record is not None and run.subscribers is not None:
                run.subscribers.end_wait(record, None)
        finally:
            run.allow_workers(-1)
            if self.woken is woken:
                self.wake()  # for the kernel's other tasks, which wait behind this one
            for hold in holds:
                hold.waits.pop(self, None)

    def check_woken(self) -> None:
        """Raise if it was woken to fail."""


class Flow(_Waiter):
    """As a party, it is its producer's pause."""

    __slots__ = (
        "buffer",
        "count",
        "has_ended",
        "is_open",
        "is_unwanted",
        "node",
        "on_unwanted",
        "progress",
        "readers",
        "stalled_by",
        "threads",
    )

    def __init__(self, run: FlowsRun, threads: Threads, node: Node, readers: int) -> None:
        super().__init__(run)
        assert node.flow is not None
        self.node, self.buffer, self.threads = node, min(node.flow.buffer, sys.maxsize), threads
        self.progress = Progress(run.loop, node, "has yet to yield its next item", REMEDY)
        self.readers = [Reader(self) for _ in range(readers)]  # those that have not left
        self.stalled_by: Progress | None = None  # once a pause has lasted too long
        self.count = 0
        self.is_open = False  # its readers may start
        self.is_unwanted = self.has_ended = False
        self.on_unwanted: Callable[[], object] | None = None  # called when the last reader leaves

    def put(self, item: Any) -> bool:
        """True if some reader is now so far behind that the producer must pause."""
        self.count += 1
        is_behind = False
        for reader in self.readers:
            reader.items.append(item)
            if reader.woken is not None:
                reader.wake()
            elif reader.on_item is not None:
                reader.on_item()
            if reader.attention is not None and len(reader.items) >= self.buffer:
                is_behind = True
        return is_behind

    async def pause(self) -> None:
        assert self.node.flow is not None
        loop, most = self.run.loop, self.node.flow.max_pause
        # Set before the queues are looked at again, since a reader's thread may be emptying one right now.
        self.woken = woken = loop.create_future()
        if not (behind := self._behind()):
            self.woken = None
            return
        timer = None if most is None else loop.call_later(most, self._give_up, context=Context())
        try:
            await self.wait(woken, any(map(_is_held_up, behind)), "readers", "")
        finally:
            if timer is not None:
                timer.cancel()

    def resume_if_room(self) -> None:
        if self.woken is not None and not self._behind():
            self.wake()

    def end(self) -> None:
        self.has_ended, self.progress.active, self.on_unwanted = True, False, None
        for reader in self.readers:
            reader.wake()
            reader.on_item = None
        self.readers = []  # they refer back to it

    def _behind(self) -> list[Progress]:
        return [
            each.attention.progress
            for each in self.readers
            if each.attention and len(each.items) >= self.buffer
        ]

    def _give_up(self) -> None:
        if self.is_waiting and (behind := self._behind()):
            self.stalled_by = behind[0]
            self.wake()

    def check_woken(self) -> None:
        assert self.node.flow is not None
        if self.stalled_by is not None:
            raise StalledError(
                f"{self.node} was paused for over its max_pause of {self.node.flow.max_pause:g} s, as "
                f"{self.stalled_by}; read faster, or raise max_pause or buffer"
            )

    def blockers(self) -> Sequence[Collection[Party]]:
        assert self.node.flow is not None
        is_endless = self.node.flow.max_pause in (None, float("inf"))
        return [(each,) for each in self._behind()] if is_endless and self.is_waiting else ()

    def __str__(self) -> str:
        return f"{self.node} is paused, with {self.buffer} items unread"


class Reader(_Waiter):
    """What a kernel gets for a flow: an async iterator on the loop, and a plain one in a thread."""

    __slots__ = ("attention", "flow", "has_left", "is_handed_over", "is_interrupted", "items", "on_item")

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow.run)
        self.flow = flow
        self.items: deque[Any] = deque()
        self.attention: Attention | None = None  # while it counts as started
        self.on_item: Callable[[], object] | None = None
        self.has_left = self.is_handed_over = self.is_interrupted = False

    def start(self, execution: Execution, node: Node) -> None:
        """Call this in the context of the kernel that reads."""
        self.execution, self.is_interrupted = execution, False
        self.attention = Attention(self.run.loop, node, is_for_thread=node.runs_on != "loop")
        self.attention.follow_current_task()

    def stop(self) -> None:
        """Its kernel has ended. A fallback may go on from the same item."""
        if self.attention is not None and not self.is_handed_over:
            self.attention.end()
            self.attention = None
            self.flow.resume_if_room()

    def leave(self) -> None:
        flow = self.flow
        if not self.is_handed_over:
            self.has_left = True
            self.items.clear()
            self.wake()
            if not flow.has_ended:
                flow.readers.remove(self)
                flow.is_unwanted = not flow.readers
                if flow.is_unwanted and flow.on_unwanted is not None:
                    flow.on_unwanted()

    def hand_over(self, attention: Attention, on_item: Callable[[], object]) -> None:
        """Let code outside the run `take` the items. It hears of each, and its kernel may end."""
        assert self.attention is not None
        self.attention.end()
        self.attention, self.is_handed_over = attention, True
        self.on_item = None if self.flow.has_ended else on_item
        for _ in self.items:
            on_item()

    def interrupt(self) -> None:
        """A thread cannot be cancelled, but its iterator can raise the cancellation."""
        self.is_interrupted = True
        self.wake()

    def take(self) -> Any:
        item, flow = self.items.popleft(), self.flow
        if flow.woken is not None and len(self.items) < flow.buffer:
            flow.resume_if_room()
        return item

    def __aiter__(self) -> Self:
        self._follow_current_task()
        return self

    async def __anext__(self) -> Any:
        if self.items or await self._wait_for_item():
            return self.take()
        raise StopAsyncIteration

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        flow, loop = self.flow, self.run.loop
        if _is_running(loop):
            raise InputError(f"on the event loop, the flow of {flow.node} must be read with `async for`")
        if self.is_interrupted:
            raise asyncio.CancelledError
        if not self.items:
            with flow.threads.resting():
                if not self._wait_in_thread():
                    raise StopIteration
        item = self.items.popleft()
        if flow.woken is not None:
            loop.call_soon_threadsafe(flow.resume_if_room)
        return item

    def _wait_in_thread(self) -> bool:
        waiting = asyncio.run_coroutine_threadsafe(self._wait_for_item(), self.run.loop)
        try:
            return waiting.result()
        except Exception:
            if waiting.cancelled():
                raise asyncio.CancelledError from None
            raise

    async def _wait_for_item(self) -> bool:
        """False at the end of the flow."""
        flow = self.flow
        self._follow_current_task()
        while not self.items:
            if self.has_left:
                raise StateError(
                    f"the flow of {flow.node} was read after its reader had returned; "
                    "read it inside that kernel, or pass it on with g.produce"
                )
            # A flow that was cut short must never look complete.
            if self.is_interrupted or (self.run.is_stopping and flow.has_ended):
                raise asyncio.CancelledError
            if flow.has_ended:
                return False
            if self.woken is not None and self.is_waiting:  # so does another task of the kernel
                await asyncio.wait([self.woken])
                continue
            self.woken = woken = self.run.loop.create_future()
            await self.wait(woken, _is_held_up(flow.progress), "flow", flow.node.name)
        return True

    def _follow_current_task(self) -> None:
        if self.attention is not None and not self.attention.is_for_thread:
            self.attention.follow_current_task()

    def blockers(self) -> Sequence[Collection[Party]]:
        return [(self.flow.progress,)] if self.is_waiting else ()

    def __str__(self) -> str:
        return f"a reader waits for the next item of {self.flow.node}"


def _is_held_up(progress: Progress) -> bool:
    """False if it cannot be in a cycle. The other side has often been woken, and has only yet to run."""
    for wait in progress.waits:  # noqa: SIM110 (compiled, a generator would cost more than the rest)
        if not isinstance(wait, _Waiter) or wait.woken is not None:
            return True
    return False


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
