"""Who may go next: a callback, a task, a thread, a stream or the clock.

By default the host runs as under asyncio, and the device only on demand. Whoever is passed over then stays
behind until nothing else can go, so one departure from the default is one delay, however long it lasts.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import Context
from typing import TYPE_CHECKING, Any

from asyncgert.device.driver import Driver
from asyncgert.device.engine import Engine
from asyncgert.device.operation import Operation
from asyncgert.device.waits import review
from asyncgert.explorer.choices import CALLBACKS, CLOCK, Choices, Kind
from asyncgert.explorer.exits import raise_if_from_outside
from asyncgert.explorer.loop import DeterministicLoop, Entry
from asyncgert.explorer.threads import StandIn

if TYPE_CHECKING:
    from asyncgert.explorer.footprints import Footprints

# Code that spins must not starve the others, and how long it has spun is counted, not timed.
_PATIENCE = 256  # turns of the host between looks for those who have been left waiting
_LOOKS_BEFORE_TIMEOUT = 64
_STEPS_BEFORE_YIELD = 64


class _PassiveDriver(Driver):
    def wake(self) -> None:
        """The device moves only when it gets a turn."""


class Turns:
    """Runs the loop. It is also the device's Timing and the scheduler's Chooser."""

    def __init__(self, loop: DeterministicLoop, engine: Engine, choices: Choices, max_steps: int) -> None:
        self.steps_left = self._max_steps = max_steps
        self.footprints: Footprints | None = None
        self.other_engines: dict[Engine, None] = {}  # of devices that the scenario brought itself
        self._loop, self._engine, self._choices = loop, engine, choices
        engine.driver, engine.timing, engine.trusted = _PassiveDriver(engine, None), self, None
        engine.driver.loop = loop
        loop.asyncgert_chooser = self
        self._actor = CALLBACKS  # the host's, at present
        self._stream: int | None = None  # the one that has been given the turn
        self._delayed: dict[int, Entry] = {}
        self._behind: dict[int, int] = {}  # streams and threads that were passed over, and when
        self._waiting: set[int] = set()  # since the last look
        self._overdue: dict[int, int] = {}  # and how many turns each is owed
        self._host_turns = self._still_looks = self._steps_unyielded = 0
        self._device_context = Context()

    def run(self, is_over: Callable[[], bool]) -> bool:
        """False if nobody can go before `is_over`."""
        loop = self._loop
        while not is_over():
            if loop.refusal is not None:
                raise loop.refusal
            options = self._options()
            if not options:
                return False
            if self._host_turns >= _PATIENCE:
                self._look_for_starved(options)
                continue
            if self._overdue:
                options = self._first_overdue(options)
            try:
                self._take(self._choose(options))
            except SystemExit as error:  # asyncio and the device let it pass, where they keep other errors
                raise_if_from_outside(error)
                loop.errors.append(error)
        return True

    def has_host_work(self) -> bool:
        """Whether anything but the present task could run on the host, now or later."""
        loop = self._loop
        return bool(
            loop.ready or loop.threads.jobs or loop.next_timer()[0] < math.inf or loop.has_several_tasks()
        )

    def _options(self) -> list[int]:
        loop, engine = self._loop, self._engine
        if loop.cancelled:  # task groups and anyio's scopes cancel in the order of a set
            loop.ready += sorted(loop.cancelled, key=lambda entry: entry.actor)
            loop.cancelled.clear()
        due, may_overtake = loop.next_timer()
        if due <= loop.time():
            loop.advance(due)
            due, may_overtake = loop.next_timer()
        options = []
        for actor, is_wake_up, _ in loop.ready:
            options.append(actor)
            if not is_wake_up:  # nothing in the queue may pass it
                may_overtake = False
                break
        threads = loop.threads.runnable() if loop.threads.jobs else ()
        options += [actor for actor in threads if actor not in self._behind]
        streams = self._streams()
        if engine.driver.wanted:
            options += streams
            streams = []
        options += self._delayed
        options += sorted(self._behind.keys() & threads, key=self._behind.__getitem__) if threads else ()
        if not options and not streams and self._fails_a_wait():
            return self._options()
        if may_overtake or (not options and due < math.inf):
            options.append(CLOCK)
        return options + streams

    def _streams(self) -> list[int]:
        behind = self._behind
        heads = [(behind.get(~op.stream.id, 0), end, id, ~op.stream.id) for end, id, op in self._engine.ready]
        heads.sort()
        return [head[-1] for head in heads]

    def _fails_a_wait(self) -> bool:
        waits = len(self._engine.driver.waits)
        if waits and self._engine.parked:
            review(self._engine.driver)
        if len(self._engine.driver.waits) == waits:
            return False
        if self.footprints is not None:
            self.footprints.touch_everything()
        return True

    def _choose(self, options: list[int]) -> int:
        self._count_step()
        if self.footprints is not None:
            self.footprints.end()
        if len(options) > 1:
            self._choices.note(self._engine.count)
        index = self._choices.choose(Kind.TURN, options)
        actor = options[index]
        if self._behind:
            self._behind.pop(actor, None)
        self._waiting.discard(actor)
        for skipped in options[:index]:
            if (skipped < 0) if actor < 0 else (skipped in self._loop.threads.jobs):
                self._behind[skipped] = self._max_steps - self.steps_left
        if self.footprints is not None:
            self.footprints.begin(actor)
        return actor

    def _count_step(self) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            self._loop.refuse(
                f"the scenario never ends: it is still going after {self._max_steps:,} steps; "
                "bound its loops, or raise `max_steps` if it is only long"
            )

    def _take(self, actor: int) -> None:
        loop = self._loop
        if actor < 0:
            self._stream = actor
            self._device_context.run(self._engine.run_now, self._engine.now)
            return
        self._actor = actor
        self._host_turns += 1
        ready = loop.ready
        while ready and ready[0].actor != actor and ready[0].is_wake_up:
            entry = ready.popleft()
            self._delayed[entry.actor] = entry
        if actor == CLOCK:
            self._advance_clock()
        elif (job := loop.threads.jobs.get(actor)) is not None:
            loop.threads.step(job)
            if job.is_sleeping:
                self._behind[actor] = self._max_steps - self.steps_left
        else:
            handle = (self._delayed.pop(actor, None) or ready.popleft()).handle
            if not handle.cancelled():
                handle._run()

    def _advance_clock(self) -> None:
        self._still_looks = 0
        self._loop.advance(self._loop.next_timer()[0])

    def _look_for_starved(self, options: list[int]) -> None:
        self._host_turns = 0
        wanted = bool(self._engine.driver.wanted)
        able = [actor for actor in options if actor != CLOCK and (actor >= 0 or wanted)]
        self._overdue = {actor: _PATIENCE if actor < 0 else 1 for actor in able if actor in self._waiting}
        self._waiting = set(able)
        self._still_looks += 1
        due, may_overtake = self._loop.next_timer()
        if due < math.inf and self._still_looks > (1 if may_overtake else _LOOKS_BEFORE_TIMEOUT):
            self._advance_clock()
            self._choices.is_complete = False
        self._fails_a_wait()

    def _first_overdue(self, options: list[int]) -> list[int]:
        for actor in list(self._overdue):
            self._overdue[actor] -= 1
            if not self._overdue[actor] or actor not in options:
                del self._overdue[actor]
            if actor in options:
                self._choices.is_complete = False
                return [actor]
        return options

    # As the device's Timing

    def runs_ahead(self) -> bool:
        if self._loop.threads.running is not None:
            return False
        actor = self._choose([self._actor, *self._streams()])
        self._stream = actor if actor < 0 else None
        return actor < 0

    def choose(self, ready: Sequence[Operation]) -> int:
        stream, self._stream = self._stream, None
        if stream is None:  # a host call has to move the device
            # It is part of the host's step, which then depends on everything.
            options = self._streams()
            stream = options[self._choices.choose(Kind.FORCED, options)]
            if self.footprints is not None:
                self.footprints.touch_everything()
        return [~op.stream.id for op in ready].index(stream)

    def consulted(self, op: Operation, to_wait: bool) -> None:
        if op.end is None and not self._engine.running:
            self._count_step()
        if self.footprints is not None:
            self.footprints.consulted(op, to_wait)

    # As the scheduler's Chooser

    def pick_node(self, count: int) -> int:
        return self._choices.choose(Kind.NODE, range(count))

    def should_yield(self) -> bool:
        self._count_step()
        self._steps_unyielded += 1
        if self._steps_unyielded > _STEPS_BEFORE_YIELD or self._choices.choose(Kind.YIELD, range(2)):
            self._steps_unyielded = 0
        return not self._steps_unyielded

    def steps_by_hand(self, task: asyncio.Task[Any], generator: object) -> None:
        self._loop.stepped_by_hand[task] = generator

    def stand_in(self, pool: Executor) -> Executor:
        return StandIn(self._loop.threads, pool)

    def device_bound(self, engine: Engine) -> None:
        if engine is not self._engine:
            self.other_engines[engine] = None
            self._choices.is_complete = False
