"""Real threads that take turns with the loop, so that only one of them runs at any moment.

A job's function runs in one turn and its result arrives in a later one, so anything may overlap it. The
function gives up its turn early where it sleeps, or waits on a Condition, as events, queues, semaphores,
barriers and futures do.
"""

from __future__ import annotations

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
from typing import TYPE_CHECKING, Any

from asyncgert.explorer import stalls

if TYPE_CHECKING:
    from asyncgert.explorer.loop import DeterministicLoop

# A thread that keeps sleeping is polling, so it must let everyone else go first, and let time pass.
_SLEEPS_BEFORE_POLLING = 20
_POLL_SECONDS = 0.001
_OURS = "asyncgert."
_CONDITION_WAIT = threading.Condition.wait.__code__


class _Abandoned(BaseException):
    """Unwinds a thread that is still waiting when its schedule ends."""


class Job:
    def __init__(self, threads: Threads, actor: int, pool: object, fn: Callable[[], Any]) -> None:
        self.actor = actor
        self.pool = pool
        self.future: Future[Any] = Future()
        self.thread: threading.Thread | None = None
        self.deliver: Callable[[], None] | None = None  # once the function has returned
        self.is_sleeping = False
        self._threads = threads
        self._fn = fn
        self._go, self._paused = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._paused.acquire()
        self._waiter: Any = None  # the lock that a notify will release
        self._sleeps = 0
        self._polls_until = math.inf
        self._is_abandoned = False

    @property
    def can_go(self) -> bool:
        return self._waiter is None or not self._waiter.locked()

    def stack(self) -> list[tuple[FrameType, int]]:
        frame = sys._current_frames().get(self.thread.ident or 0) if self.thread else None
        return list(traceback.walk_stack(frame))[::-1] if frame else []

    def resume(self) -> bool:
        """Let the thread run until it pauses or ends. False if it does neither."""
        if self.thread is None:
            self.thread = threading.Thread(target=self._main, name="asyncgert explored", daemon=True)
            self.thread.start()
        self._threads.running = self.thread.ident
        self._go.release()
        stall = stalls.Stall()
        try:
            while not self._paused.acquire(timeout=stalls.IDLE_SECONDS):
                if stall.is_hopeless():
                    return False
        finally:
            self._threads.running = None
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
            result = self._fn()
            self.deliver = lambda: self.future.set_result(result)
        except BaseException as error:
            failure = error
            self.deliver = lambda: self.future.set_exception(failure)
        finally:
            sys.setprofile(None)
            self._paused.release()

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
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
            self._polls_until = min(self._polls_until, time.monotonic() + stalls.BUSY_SECONDS)
            self._wait(self._go, _POLL_SECONDS)  # which stays locked
        elif not _may_hold_a_lock(frame):
            self.is_sleeping = True
            self._pause()
            self.is_sleeping = False

    def _wait(self, waiter: Any, seconds: float) -> None:
        self._waiter = waiter
        timer = self._threads.loop.call_later(seconds, self._expire)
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
    """Whether some caller is inside a `with`, or acquires by hand. Waiting for a plain lock is invisible."""
    for frame, _ in traceback.walk_stack(innermost):
        code = dis.Bytecode(frame.f_code)
        offset = frame.f_lasti
        for entry in code.exception_entries:  # type: ignore[attr-defined]
            if entry.start <= offset < entry.end:  # go on from its handler, which the next one covers
                offset = entry.target
                if dis.opname[frame.f_code.co_code[offset + 2]] == "WITH_EXCEPT_START":
                    return True
        if "acquire" in frame.f_code.co_names and not frame.f_globals.get("__name__", "").startswith(_OURS):
            return True
    return False


class Threads:
    def __init__(self, loop: DeterministicLoop, actors: Iterator[int]) -> None:
        self.loop = loop
        self.jobs: dict[int, Job] = {}
        self.running: int | None = None  # the thread that has the turn
        self._actors = actors

    def submit(self, pool: object, fn: Callable[[], Any]) -> Future[Any]:
        job = Job(self, next(self._actors), pool, fn)
        self.jobs[job.actor] = job
        return job.future

    def runnable(self) -> list[int]:
        """The jobs that can go on. Each pool starts its own in order, and no more than it has threads."""
        actors = []
        admitted: Counter[int] = Counter()
        for actor, job in list(self.jobs.items()):
            if job.future.cancelled():
                del self.jobs[actor]
                continue
            admitted[id(job.pool)] += 1
            if admitted[id(job.pool)] <= getattr(job.pool, "_max_workers", math.inf) and job.can_go:
                actors.append(actor)
        return actors

    def step(self, job: Job) -> None:
        if job.deliver is not None:
            del self.jobs[job.actor]
            job.deliver()
            return
        if job.thread is None:
            job.future.set_running_or_notify_cancel()
        if not job.resume():
            self.loop.refuse(
                "a thread of the scenario neither ends nor waits in a way that explore can see:\n"
                + "".join(traceback.StackSummary.extract(iter(job.stack()[-3:])).format())
                + "threads take turns here, so wait only on an Event, Condition, Semaphore, Barrier, Queue "
                "or Future, hold no plain Lock meanwhile, and do no real I/O"
            )

    def close(self, wait: bool) -> None:
        jobs, self.jobs = self.jobs, {}
        for job in jobs.values():
            job.abandon()
            if job.thread is not None and wait:
                job.thread.join(stalls.IDLE_SECONDS)
            if not job.future.cancel():
                job.future.set_exception(CancelledError())


class StandIn(Executor):
    def __init__(self, threads: Threads, pool: Executor) -> None:
        self._threads, self._pool = threads, pool

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._pool, partial(fn, *args, **kwargs))
