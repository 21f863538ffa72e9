"""Runs the loop, and at each turn lists who may go: a callback, a task, a thread, a stream or the clock.

The first on the list is the default. The list is ordered so that by default the host runs as under asyncio,
and the device moves only when the host waits for it. Say tasks t and u have been woken, and stream a has work
that nobody waits for:

    options     taken
    t  u  a     u       a departure, which passes over t
    u  t  a     u       u has yielded, and t stays behind it, so this is the default
    t  a        t       u is waiting now

Whoever is passed over stays behind until nothing else can go. So one departure is one delay, however long it
lasts, and a schedule that shows a bug is short.

That would let a task which spins on `sleep(0)` starve the rest for ever. So every few hundred turns, whoever
could have gone all that time is *overdue*, and goes without a choice. This is counted, never timed.

The device and the scheduler have choices of their own. They ask this class, as their Timing and Chooser.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import Context
from typing import Any

from asyncgert.device import Device
from asyncgert.device.lowlevel import DeviceControls, Operation
from asyncgert.explorer.choices import CALLBACKS, CLOCK, Choices, Kind
from asyncgert.explorer.exits import raise_if_from_outside
from asyncgert.explorer.footprints import FootprintRecorder
from asyncgert.explorer.loop import DeterministicLoop, Queued
from asyncgert.explorer.steps import StepRecorder
from asyncgert.explorer.threads import StandInPool, ThreadCall
from asyncgert.explorer.timeouts import Timeouts
from asyncgert.explorer.watchdog import innermost_lines

_TURNS_BETWEEN_CHECKS = 256  # for starvation; only the host's turns count
_CHECKS_BEFORE_TIMEOUT = 64  # how long spinning code may keep the clock from a timeout
_STEPS_BEFORE_YIELD = 64  # the most nodes that a scheduler's worker runs in one turn


class Interleaver:
    """Gives out the turns of one run. A *step*, as in `max_steps`, is a turn, a node or a device query."""

    def __init__(
        self, loop: DeterministicLoop, controls: DeviceControls, choices: Choices, max_steps: int
    ) -> None:
        self.steps_left = self._max_steps = max_steps
        self.footprints: FootprintRecorder | None = None  # only in an exhaustive search
        self.timeouts: Timeouts | None = None  # only with `timeouts=True`
        self.steps: StepRecorder | None = None  # only in a run that tells its story
        self.other_devices: dict[Device, None] = {}  # that the scenario brought itself
        self._loop, self._controls, self._choices = loop, controls, choices
        controls.take_over(self, loop)
        loop.asyncgert_chooser = self
        if choices.turns is not None:
            self.footprints = FootprintRecorder(controls, choices.turns, self._has_host_work)
            controls.device.add_observer(self.footprints)
        self._host_actor = CALLBACKS  # the one that has the turn, or had it last
        self._chosen_stream: int | None = None  # for `choose` to hand to the device
        self._delayed: dict[int, Queued] = {}  # the wake-ups of tasks that were passed over
        self._passed_over: dict[int, int] = {}  # streams and threads, each with the step at which it was
        self._not_served: set[int] = set()  # those who could go at the last check, and have not since
        self._overdue: dict[int, int] = {}  # and how many turns each is owed
        self._host_turns = self._checks_at_this_time = self._steps_unyielded = 0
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
            if self._host_turns >= _TURNS_BETWEEN_CHECKS:
                self._check_for_starvation(options)
                continue
            if self.timeouts is not None and self._fires_a_timeout(self.timeouts):
                continue
            if self._overdue:
                options = self._first_overdue(options)
            try:
                actor = self._choose(options)
                if self.steps is not None:
                    self.steps.begin(actor)
                self._take(actor)
            except SystemExit as error:  # asyncio and the device let it pass, where they keep other errors
                raise_if_from_outside(error)
                loop.errors.append(error)
        return True

    def _fires_a_timeout(self, timeouts: Timeouts) -> bool:
        if not timeouts.can_fire():
            return False
        self.touch_everything()
        fired = timeouts.maybe_fire()
        if fired and self.steps is not None:
            self.steps.timeouts_fired(fired)
        return bool(fired)

    def run_threads(self, is_over: Callable[[], bool], deadline: float) -> None:
        """The present task blocks the loop until `is_over` or the `deadline`. Only threads go meanwhile."""
        loop, threads = self._loop, self._loop.threads
        self._count_step()
        behind: list[int] = []  # those that have gone, so that none starves the others
        while not is_over():
            if able := sorted(
                threads.runnable(), key=lambda actor: actor in behind and behind.index(actor) + 1
            ):
                self._count_step()
                actor = able[self._choices.choose(Kind.BLOCKED, able)]
                behind = [*(other for other in behind if other != actor), actor]
                if self.steps is not None:
                    self.steps.begin(actor)
                if not threads.give_turn(actor):
                    self._refuse_blocked(threads.calls[actor])
                if self.steps is not None:
                    self.steps.go_on(self._host_actor)
                continue
            first = min((call.wakes_at for call in threads.calls.values()), default=math.inf)
            if first == math.inf:
                return
            loop.advance(min(first, deadline))
            if first > deadline:
                return
            for call in threads.calls.values():  # their timers' callbacks have to wait for the loop
                if call.wakes_at <= loop.time():
                    call.expire()

    def _has_host_work(self) -> bool:
        """Whether anything but the present task could run on the host, now or later."""
        loop = self._loop
        return bool(
            loop.ready or loop.threads.calls or loop.next_timer()[0] < math.inf or loop.has_several_tasks()
        )

    def touch_everything(self) -> None:
        """The present turn has effects that no footprint can name, so all its orders must be tried."""
        if self.footprints is not None:
            self.footprints.touch_everything()

    def _options(self) -> list[int]:
        """The actors that may go now. Saved schedules depend on this order:

        1. the loop's queue, as far as its first entry that is not a wake-up
        2. threads
        3. streams, if the host waits for the device
        4. tasks, and then threads, that were passed over
        5. the clock, if the next timer may overtake the above, or there is none of them
        6. streams, if the host does not wait for the device
        """
        loop = self._loop
        if loop.cancelled:  # task groups cancel in the order of a set, which differs from run to run
            loop.ready += sorted(loop.cancelled, key=lambda entry: entry.actor)
            loop.cancelled.clear()
        due, may_overtake = loop.next_timer()
        if due <= loop.time():
            loop.advance(due)
            due, may_overtake = loop.next_timer()
        options = []
        for actor, is_wake_up, _ in loop.ready:
            options.append(actor)
            if not is_wake_up:  # it cannot be delayed, so neither later entries nor a timer may pass it
                may_overtake = False
                break
        threads = loop.threads.runnable() if loop.threads.calls else ()
        options += [actor for actor in threads if actor not in self._passed_over]
        streams = self._streams()
        if self._controls.is_wanted:
            options += streams
            streams = []
        options += self._delayed
        if threads:
            options += sorted(self._passed_over.keys() & threads, key=self._passed_over.__getitem__)
        if not options and not streams and self._fails_a_wait():
            return self._options()  # with the task that the DeadlockError wakes
        if may_overtake or (not options and due < math.inf):
            options.append(CLOCK)
        return options + streams

    def _streams(self) -> list[int]:
        """Those that can go, by when their next operation would end. Those passed over come last."""
        behind = self._passed_over
        heads = [
            (behind.get(~op.stream.id, 0), end, id, ~op.stream.id) for end, id, op in self._controls.ready
        ]
        heads.sort()
        return [head[-1] for head in heads]

    def _fails_a_wait(self) -> bool:
        """Let the device look for deadlocks. True if it ended some wait of the host with an error."""
        if not self._controls.fail_deadlocked_waits():
            return False
        self.touch_everything()
        return True

    def _choose(self, options: list[int]) -> int:
        """End the present turn, and return the actor that has the next."""
        self._count_step()
        if self.footprints is not None:
            self.footprints.end()
        if len(options) > 1:
            self._choices.note(self._controls.call_count)
        index = self._choices.choose(Kind.TURN, options)
        actor = options[index]
        if self._passed_over:
            self._passed_over.pop(actor, None)
        self._not_served.discard(actor)
        # A stream passes over only streams, and the host only threads. `_take` delays the tasks.
        for skipped in options[:index]:
            if (skipped < 0) if actor < 0 else (skipped in self._loop.threads.calls):
                self._passed_over[skipped] = self._max_steps - self.steps_left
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
        """Run the actor's turn. A stream's turn ends one operation."""
        loop = self._loop
        if actor < 0:
            self._chosen_stream = actor
            self._device_context.run(self._controls.end_one)
            return
        self._host_actor = actor
        self._host_turns += 1
        ready = loop.ready
        while ready and ready[0].actor != actor and ready[0].is_wake_up:
            entry = ready.popleft()
            self._delayed[entry.actor] = entry
        if actor == CLOCK:
            self._advance_clock()
        elif (call := loop.threads.calls.get(actor)) is not None:
            if not loop.threads.give_turn(actor):
                self._refuse_blocked(call)
            if call.lets_others_pass:
                self._passed_over[actor] = self._max_steps - self.steps_left
        else:
            (self._delayed.pop(actor, None) or ready.popleft()).run()

    def _refuse_blocked(self, call: ThreadCall) -> None:
        self._loop.refuse(
            "a thread of the scenario neither ends nor waits in a way that explore can see:\n"
            + innermost_lines(call.frames())
            + "threads take turns here, so wait only on an Event, Condition, Semaphore, Barrier, Queue, "
            "Future or Thread, make your locks inside the scenario, and do no real I/O"
        )

    def _advance_clock(self) -> None:
        self._checks_at_this_time = 0
        self._loop.advance(self._loop.next_timer()[0])

    def _check_for_starvation(self, options: list[int]) -> None:
        """Find who is overdue. Spinning code may also be waiting for a timer, or for a wait to fail."""
        self._host_turns = 0
        wanted = self._controls.is_wanted
        able = [actor for actor in options if actor != CLOCK and (actor >= 0 or wanted)]
        starved = (actor for actor in able if actor in self._not_served)
        self._overdue = {actor: _TURNS_BETWEEN_CHECKS if actor < 0 else 1 for actor in starved}
        self._not_served = set(able)
        self._checks_at_this_time += 1
        due, may_overtake = self._loop.next_timer()
        if due < math.inf and self._checks_at_this_time > (1 if may_overtake else _CHECKS_BEFORE_TIMEOUT):
            self._advance_clock()
            self._choices.is_complete = False
        self._fails_a_wait()

    def _first_overdue(self, options: list[int]) -> list[int]:
        """Only the first overdue actor that can go, or else all of `options`."""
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
        """At each device call of the host, a stream may have a turn first."""
        if self._loop.threads.running is not None:
            return False
        actor = self._choose([self._host_actor, *self._streams()])
        self._chosen_stream = actor if actor < 0 else None
        if self.steps is not None:
            (self.steps.begin if actor < 0 else self.steps.go_on)(actor)
        return actor < 0

    def choose(self, ready: Sequence[Operation]) -> int:
        stream, self._chosen_stream = self._chosen_stream, None
        if stream is None:  # a host call has to move the device, so the stream goes within the host's turn
            options = self._streams()
            stream = options[self._choices.choose(Kind.FORCED, options)]
            self.touch_everything()
        return [~op.stream.id for op in ready].index(stream)

    def consulted(self, op: Operation, to_wait: bool) -> None:
        if op.end is None and not self._controls.is_running:  # a loop that polls must use up its steps too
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
        return StandInPool(self._loop.threads, pool)

    def device_bound(self, device: Device) -> None:
        if device is not self._controls.device:
            self.other_devices[device] = None
            self._choices.is_complete = False
