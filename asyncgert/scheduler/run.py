"""One run: it puts the roots of each phase on the ready list, and ends when the last worker has.

A *root* is a step that waits for no other of its phase. The workers make all later steps ready themselves.

A run that fails or is cancelled does not jump out. It goes on through the graph, skipping everything but the
guarders of what was produced, so clean-up keeps the order, the keys and the code of a normal run.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol

from asyncgert.graph import MISSING, Node, Phase
from asyncgert.hooks import Chooser, Execution, Part, Production, RunInfo
from asyncgert.scheduler.failure import Failures
from asyncgert.scheduler.keys import KeyTable
from asyncgert.scheduler.parking import Parking
from asyncgert.scheduler.plan import Activation, Call, Item, Stage, Step
from asyncgert.scheduler.ready import ReadyList, WorkerState
from asyncgert.scheduler.request import NamedRequest
from asyncgert.scheduler.subscribers import Subscribers
from asyncgert.scheduler.threads import Threads
from asyncgert.waiting.holding import Hold, blocked_holds
from asyncgert.waiting.outlast import wait_out

Execute = Callable[[list[Stage]], Coroutine[Any, Any, None]]


@dataclass(slots=True)
class Sharing:
    """What batches and caches need of their session."""

    # Begins the run of a shared call, for these members' runs. It returns how to carry that out.
    begin: Callable[[Part, str, Sequence[Run]], tuple[Run, Execute]]
    context: Context = field(default_factory=Context)  # that in which the session was entered
    joinable: dict[Hashable, Any] = field(default_factory=dict)  # the shared calls that take more members


@dataclass(frozen=True, slots=True)
class Resources:
    """What the runs of a session share."""

    keys: KeyTable
    threads: Threads
    pool: concurrent.futures.Executor | None
    subscribers: Subscribers
    sharing: Sharing


class QueuedWork(Protocol):
    """What a run's kernels have queued elsewhere, such as on a device."""

    async def settle(self) -> None:
        """Wait it out, for a run that is stopping."""

    async def isolate(self, making: Awaitable[None], is_recoverable: Callable[[Exception], bool]) -> None:
        """Await an attempt. If it fails and another will replace it, leave none of its work behind."""

    def holds(self) -> tuple[Hold, ...]:
        """What is held there, and cannot be given back while the calling kernel waits."""

    def worker_is_idle(self) -> None: ...


