"""The session: the owner of keys, variables, threads and the device."""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, ParamSpec, Self, TypeVar, Unpack, overload

from asyncgert import source
from asyncgert.arguments import checked_count, is_amount, plain
from asyncgert.device import Device
from asyncgert.errors import ArgumentError, DeadlockError, GraphError, StateError
from asyncgert.graph import ExecuteGraph, checked_keys
from asyncgert.graph.costs import check_cost_names
from asyncgert.hooks import SectionOwner, Subscriber, describe_section
from asyncgert.kernels.variable import Variables
from asyncgert.listeners import events_of, logger
from asyncgert.runtime import binding
from asyncgert.runtime.calling import Caller, CallerOptions, Prepared
from asyncgert.runtime.device_work import SharedDevice
from asyncgert.runtime.executor import Executor, load
from asyncgert.runtime.runner import begin_shared
from asyncgert.runtime.snapshot import Snapshot, Stats, take_snapshot, take_stats
from asyncgert.runtime.state import SessionState, live_scope, running_kernel
from asyncgert.runtime.tracing import DeviceTracing, recorder_of
from asyncgert.scheduler.failure import add_note, summary
from asyncgert.scheduler.keys import KeyTable
from asyncgert.scheduler.limits import Limit, Limits
from asyncgert.scheduler.request import NamedRequest
from asyncgert.scheduler.run import Resources, Sharing
from asyncgert.scheduler.subscribers import Subscribers
from asyncgert.scheduler.threads import Threads
from asyncgert.trace import Trace
from asyncgert.waiting import holding
from asyncgert.waiting.outlast import start_hidden, wait_out

DEFAULT_THREADS = 32
_MOST_FORGETTABLE_GRAPHS = 128

P = ParamSpec("P")
T = TypeVar("T")


