"""One run of a scenario, from a new loop and device to an outcome, with nothing left behind.

A run ends in one of three ways. The scenario returns or raises. Or nobody can go any more, which is a hang,
and a finding too. Or it cannot be explored, as when it does real I/O, and a ScenarioError *refuses* it.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from asyncgert.device import Device, DeviceProfile
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.errors import ScenarioError
from asyncgert.explorer import diagnosis, real_time, stand_ins, watchdog
from asyncgert.explorer.choices import Choice, Choices, ChosenRandom, Strategy
from asyncgert.explorer.clocks import Origin
from asyncgert.explorer.exits import raise_if_from_outside
from asyncgert.explorer.interleaver import Interleaver
from asyncgert.explorer.loop import DeterministicLoop, is_gathered, unretrieved_errors
from asyncgert.explorer.schedule import Schedule
from asyncgert.explorer.steps import StepRecorder, Steps
from asyncgert.explorer.surroundings import Surroundings
from asyncgert.explorer.timeouts import Timeouts
from asyncgert.ordering.coverage import Coverage, StreamCoverage
from asyncgert.ordering.findings import Finding, first_of_each
from asyncgert.ordering.ledger import NeededWaits

Scenario = Callable[[Device], Awaitable[object]]
_CLEAN_UP_STEPS = 10_000
_STEPS_AFTER_A_TIMEOUT = 2_000  # that has ended the scenario; a heartbeat would go on for ever
_SECONDS_FOR_OTHER_THREADS = 1.0


@dataclass(frozen=True, eq=False)
class Outcome:
    """What one run chose, and what it showed."""

    schedule: Schedule
    choices: list[Choice]
    is_complete: bool  # the strategy was offered every option
    findings: list[Finding]
    warnings: list[Finding]
    needed: NeededWaits
    unchecked: list[str]
    coverage: list[StreamCoverage]
    steps: Steps | None  # if they were asked for

    @property
    def reported(self) -> dict[object, Finding]:
        """The first finding or warning of each key."""
        return first_of_each((*self.findings, *self.warnings))


@dataclass(frozen=True)
class Harness:
    """A scenario, and all else that its runs depend on besides their choices."""

    scenario: Scenario
    profile: str | DeviceProfile
    max_steps: int
    timeouts: bool = False
    is_virtual: bool = True  # False only to replay a string without `v`
    origin: Origin = field(default_factory=Origin.now)

    def for_replay(self, schedule: Schedule) -> Harness:
        return replace(self, timeouts=schedule.timeouts, is_virtual=schedule.is_virtual)

    @property
    def name(self) -> str:
        return repr(getattr(self.scenario, "__qualname__", self.scenario))

    @cached_property
    def profile_name(self) -> str:
        """As a schedule has it."""
        if not isinstance(self.profile, DeviceProfile):
            return self.profile
        built_in = (name for name in ("ascend", "cuda") if self.profile == DeviceProfile.named(name))
        return next(built_in, "custom")

    def run(self, strategy: Strategy, trace: Any = None, with_steps: bool = False) -> Outcome:
        loop = DeterministicLoop()
        with loop.running():
            return _ScenarioRun(self, loop, strategy, trace).run(with_steps)


class _ScenarioRun:
    def __init__(self, harness: Harness, loop: DeterministicLoop, strategy: Strategy, trace: Any) -> None:
        self._harness, self._loop = harness, loop
        self._choices = Choices(strategy)
        self._device = device = Device(harness.profile, check=True, trace=trace, wait_timeout=None)
        self._controls = DeviceControls(device)
        self._controls.checker.on_finding(lambda finding: None)  # a trace gets each with its schedule, later
        device.add_observer(coverage := Coverage())
        self._coverage = coverage
        device.rng = ChosenRandom(self._choices)
        self._interleaver = Interleaver(loop, self._controls, self._choices, harness.max_steps)
        if harness.timeouts:
            self._interleaver.timeouts = Timeouts(loop, self._choices)
        self._surroundings = Surroundings(loop, self._choices, harness.origin, self._interleaver.run_threads)
        self._hang: Finding | None = None
        self._has_timed_out = False  # the scenario itself has ended, by a timeout that we fired
        self._ended_in_time: list[asyncio.Task[Any]] = []  # before clean-up could make them fail
        self._threads_before = threading.enumerate()

    def run(self, with_steps: bool) -> Outcome:
        if with_steps:
            self._interleaver.steps = StepRecorder(self._loop, self._controls, self._choices)
        if not self._harness.is_virtual:
            self._loop.threads.preparations.append(real_time.watch_this_thread)
            return self._run()
        with stand_ins.installed(self._surroundings):
            return self._run()

    def _run(self) -> Outcome:
        loop, steps = self._loop, self._interleaver.steps
        try:
            with watchdog.watching(self._progress, self._give_up), steps or nullcontext():
                self._run_to_end(loop.create_task(self._main()))
            self._choices.note(self._controls.call_count)
            return self._outcome()
        except ScenarioError as error:
            for line in self._notes_for_refusal():
                error.add_note(line)
            raise
        finally:
            self._clean_up()

    def _outcome(self) -> Outcome:
        device, choices, needed = self._device, self._choices, self._controls.checker.needed
        findings, warnings, unchecked = device.findings, device.warnings, []
        for other in map(DeviceControls, self._interleaver.other_devices):
            lacks = "its timing is not varied" if other.is_checked else "it is neither checked nor varied"
            unchecked.append(
                f"the scenario has a device of its own, and {lacks}; use the one that it is given"
            )
            if other.is_checked:
                # Their ids would mark the wrong operations in the trace.
                findings += [replace(finding, op_ids=()) for finding in other.checker.findings]
                warnings += [replace(warning, op_ids=()) for warning in other.checker.warnings]
                needed.update(other.checker.needed)
        if self._hang is not None:
            findings.append(self._hang)
        errors = self._loop.errors
        errors += unretrieved_errors(self._ended_in_time)  # in place, as `postmortem.py` looks at that list
        findings += (diagnosis.from_error(leaf) for error in errors for leaf in self._unexcused(error))
        if self._harness.is_virtual and self._loop.threads.turns:
            self._refuse_waits_in_sqlite(errors)
        harness, recorder = self._harness, self._interleaver.steps
        is_virtual = harness.is_virtual and (self._surroundings.were_met or self._loop.threads.turns > 0)
        schedule = replace(
            choices.close(), profile=harness.profile_name, timeouts=harness.timeouts, is_virtual=is_virtual
        )
        coverage, steps = self._coverage.streams(), None if recorder is None else recorder.steps()
        return Outcome(
            schedule,
            choices.made,
            choices.is_complete,
            findings,
            warnings,
            needed,
            unchecked,
            coverage,
            steps,
        )

    def _refuse_waits_in_sqlite(self, errors: list[BaseException]) -> None:
        """Only a connection that was opened in the run lets the lock's holder go on while it waits."""
        for error in (leaf for group in errors for leaf in diagnosis.leaves(group)):
            if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY" and not hasattr(error, "has_waited"):
                self._loop.refuse(
                    "a database was locked, perhaps only because threads take turns here; "
                    "open its connections inside the scenario, where they wait in virtual time"
                )

    def _unexcused(self, error: BaseException) -> list[BaseException]:
        timeouts = self._interleaver.timeouts
        return [leaf for leaf in diagnosis.leaves(error) if not (timeouts and timeouts.excuses(leaf))]

    def _notes_for_refusal(self) -> list[str]:
        """What a run that is given up has shown so far. A lost signal may be why it never ends."""
        lines = [*diagnosis.waiters(self._loop).values(), *diagnosis.stuck_streams(self._controls)]
        if any(choice.taken for choice in self._choices.made):
            lines.append(
                "this was not the default schedule, so it may depend on the order; the seed repeats it"
            )
        return lines + [f"found before that: {finding}" for finding in self._device.findings]

    def _progress(self) -> int | None:
        """A number that changes with each step. None while a thread runs, which has its own watchdog."""
        return self._interleaver.steps_left if self._loop.threads.running is None else None

    def _give_up(self, stack: str) -> None:
        self._loop.refuse(
            f"the scenario never ends: it blocks the event loop at\n{stack}"
            "nothing else runs meanwhile, so await what it is waiting for"
        )

    async def _main(self) -> None:
        device = self._device
        try:
            async with device:
                try:
                    await self._start()
                except SystemExit as error:  # here, or the device would drop its queued work unchecked
                    raise_if_from_outside(error)
                    self._loop.errors.append(error)
                finally:
                    self._ended_in_time = [task for task in self._loop.tasks if task.done()]
        except BaseException as error:  # pytest's failures are not Exceptions
            if isinstance(error, GeneratorExit) and self._loop.is_over:  # clean-up is closing this coroutine
                raise
            raise_if_from_outside(error)
            self._loop.errors.append(error)
            self._has_timed_out = not self._unexcused(error)

    def _start(self) -> Awaitable[object]:
        started = self._harness.scenario(self._device)
        if not inspect.isawaitable(started):
            self._loop.refuse(
                f"the scenario {self._harness.name} is not async; write `async def scenario(device)`"
            )
        return started

    def _run_to_end(self, main: asyncio.Task[None]) -> None:
        loop = self._loop
        while not self._interleaver.run(main.done) and not self._hears_from_another_thread():
            if not self._controls.fail_stuck_waits("nothing is left to run that could end this wait"):
                # The likely reason is a task that has failed without anyone awaiting it.
                self._ended_in_time = [task for task in loop.tasks if task.done()]
                self._hang = diagnosis.from_hang(loop)
                break
            self._interleaver.touch_everything()
        if self._has_timed_out:
            self._run_on()
        if loop.refusal is not None:
            raise loop.refusal
        if self._interleaver.footprints is not None:
            self._interleaver.footprints.end()

    def _run_on(self) -> None:
        """Let the other tasks meet whatever the timeout has leaked."""
        loop, interleaver = self._loop, self._interleaver
        # Their other errors may only mean that the scenario has closed what they were using.
        others = {
            task: (AssertionError, TimeoutError) if is_gathered(task) else AssertionError
            for task in loop.tasks
            if not task.done()
        }
        last_step = max(interleaver.steps_left - _STEPS_AFTER_A_TIMEOUT, 1)
        if not interleaver.run(lambda: interleaver.steps_left <= last_step):
            self._hang = diagnosis.from_leak(loop)
        for task, telling in others.items():
            if task.done() and not task.cancelled() and isinstance(error := task.exception(), telling):
                loop.errors.append(error)

    def _hears_from_another_thread(self) -> bool:
        """What looks like a hang may be a wait for a thread that is not ours, which is to be refused."""
        ours = [*self._threads_before, *(carrier.thread for carrier in self._loop.threads.carriers)]
        others = any(thread not in ours for thread in threading.enumerate())
        return self._loop.disturbed.acquire(timeout=_SECONDS_FOR_OTHER_THREADS if others else 0)

    def _clean_up(self) -> None:
        """End what is left, as `asyncio.run` would, but never wait for what refuses to end."""
        loop, interleaver = self._loop, self._interleaver
        self._choices.close()
        loop.is_over = True
        loop.refusal = None
        interleaver.footprints = interleaver.timeouts = interleaver.steps = None
        interleaver.steps_left = _CLEAN_UP_STEPS
        with ExitStack() as at_last, suppress(ScenarioError):
            at_last.callback(loop.threads.close)
            at_last.callback(loop.discard_tasks)
            loop.threads.abandon_pools()
            if left := [task for task in loop.tasks if not task.done()]:
                for task in left:
                    task.cancel()
                interleaver.run(lambda: all(task.done() for task in left))
            # This also runs the tasks' done callbacks.
            interleaver.run(loop.create_task(loop.shutdown_asyncgens()).done)
