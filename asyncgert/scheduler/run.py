"""The producer: one run's ready list, the steps that it has parked, and its workers.

A run that fails or is cancelled does not jump out. It goes on through the graph, skipping everything but the
guarders of what was produced, so clean-up keeps the order, the keys and the code of a normal run.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import heapq
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncgert.graph import MISSING, Node, Phase
from asyncgert.hooks import RunInfo
from asyncgert.ordering.waiting import wait_out
from asyncgert.scheduler import control
from asyncgert.scheduler.failure import Failures
from asyncgert.scheduler.keys import Claim, KeyTable
from asyncgert.scheduler.plan import Activation, Step
from asyncgert.scheduler.subscribers import Audience
from asyncgert.scheduler.threads import Threads
from asyncgert.scheduler.worker import Worker

Item = tuple[Step, Activation]


@dataclass(frozen=True, slots=True)
class Resources:
    """What the runs of a session share."""

    keys: KeyTable
    threads: Threads
    pool: concurrent.futures.Executor | None
    audience: Audience


class Run:
    def __init__(self, resources: Resources, info: RunInfo, context: Context, max_workers: float) -> None:
        self.resources = resources
        self.info = info
        self.context = context  # each kernel gets a copy
        self.audience = resources.audience if resources.audience.subscribers else None
        self.loop = asyncio.get_running_loop()
        self.ready: list[Item] = []  # a stack, so consumers go before new roots
        self.is_stopping = False
        self.workers: dict[Worker, None] = {}
        self.idle_workers = 0  # those that will look at the ready list without waiting for a kernel
        self.finished: asyncio.Future[None] = self.loop.create_future()
        self.settle: Callable[[], Awaitable[None]] | None = None  # waits out what kernels queued elsewhere
        self._max_workers = max_workers
        self._failures = Failures(info.graph)
        self._stages: control.Stages | None = None
        self._containers: dict[Item, control.Stages] = {}
        self._claims: dict[Item, Claim] = {}
        self._turned_away: dict[tuple[str, ...], deque[Item]] = {}
        self._phases_ended = 0
        self._hops = 0
        self._awaiting_thread: list[tuple[int, int, Item]] = []

    async def execute(self, stages: Iterable[tuple[Activation, Phase]]) -> None:
        """Run each phase in turn. Nothing of the run is left when this returns or raises."""
        self._stages = iter(stages)
        self.phase_ended(None)
        self.staff()
        self._finish_if_idle()
        try:
            await wait_out(self.finished, self.stop)
        except asyncio.CancelledError as cancelled:
            self._failures.report_beside(cancelled, log=True)
            raise
        if (error := self._failures.take_first()) is not None:
            try:
                raise error
            finally:
                del error

    def fail(self, node: Node | None, error: BaseException) -> None:
        is_expected = self.is_stopping and isinstance(error, asyncio.CancelledError)
        if not is_expected or (node is not None and node.is_guarder):
            self._failures.add(node, error)
        self.stop()

    def end_with(self, error: Exception) -> None:
        """Fail the run from outside, unless it is ending anyway."""
        if not (self.is_stopping or self.finished.done()):
            self.fail(None, error)

    def stop(self) -> None:
        if self.is_stopping:
            return
        self.is_stopping = True
        for item, claim in list(self._claims.items()):
            if claim.waiting and not claim.is_cleanup:
                self.resources.keys.release(claim)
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

    def staff(self) -> None:
        """Start a worker if there are ready steps that no other is about to take."""
        if self.ready and not self.idle_workers and len(self.workers) < self._max_workers:
            Worker(self)

    def retire(self, worker: Worker) -> None:
        del self.workers[worker]
        self._finish_if_idle()

    def _finish_if_idle(self) -> None:
        if self._stages is None and not self.workers:
            self.finished.set_result(None)

    # Frames and containers

    def phase_ended(self, container: Item | None) -> None:
        if container is not None:
            # Now and then it goes last, or a loop that never suspends would starve the run's other nodes.
            self._phases_ended += 1
            self.ready.insert(len(self.ready) if self._phases_ended % 1024 else 0, container)
            return
        for activation, phase in self._stages or ():
            if activation.plan.sizes[phase]:
                self._start_phase(activation, phase, None)
                return
        self._stages = None

    def _start_phase(self, activation: Activation, phase: Phase, container: Item | None) -> None:
        activation.remaining = activation.plan.sizes[phase]
        activation.resume = container
        self.ready += [(step, activation) for step in activation.plan.roots[phase]]
        if not activation.remaining:
            self.phase_ended(container)

    def advance_container(self, item: Item) -> bool:
        """Start the container's next subgraph. True if it has no more."""
        stages = self._containers.pop(item, None)
        if stages is None:
            if self.should_skip(*item):
                return True
            stages = control.start(*item, lambda: self.is_stopping)
        try:
            stage = next(stages, None)
        except Exception as error:  # from a predicate or an index
            self.fail(item[0].node, error)
            return True
        if stage is not None:
            self._containers[item] = stages
            self._start_phase(*stage, item)
        return stage is None

    # Keys

    def take_keys(self, item: Item) -> Claim | None:
        """The step's claim once it is decided. None if the step is parked until then."""
        node = item[0].node
        claim = self._claims.pop(item, None) or Claim(node.keys, node, is_cleanup=node.is_guarder)
        if not (claim.active or claim.error or self.should_skip(*item)):
            self.resources.keys.request(claim)
        if claim.waiting:
            self._claims[item] = claim
            claim.on_decided = partial(self._keys_decided, item)
            return None
        if (line := self._turned_away.get(node.keys)) and line[0] == item:
            line.popleft()
            if line:
                self.ready.append(line[0])
        return claim

    def _keys_decided(self, item: Item) -> bool:
        if len(self.workers) < self._max_workers:
            Worker(self, item)
            return True
        # A step must not sit on keys while it waits for a worker, whose kernel may be about to need them.
        # It asks again later. Steps with the same keys do so one by one, or each release would cost them all.
        line = self._turned_away.setdefault(item[0].node.keys, deque())
        if not line or line[0] != item:
            line.append(item)
        if line[0] == item:
            self.ready.append(item)
        return False

    # Threads

    def start_hop(self, item: Item) -> bool:
        """False if the step is parked: it would only queue in the pool, where consumers could not pass it."""
        step, activation = item
        if self._hops >= self.resources.threads.size and not (step.node.keys or step.node.is_guarder):
            rank = step.index if step.is_root else -step.index
            heapq.heappush(self._awaiting_thread, (rank, id(activation), item))
            return False
        self._hops += 1
        return True

    def end_hop(self) -> None:
        self._hops -= 1
        if self._awaiting_thread:
            self.ready.append(heapq.heappop(self._awaiting_thread)[-1])

    def tell(self, event: str, *args: Any) -> None:
        if self.audience is not None:
            self.audience.tell(event, self.info, *args)
