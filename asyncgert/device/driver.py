"""Moves the clock from the event loop: on demand, no further than needed, and never by the wall clock."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING

from asyncgert.device.demand import are_linked, leads_to_runnable
from asyncgert.device.operation import Lane, LaneCount
from asyncgert.device.waits import HostWait, review

if TYPE_CHECKING:
    from asyncgert.device.engine import Engine

# Everything is counted, not timed, so that a busy machine gives the same run as an idle one.
SLICE = 1024  # the budget of one loop turn, in operations without a body
BODY_COST = SLICE // 8  # what running a user's function takes from it
_GRACE_TURNS = 6  # for a woken task to get through `gather` or a queue and enqueue at the time it woke
_REVIEW_TURNS = 64  # between searches for deadlocks while other work keeps the device busy
_FEW_WAITERS = 32  # a search among so few is always affordable
_REVIEW_PRICE = 16  # operations that the program must have made, for each waiter that a search visits
_REVIEW_DELAY = 1e-4  # seconds for each waiter, by which a search that is not affordable is put off
_PATIENCE_TURNS = 2000  # how long a busy host may hold the clock without enqueueing
_PATIENCE_OPERATIONS = 200_000  # and how much it may enqueue while it does


class Driver:
    def __init__(self, engine: Engine, wait_timeout: float | None) -> None:
        self.engine = engine
        self.wait_timeout = wait_timeout
        self.loop: asyncio.AbstractEventLoop | None = None
        self.wanted = LaneCount()  # lanes with an operation that a task waits for, or a queued callback
        self.waits: dict[HostWait, None] = {}
        self.reported: set[int] = set()  # stuck operations that a DeadlockError has named
        # True while the host has only stepped aside out of fairness, at a moment that the wall clock chose.
        self.host_is_busy: Callable[[], bool] = lambda: False
        self._context = Context()
        self._scheduled_on: asyncio.AbstractEventLoop | None = None
        self._grace = 0
        self._turns = 0
        self._waiters_reviewed = 0
        self._late_review: asyncio.TimerHandle | None = None
        self._late_review_loop: asyncio.AbstractEventLoop | None = None
        self._held_turns = self._count_when_held = self._count_last_turn = 0

    def want(self, lane: Lane) -> None:
        self.wanted.add(lane)
        self.wake()

    def satisfied(self, lane: Lane) -> None:
        """One demand on `lane` is over, so the host goes next."""
        self.wanted.remove(lane)
        if self.engine.running:
            self._grace = _GRACE_TURNS
            self.engine.pause()

    def wake(self) -> None:
        loop = asyncio._get_running_loop()
        if self.wanted and loop is not None and loop is not self._scheduled_on:
            self.loop = self._scheduled_on = loop
            self._grace = _GRACE_TURNS
            loop.call_soon(self._turn, loop, context=self._context)

    def time_would_help(self, lanes: list[Lane]) -> bool:
        """Whether the clock's next step may bring the unfinished work on `lanes` nearer."""
        return not self.engine.parked or leads_to_runnable(lanes)

    def review_soon(self) -> None:
        """Search for deadlocks: at once, unless the searches would cost more than the program's own calls.

        A search visits every waiter. When a crowd is let through one by one, the device stalls after each,
        and to search every time would be quadratic. One late search then stands for all that were skipped.
        """
        engine, loop = self.engine, asyncio.get_running_loop()
        if not engine.parked:
            return
        waiters = len(engine.parked) + len(self.waits)
        if waiters <= _FEW_WAITERS:
            self._review()
        elif _REVIEW_PRICE * self._waiters_reviewed <= engine.count + self._turns:
            self._waiters_reviewed += waiters
            self._review()
        elif self._late_review is None or self._late_review_loop is not loop:
            self._late_review = loop.call_later(waiters * _REVIEW_DELAY, self._review, context=self._context)
            self._late_review_loop = loop

    def _review(self) -> None:
        if self._late_review is not None:
            self._late_review.cancel()
            self._late_review = None
        review(self)

    def _horizon(self) -> float | None:
        """A time that the clock must reach for what is wanted; None if time would not help."""
        engine, wanted = self.engine, self.wanted
        ready = engine.ready
        if not engine.parked:
            return math.inf
        if not ready:
            return None
        if ready[0][2].stream in wanted:  # which spares the search
            helps = True
        elif engine.event_slots.is_short:
            helps = leads_to_runnable(wanted)
        else:
            helps = are_linked(wanted, (op.stream for _, _, op in ready))
        return ready[0][0] if helps else None

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        again = True
        try:
            if self.wanted and self._host_goes_first():
                return
            again = self._run_slice()
            self._turns += 1
            if not again or self._turns % _REVIEW_TURNS == 0:
                self.review_soon()
        finally:
            if again and self.wanted:
                loop.call_soon(self._turn, loop, context=self._context)
            else:
                self._scheduled_on = None

    def _run_slice(self) -> bool:
        """Return False if all that is wanted is out of the clock's hands."""
        engine = self.engine
        engine.budget = SLICE
        while self.wanted and engine.budget > 0 and not self._grace:
            horizon = self._horizon()
            if horizon is None:
                return False
            engine.run(horizon)
        return True

    def _host_goes_first(self) -> bool:
        count = self.engine.count
        if not self.host_is_busy():
            self._held_turns, self._count_when_held = 0, count
        elif count - self._count_when_held < _PATIENCE_OPERATIONS:
            # The two limits are for a host that spins until the device has done something.
            self._held_turns = self._held_turns + 1 if count == self._count_last_turn else 0
            self._count_last_turn = count
            if self._held_turns < _PATIENCE_TURNS:
                self._grace = _GRACE_TURNS
        if self._grace:
            self._grace -= 1
            return True
        return False