class Session:
    """An async context manager, tied to the loop that enters it.

    `limits` gives keys more than one holder, or a `Limit`. A name such as "tenant:*" is for each key with
    that prefix. `trace` gets every run and all device work.
    Leaving the session cancels its runs, whose callers get a StateError, and unloads its executors, the
    newest first.
    """

    def __init__(
        self,
        device: Device | None = None,
        limits: Mapping[str, int | Limit] | None = None,
        threads: int | None = None,
        pool: concurrent.futures.Executor | None = None,
        trace: Trace | None = None,
        subscribers: Iterable[Subscriber] = (),
    ) -> None:
        checked_limits, subscribers = Limits(limits or {}), _checked_subscribers(subscribers)
        if pool is not None and (isinstance(pool, type) or not hasattr(pool, "submit")):
            raise ArgumentError(f"pool must be an executor, such as ProcessPoolExecutor(), not {pool!r}")
        threads = DEFAULT_THREADS if threads is None else checked_count(threads, "threads", ArgumentError)
        self.device = device
        """The device that it was given, or None."""
        self.variables = Variables()
        """The arrays that `g.variable` binds, by name."""
        shared, device_tracing = None if device is None else SharedDevice(device), DeviceTracing(device)
        if trace is not None:
            subscribers = [*subscribers, recorder_of(trace)]
            device_tracing.observe_all(recorder_of(trace))
        keys = KeyTable(checked_limits, shared.on_key_wait if shared else None)
        sharing = Sharing(lambda part, name, members: begin_shared(self._state, part, name, members))
        resources = Resources(keys, Threads(threads), pool, Subscribers(subscribers), sharing)
        self._state = SessionState(self, resources, shared, device_tracing)
        self._implicit: dict[ExecuteGraph, Executor] = {}  # those that `run` has loaded
        self._forgettable: deque[ExecuteGraph] = deque()
        self._prepared: dict[Hashable, Prepared] = {}  # for `call`
        self._caller = self.options()

    async def __aenter__(self) -> Self:
        self._state.bind()
        if self.device is not None:
            await self.device.__aenter__()
        self._state.status = "open"
        return self

    async def __aexit__(self, exc_type: object, error: BaseException | None, traceback: object) -> None:
        self._state.require_open()
        if live_scope() in self._state.scopes:
            raise StateError("a kernel cannot close its own session, which would wait for that kernel")
        self._state.status = "closing"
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
        self._state.admit()
        self._state.refuse_if_draining()
        _check_graph(graph)
        if max_concurrency is not None:
            checked_count(max_concurrency, "max_concurrency", ArgumentError)
        given = {"device": self.device, "variables": self.variables}
        arguments = binding.load_arguments(graph, {} if const_data is None else const_data, given)
        self._state.loads += 1
        try:
            return await load(self._state, graph, arguments, max_concurrency)
        finally:
            self._state.load_ended()

    async def run(
        self, graph: ExecuteGraph, feeds: Mapping[str, Any] | None = None, **options: Any
    ) -> dict[str, Any]:
        """`Executor.run`, on an executor that is loaded on first use."""
        self._state.admit()
        _check_graph(graph)
        if graph in self._implicit:
            executor = self._implicit[graph]
        elif options.get("detached"):  # in a task, so that the caller itself stays attached
            executor = await start_hidden(self._load_once(graph, detached=True))
        else:
            executor = await self._load_once(graph, detached=False)
        return await executor.run(feeds, **options)

    @overload
    async def call(self, kernel: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def call(self, kernel: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def call(self, kernel: str, /, *args: Any, **kwargs: Any) -> Any: ...
    async def call(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call one kernel with the options of its `@ag.kernel`, and no graph. It is a run like any other."""
        return await self._caller.call(kernel, *args, **kwargs)

    def options(self, **options: Unpack[CallerOptions]) -> Caller:
        """For `session.options(...).call(...)`. It takes the options of `g.call`, and those of a run."""
        return Caller(self._state, self._prepared, options)

    async def drain(self, timeout: float | None = None) -> None:
        """Refuse new runs for good, and wait for those under way. They may still start nested ones.

        At the timeout they are cancelled, and their callers get a StateError.
        """
        self._state.require_open()
        if not (timeout in (None, math.inf) or is_amount(timeout)):
            raise ArgumentError(f"timeout must be zero or more seconds, or None, not {timeout!r}")
        if live_scope() in self._state.scopes:
            raise DeadlockError("draining the session would wait for this very run; drain it from outside")
        await self._state.drain(None if timeout == math.inf else plain(timeout))

    def stats(self) -> Stats:
        """Running totals for each entry of `limits`. It is cheap under any load, from any thread."""
        return take_stats(self._state)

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
            del self._state.unloads[executor]
            self._forgettable.append(graph)
            if len(self._forgettable) > _MOST_FORGETTABLE_GRAPHS:
                del self._implicit[self._forgettable.popleft()]

    def snapshot(self) -> Snapshot:
        """What each run is doing now, and who holds and waits for each key.

        Any thread may call it, so a watchdog can see which kernel is blocking the loop.
        """
        return take_snapshot(self._state)

    def critical_section(
        self, *keys: str, detached: bool = False, cost: Mapping[str, float] | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Hold the same keys that kernels do, all at once.

        `detached` is for a task that a kernel started and does not wait for. `cost` is as for `g.call`.
        """
        owner = SectionOwner(describe_section(where := source.users_line()))
        owner.location = where
        keys = checked_keys(keys)
        if cost is not None:
            check_cost_names(cost, keys)
        return self._holding(keys, owner, detached, cost)

    @asynccontextmanager
    async def _holding(
        self, keys: tuple[str, ...], owner: str, detached: bool, cost: Mapping[str, float] | None = None
    ) -> AsyncIterator[None]:
        table = self._state.admit().keys
        if detached:
            holding.detach()
        scope = live_scope()
        if scope and scope.run and scope.state is self._state:
            request = scope.run.new_request(keys, owner, running_kernel())
        else:
            request = NamedRequest(keys, owner, subscribers=self._state.resources.subscribers)
        if cost:
            request.set_costs(cost.items())
        table.ask(request)
        try:
            await request.decision()
            # Only a kernel is taken to wait for the tasks that it starts.
            holding.enter(request, this_task_only=scope is None)
            yield
        except asyncio.CancelledError:
            if scope and scope.run:
                await scope.run.wait_out_queued()
            raise
        finally:
            table.release(request)

    async def _close(self) -> list[BaseException]:
        errors = await self._state.wind_down()
        try:
            if self.device is not None:
                await self.device.aclose()
        except Exception as error:
            errors.append(error)
        await self._state.resources.threads.close()
        self._state.resources.keys.close()
        self._prepared.clear()
        self._implicit.clear()
        self._forgettable.clear()
        self._state.status = "closed"
        return errors


def _check_graph(graph: object) -> None:
    if not isinstance(graph, ExecuteGraph):
        raise GraphError(f"expected an ExecuteGraph, not {type(graph).__name__}; use g.build or ag.lower")


def _checked_subscribers(subscribers: Iterable[Subscriber]) -> list[Subscriber]:
    if not isinstance(subscribers, Iterable):
        raise ArgumentError(f"subscribers must be a list; write subscribers=[{subscribers!r}]")
    subscribers = list(subscribers)
    for each in subscribers:
        if isinstance(each, type) or not any(hasattr(each, event) for event in events_of(Subscriber)):
            remedy = "; a Trace goes in `trace=`" if isinstance(each, Trace) else ""
            raise ArgumentError(f"a subscriber must be an instance of an ag.Subscriber, not {each!r}{remedy}")
    return subscribers


def _report(errors: Iterable[BaseException], main: BaseException) -> None:
    for error in errors:
        add_note(main, f"closing the session also failed: {summary(error, with_notes=True)}")
        logger.error("Unloading a graph failed", exc_info=error)
