"""Real threads that take turns with the loop, so that only one of them runs at any moment.

A *call* is a function that the scenario sent to a pool, or the `run` of a thread that it started. A *carrier*
is the real thread under it. Two locks pass the turn back and forth: the loop releases `_go` and blocks on
`_paused`, and the carrier does the reverse.

A pool's function runs in one turn and its result arrives in a later one, so anything may overlap it. A call
also gives its turn back wherever it would block. `surroundings.py` sees to that.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from asyncgert import source
from asyncgert.explorer import watchdog

# A thread that keeps sleeping is polling, so it must let everyone else go first, and let time pass.
SLEEPS_BEFORE_POLLING = 20
_POLL_SECONDS = 0.001
_MOST_UNWINDINGS = 100


class _ThisThread(threading.local):
    call: ThreadCall | None = None  # the one that it carries
    is_new = True  # it has carried none before
    is_steering = False  # it is starting or ending a carrier, for which it must really wait


this_thread = _ThisThread()


class _Abandoned(BaseException):
    """Unwinds a thread that is still waiting when its schedule ends."""


def never() -> bool:
    return False


def _really(action: Callable[[], object]) -> None:
    this_thread.is_steering = True
    try:
        action()
    finally:
        this_thread.is_steering = False


class _Carrier:
    """A real thread. It runs one call after another, as a pool's does, and only while it has the turn."""

    def __init__(self, thread: threading.Thread, preparations: list[Callable[[], object]]) -> None:
        self.thread = thread
        self.job: Callable[[], None] | None = None
        self.has_the_turn = False  # if the loop goes on all the same, it has given up on this thread
        self._preparations = preparations
        self._go, self._paused = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._paused.acquire()
        self._is_dismissed = False
        self._unwindings = 0
        thread.daemon = True  # one that blocks for ever must not keep Python from exiting
        vars(thread)["run"] = self._serve
        _really(thread.start)

    def resume(self) -> bool:
        """Let it run until it pauses or ends its job. False if it does neither."""
        self.has_the_turn = True
        self._go.release()
        timer = watchdog.Watchdog()
        while not self._paused.acquire(timeout=watchdog.IDLE_SECONDS):
            if timer.has_expired():
                return False
        self.has_the_turn = False
        return True

    def pause(self) -> None:
        if not self._is_dismissed:
            self._paused.release()
            self._go.acquire()
        if self._is_dismissed:
            self._unwindings += 1
            if self._unwindings > _MOST_UNWINDINGS:  # a loop with a bare `except` would spin for ever
                self._paused.release()
                while True:
                    self._go.acquire()
            raise _Abandoned

    def dismiss(self) -> None:
        if self._is_dismissed:
            return
        self._is_dismissed = True
        with suppress(RuntimeError):  # it never paused
            self._go.release()
        has_stopped = not self.has_the_turn and self._paused.acquire(timeout=watchdog.IDLE_SECONDS)
        if has_stopped and self._unwindings <= _MOST_UNWINDINGS:
            _really(partial(self.thread.join, watchdog.IDLE_SECONDS))

    def _serve(self) -> None:
        del vars(self.thread)["run"]
        self._go.acquire()
        for prepare in self._preparations:
            prepare()
        with suppress(_Abandoned):
            while not self._is_dismissed and self.job is not None:
                self.job()
                self.job = None
                self.pause()
        self._paused.release()


