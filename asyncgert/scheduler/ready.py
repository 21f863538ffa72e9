"""A run's ready list, and the workers that empty it.

Invariant: while a step is on the list, some worker will look at the list without first waiting for a kernel,
unless the run has as many workers as it may. So `push` starts a worker when there is none like that. A worker
that adds steps in its own turn needs no other, and uses `keep`.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

from asyncgert.hooks import Chooser
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.plan import Activation, Item, Step
from asyncgert.scheduler.stepper import Stepper

TIME_SLICE = 0.001  # the seconds for which a run may keep the loop, short of one slow kernel


class WorkerState:
    """What a worker is doing, for the rest of its run to see. `worker.py` has the worker itself."""

    __slots__ = ("attempt", "is_suspended", "since", "step", "stepper", "task")

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.step: Step | None = None
        self.attempt: Attempt | None = None  # unless the step is a bare await
        self.since = 0.0  # when it took the step
        self.is_suspended = False  # inside a kernel
        self.stepper: Stepper | None = None  # steps the kernels, while the worker lives

    def interrupt(self) -> None:
        is_closing = self.attempt is not None and self.attempt.is_closing
        if self.is_suspended and self.step is not None and not (self.step.is_guarder or is_closing):
            self.task.cancel()


class ReadyList:
    __slots__ = ("_max_workers", "containers", "idle_workers", "items", "start_worker", "workers")

    # Set while the run goes on. It is given the step that the worker takes first, if any.
    start_worker: Callable[[Item | None], object]

    def __init__(self, max_workers: float) -> None:
        self.items: list[Item] = []  # a stack, so consumers go before new roots
        self.workers: dict[WorkerState, None] = {}
        self.idle_workers = 0  # those that will look at the list without waiting for a kernel
        self.containers: dict[tuple[Step, Activation], Any] = {}  # those under way, for `control.py`
        self._max_workers = max_workers

    def push(self, item: Item) -> None:
        self.items.append(item)
        self.ensure_worker()

    def keep(self, item: Item, last: bool = False) -> None:
        """Add a step for the calling worker, which looks at the list next. `last` puts it at the bottom."""
        self.items.insert(0 if last else len(self.items), item)

    def worker_suspends(self, on_future: bool) -> None:
        """Its kernel waits, so another worker must take over the list.

        A wait on a future, and not just for the loop's next turn, starts two. Then a wide fan-out is under
        way in a few turns of the loop, however long each takes on a busy server.
        """
        if on_future:
            wanted = math.inf if self.containers else len(self.items)  # a container stands for many steps
            self.ensure_worker(wanted)
            self.ensure_worker(wanted)
        else:
            self.ensure_worker()

    def ensure_worker(self, idle: float = 1) -> None:
        """Start one if steps are ready, fewer than `idle` workers are idle, and the run may have another."""
        if self.items and self.idle_workers < idle and len(self.workers) < self._max_workers:
            self.start_worker(None)

    def start_worker_for(self, item: Item) -> bool:
        """Start a worker that takes `item` first. False if the run may have no more workers."""
        if has_room := len(self.workers) < self._max_workers:
            self.start_worker(item)
        return has_room

    def allow(self, more: int) -> None:
        """A kernel begins or ends a wait on a flow. Meanwhile its worker does not count."""
        self._max_workers += more
        if more > 0 and self._max_workers < math.inf:
            self.ensure_worker()

    def is_overstaffed(self) -> bool:
        """Such a kernel goes on at once, and a reader starts with its flow, even if that makes too many."""
        return len(self.workers) > self._max_workers

    def let_choose(self, chooser: Chooser) -> None:
        """Put the step that `chooser` picks on top. A root still does not pass a consumer."""
        items = self.items
        places = [
            place
            for place in reversed(range(len(items)))
            if items[-1][0].is_root or not items[place][0].is_root
        ]
        if len(places) > 1:
            items.append(items.pop(places[chooser.pick_node(len(places))]))
