"""One run, with all that goes around the scheduler: its context, device work and subscribers."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import TypedDict

from asyncgert.arguments import plain
from asyncgert.errors import ArgumentError
from asyncgert.hooks import Part, RunInfo
from asyncgert.runtime.device_work import DeviceWork
from asyncgert.runtime.state import Scope, SessionState, current_scope, live_scope, running_kernel
from asyncgert.runtime.tracing import recorder_of
from asyncgert.scheduler.plan import Stage
from asyncgert.scheduler.request import essential
from asyncgert.scheduler.run import Execute, Run
from asyncgert.scheduler.worker import Worker
from asyncgert.trace import Trace
from asyncgert.trace.recorder import Recorder
from asyncgert.waiting import holding


class RunOptions(TypedDict, total=False):
    trace: Trace | None  # gets this run, its nested runs and the device work that they enqueue
    label: str | None  # for subscribers and traces
    detached: bool  # the kernel that starts this run will not wait for it
    priority: float | None  # higher goes first at every key; by default the enclosing run's, or 0


def check_options(options: RunOptions) -> None:
    if unknown := [name for name in options if name not in RunOptions.__optional_keys__]:
        raise ArgumentError(
            f"unknown options {unknown} for a run; its feeds go in one dict, "
            "and const_data and max_concurrency are options of `session.load`"
        )
    priority = options.get("priority")
    if priority is not None and (not isinstance(priority, int | float | Real) or math.isnan(priority)):
        raise ArgumentError(f"priority must be a number, not {priority!r}")


class Runner:
    """Runs the parts of one loaded graph, or one kernel on its own."""

    def __init__(
        self, state: SessionState, name: str, max_concurrency: int | None = None, takes_device: bool = False
    ) -> None:
        self.state = state
        self.name = name
        self.runs = 0  # under way
        self._run_ended = asyncio.Event()
        self._max_workers = max_concurrency or math.inf
        self._takes_device = takes_device
        self._init_work: DeviceWork | None = None

    def begin(self, part: Part, options: RunOptions, members: Sequence[Scope] = ()) -> Scope:
        """From here on the run is under way, and an unload waits for it. `execute` must follow.

        `members` are the runs that share it, if it is a batch or a cached call.
        """
        state, resources = self.state, self.state.resources
        parent, priority, label, trace, is_detached = live_scope(), None, None, None, False
        if options:
            check_options(options)
            priority, trace, is_detached = (
                plain(options.get("priority")),
                options.get("trace"),
                bool(options.get("detached")),
            )
            label = None if options.get("label") is None else str(options["label"])
        if members:
            parent = members[0]  # which outlasts it, and stops it when the session closes
        elif is_detached:
            parent = None
        if state.is_draining and part == "main":
            state.refuse_if_draining(is_detached)
        if priority is None:
            priority = 0 if parent is None or parent.run is None else parent.run.priority
        info = RunInfo(next(state.run_numbers), self.name, part, label)
        recorders: tuple[Recorder, ...] = ()
        if members:
            info.members = len(members) if part == "batch" else 0
            recorders = tuple({recorder: None for member in members for recorder in member.recorders})
        elif parent is not None:
            info.parent, recorders = running_kernel(), parent.recorders
        if trace is not None and (recorder := recorder_of(trace)) not in recorders:
            recorders += (recorder,)
        everyone = resources.subscribers.extended(recorders) if recorders else resources.subscribers
        context, subscribers = contextvars.copy_context(), everyone if everyone.members else None
        run = Run(resources, state.loop, info, context, subscribers, Worker, self._max_workers, priority)
        scope = Scope(state, self, parent, run, recorders)
        scope.is_detached, scope.is_shared = is_detached, bool(members)
        context.run(_enter, scope, part)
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
            self.state.require_open()
            await self.execute(self.begin(part, {}), stages)

    def end_init_work(self, failed: bool) -> None:
        """Give back what Init made on the device."""
        if self._init_work is not None:
            self._init_work.give_back(failed)

    def is_inside_a_run(self) -> bool:
        """Whether the caller is inside one of its runs."""
        scope = live_scope()
        return scope is not None and any(outer.runner is self for outer in scope.lineage())


def _enter(scope: Scope, part: Part) -> None:
    """Set up the context that the run's kernels will copy."""
    current_scope.set(scope)
    if scope.is_detached:
        holding.detach()
        essential.set(None)
    else:
        holding.delegate()
    if part == "init" or part == "deinit":
        essential.set(scope.run)


def begin_shared(state: SessionState, part: Part, name: str, members: Sequence[Run]) -> tuple[Run, Execute]:
    """Begin the run of a batch or a cached call. Every member's traces get it."""
    runner, scopes = Runner(state, name), [member.context[current_scope] for member in members]
    options: RunOptions = {"priority": max(member.priority for member in members)}
    scope = runner.begin(part, options, list(filter(None, scopes)))
    assert scope.run is not None
    return scope.run, partial(runner.execute, scope)
