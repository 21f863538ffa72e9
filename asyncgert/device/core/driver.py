"""Moves the clock from the event loop: on demand, no further than needed, and never by the wall clock.

While something is wanted, the driver takes a turn on every pass of the loop. In a turn it either lets the
host go first, or runs the engine for one slice. The host goes first because virtual time must not depend on
how many passes of the loop a task needs:

    await a.synchronize()    # a's work ends at 5, while another task waits for b, whose work ends at 100
    a.launch(...)            # this must start at 5, so the clock stands still until the task has got here

Everything is counted, and nothing is timed, so that a busy machine gives the same run as an idle one.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextvars import Context
from threading import get_ident

from asyncgert.device.core.deadlocks import Deadlocks
from asyncgert.device.core.demand import are_linked, leads_to_runnable
from asyncgert.device.core.engine import Engine, Ready
from asyncgert.device.core.operation import StreamState
from asyncgert.device.core.timing import Timing
from asyncgert.device.core.waits import GRACE_TURNS, Waits

SLICE = 1024  # the budget of one turn, in operations that call no function
FUNCTION_COST = SLICE // 8  # what running a user's function takes from it
_SEARCH_TURNS = 64  # between searches for deadlocks while other work keeps the device busy
# A host that spins until the device has done something would hold the clock for ever without these limits.
_PATIENCE_TURNS = 2000  # how long a busy host may hold the clock without enqueueing
_PATIENCE_OPERATIONS = 200_000  # and how much it may enqueue while it does


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _stream_of(entry: Ready) -> StreamState:
    return entry[2].stream


class Driver:
    """The top of the core. Devices that are given one driver share its engine, waits and deadlocks."""

    def __init__(self, timing: Timing | None, wait_timeout: float | None) -> None:
        self.engine = Engine(timing)
        self.waits = Waits(self.engine)
        self.deadlocks = Deadlocks(self.waits, wait_timeout)
        self.loop: asyncio.AbstractEventLoop | None = None
        # True while the host has only stepped aside out of fairness, at a moment that the wall clock chose.
        self.host_is_busy: Callable[[], bool] = lambda: False
        self._context = Context()
        self._scheduled_on: asyncio.AbstractEventLoop | None = None
        self._held_turns = self._count_when_held = self._count_last_turn = 0
        self.engine.wake = self._wake

    def bind(self, loop: asyncio.AbstractEventLoop) -> None:
        """Belong to the running `loop` and its thread, unless another loop is still open."""
        if self.loop is None or self.loop.is_closed():
            self.engine.thread, self.loop = get_ident(), loop

    def time_would_help(self, streams: list[StreamState]) -> bool:
        """Whether the clock's next step may bring the unfinished work on `streams` nearer."""
        return not self.engine.parked or leads_to_runnable(streams)

    def step(self) -> None:
        """Move to the next end, from inside a call of the host."""
        self.engine.run_now(self.engine.ready[0][0])

    def _wake(self) -> None:
        if self.waits.wanted and (loop := running_loop()) is not None and loop is not self._scheduled_on:
            self.loop = self._scheduled_on = loop
            self.waits.grace = GRACE_TURNS
            loop.call_soon(self._turn, loop, context=self._context)

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        again = True
        try:
            if self.waits.wanted and self._host_goes_first():
                return
            again = self._run_slice()
            self.deadlocks.turns += 1
            if not again or self.deadlocks.turns % _SEARCH_TURNS == 0:
                self.deadlocks.search_soon()
        finally:
            if again and self.waits.wanted:
                loop.call_soon(self._turn, loop, context=self._context)
            else:
                self._scheduled_on = None

    def _host_goes_first(self) -> bool:
        """Spend one turn of grace, if any is left. A busy host keeps getting more, within the two limits."""
        waits, count = self.waits, self.engine.count
        if not self.host_is_busy():
            self._held_turns, self._count_when_held = 0, count
        elif count - self._count_when_held < _PATIENCE_OPERATIONS:
            self._held_turns = self._held_turns + 1 if count == self._count_last_turn else 0
            self._count_last_turn = count
            if self._held_turns < _PATIENCE_TURNS:
                waits.grace = GRACE_TURNS
        if waits.grace:
            waits.grace -= 1
            return True
        return False

    def _run_slice(self) -> bool:
        """Return False if all that is wanted is out of the clock's hands."""
        engine, waits = self.engine, self.waits
        engine.budget = SLICE
        while waits.wanted and engine.budget > 0 and not waits.grace:
            horizon = self._horizon()
            if horizon is None:
                return False
            engine.run(horizon)
        return True

    def _horizon(self) -> float | None:
        """A time that the clock must reach for what is wanted; None if time would not help."""
        engine, wanted = self.engine, self.waits.wanted
        ready = engine.ready
        if not engine.parked:
            return math.inf  # all work will end, and the end of what is wanted pauses the engine
        if not ready:
            return None
        if ready[0][2].stream in wanted:  # which spares the search
            helps = True
        elif engine.slotless or engine.has_groups:
            helps = leads_to_runnable(wanted)
        else:
            helps = are_linked(wanted, map(_stream_of, ready))
        return ready[0][0] if helps else None