class Run:
    _failures: Failures  # once it is stopping

    def __init__(
        self,
        resources: Resources,
        loop: asyncio.AbstractEventLoop,
        info: RunInfo,
        context: Context,
        subscribers: Subscribers | None,
        new_worker: Callable[[Run, Item | None], WorkerState],
        max_workers: float,
        priority: float,
    ) -> None:
        self.resources, self.loop, self.info, self.subscribers = resources, loop, info, subscribers
        self.context = context  # each kernel gets a copy
        self.new_worker, self.priority = new_worker, priority
        self.numbers: Iterator[int] = count(1)  # for its executions
        self.chooser: Chooser | None = getattr(loop, "asyncgert_chooser", None)
        self.ready = ReadyList(max_workers)
        self.parking = Parking(self.ready, resources.keys, resources.threads)
        self.is_stopping = False
        self.is_yielding = False  # a worker has used up the time slice, and waits for the loop to turn
        self.queued: QueuedWork | None = None
        self.stages_ended = 0  # of containers
        # For a batch: hands a result that came after its timeout to the members, to be released.
        self.release_late: Callable[[Any], Awaitable[None]] | None = None
        self._finished: asyncio.Future[None] = self.loop.create_future()
        self._stages: list[Stage] | None = []  # those not yet begun; None once the last has ended

    @property
    def is_over(self) -> bool:
        return self._stages is None and not self.ready.workers

    def aside(self) -> Run:
        """A run for clean-up that one of this run's steps waits for. Subscribers see no difference."""
        shared = self.resources, self.loop, self.info, self.context, self.subscribers
        aside = Run(*shared, self.new_worker, 1, self.priority)
        aside.numbers = self.numbers
        return aside

    async def execute(self, stages: list[Stage]) -> None:
        """Run each phase in turn. Nothing of the run is left when this returns or raises."""
        self._stages = stages
        self.ready.start_worker = partial(self.new_worker, self)
        self._next_stage(0)
        self.ready.ensure_worker()
        self._finish_if_idle()
        try:
            await self._finished
        except asyncio.CancelledError as cancelled:
            await self._wind_down(cancelled)
        finally:
            if not self.parking.attempts:  # an abandoned run's guarders may still come
                self.ready.start_worker = _no_worker  # which refers back to this run
        if self.is_stopping and (error := self._failures.take_first()) is not None:
            try:
                raise error
            finally:
                del error

    async def _wind_down(self, cancelled: asyncio.CancelledError) -> None:
        """The caller was cancelled. It hears of that only when the clean-up is over."""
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
        """Stop the run, and keep the error, unless it is only a kernel's answer to being stopped."""
        is_expected = self.is_stopping and isinstance(error, asyncio.CancelledError)
        self.stop()
        if not is_expected or (node is not None and node.is_guarder):
            self._failures.add(node, error, position)

    def end_with(self, error: Exception) -> None:
        """Fail the run from outside, unless it is ending anyway."""
        if not (self.is_stopping or self._finished.done()):
            self.fail(None, error)

    def stop(self) -> None:
        """Cancel the kernels under way, and skip all later ones but guarders."""
        if self.is_stopping:
            return
        self.is_stopping = True
        self._failures = Failures(self.info.graph, is_shared=self.info.part in ("batch", "cache"))
        called_off = self.parking.call_off()
        for worker in self.ready.workers:
            worker.interrupt()
        self.ready.items += called_off
        self.ready.ensure_worker()

    def should_skip(self, step: Step, activation: Activation) -> bool:
        if step.is_guarder:
            return activation.values[step.node.inputs[0]] is MISSING
        return self.is_stopping

    async def wait_out_queued(self) -> None:
        """If the run is stopping, wait out what its kernels have queued elsewhere."""
        if self.is_stopping and self.queued is not None:
            await self.queued.settle()

    def new_request(
        self, names: tuple[str, ...], owner: Node | str, execution: Execution | None
    ) -> NamedRequest:
        return NamedRequest(names, owner, execution, self.subscribers, self.priority, self.loop)

    def new_execution(self, call: Call, cause: int, position: tuple[int, ...], attempt: int = 1) -> Execution:
        node = call.node if self.subscribers is None else call.facts or call.make_facts()
        kind = Execution if call.node.flow is None else Production
        return kind(self.info, node, next(self.numbers), cause, position, attempt)

    # Workers

    def blocked_holds(self) -> tuple[Hold, ...]:
        """Those that cannot end while the calling kernel waits, with the run's leases."""
        return blocked_holds() + (() if self.queued is None else self.queued.holds())

    def allow_workers(self, more: int) -> None:
        if not self.is_over:  # a task that a kernel left behind may still wait on a flow
            self.ready.allow(more)

    def abandon(self, error: BaseException) -> None:
        """A worker has lost its step, so the graph cannot be finished. End when the others have."""
        self._stages = None
        self.fail(None, error)

    def retire(self, worker: WorkerState) -> None:
        del self.ready.workers[worker]
        self._finish_if_idle()

    def _finish_if_idle(self) -> None:
        if self._stages is None and not self.ready.workers and not self._finished.done():
            self._finished.set_result(None)

    # Phases

    def start_phase(self, activation: Activation, phase: Phase, cause: int) -> None:
        """Put its roots on the ready list. As with `ReadyList.keep`, that starts no worker."""
        activation.remaining = activation.plan.leaves[phase]
        for step in activation.plan.roots[phase]:
            self.ready.items.append((step, activation, cause))
        if not activation.remaining:
            self.phase_ended(activation, cause)

    def phase_ended(self, activation: Activation, cause: int) -> None:
        on_end, activation.on_phase_end = activation.on_phase_end, None
        if on_end is None:
            self._next_stage(cause)
        else:
            on_end(activation, cause)

    def _next_stage(self, cause: int) -> None:
        if self._stages:
            activation, phase = self._stages.pop(0)
            self.start_phase(activation, phase, cause)
        else:
            self._stages = None


def _no_worker(first: Item | None) -> None:
    raise AssertionError("a run that has ended cannot start a worker")
