"""An asyncio loop with a virtual clock and no I/O. It only keeps the queues; the interleaver says what runs.

asyncio promises that callbacks run, and tasks start, in the order in which they were queued. It does not
promise when a waiting task wakes. So `call_soon` marks each wake-up, and only those may be delayed.

Timers are of two kinds. A *sleep* only wakes someone, so the clock may jump to it while others still have
work, as if they were slow. Doing that to a *timeout* would make every `asyncio.timeout` fail, so a timeout
fires only when nobody can go, unless `timeouts.py` hastens it.

This is the one module of the explorer that uses asyncio's private names.
"""

# mypy: disable-error-code="override"
from __future__ import annotations

import asyncio
import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from heapq import heapify, heappop, heappush
from typing import Any, NamedTuple, NoReturn

from asyncgert.errors import ScenarioError
from asyncgert.explorer.choices import CALLBACKS, CLOCK
from asyncgert.explorer.threads import SerialThreads
from asyncgert.hooks import Chooser

# A timer with one of these callbacks is a sleep. Any other is taken for a timeout.
_SLEEP_CALLBACKS = ("_set_result_unless_cancelled", "set_result", "set", "end_thread_sleep")
_SLACK = 0.01  # the part of a pending timeout that one delay may use up
_Timer = tuple[float, int, asyncio.TimerHandle]


class Queued(NamedTuple):
    actor: int
    is_wake_up: bool  # which may be delayed, unlike a callback or a task's first step
    handle: asyncio.Handle

    def run(self) -> None:
        if not self.handle.cancelled():
            self.handle._run()


