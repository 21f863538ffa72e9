"""A loaded graph."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from numbers import Real
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack

from asyncgert.errors import ArgumentError, DeadlockError, GraphError, StateError
from asyncgert.graph import ExecuteGraph, Node, Phase
from asyncgert.hooks import RunInfo
from asyncgert.ordering import holding
from asyncgert.ordering.waiting import wait_out
from asyncgert.runtime import binding
from asyncgert.runtime.device_work import DeviceWork
from asyncgert.runtime.scope import Scope, current_scope, live_scope, running_kernel
from asyncgert.runtime.streaming import Outputs, with_emitters
from asyncgert.runtime.tracing import recorder_of
from asyncgert.scheduler.control import Stage
from asyncgert.scheduler.failure import add_note, logger, summary
from asyncgert.scheduler.plan import Activation, Plan
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.threads import Job
from asyncgert.trace import Trace

if TYPE_CHECKING:
    from asyncgert.runtime.session import Session

_MOST_NODES_PLANNED_ON_LOOP = 200  # about a millisecond's worth
_NOTHING: Mapping[str, Any] = MappingProxyType({})

T = TypeVar("T")
Part = Literal["init", "main", "deinit"]


class RunOptions(TypedDict, total=False):
    trace: Trace | None  # gets this run, its nested runs and the device work that they enqueue
    label: str | None  # for subscribers and traces
    detached: bool  # the kernel that starts this run will not wait for it
    priority: float | None  # higher goes first at every key; by default the enclosing run's, or 0


class Executor:
    """Made by `Session.load`. Any number of its runs may overlap."""

    def __init__(self, session: Session, graph: ExecuteGraph, max_concurrency: int | None) -> None:
        self.graph = graph
        self._session = session
        self._max_workers = max_concurrency or math.inf
        self._takes_device = ("session", "device") in graph.load_sources
        self._scopes: dict[Scope, None] = {}
        self._accepts_runs = False
        self._init_work: DeviceWork | None = None
        self._streaming_plan: Plan | None = None
        self._unloading: asyncio.Task[None] | None = None
        self._loaded: tuple[Activation, Plan, Plan] | None = None  # Init's values; the main and DeInit plans

    async def run(
        self,
        feeds: Mapping[str, Any] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> dict[str, Any]:
        """Run the graph once and return its outputs.

        The first exception of a kernel cancels the others and is raised as it is. However the run ends, its
        kernels have stopped, its keys are free and its guarders have run by then; cancelling again does not
        shorten that.
        """
        init, plan = self._admit()
        feeds, out = _NOTHING if feeds is None else feeds, _NOTHING if out is None else out
        main = Activation(plan, binding.run_arguments(self.graph, feeds, out), init)
        await self._execute(self._admit_run("main", options), main.stages())
        results = dict(zip(self.graph.outputs, main.results(), strict=True))
        if out:
            binding.deliver(self.graph, results, out)
        return results

    @asynccontextmanager
    async def stream(
        self, feeds: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncIterator[AsyncIterator[tuple[str, Any]]]:
        """Start a run, and give an iterator of `(name, value)` for each output as soon as it is ready.

        The iterator ends with the run, and raises its error. Leaving the block before that cancels the run.
        """
        self._admit()
        arguments = binding.run_arguments(self.graph, _NOTHING if feeds is None else feeds, _NOTHING)
        if self._streaming_plan is None:
            self._streaming_plan = await self._planned(lambda: Plan(with_emitters(self.graph)))
        outputs = Outputs()
        main = Activation(self._streaming_plan, [*arguments, outputs.emit], self._admit()[0])
        scope = self._admit_run("main", options)
        assert scope.run is not None
        async with outputs.of(scope.run, self._execute(scope, main.stages())):
            yield outputs

    def _admit(self) -> tuple[Activation, Plan]:
        self._session._admit()
        if self._loaded is None or not (self._accepts_runs or self._is_inside_own_run()):
            raise StateError(f"graph {self.graph.name!r} is unloaded; load it again")
        return self._loaded[:2]

    async def _planned(self, plan: Callable[[], T]) -> T:
        if _is_small(self.graph):
            return plan()
        job = Job(plan)
        await self._session._open_resources().threads.run(job)
        return job.outcome()  # type: ignore[no-any-return]

    async def unload(self) -> None:
        """Refuse new runs, wait for those under way, then run DeInit and Init's guarders, once.

        Cancelling ends the wait for runs, but not a DeInit that has begun.
        """
        if self._loaded is None and not self._is_unloading():
            return
        self._session._open_resources()
        if self._is_inside_own_run():
            raise DeadlockError(
                f"unloading {self.graph.name!r} would wait for this very run; unload it from outside"
            )
        self._accepts_runs = False
        while self._scopes and not self._is_unloading():
            await self._session._next_end()
        if self._is_unloading():
            assert self._unloading is not None
            await wait_out(self._unloading)
        elif self._loaded is not None:
            self._unloading = task = holding.start_for_current_task(self._run_deinit(*self._loaded))
            try:
                await wait_out(task)
            except asyncio.CancelledError:
                if not task.cancelled() and (error := task.exception()) is not None:
                    logger.error("Unloading %r failed after a cancellation", self.graph.name, exc_info=error)
                raise
            task.result()

    def _is_unloading(self) -> bool:
        # A task that is cancelled before its first step is done, and has not run its `finally`.
        return self._unloading is not None and not self._unloading.done()

    async def _load(self, const_data: Mapping[str, Any]) -> None:
        session, graph = self._session, self.graph
        resources = session._open_resources()
        given = {"device": session.device, "variables": session.variables}
        arguments = binding.load_arguments(graph, const_data, given)
        planning = partial(_plan, graph, has_pool=resources.pool is not None)
        init_plan, main_plan, deinit_plan = await self._planned(planning)

        session._admit()
        init = Activation(init_plan, arguments)
        try:
            await self._run_part("init", [(init, Phase.BODY)])
        except BaseException as error:
            try:
                await self._run_part("deinit", [(init, Phase.EPILOGUE)])
            except Exception as further:
                add_note(
                    error, f"releasing what Init had made also failed: {summary(further, with_notes=True)}"
                )
            finally:
                self._end_init_work(failed=True)
            raise
        self._loaded = init, main_plan, deinit_plan
        self._accepts_runs = True
        session._executors[self] = None

    async def _run_deinit(self, init: Activation, _: Plan, plan: Plan) -> None:
        self._loaded = None
        try:
            await self._run_part("deinit", [(Activation(plan, (), init), Phase.BODY), (init, Phase.EPILOGUE)])
        finally:
            self._unloading = None
            self._end_init_work(failed=False)
            del self._session._executors[self]

    def _end_init_work(self, failed: bool) -> None:
        if self._init_work is not None:
            self._init_work.give_back(failed)

    async def _run_part(self, part: Part, stages: list[Stage]) -> None:
        if any(phase in activation.plan.phases for activation, phase in stages):
            await self._execute(self._admit_run(part, {}), stages)

    def _admit_run(self, part: Part, options: RunOptions) -> Scope:
        """From here on the run is under way, and an unload waits for it. `_execute` must follow."""
        if unknown := [name for name in options if name not in RunOptions.__optional_keys__]:
            raise ArgumentError(
                f"unknown options {unknown} for a run; its feeds go in one dict, "
                "and const_data and max_concurrency are options of `session.load`"
            )
        session, resources = self._session, self._session._open_resources()
        parent = None if options.get("detached") else live_scope()
        if (priority := options.get("priority")) is None:
            priority = parent.run.priority if parent and parent.run else 0
        elif not isinstance(priority, Real) or math.isnan(priority):
            raise ArgumentError(f"priority must be a number, not {priority!r}")
        label = None if options.get("label") is None else str(options["label"])
        info = RunInfo(
            next(session._run_numbers), self.graph.name, part, label, running_kernel() if parent else None
        )
        recorders = parent.recorders if parent else ()
        if (trace := options.get("trace")) is not None and (recorder := recorder_of(trace)) not in recorders:
            recorders += (recorder,)
        everyone = resources.audience.extended(recorders) if recorders else resources.audience
        context, audience = contextvars.copy_context(), everyone if everyone.subscribers else None
        run = Run(resources, info, context, audience, self._max_workers, priority)
        scope = Scope(session, self, parent, run, recorders, perf_counter(), bool(options.get("detached")))
        context.run(current_scope.set, scope)
        context.run(holding.detach if scope.is_detached else holding.delegate)
        self._scopes[scope] = None
        session._scopes.add(scope)
        return scope

    async def _execute(self, scope: Scope, stages: list[Stage]) -> None:
        session, run, recorders = self._session, scope.run, scope.recorders
        assert run is not None
        info, audience = run.info, run.audience
        work = None
        if session._shared_device is not None:
            work = DeviceWork(session._shared_device, run, scope.is_detached, self._takes_device)
            if info.part == "init":
                self._init_work = work
        if recorders:
            session._taps.open(info, recorders)
        if audience is not None:
            run.context.run(audience.tell, "model_start", info)
        try:
            await (run.execute(stages) if work is None else work.around(run.execute(stages)))
        except BaseException as error:
            if audience is not None:
                audience.tell("model_end", info, error)
            raise
        else:
            if audience is not None:
                audience.tell("model_end", info, None)
        finally:
            if recorders:
                session._taps.close(info)
            del self._scopes[scope]
            session._scopes.remove(scope)
            scope.run = scope.parent = None
            session._work_ended.set()

    def _is_inside_own_run(self) -> bool:
        scope = live_scope()
        return scope is not None and any(outer.executor is self for outer in scope.lineage())

    def __repr__(self) -> str:
        return f"<Executor of {self.graph.name!r}{'' if self._accepts_runs else ', unloaded'}>"


def _all_nodes(graph: ExecuteGraph) -> Iterator[Node]:
    return chain(graph.init.walk(), graph.main.walk(), graph.deinit.walk())


def _is_small(graph: ExecuteGraph) -> bool:
    return all(count < _MOST_NODES_PLANNED_ON_LOOP for count, _ in enumerate(_all_nodes(graph)))


def _plan(graph: ExecuteGraph, has_pool: bool) -> list[Plan]:
    for node in () if has_pool else _all_nodes(graph):
        fallback = node.policy and node.policy.fallback
        if node.runs_on == "pool" or (fallback and fallback.runs_on == "pool"):
            raise GraphError(f"{node} runs on a pool, but the session has none; pass Session(pool=...)")
    return [Plan(frame) for frame in (graph.init, graph.main, graph.deinit)]
