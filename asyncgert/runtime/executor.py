"""A loaded graph."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

from asyncgert.errors import DeadlockError, GraphError, StateError
from asyncgert.graph import ExecuteGraph, Node, Phase
from asyncgert.hooks import RunInfo
from asyncgert.ordering import holding
from asyncgert.ordering.waiting import wait_out
from asyncgert.runtime import binding
from asyncgert.runtime.device_work import DeviceWork
from asyncgert.runtime.scope import Scope, current_scope, live_scope
from asyncgert.scheduler.failure import add_note, summary
from asyncgert.scheduler.plan import Activation, Plan
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.threads import Job

if TYPE_CHECKING:
    from asyncgert.runtime.session import Session

_MOST_NODES_PLANNED_ON_LOOP = 200  # about a millisecond's worth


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
        self._unloading: asyncio.Task[None] | None = None
        self._loaded: tuple[Activation, Plan, Plan] | None = None  # Init's values; the main and DeInit plans

    async def run(
        self,
        feeds: Mapping[str, Any] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        label: str | None = None,
        detached: bool = False,
    ) -> dict[str, Any]:
        """Run the graph once and return its outputs.

        The first exception of a kernel cancels the others and is raised as it is. However the run ends, its
        kernels have stopped, its keys are free and its guarders have run by then; cancelling again does not
        shorten that. `detached` says that the kernel that starts this run will not wait for it.
        """
        self._session._admit()
        if self._loaded is None or not (self._accepts_runs or self._is_inside_own_run()):
            raise StateError(f"graph {self.graph.name!r} is unloaded; load it again")
        init, plan, _ = self._loaded
        out = {} if out is None else out
        main = Activation(plan, binding.run_arguments(self.graph, {} if feeds is None else feeds, out), init)
        await self._execute("main", [(main, phase) for phase in Phase], label, detached)
        results = dict(zip(self.graph.outputs, main.results(), strict=True))
        if out:
            binding.deliver(self.graph, results, out)
        return results

    async def unload(self) -> None:
        """Refuse new runs, wait for those under way, then run DeInit and Init's guarders, once.

        Cancelling ends the wait for runs, but not a DeInit that has begun.
        """
        if self._loaded is None and self._unloading is None:
            return
        self._session._open_resources()
        if self._is_inside_own_run():
            raise DeadlockError(
                f"unloading {self.graph.name!r} would wait for this very run; unload it from outside"
            )
        self._accepts_runs = False
        while self._scopes and self._unloading is None:
            await asyncio.wait([scope.ended for scope in self._scopes])
        if self._unloading is not None:
            await wait_out(self._unloading)
        elif self._loaded is not None:
            context = contextvars.copy_context()
            context.run(holding.delegate)
            self._unloading = task = asyncio.create_task(self._run_deinit(*self._loaded), context=context)
            await wait_out(task)
            task.result()

    async def _load(self, const_data: Mapping[str, Any]) -> None:
        session, graph = self._session, self.graph
        resources = session._open_resources()
        given = {"device": session.device, "variables": session.variables}
        arguments = binding.load_arguments(graph, const_data, given)
        job = Job(partial(_plan, graph, has_pool=resources.pool is not None))
        if _is_small(graph):
            job()
        else:
            await resources.threads.run(job)
        init_plan, main_plan, deinit_plan = job.outcome()

        session._admit()
        init = Activation(init_plan, arguments)
        try:
            await self._execute("init", [(init, Phase.BODY)])
        except BaseException as error:
            try:
                await self._execute("deinit", [(init, Phase.EPILOGUE)])
            except Exception as further:
                add_note(error, f"releasing what Init had made also failed: {summary(further)}")
            finally:
                self._end_init_work(failed=True)
            raise
        self._loaded = init, main_plan, deinit_plan
        self._accepts_runs = True
        session._executors[self] = None

    async def _run_deinit(self, init: Activation, _: Plan, plan: Plan) -> None:
        self._loaded = None
        try:
            await self._execute("deinit", [(Activation(plan, (), init), Phase.BODY), (init, Phase.EPILOGUE)])
        finally:
            self._unloading = None
            self._end_init_work(failed=False)
            del self._session._executors[self]

    def _end_init_work(self, failed: bool) -> None:
        if self._init_work is not None:
            self._init_work.give_back(failed)

    async def _execute(
        self,
        part: Literal["init", "main", "deinit"],
        stages: list[tuple[Activation, Phase]],
        label: str | None = None,
        detached: bool = False,
    ) -> None:
        if part != "main" and not any(activation.plan.sizes[phase] for activation, phase in stages):
            return
        session = self._session
        info = RunInfo(next(session._run_numbers), self.graph.name, part, label)
        context = contextvars.copy_context()
        run = Run(session._open_resources(), info, context, self._max_workers)
        scope = Scope(session, self, None if detached else live_scope(), run, run.loop.create_future())
        context.run(current_scope.set, scope)
        context.run(holding.detach if detached else holding.delegate)
        work = None
        if session._shared_device is not None:
            work = DeviceWork(session._shared_device, run, detached, self._takes_device)
            if part == "init":
                self._init_work = work
        self._scopes[scope] = session._scopes[scope] = None
        if run.audience is not None:
            context.run(run.tell, "model_start")
        try:
            await (run.execute(stages) if work is None else work.around(run.execute(stages)))
        except BaseException as error:
            run.tell("model_end", error)
            raise
        else:
            run.tell("model_end", None)
        finally:
            del self._scopes[scope], session._scopes[scope]
            scope.run = scope.parent = None
            scope.ended.set_result(None)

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
        if node.runs_on == "pool":
            raise GraphError(f"{node} runs on a pool, but the session has none; pass Session(pool=...)")
    return [Plan(frame) for frame in (graph.init, graph.main, graph.deinit)]