class ThreadCall:
    """One function on a thread. Its methods that wait are for that thread to call."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pool: object, fn: Callable[[], Any]) -> None:
        self.pool = pool  # or the Thread itself
        self.future: Future[Any] = Future()
        self.carrier: _Carrier | None = None  # from its start to its end
        self.deliver: Callable[[], None] | None = None  # sets the future, once the function has ended
        self.lets_others_pass = False
        self.sleeps = 0
        self.wakes_at = math.inf
        self.polls_until = math.inf  # by the wall clock
        self._loop = loop
        self._fn = fn
        self._is_wait_over: Callable[[], bool] | None = None

    @property
    def can_go(self) -> bool:
        if self.carrier is not None and self.carrier.has_the_turn:
            return False
        return self._is_wait_over is None or self._is_wait_over()

    @property
    def is_own_thread(self) -> bool:
        return isinstance(self.pool, threading.Thread)

    def frames(self) -> list[FrameType]:
        """Where its thread stands, the innermost last."""
        frame = source.frames_of_threads().get(self.carrier.thread.ident or 0) if self.carrier else None
        return source.calls(frame) if frame else []

    @source.boundary
    def run(self) -> None:
        this_thread.call = self
        try:
            if this_thread.is_new and isinstance(self.pool, ThreadPoolExecutor):
                this_thread.is_new = False
                if initializer := getattr(self.pool, "_initializer", None):
                    initializer(*getattr(self.pool, "_initargs", ()))
            self.deliver = partial(self.future.set_result, self._fn())
        except BaseException as error:
            self.deliver = partial(self.future.set_exception, error)
        finally:
            this_thread.call = None

    def pause(self, lets_others_pass: bool = False) -> None:
        """Give the turn back."""
        assert self.carrier is not None
        self.lets_others_pass = lets_others_pass
        self.carrier.pause()
        self.lets_others_pass = False

    def wait(self, is_over: Callable[[], bool], seconds: float) -> None:
        """The seconds are a timeout, which fires only when nobody can go."""
        self._wait(is_over, seconds, self.expire)

    def sleep(self, seconds: float) -> None:
        self._wait(never, seconds, self.end_thread_sleep)

    def poll(self) -> None:
        self.polls_until = min(self.polls_until, time.perf_counter() + watchdog.BUSY_SECONDS)
        self.wait(never, _POLL_SECONDS)

    def expire(self) -> None:
        self._is_wait_over, self.wakes_at = None, math.inf

    def end_thread_sleep(self) -> None:
        """The loop knows a sleep by the name of its callback."""
        self.expire()

    def _wait(self, is_over: Callable[[], bool], seconds: float, on_time: Callable[[], None]) -> None:
        self._is_wait_over, self.wakes_at = is_over, self._loop.time() + seconds
        timer = self._loop.call_at(self.wakes_at, on_time)
        self.pause()
        self.expire()
        timer.cancel()


class SerialThreads:
    """Stands in for every pool of the scenario, and takes over the threads that it starts."""

    def __init__(self, loop: asyncio.AbstractEventLoop, actors: Iterator[int]) -> None:
        self.calls: dict[int, ThreadCall] = {}  # by actor, until the result has been delivered
        self.running: ThreadCall | None = None  # the one that has the turn
        self.turns = 0  # how many have been given
        self.carriers: list[_Carrier] = []
        self.preparations: list[Callable[[], object]] = []  # each new carrier calls these
        self._loop = loop
        self._actors = actors
        self._idle: list[tuple[object, _Carrier]] = []  # each with its pool

    def submit(self, pool: object, fn: Callable[[], Any]) -> Future[Any]:
        call = self.calls[next(self._actors)] = ThreadCall(self._loop, pool, fn)
        return call.future

    def adopt(self, thread: threading.Thread) -> Future[Any]:
        """Start it. It is alive at once, and runs when it is given a turn."""
        call = ThreadCall(self._loop, thread, thread.run)
        call.carrier = self._new_carrier(thread)
        self.calls[next(self._actors)] = call
        return call.future

    def has_work(self, pool: object) -> bool:
        return any(call.pool is pool and not call.future.cancelled() for call in self.calls.values())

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
        if call.deliver is None and not self._resume(call):
            return False
        if call.deliver is not None:
            if carrier := call.carrier:
                call.carrier = None
                if not call.is_own_thread:
                    self._idle.append((call.pool, carrier))
                    return True
                carrier.dismiss()
            del self.calls[actor]
            call.deliver()
        return True

    def _resume(self, call: ThreadCall) -> bool:
        self.running = call
        self.turns += 1
        try:
            if not call.future.running():
                call.future.set_running_or_notify_cancel()
                call.carrier = call.carrier or self._carrier_in(call.pool)
                call.carrier.job = call.run
            assert call.carrier is not None
            return call.carrier.resume() and time.perf_counter() < call.polls_until
        finally:
            self.running = None

    def _carrier_in(self, pool: object) -> _Carrier:
        """A pool's threads last, since thread-local values and SQLite's connections count on that."""
        for index, (its_pool, _) in enumerate(self._idle):
            if its_pool is pool:
                return self._idle.pop(index)[1]
        return self._new_carrier(threading.Thread(name="asyncgert explored"))

    def _new_carrier(self, thread: threading.Thread) -> _Carrier:
        self.carriers.append(carrier := _Carrier(thread, self.preparations))
        return carrier

    def abandon_pools(self) -> None:
        """The scenario's own threads stay, as cancelled tasks may need them to close their connections."""
        for actor, call in list(self.calls.items()):
            if not call.is_own_thread:
                del self.calls[actor]
                if call.carrier is not None:
                    call.carrier.dismiss()
                if not call.future.cancel():
                    call.future.set_exception(CancelledError())

    def close(self) -> None:
        self.abandon_pools()
        self.calls.clear()
        self._idle.clear()
        while self.carriers:
            self.carriers.pop().dismiss()


class StandInPool(Executor):
    def __init__(self, threads: SerialThreads, pool: Executor) -> None:
        self._threads, self._pool = threads, pool

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._pool, partial(fn, *args, **kwargs))
