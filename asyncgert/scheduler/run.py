"""The producer: one run's ready list, and the workers that it starts for it.

A run that fails or is cancelled does not jump out. It goes on through the graph, skipping everything but the
guarders of what was produced, so clean-up keeps the order, the keys and the code of a normal run.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import math
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Protocol

from asyncgert.graph import MISSING, Node, Phase
from asyncgert.hooks import Chooser, Execution, RunInfo
from asyncgert.ordering.waiting import wait_out
from asyncgert.scheduler.control import Container, Stage
from asyncgert.scheduler.failure import Failures
from asyncgert.scheduler.keys import Claim, KeyTable
from asyncgert.scheduler.parking import Parking
from asyncgert.scheduler.plan import Activation, Step
from asyncgert.scheduler.subscribers import Audience
from asyncgert.scheduler.threads import Threads
from asyncgert.scheduler.worker import Worker

Item = tuple[Step, Activation, int]  # the last is its cause: the execution whose end made it ready


@dataclass(frozen=True, slots=True)
class Resources:
    """What the runs of a session share."""

    keys: KeyTable
    threads: Threads
    pool: concurrent.futures.Executor | None
    audience: Audience


class QueuedWork(Protocol):
    """What a run's kernels have queued elsewhere, such as on a device."""

    async def settle(self) -> None:
        """Wait it out, for a run that is stopping."""

    async def isolate(self, making: Awaitable[None], is_recoverable: Callable[[Exception], bool]) -> None:
        """Await an attempt. If it fails and another will replace it, leave none of its work behind."""

    def worker_is_idle(self) -> None: ...


class Run:
    _failures: Failures  # once it is stopping

    def __init__(
        self,
        resources: Resources,
        info: RunInfo,
        context: Context,
        audience: Audience | None,
        max_workers: float,
        priority: float,
    ) -> None:
        self.resources = resources
        self.info = info
        self.context = context  # each kernel gets a copy
        self.audience = audience
        self.priority = priority
        self.numbers = itertools.count(1)  # of executions
        self.loop = asyncio.get_running_loop()
        self.chooser: Chooser | None = getattr(self.loop, "asyncgert_chooser", None)
        self.ready: list[Item] = []  # a stack, so consumers go before new roots
        self.parking = Parking()
        self.is_stopping = False
        self.is_yielding = False  # a worker has used up the time slice, and waits for the loop to turn
        self.workers: dict[Worker, None] = {}
        self.idle_workers = 0  # those that will look at the ready list without waiting for a kernel
        self._finished: asyncio.Future[None] = self.loop.create_future()
        self.queued: QueuedWork | None = None
        self.containers: dict[tuple[Step, Activation], Container] = {}
        self.stages_ended = 0  # of containers
        self._max_workers = max_workers
        self._stages: list[Stage] | None = None  # those not yet begun; None once the last has ended

    def aside(self) -> Run:
        """A run for clean-up that one of this run's steps waits for. Subscribers see no difference."""
        aside = Run(self.resources, self.info, self.context, self.audience, 1, self.priority)
        aside.numbers = self.numbers
        return aside

    async def execute(self, stages: list[Stage]) -> None:
        """Run each phase in turn. Nothing of the run is left when this returns or raises."""
        self._stages = stages
        self._next_stage(0)
        self.staff()
        self._finish_if_idle()
        try:
            await self._finished
        except asyncio.CancelledError as cancelled:
            await self._wind_down(cancelled)
        if self.is_stopping and (error := self._failures.take_first()) is not None:
            try:
                raise error
            finally:
                del error

    async def _wind_down(self, cancelled: asyncio.CancelledError) -> None:
        self.stop()
        self._finished = self.loop.create_future()  # the first was cancelled with its waiter
        self._finish_if_idle()
        try:
            await wait_out(self._finished, cancelled=cancelled)
        except asyncio.CancelledError as latest:
            self._failures.report_beside(latest, log=True)
            raise
        finally:
            del cancelled  # its traceback holds this frame

    def fail(self, node: Node | None, error: BaseException, position: tuple[int, ...] = ()) -> None:
        is_expected = self.is_stopping and isinstance(error, asyncio.CancelledError)
        self.stop()
        if not is_expected or (node is not None and node.is_guarder):
            self._failures.add(node, error, position)

    def end_with(self, error: Exception) -> None:
        """Fail the run from outside, unless it is ending anyway."""
        if not (self.is_stopping or self._finished.done()):
            self.fail(None, error)

    def stop(self) -> None:
        if self.is_stopping:
            return
        self.is_stopping = True
        self._failures = Failures(self.info.graph)
        self.ready += self.parking.call_off()
        for worker in self.workers:
            worker.interrupt()
        self.staff()

    def should_skip(self, step: Step, activation: Activation) -> bool:
        if step.node.is_guarder:
            return activation.values[step.node.inputs[0]] is MISSING
        return self.is_stopping

    async def settle(self) -> None:
        """If the run is stopping, wait out what its kernels have queued elsewhere."""
        if self.is_stopping and self.queued is not None:
            await self.queued.settle()

    def claim(self, names: tuple[str, ...], owner: Node | str, execution: Execution | None) -> Claim:
        return Claim(names, owner, execution, self.audience, self.priority, self.loop)

    # Workers

    def staff(self, is_waiting: bool = False) -> None:
        """Start a worker if there are ready steps that no other is about to take.

        A kernel that `is_waiting` for a future, and not just for its next turn, starts two. Then a wide
        fan-out is under way in a few turns of the loop, however long each takes on a busy server.
        """
        for _ in range(1 + is_waiting) if self.ready else ():
            # A container on the ready list may stand for any number of steps.
            wanted = (math.inf if self.containers else len(self.ready)) if is_waiting else 1
            if self.idle_workers < wanted and len(self.workers) < self._max_workers:
                Worker(self)

    def hire_for(self, item: Item) -> bool:
        """Start a worker that takes `item` first, if the run may have one more."""
        if has_room := len(self.workers) < self._max_workers:
            Worker(self, item)
        return has_room

    def abandon(self, error: BaseException) -> None:
        """A worker has lost its step, so the graph cannot be finished. End when the others have."""
        self._stages = None
        self.fail(None, error)

    def let_choose(self, chooser: Chooser) -> None:
        """Put the step that `chooser` picks on top. A root still does not pass a consumer."""
        ready = self.ready
        places = [
            place
            for place in reversed(range(len(ready)))
            if ready[-1][0].is_root or not ready[place][0].is_root
        ]
        if len(places) > 1:
            ready.append(ready.pop(places[chooser.pick_node(len(places))]))

    def retire(self, worker: Worker) -> None:
        del self.workers[worker]
        self._finish_if_idle()

    def _finish_if_idle(self) -> None:
        if self._stages is None and not self.workers and not self._finished.done():
            self._finished.set_result(None)

    # Phases

    def start_phase(self, activation: Activation, phase: Phase, cause: int) -> None:
        activation.remaining = activation.plan.leaves[phase]
        for step in activation.plan.roots[phase]:
            self.ready.append((step, activation, cause))
        if not activation.remaining:
            self.phase_ended(activation, cause)

    def phase_ended(self, activation: Activation, cause: int) -> None:
        container, activation.container = activation.container, None
        if container is None:
            self._next_stage(cause)
        else:
            container.stage_ended(activation, cause)

    def _next_stage(self, cause: int) -> None:
        if self._stages:
            self.start_phase(*self._stages.pop(0), cause)
        else:
            self._stages = None
