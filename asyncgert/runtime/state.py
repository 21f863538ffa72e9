"""What a session and its executors share, and which of the session's runs the current code belongs to."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from time import perf_counter
from typing import Any, Literal

from asyncgert.errors import StateError
from asyncgert.hooks import Execution
from asyncgert.runtime.device_work import SharedDevice
from asyncgert.runtime.tracing import DeviceTracing
from asyncgert.scheduler.run import Resources, Run
from asyncgert.scheduler.subscribers import current_execution
from asyncgert.trace.recorder import Recorder


class Scope:
    """A run, as the session and the run's own kernels see it."""

    __slots__ = ("is_detached", "is_shared", "parent", "recorders", "run", "runner", "started", "state")

    def __init__(
        self,
        state: SessionState,
        runner: object,
        parent: Scope | None,
        run: Run,
        recorders: tuple[Recorder, ...],
    ) -> None:
        self.state = state
        self.runner = runner  # that of its executor
        self.parent = parent  # the run whose kernel waits for this one
        self.run: Run | None = run  # None once it has ended
        self.recorders = recorders  # of the traces that it or an enclosing run was given
        self.started = perf_counter()
        self.is_detached = False
        self.is_shared = False  # a batch or a cached call

    def lineage(self) -> Iterator[Scope]:
        """This run and those that wait for it, as far as they are still going."""
        scope: Scope | None = self
        while scope is not None and scope.run is not None:
            yield scope
            scope = scope.parent


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("asyncgert.scope", default=None)


def live_scope() -> Scope | None:
    scope = current_scope.get()
    return scope if scope is not None and scope.run is not None else None


def running_kernel() -> Execution | None:
    """The kernel that the caller is part of, if its run has subscribers."""
    scope, execution = live_scope(), current_execution.get()
    return execution if scope and scope.run and execution and execution.run is scope.run.info else None


class SessionState:
    """It is "new", then "open" inside the `async with`, "closing" while that is left, and "closed"."""

    def __init__(
        self, session: Any, resources: Resources, device: SharedDevice | None, device_tracing: DeviceTracing
    ) -> None:
        self.session = session  # for `ag.current_session()`
        self.resources, self.device, self.device_tracing = resources, device, device_tracing
        self.status: Literal["new", "open", "closing", "closed"] = "new"
        self.loop_thread = 0
        self.run_numbers = itertools.count(1)
        self.scopes: dict[Scope, None] = {}  # the runs under way, the oldest first
        self.loads = 0  # those under way
        # How to unload each executor, the oldest first. A plain dict is slow to empty from its end.
        self.unloads: OrderedDict[object, Callable[[], Awaitable[None]]] = OrderedDict()
        self.own_runs = 0  # those of them that are no shared calls
        self.is_draining = False
        self._why_stopped: str | None = None  # once runs are being stopped, for their callers
        self.loop: Any = None  # once it is entered
        self._work_ended = asyncio.Event()
        # From then on: the runs that `_stop_runs` has yet to see, and those it passed over, by their parent.
        self._unseen: list[Scope] = []
        self._nested: dict[Scope, list[Scope]] = {}

    def bind(self) -> None:
        if self.status != "new":
            raise StateError(
                f"this session is {self.status}, and can be entered only once; make a new Session"
            )
        self.loop, self.loop_thread = _running_loop(), threading.get_ident()
        self.resources.sharing.context = contextvars.copy_context()

    def now(self) -> float:
        return 0 if self.loop is None else float(self.loop.time())

    def require_open(self) -> Resources:
        if self.status in ("new", "closed"):
            problem = "is closed" if self.status == "closed" else "was never entered"
            raise StateError(f"the session {problem}; use it inside `async with ag.Session() as session:`")
        if _running_loop() is not self.loop:
            raise StateError(
                "the session belongs to another event loop; open a Session on each loop (they can share "
                "graphs), or hand the call to its loop with asyncio.run_coroutine_threadsafe"
            )
        return self.resources

    def admit(self) -> Resources:
        """Raise unless the caller may start work. While closing, only the clean-up of a run may."""
        resources = self.require_open()
        if self.status == "closing" and live_scope() not in self.scopes:
            raise StateError("the session is closing; finish its runs before leaving `async with`")
        return resources

    def refuse_if_draining(self, is_detached: bool = False) -> None:
        """Unless the run that the caller starts is nested in one of this session's."""
        if self.is_draining:
            scope = None if is_detached else live_scope()
            if scope is None or self not in [outer.state for outer in scope.lineage()]:
                raise StateError("the session is draining, and takes no new runs; send this one elsewhere")

    def run_started(self, scope: Scope) -> None:
        self.scopes[scope] = None
        self.own_runs += not scope.is_shared
        if self._why_stopped is not None:
            self._unseen.append(scope)

    def run_ended(self, scope: Scope) -> None:
        del self.scopes[scope]
        self.own_runs -= not scope.is_shared
        if self._nested:
            self._unseen += self._nested.pop(scope, ())
        self._work_ended.set()

    def load_ended(self) -> None:
        self.loads -= 1
        self._work_ended.set()

    async def next_end(self) -> None:
        """Wait until some run or load ends."""
        self._work_ended.clear()
        await self._work_ended.wait()

    async def wind_down(self) -> list[BaseException]:
        """Stop the runs, and then unload the executors, the newest first. Returns the errors of those."""
        errors: list[BaseException] = []
        self._begin_stopping("the session was closed while this run was under way")
        while self.scopes or self.loads or self.unloads:
            self._stop_runs()
            if self.scopes or self.loads:
                await self.next_end()
                continue
            try:
                await next(reversed(self.unloads.values()))()
            except Exception as error:
                errors.append(error)
        self._unseen.clear()
        return errors

    async def drain(self, timeout: float | None) -> None:
        """Wait for the runs under way, and stop them at the timeout."""
        self.is_draining = True
        why = "the session was drained, and this run outlasted the timeout"
        timer = None if timeout is None else _running_loop().call_later(timeout, self._begin_stopping, why)
        try:
            while self.scopes or self.loads:
                self._stop_runs()
                await self.next_end()
        finally:
            if timer is not None:
                timer.cancel()

    def _begin_stopping(self, why: str) -> None:
        self._why_stopped, self._unseen = why, list(self.scopes)
        if self.is_draining:
            self._work_ended.set()

    def _stop_runs(self) -> None:
        """Stop each outermost run. Each is looked at once, or closing would take quadratic time."""
        unseen, self._unseen = self._unseen, []
        for scope in unseen:
            if scope.parent is not None and scope.parent in self.scopes:
                # It is stopped by the kernel that waits for it, or is part of a clean-up.
                self._nested.setdefault(scope.parent, []).append(scope)
            elif scope.run is not None and scope.run.info.part != "deinit":
                scope.run.end_with(StateError(self._why_stopped))


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise StateError(
            "asyncgert needs a running asyncio event loop (stock or uvloop), and does not run under trio"
        ) from None