class _NumberedTask(asyncio.Task[Any]):
    """Sets of tasks, such as those of `asyncio.wait` and task groups, then have one order in every run."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class DeterministicLoop(asyncio.BaseEventLoop):
    _thread_id: int | None

    def __init__(self) -> None:
        super().__init__()
        self.set_debug(False)
        self.asyncgert_chooser: Chooser | None = None
        self.ready: deque[Queued] = deque()
        self.cancelled: list[Queued] = []  # wake-ups of the tasks that the present turn has cancelled
        self.tasks: dict[asyncio.Task[Any], int] = {}  # each one's actor
        self._maybe_unfinished: list[asyncio.Task[Any]] = []
        # A scheduler's worker waits where its generator does, which its chain of awaits does not show.
        self.stepped_by_hand: dict[asyncio.Task[Any], object] = {}
        # Of callbacks, of the scenario, and of tasks that nobody awaited.
        self.errors: list[BaseException] = []
        self.refusal: ScenarioError | None = None  # kept, as the scenario may swallow it
        self.is_over = False  # only clean-up is left, which other threads must not cut short
        self.disturbed = threading.Lock()  # released when a thread that is not ours calls the loop
        self.disturbed.acquire()
        self._actors = itertools.count(CLOCK + 1)
        self.threads = SerialThreads(self, self._actors)
        self.timer_set: Callable[[asyncio.TimerHandle, Any, Any], None] | None = None
        self.timer_due: Callable[[list[asyncio.TimerHandle]], None] | None = None
        self._now = 0.0
        self._has_timed_out = False  # at this instant. If so, no sleep may overtake the task that it woke.
        self._sleeps: list[_Timer] = []
        self._timeouts: list[_Timer] = []
        self._timer_numbers = itertools.count()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Be the thread's running loop. One that is running already, as in a notebook, stands aside."""
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(self._asyncgen_firstiter_hook, self._asyncgen_finalizer_hook)  # type: ignore[attr-defined]
        self._thread_id = threading.get_ident()
        try:
            with as_running_loop(self):
                yield
        finally:
            self._thread_id = None
            sys.set_asyncgen_hooks(*hooks)
            self.close()

    def is_behind_another_loop(self) -> bool:
        """Whether the caller is inside an `asyncio.run` of its own, which needs real time."""
        return asyncio._get_running_loop() not in (None, self)

    def refuse(self, message: str) -> NoReturn:
        self.refusal = self.refusal or ScenarioError(message)
        raise self.refusal

    # Callbacks and tasks

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        task = getattr(callback, "__self__", None)
        if not isinstance(task, asyncio.Task) or not _is_step(callback):
            self.ready.append(Queued(CALLBACKS, False, handle))
        elif (actor := self.tasks.get(task)) is None:  # its first step
            actor = self.tasks[task] = next(self._actors)
            self._maybe_unfinished.append(task)
            self.ready.append(Queued(actor, False, handle))
        elif args and asyncio.isfuture(args[0]) and args[0].cancelled():
            self.cancelled.append(Queued(actor, True, handle))
        else:
            self.ready.append(Queued(actor, True, handle))
        return handle

    def call_soon_threadsafe(
        self, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        call = self.threads.running
        if threading.get_ident() in (self._thread_id, call and call.carrier and call.carrier.thread.ident):
            return self.call_soon(callback, *args, context=context)
        if self.refusal is None and not self.is_over:
            self.refusal = ScenarioError(
                f"the scenario is not deterministic: the thread {threading.current_thread().name!r}, which "
                "explore does not control, called its event loop; start the thread inside the scenario, or "
                "replace the client that brings it with a stand-in"
            )
            self.disturbed.release()
        return asyncio.Handle(callback, args, self, context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if self.get_task_factory() is not None:
            return super().create_task(coro, **options)
        return _NumberedTask(len(self.tasks), coro, loop=self, **options)

    def has_several_tasks(self) -> bool:
        """Whether two or more are unfinished. A done callback could count them, but would add a choice."""
        tasks = self._maybe_unfinished
        for index in -1, -2:
            while len(tasks) > 1 and tasks[index].done():
                del tasks[index]
        return len(tasks) > 1

    def discard_tasks(self) -> None:
        """Close those that refused to end, and keep asyncio from logging any of them later."""
        for task in list(self.tasks):
            task._log_traceback = task._log_destroy_pending = False  # type: ignore[attr-defined]
            if not task.done():
                with suppress(Exception, asyncio.CancelledError, SystemExit):
                    task.get_coro().close()
        self.tasks.clear()
        self.stepped_by_hand.clear()

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self.threads.submit(executor, partial(func, *args)), loop=self)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        # The other reports come from the garbage collector, at no fixed moment.
        if "handle" in context and "exception" in context:
            self.errors.append(context["exception"])

    # Time

    def time(self) -> float:
        return self._now

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        if when < math.inf:
            is_sleep = getattr(callback, "__name__", None) in _SLEEP_CALLBACKS
            heappush(self._sleeps if is_sleep else self._timeouts, (when, next(self._timer_numbers), handle))
            if self.timer_set is not None:
                self.timer_set(handle, callback, args)
        return handle

    def next_timer(self) -> tuple[float, bool]:
        """When the next timer is due, and whether it may overtake work that could go on now."""
        if not (self._sleeps or self._timeouts):
            return math.inf, False
        sleep, timeout = _earliest(self._sleeps), _earliest(self._timeouts)
        is_harmless = sleep < timeout and sleep - self._now <= (timeout - self._now) * _SLACK
        return min(sleep, timeout), is_harmless and not self._has_timed_out

    def advance(self, until: float) -> None:
        if until > self._now:
            self._now, self._has_timed_out = until, False
        self._has_timed_out |= _earliest(self._timeouts) <= self._now
        due = []
        for timers in self._sleeps, self._timeouts:
            while _earliest(timers) <= self._now:
                due.append(heappop(timers))
        handles = [handle for _, _, handle in sorted(due)]
        self.ready += [Queued(CALLBACKS, False, handle) for handle in handles]
        if self.timer_due is not None:
            self.timer_due(handles)

    def hasten(self, timeouts: list[asyncio.TimerHandle]) -> None:
        """Move the clock to these, which are due together, and queue them before all else."""
        hastened = set(map(id, timeouts))
        self._timeouts = [timer for timer in self._timeouts if id(timer[2]) not in hastened]
        heapify(self._timeouts)
        self.ready.extendleft(Queued(CALLBACKS, False, handle) for handle in reversed(timeouts))
        self.advance(timeouts[0].when())
        self._has_timed_out = True


@contextmanager
def as_running_loop(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """The thread's own running loop, if it has one, stands aside meanwhile."""
    outer = asyncio._get_running_loop()
    outer_task = outer and asyncio.current_task(outer)
    if outer and outer_task:
        asyncio._leave_task(outer, outer_task)
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
        if outer and outer_task:
            asyncio._enter_task(outer, outer_task)


def is_gathered(task: asyncio.Task[Any]) -> bool:
    """Whether `asyncio.gather` waits for it."""
    callbacks = (callback for callback, _ in task._callbacks or ())
    return any(getattr(callback, "__qualname__", "").startswith("gather.") for callback in callbacks)


def unretrieved_errors(tasks: Iterable[asyncio.Task[Any]]) -> list[BaseException]:
    """The errors of ended tasks that nobody has awaited."""
    return [error for task in tasks if task._log_traceback and (error := task.exception()) is not None]


def _is_step(callback: Any) -> bool:
    """Whether a callable that is bound to a task runs it. The C task's step has no name."""
    return getattr(callback, "__name__", "__step") in ("__step", "__wakeup", "task_wakeup")


def _earliest(timers: list[_Timer]) -> float:
    while timers and timers[0][2].cancelled():
        heappop(timers)
    return timers[0][0] if timers else math.inf


def _refusing(name: str) -> Callable[..., Coroutine[Any, Any, None]]:
    def method(loop: DeterministicLoop, *args: Any, **options: Any) -> NoReturn:
        loop.refuse(
            f"the scenario does real I/O (`loop.{name}`), which explore can neither order nor replay; "
            "replace the client with a stand-in that awaits `asyncio.sleep` or a queue"
        )

    return method


# Every method of a loop that does I/O refuses.
_IO = ("add_", "connect_", "create_", "getaddr", "getname", "sendfile", "sock_", "start_tls", "subprocess_")
for _name in vars(asyncio.AbstractEventLoop):
    if _name.startswith(_IO) and _name not in ("create_task", "create_future"):
        setattr(DeterministicLoop, _name, _refusing(_name))
