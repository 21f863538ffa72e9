"""The session: the owner of keys, variables, threads and the device."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Literal, Self

from asyncgert.device import Device
from asyncgert.errors import ArgumentError, GraphError, StateError
from asyncgert.graph import ExecuteGraph, caller, checked_keys
from asyncgert.hooks import Subscriber
from asyncgert.kernels.variable import Variables
from asyncgert.ordering import holding
from asyncgert.ordering.waiting import start_hidden, wait_out
from asyncgert.runtime.device_work import SharedDevice
from asyncgert.runtime.executor import Executor
from asyncgert.runtime.scope import Scopes, live_scope, running_kernel
from asyncgert.runtime.snapshot import Snapshot, take_snapshot
from asyncgert.runtime.tracing import DeviceTaps, recorder_of
from asyncgert.scheduler.failure import add_note, logger, summary
from asyncgert.scheduler.keys import Claim, KeyTable
from asyncgert.scheduler.run import Resources
from asyncgert.scheduler.subscribers import EVENTS, Audience
from asyncgert.scheduler.threads import Threads
from asyncgert.trace import Trace

DEFAULT_THREADS = 32
_MOST_FORGETTABLE_GRAPHS = 128


class Session:
    """An async context manager, tied to the loop that enters it.

    `limits` gives the keys that admit more than one holder. `trace` gets every run and all device work.
    Leaving the session cancels its runs, whose callers get a StateError, and unloads its executors, the
    newest first.
    """

    def __init__(
        self,
        device: Device | None = None,
        limits: Mapping[str, int] | None = None,
        threads: int | None = None,
        pool: concurrent.futures.Executor | None = None,
        trace: Trace | None = None,
        subscribers: Iterable[Subscriber] = (),
    ) -> None:
        limits, subscribers = _checked_limits(limits or {}), _checked_subscribers(subscribers)
        if pool is not None and (isinstance(pool, type) or not hasattr(pool, "submit")):
            raise ArgumentError(f"pool must be an executor, such as ProcessPoolExecutor(), not {pool!r}")
        threads = DEFAULT_THREADS if threads is None else _check_count("threads", threads)
        self.device = device
        self._shared_device = None if device is None else SharedDevice(device)
        self._taps = DeviceTaps(device)
        if trace is not None:
            subscribers = [*subscribers, recorder_of(trace)]
            self._taps.observe_all(recorder_of(trace))
        self.variables = Variables()
        keys = KeyTable(limits, self._shared_device.on_key_wait if self._shared_device else None)
        self._resources = Resources(keys, Threads(threads), pool, Audience(subscribers))
        self._state: Literal["new", "open", "closing", "closed"] = "new"
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = 0
        self._run_numbers = itertools.count(1)
        self._scopes = Scopes()
        self._executors: OrderedDict[Executor, None] = OrderedDict()  # a dict is slow to empty from its end
        self._loads = 0
        self._work_ended = asyncio.Event()  # set whenever a run or a load ends
        self._implicit: dict[ExecuteGraph, Executor] = {}
        self._forgettable: deque[ExecuteGraph] = deque()

    async def __aenter__(self) -> Self:
        if self._state != "new":
            raise StateError(
                f"this session is {self._state}, and can be entered only once; make a new Session"
            )
        self._loop, self._loop_thread = _running_loop(), threading.get_ident()
        if self.device is not None:
            await self.device.__aenter__()
        self._state = "open"
        return self

    async def __aexit__(self, exc_type: object, error: BaseException | None, traceback: object) -> None:
        self._open_resources()
        if live_scope() in self._scopes:
            raise StateError("a kernel cannot close its own session, which would wait for that kernel")
        self._state = "closing"
        closing = start_hidden(self._close())
        try:
            await wait_out(closing, cancelled=error if isinstance(error, asyncio.CancelledError) else None)
        except asyncio.CancelledError as cancelled:
            _report(closing.result(), cancelled)
            raise
        errors = closing.result()
        if error is not None:
            _report(errors, error)
        elif errors:
            _report(errors[1:], errors[0])
            raise errors[0]

    async def load(
        self,
        graph: ExecuteGraph,
        const_data: Mapping[str, Any] | None = None,
        max_concurrency: int | None = None,
    ) -> Executor:
        """Plan `graph` and run its Init. `max_concurrency` limits the kernels under way in one run."""
        self._admit()
        _check_graph(graph)
        if max_concurrency is not None:
            _check_count("max_concurrency", max_concurrency)
        executor = Executor(self, graph, max_concurrency)
        self._loads += 1
        try:
            await executor._load({} if const_data is None else const_data)
        finally:
            self._loads -= 1
            self._work_ended.set()
        return executor

    async def run(
        self, graph: ExecuteGraph, feeds: Mapping[str, Any] | None = None, **options: Any
    ) -> dict[str, Any]:
        """`Executor.run`, on an executor that is loaded on first use."""
        self._admit()
        _check_graph(graph)
        if graph in self._implicit:
            executor = self._implicit[graph]
        elif options.get("detached"):  # in a task, so that the caller itself stays attached
            executor = await asyncio.create_task(self._load_once(graph, detached=True))
        else:
            executor = await self._load_once(graph, detached=False)
        return await executor.run(feeds, **options)

    async def _load_once(self, graph: ExecuteGraph, detached: bool) -> Executor:
        # A key and not a lock, so that a deadlock through the keys of its Init is seen.
        key = f"the load of graph {graph.name!r} ({id(graph):#x})"
        async with self._holding((key,), "session.run", detached):
            if graph not in self._implicit:
                self._remember(await self.load(graph))
            return self._implicit[graph]

    def _remember(self, executor: Executor) -> None:
        """A graph with nothing to unload may be forgotten, so that one built per request does not pile up."""
        graph = executor.graph
        self._implicit[graph] = executor
        if not (graph.init.nodes or graph.deinit.nodes):
            del self._executors[executor]
            self._forgettable.append(graph)
            if len(self._forgettable) > _MOST_FORGETTABLE_GRAPHS:
                del self._implicit[self._forgettable.popleft()]

    def snapshot(self) -> Snapshot:
        """What each run is doing now, and who holds and waits for each key.

        Any thread may call it, so a watchdog can see which kernel is blocking the loop.
        """
        return take_snapshot(self._scopes, self._resources.keys, self._loop_thread)

    def critical_section(self, *keys: str, detached: bool = False) -> AbstractAsyncContextManager[None]:
        """Hold the same keys that kernels do, all at once.

        `detached` is for a task that a kernel started and does not wait for.
        """
        return self._holding(checked_keys(keys), f"the critical section at {caller(1)}", detached)

    @asynccontextmanager
    async def _holding(self, keys: tuple[str, ...], owner: str, detached: bool) -> AsyncIterator[None]:
        table = self._admit().keys
        if detached:
            holding.detach()
        scope = live_scope()
        if scope and scope.run and scope.session is self:
            claim = scope.run.claim(keys, owner, running_kernel())
        else:
            claim = Claim(keys, owner, audience=self._resources.audience)
        table.request(claim)
        try:
            if claim.waiting:
                decided = asyncio.Event()
                claim.on_decided = lambda: decided.set() or True  # type: ignore[func-returns-value]
                await decided.wait()
            if claim.error is not None:
                raise claim.error
            # Only a kernel is taken to wait for the tasks that it starts.
            holding.hold(claim, this_task_only=scope is None)
            yield
        except asyncio.CancelledError:
            if scope and scope.run:
                await scope.run.settle()
            raise
        finally:
            claim.error = None
            table.release(claim)

    def _open_resources(self) -> Resources:
        if self._state in ("new", "closed"):
            state = "is closed" if self._state == "closed" else "was never entered"
            raise StateError(f"the session {state}; use it inside `async with ag.Session() as session:`")
        if _running_loop() is not self._loop:
            raise StateError(
                "the session belongs to another event loop; open a Session on each loop (they can share "
                "graphs), or hand the call to its loop with asyncio.run_coroutine_threadsafe"
            )
        return self._resources

    def _admit(self) -> Resources:
        """While closing, only the clean-up of a run may start more work."""
        resources = self._open_resources()
        if self._state == "closing" and live_scope() not in self._scopes:
            raise StateError("the session is closing; finish its runs before leaving `async with`")
        return resources

    async def _next_end(self) -> None:
        self._work_ended.clear()
        await self._work_ended.wait()

    async def _close(self) -> list[BaseException]:
        errors: list[BaseException] = []
        while self._scopes or self._loads or self._executors:
            # A nested run is stopped by the kernel that waits for it, or is part of a clean-up.
            for scope in self._scopes.newly_outermost():
                if scope.run and scope.run.info.part != "deinit":
                    scope.run.end_with(StateError("the session was closed while this run was under way"))
            if self._scopes or self._loads:
                await self._next_end()
                continue
            try:
                await next(reversed(self._executors)).unload()
            except Exception as error:
                errors.append(error)
        try:
            if self.device is not None:
                await self.device.aclose()
        except Exception as error:
            errors.append(error)
        await self._resources.threads.close()
        self._implicit.clear()
        self._forgettable.clear()
        self._state = "closed"
        return errors


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise StateError(
            "asyncgert needs a running asyncio event loop (stock or uvloop), and does not run under trio"
        ) from None


def _check_graph(graph: object) -> None:
    if not isinstance(graph, ExecuteGraph):
        raise GraphError(f"expected an ExecuteGraph, not {type(graph).__name__}; use g.build or ag.lower")


def _checked_limits(limits: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(limits, Mapping):
        raise ArgumentError(f"limits must be a dict such as {{'db': 4}}, not {limits!r}")
    return {key: _check_count(f"limits[{key!r}]", limits[key]) for key in checked_keys(limits)}


def _checked_subscribers(subscribers: Iterable[Subscriber]) -> list[Subscriber]:
    if not isinstance(subscribers, Iterable):
        raise ArgumentError(f"subscribers must be a list; write subscribers=[{subscribers!r}]")
    subscribers = list(subscribers)
    for each in subscribers:
        if isinstance(each, type) or not any(hasattr(each, event) for event in EVENTS):
            remedy = "; a Trace goes in `trace=`" if isinstance(each, Trace) else ""
            raise ArgumentError(f"a subscriber must be an instance of an ag.Subscriber, not {each!r}{remedy}")
    return subscribers


def _check_count(what: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ArgumentError(f"{what} must be a positive integer, not {value!r}")
    return value


def _report(errors: Iterable[BaseException], main: BaseException) -> None:
    for error in errors:
        add_note(main, f"closing the session also failed: {summary(error, with_notes=True)}")
        logger.error("Unloading a graph failed", exc_info=error)
