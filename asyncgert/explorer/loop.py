"""An asyncio loop with a virtual clock and no I/O. It keeps the queues, and `turns.py` says what runs."""

# mypy: disable-error-code="override"
from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from heapq import heappop, heappush
from typing import Any, NamedTuple, NoReturn

from asyncgert.errors import ScenarioError
from asyncgert.explorer.choices import CALLBACKS, CLOCK
from asyncgert.explorer.threads import Threads
from asyncgert.hooks import Chooser

# A timer that only wakes someone is a sleep. Any other is taken for a timeout.
_SLEEP_CALLBACKS = ("_set_result_unless_cancelled", "set_result", "set")
_SLACK = 0.01  # the part of a pending timeout that one delay may use up
_Timer = tuple[float, int, asyncio.TimerHandle]


class Entry(NamedTuple):
    actor: int
    is_wake_up: bool  # which may be delayed, unlike a callback or a task's first step
    handle: asyncio.Handle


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
        self.ready: deque[Entry] = deque()
        self.cancelled: list[Entry] = []  # wake-ups of the tasks that the present step has cancelled
        self.tasks: dict[asyncio.Task[Any], int] = {}
        self._maybe_unfinished: list[asyncio.Task[Any]] = []
        self.stepped_by_hand: dict[
            asyncio.Task[Any], object
        ] = {}  # the generators of the scheduler's workers
        # Of callbacks, of the scenario, and of tasks that nobody awaited.
        self.errors: list[BaseException] = []
        self.refusal: ScenarioError | None = None  # kept, as the scenario may swallow it
        self.is_over = False  # only clean-up is left, which other threads must not cut short
        self.disturbed = threading.Lock()  # held until a thread that is not ours has called
        self.disturbed.acquire()
        self._actors = itertools.count(CLOCK + 1)
        self.threads = Threads(self, self._actors)
        self._now = 0.0
        self._has_timed_out = False  # at this instant; a delay now could still undo that
        self._sleeps: list[_Timer] = []
        self._timeouts: list[_Timer] = []
        self._timer_numbers = itertools.count()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Be the thread's running loop. One that is running already, as in a notebook, stands aside."""
        outer = asyncio._get_running_loop()
        outer_task = outer and asyncio.current_task(outer)
        hooks = sys.get_asyncgen_hooks()
        if outer and outer_task:
            asyncio._leave_task(outer, outer_task)
        sys.set_asyncgen_hooks(self._asyncgen_firstiter_hook, self._asyncgen_finalizer_hook)  # type: ignore[attr-defined]
        self._thread_id = threading.get_ident()
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            self._thread_id = None
            asyncio._set_running_loop(outer)
            sys.set_asyncgen_hooks(*hooks)
            if outer and outer_task:
                asyncio._enter_task(outer, outer_task)
            self.close()

    def refuse(self, message: str) -> NoReturn:
        self.refusal = self.refusal or ScenarioError(message)
        raise self.refusal

    # Callbacks and tasks

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        task = getattr(callback, "__self__", None)
        if not isinstance(task, asyncio.Task) or not _is_step(callback):
            self.ready.append(Entry(CALLBACKS, False, handle))
        elif (actor := self.tasks.get(task)) is None:
            actor = self.tasks[task] = next(self._actors)
            self._maybe_unfinished.append(task)
            self.ready.append(Entry(actor, False, handle))
        elif args and asyncio.isfuture(args[0]) and args[0].cancelled():
            self.cancelled.append(Entry(actor, True, handle))
        else:
            self.ready.append(Entry(actor, True, handle))
        return handle

    def call_soon_threadsafe(
        self, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        if threading.get_ident() in (self._thread_id, self.threads.running):
            return self.call_soon(callback, *args, context=context)
        if self.refusal is None and not self.is_over:
            self.refusal = ScenarioError(
                f"the scenario is not deterministic: the thread {threading.current_thread().name!r}, which "
                "explore does not control, called its event loop; use `asyncio.to_thread`, `ag.to_thread` or "
                "`loop.run_in_executor`, and replace clients that bring their own threads with stand-ins"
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

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        submitted: concurrent.futures.Future[Any] = self.threads.submit(executor, partial(func, *args))
        return asyncio.wrap_future(submitted, loop=self)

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
        self.ready += [Entry(CALLBACKS, False, handle) for _, _, handle in sorted(due)]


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


_IO = ("add_", "connect_", "create_", "getaddr", "getname", "sendfile", "sock_", "start_tls", "subprocess_")
for _name in vars(asyncio.AbstractEventLoop):
    if _name.startswith(_IO) and _name not in ("create_task", "create_future"):
        setattr(DeterministicLoop, _name, _refusing(_name))
