"""One run, with all that goes around the scheduler: its context, device work and subscribers."""

from __future__ import annotations

import asyncio
import contextvars
import math
from itertools import count
from numbers import Real
from time import perf_counter
from typing import Literal, TypedDict

from asyncgert.errors import ArgumentError
from asyncgert.graph import ExecuteGraph
from asyncgert.hooks import RunInfo
from asyncgert.runtime.device_work import DeviceWork
from asyncgert.runtime.state import Scope, SessionState, current_scope, live_scope, running_kernel
from asyncgert.runtime.tracing import recorder_of
from asyncgert.scheduler.plan import Stage
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.worker import Worker
from asyncgert.trace import Trace
from asyncgert.waiting import holding

Part = Literal["init", "main", "deinit"]


class RunOptions(TypedDict, total=False):
    trace: Trace | None  # gets this run, its nested runs and the device work that they enqueue
    label: str | None  # for subscribers and traces
    detached: bool  # the kernel that starts this run will not wait for it
    priority: float | None  # higher goes first at every key; by default the enclosing run's, or 0


class Runner:
    """Runs the parts of one loaded graph."""

    def __init__(self, state: SessionState, graph: ExecuteGraph, max_concurrency: int | None) -> None:
        self.state = state
        self.graph = graph
        self.runs = 0  # under way
        self._run_ended = asyncio.Event()
        self._max_workers = max_concurrency or math.inf
        self._takes_device = ("session", "device") in graph.load_inputs
        self._init_work: DeviceWork | None = None

    def begin(self, part: Part, options: RunOptions) -> Scope:
        """From here on the run is under way, and an unload waits for it. `execute` must follow."""
        if unknown := [name for name in options if name not in RunOptions.__optional_keys__]:
            raise ArgumentError(
                f"unknown options {unknown} for a run; its feeds go in one dict, "
                "and const_data and max_concurrency are options of `session.load`"
            )
        state, is_detached = self.state, bool(options.get("detached"))
        resources, parent = state.require_open(), None if is_detached else live_scope()
        if (priority := options.get("priority")) is None:
            priority = parent.run.priority if parent and parent.run else 0
        elif not isinstance(priority, Real) or math.isnan(priority):
            raise ArgumentError(f"priority must be a number, not {priority!r}")
        label = None if options.get("label") is None else str(options["label"])
        info = RunInfo(
            next(state.run_numbers), self.graph.name, part, label, running_kernel() if parent else None
        )
        recorders = parent.recorders if parent else ()
        if (trace := options.get("trace")) is not None and (recorder := recorder_of(trace)) not in recorders:
            recorders += (recorder,)
        everyone = resources.subscribers.extended(recorders) if recorders else resources.subscribers
        context, subscribers = contextvars.copy_context(), everyone if everyone.members else None
        run = Run(resources, info, context, subscribers, Worker, self._max_workers, priority, count(1))
        scope = Scope(state, self, parent, run, recorders, perf_counter(), is_detached)
        context.run(current_scope.set, scope)
        context.run(holding.detach if is_detached else holding.delegate)
        self.runs += 1
        state.run_started(scope)
        return scope

    async def execute(self, scope: Scope, stages: list[Stage]) -> None:
        state, run, recorders = self.state, scope.run, scope.recorders
        assert run is not None
        info, subscribers = run.info, run.subscribers
        work = None
        if state.device is not None:
            work = DeviceWork(state.device, run, scope.is_detached, self._takes_device)
            if info.part == "init":
                self._init_work = work
        if recorders:
            state.device_tracing.open(info, recorders)
        if subscribers is not None:
            run.context.run(subscribers.tell, "model_start", info)
        try:
            await (run.execute(stages) if work is None else work.around(run.execute(stages)))
        except BaseException as error:
            if subscribers is not None:
                subscribers.tell("model_end", info, error)
            raise
        else:
            if subscribers is not None:
                subscribers.tell("model_end", info, None)
        finally:
            if recorders:
                state.device_tracing.close(info)
            scope.run = scope.parent = None
            self.runs -= 1
            self._run_ended.set()
            state.run_ended(scope)

    async def next_end(self) -> None:
        """Wait until one of its runs ends."""
        if hasattr(asyncio.get_running_loop(), "asyncgert_chooser"):
            # Under the explorer, wake at the end of any run. Saved schedules have a choice for each wake-up.
            await self.state.next_end()
        else:
            self._run_ended.clear()
            await self._run_ended.wait()

    async def run_if_any(self, part: Part, stages: list[Stage]) -> None:
        """Run Init or DeInit, unless it has no nodes."""
        if any(phase in activation.plan.phases for activation, phase in stages):
            await self.execute(self.begin(part, {}), stages)

    def end_init_work(self, failed: bool) -> None:
        """Give back what Init made on the device."""
        if self._init_work is not None:
            self._init_work.give_back(failed)

    def is_inside_a_run(self) -> bool:
        """Whether the caller is inside one of its runs."""
        scope = live_scope()
        return scope is not None and any(outer.runner is self for outer in scope.lineage())
