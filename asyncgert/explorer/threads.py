"""Real threads that take turns with the loop, so that only one of them runs at any moment.

Each function that the scenario sends to a pool gets a thread. Two locks pass the turn back and forth: the
loop releases `_go` and blocks on `_paused`, and the thread does the reverse.

The function runs in one turn and its result arrives in a later one, so anything may overlap it. It also gives
its turn back where it sleeps, or where it waits on a Condition, as events, queues, semaphores, barriers and
futures do. A profile function on the thread sees those calls just before they block, so nothing is patched.
"""

from __future__ import annotations

import asyncio
import dis
import math
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from asyncgert import source
from asyncgert.explorer import watchdog

# A thread that keeps sleeping is polling, so it must let everyone else go first, and let time pass.
_SLEEPS_BEFORE_POLLING = 20
_POLL_SECONDS = 0.001
_OURS = "asyncgert."
_CONDITION_WAIT = threading.Condition.wait.__code__


class _Abandoned(BaseException):
    """Unwinds a thread that is still waiting when its schedule ends."""


class ThreadCall:
    """One function that was sent to a pool, and the thread that runs it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pool: object, fn: Callable[[], Any]) -> None:
        self.pool = pool
        self.future: Future[Any] = Future()
        self.thread: threading.Thread | None = None
        self.deliver: Callable[[], None] | None = None  # sets the future, once the function has ended
        self.is_sleeping = False
        self._loop = loop
        self._fn = fn
        self._go, self._paused = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._paused.acquire()
        self._waiter: Any = None  # while it waits: the lock that the Condition's `notify` will release
        self._sleeps = 0
        self._polls_until = math.inf
        self._is_abandoned = False

    @property
    def can_go(self) -> bool:
        return self._waiter is None or not self._waiter.locked()

    def frames(self) -> list[FrameType]:
        """Where its thread stands, the innermost last."""
        frame = source.frames_of_threads().get(self.thread.ident or 0) if self.thread else None
        return source.calls(frame) if frame else []

    def resume(self) -> bool:
        """Let the thread run until it pauses or ends. False if it does neither."""
        if self.thread is None:
            self.future.set_running_or_notify_cancel()
            self.thread = threading.Thread(target=self._main, name="asyncgert explored", daemon=True)
            self.thread.start()
        self._go.release()
        timer = watchdog.Watchdog()
        while not self._paused.acquire(timeout=watchdog.IDLE_SECONDS):
            if timer.has_expired():
                return False
        if self.deliver is not None:
            self.thread.join()
        return time.monotonic() < self._polls_until

    def abandon(self) -> None:
        self._is_abandoned = True
        if self.thread is not None and self.deliver is None:
            with suppress(RuntimeError):  # it never paused
                self._go.release()

    def _main(self) -> None:
        self._go.acquire()
        sys.setprofile(self._watch)
        try:
            self.deliver = partial(self.future.set_result, self._fn())
        except BaseException as error:
            self.deliver = partial(self.future.set_exception, error)
        finally:
            sys.setprofile(None)
            self._paused.release()

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        """The thread's profile function. It sees a call that would block, and gives the turn back first."""
        if event != "c_call":
            return
        if function is time.sleep:
            self._sleep(frame)
        elif frame.f_code is _CONDITION_WAIT and function.__name__ == "acquire":
            timeout, waiter = frame.f_locals["timeout"], function.__self__
            if waiter.locked() and (timeout is None or timeout > 0):
                self._wait(waiter, math.inf if timeout is None else timeout)

    def _sleep(self, frame: FrameType) -> None:
        self._sleeps += 1
        if self._sleeps > _SLEEPS_BEFORE_POLLING:
            self._polls_until = min(self._polls_until, time.monotonic() + watchdog.BUSY_SECONDS)
            self._wait(self._go, _POLL_SECONDS)  # that stays locked, so only the timer ends this wait
        elif not _may_hold_a_lock(frame):
            self.is_sleeping = True
            self._pause()
            self.is_sleeping = False

    def _wait(self, waiter: Any, seconds: float) -> None:
        self._waiter = waiter
        timer = self._loop.call_later(seconds, self._expire)
        self._pause()
        self._waiter = None
        timer.cancel()

    def _expire(self) -> None:
        self._waiter = None

    def _pause(self) -> None:
        if not self._is_abandoned:
            self._paused.release()
            self._go.acquire()
        if self._is_abandoned:
            raise _Abandoned


def _may_hold_a_lock(innermost: FrameType) -> bool:
    """Whether some caller is inside a `with`, or acquires by hand.

    Then the thread keeps its turn. Another that wanted the lock would block unseen, and never give it back.
    """
    for frame, _ in traceback.walk_stack(innermost):
        code = dis.Bytecode(frame.f_code)
        offset = frame.f_lasti
        for entry in code.exception_entries:  # type: ignore[attr-defined]
            if entry.start <= offset < entry.end:  # follow the nested handlers outwards
                offset = entry.target
                if dis.opname[frame.f_code.co_code[offset + 2]] == "WITH_EXCEPT_START":
                    return True
        if "acquire" in frame.f_code.co_names and not frame.f_globals.get("__name__", "").startswith(_OURS):
            return True
    return False


class SerialThreads:
    """Stands in for every pool of the scenario."""

    def __init__(self, loop: asyncio.AbstractEventLoop, actors: Iterator[int]) -> None:
        self.calls: dict[int, ThreadCall] = {}  # by actor, until the result has been delivered
        self.running: ThreadCall | None = None  # the one that has the turn
        self._loop = loop
        self._actors = actors

    def submit(self, pool: object, fn: Callable[[], Any]) -> Future[Any]:
        call = self.calls[next(self._actors)] = ThreadCall(self._loop, pool, fn)
        return call.future

    def runnable(self) -> list[int]:
        """The actors that can go on. Each pool starts its own in order, and no more than it has threads."""
        actors = []
        admitted: Counter[int] = Counter()
        for actor, call in list(self.calls.items()):
            if call.future.cancelled():
                del self.calls[actor]
                continue
            admitted[id(call.pool)] += 1
            if admitted[id(call.pool)] <= getattr(call.pool, "_max_workers", math.inf) and call.can_go:
                actors.append(actor)
        return actors

    def give_turn(self, actor: int) -> bool:
        """Deliver its result, or let its thread run on. False if the thread never gives the turn back."""
        call = self.calls[actor]
        if call.deliver is not None:
            del self.calls[actor]
            call.deliver()
            return True
        self.running = call
        try:
            return call.resume()
        finally:
            self.running = None

    def close(self, wait: bool) -> None:
        calls, self.calls = self.calls, {}
        for call in calls.values():
            call.abandon()
            if call.thread is not None and wait:
                call.thread.join(watchdog.IDLE_SECONDS)
            if not call.future.cancel():
                call.future.set_exception(CancelledError())


class StandInPool(Executor):
    def __init__(self, threads: SerialThreads, pool: Executor) -> None:
        self._threads, self._pool = threads, pool

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._pool, partial(fn, *args, **kwargs))
