"""The producer: one run's ready list, the steps that it has parked, and its workers.

A run that fails or is cancelled does not jump out. It goes on through the graph, skipping everything but the
guarders of what was produced, so clean-up keeps the order, the keys and the code of a normal run.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import heapq
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import Context
from dataclasses import dataclass
from functools import partial

from asyncgert.graph import MISSING, Node, Phase
from asyncgert.hooks import Chooser, Execution, RunInfo
from asyncgert.ordering.waiting import wait_out
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.control import Container, Stage
from asyncgert.scheduler.failure import Failures
from asyncgert.scheduler.keys import Claim, KeyTable
from asyncgert.scheduler.plan import Activation, Step
from asyncgert.scheduler.subscribers import Audience
from asyncgert.scheduler.threads import Job, Threads
from asyncgert.scheduler.worker import Worker

Item = tuple[Step, Activation, int]  # the last is its cause: the execution whose end made it ready


@dataclass(frozen=True, slots=True)
class Resources:
    """What the runs of a session share."""

    keys: KeyTable
    threads: Threads
    pool: concurrent.futures.Executor | None
    audience: Audience


class Run:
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
        self.parked: dict[Item, Attempt] = {}  # steps that wait for keys, a thread or their next attempt
        self.is_stopping = False
        self.is_yielding = False  # a worker has used up the time slice, and waits for the loop to turn
        self.workers: dict[Worker, None] = {}
        self.idle_workers = 0  # those that will look at the ready list without waiting for a kernel
        self._finished: asyncio.Future[None] = self.loop.create_future()
        self.settle: Callable[[], Awaitable[None]] | None = None  # waits out what kernels queued elsewhere
        # Wraps an attempt that may be replaced, and is told which errors lead to that.
        self.isolate: Callable[[Awaitable[None], Callable[[Exception], bool]], Awaitable[None]] | None = None
        self.on_idle: Callable[[], object] | None = None  # called when `idle_workers` rises
        self._max_workers = max_workers
        self._failures = Failures(info.graph)
        self._stages: Iterator[Stage] | None = None
        self._containers: dict[tuple[Step, Activation], Container] = {}
        self._turned_away: dict[str, deque[Item]] = {}
        self._phases_ended = 0
        self._hops = 0
        self._awaiting_thread: list[tuple[int, int, Item]] = []

    def aside(self) -> Run:
        """A run for clean-up that one of this run's steps waits for. Subscribers see no difference."""
        aside = Run(self.resources, self.info, self.context, self.audience, 1, self.priority)
        aside.numbers = self.numbers
        return aside

    async def execute(self, stages: Iterable[Stage]) -> None:
        """Run each phase in turn. Nothing of the run is left when this returns or raises."""
        self._stages = iter(stages)
        self._next_stage(0)
        self.staff()
        self._finish_if_idle()
        try:
            await self._finished
        except asyncio.CancelledError as cancelled:
            await self._wind_down(cancelled)
        if (error := self._failures.take_first()) is not None:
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
        if not is_expected or (node is not None and node.is_guarder):
            self._failures.add(node, error, position)
        self.stop()

    def end_with(self, error: Exception) -> None:
        """Fail the run from outside, unless it is ending anyway."""
        if not (self.is_stopping or self._finished.done()):
            self.fail(None, error)

    def stop(self) -> None:
        if self.is_stopping:
            return
        self.is_stopping = True
        for item, attempt in list(self.parked.items()):
            if (claim := attempt.claim) and claim.waiting and not claim.is_cleanup:
                self.resources.keys.release(claim)
                self.ready.append(item)
            elif attempt.timer and not attempt.call.node.is_guarder:
                attempt.timer.cancel()
                self.ready.append(item)
        self.ready += [item for _, _, item in self._awaiting_thread]
        self._awaiting_thread.clear()
        for worker in self.workers:
            worker.interrupt()
        self.staff()

    def should_skip(self, step: Step, activation: Activation) -> bool:
        if step.node.is_guarder:
            return activation.values[step.node.inputs[0]] is MISSING
        return self.is_stopping

    # Workers

    def staff(self, is_waiting: bool = False) -> None:
        """Start a worker if there are ready steps that no other is about to take.

        A kernel that `is_waiting` for a future, and not just for its next turn, starts two. Then a wide
        fan-out is under way in a few turns of the loop, however long each takes on a busy server.
        """
        for _ in range(1 + is_waiting) if self.ready else ():
            # A container on the ready list may stand for any number of steps.
            wanted = (math.inf if self._containers else len(self.ready)) if is_waiting else 1
            if self.idle_workers < wanted and len(self.workers) < self._max_workers:
                Worker(self)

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

    # Frames and containers

    def phase_ended(self, activation: Activation, cause: int) -> None:
        container, activation.container = activation.container, None
        if container is None:
            self._next_stage(cause)
            return
        container.ended.append(activation)
        container.cause = cause
        if not container.is_ready:
            # Now and then it goes last, or a loop that never suspends would starve the run's other nodes.
            self._phases_ended += 1
            self._queue(container, len(self.ready) if self._phases_ended % 1024 else 0)

    def _queue(self, container: Container, position: int) -> None:
        container.is_ready = True
        self.ready.insert(position, (container.step, container.outer, container.cause))

    def _next_stage(self, cause: int) -> None:
        for activation, phase in self._stages or ():
            if activation.plan.sizes[phase]:
                self._start_phase(activation, phase, cause)
                return
        self._stages = None

    def _start_phase(self, activation: Activation, phase: Phase, cause: int) -> None:
        activation.remaining = activation.plan.sizes[phase]
        for step in activation.plan.roots[phase]:
            self.ready.append((step, activation, cause))
        if not activation.remaining:
            self.phase_ended(activation, cause)

    def advance_container(self, item: Item) -> int | None:
        """Start the container's next stage. If it has none, return the cause of its end."""
        step, outer, cause = item
        container = self._containers.get((step, outer))
        if container is None:
            if self.should_skip(step, outer):
                return cause
            container = self._containers[step, outer] = Container(
                step, outer, cause, lambda: self.is_stopping
            )
        container.is_ready = container.has_more = False
        try:
            stage = next(container.stages)
        except BaseException as error:  # the end of its stages, or from a predicate, an index or the items
            if not isinstance(error, StopIteration):
                self.fail(step.node, error, outer.position)
            return self._containers.pop((step, outer)).cause
        container.ended.clear()
        if container.has_more:
            self._queue(container, len(self.ready))
        if stage is not None:
            stage[0].container = container
            self._start_phase(*stage, container.cause)
        return None

    # Keys

    def claim(self, names: tuple[str, ...], owner: Node | str, execution: Execution | None) -> Claim:
        return Claim(names, owner, execution, self.audience, self.priority, self.loop)

    def take_keys(self, item: Item, attempt: Attempt, claim: Claim) -> bool:
        """False if the step has to be parked until its claim is decided."""
        table = self.resources.keys
        if not (claim.active or claim.error or self.should_skip(item[0], item[1])):
            table.request(claim)
        if (name := attempt.turned_away_at) is not None and (not claim.waiting or table.keys[name].has_room):
            attempt.turned_away_at = None
            self._turned_away[name].popleft()
            if self._turned_away[name]:
                self.ready.append(self._turned_away[name][0])
            else:
                del self._turned_away[name]
        if claim.waiting:
            claim.on_decided = partial(self._keys_decided, item)
        return not claim.waiting

    def _keys_decided(self, item: Item) -> bool:
        if len(self.workers) < self._max_workers:
            Worker(self, item)
            return True
        # A step must not sit on keys while it waits for a worker, whose kernel may be about to need them.
        # It asks again later. Steps that share a key do so one by one, or each release would cost them all.
        attempt, lines = self.parked[item], self._turned_away
        if attempt.turned_away_at is None and attempt.claim and attempt.claim.keys:
            busiest = max(attempt.claim.keys, key=lambda key: (key.name in lines, len(key.waiters))).name
            attempt.turned_away_at = busiest
            lines.setdefault(busiest, deque()).append(item)
            if len(lines[busiest]) > 1:
                return False
        self.ready.append(item)
        return False

    def retry_after(self, seconds: float, item: Item) -> None:
        def wake() -> None:
            attempt.timer = None
            self.ready.append(item)
            self.staff()

        attempt = self.parked[item]
        attempt.timer = self.loop.call_later(seconds, wake)

    # Threads

    def has_thread_for(self, item: Item, attempt: Attempt) -> bool:
        """False if the step is parked: it would only queue in the pool, where consumers could not pass it."""
        step, node = item[0], attempt.call.node
        if self._hops < self.resources.threads.size or node.has_keys or node.is_guarder:
            return True
        rank = step.index if step.is_root else -step.index
        heapq.heappush(self._awaiting_thread, (rank, attempt.execution.number, item))
        return False

    async def hop(self, job: Job, is_cleanup: bool) -> None:
        self._hops += 1
        try:
            await self.resources.threads.run(job, may_drop=not is_cleanup)
        finally:
            self._hops -= 1
            if self._awaiting_thread:
                self.ready.append(heapq.heappop(self._awaiting_thread)[-1])
