"""What a scenario meets outside its loop: clocks, random numbers, threads, and calls that block.

A run has one `Surroundings`, which its loop's thread and its other threads find by `present()`. The stand-ins
for the standard library's functions (`stand_ins.py`) end up here. For every other thread there is none, and
they call the real function.

Whatever would block is a wait in virtual time. A thread gives its turn back for it. The loop cannot, as it is
in the middle of a task's step. So it lets the threads go until the wait is over, and no other task runs.
"""

from __future__ import annotations

import math
import os
import random
import threading
from collections.abc import Callable

from asyncgert import source
from asyncgert.explorer.choices import SEEDS, Choices, Kind
from asyncgert.explorer.clocks import Clock, Origin
from asyncgert.explorer.held_locks import may_hold_a_lock
from asyncgert.explorer.loop import DeterministicLoop
from asyncgert.explorer.threads import SLEEPS_BEFORE_POLLING, never, this_thread

# Lets threads go until the test holds or the virtual time has come. It returns early if none of them can.
RunThreads = Callable[[Callable[[], bool], float], None]


class _Present(threading.local):
    surroundings: Surroundings | None = None


_present = _Present()


def present() -> Surroundings | None:
    """Those of the calling thread, if a run controls it. To ask puts `v` in the run's string."""
    found = _present.surroundings
    if found is None or this_thread.is_steering or found.loop.is_behind_another_loop():
        return None
    found.were_met = True
    return found


def make_present(surroundings: Surroundings | None) -> Surroundings | None:
    """For the calling thread. Returns those that it had."""
    before, _present.surroundings = _present.surroundings, surroundings
    return before


if hasattr(os, "register_at_fork"):  # a child has none of the run's threads
    os.register_at_fork(after_in_child=lambda: make_present(None))


class Surroundings:
    def __init__(
        self, loop: DeterministicLoop, choices: Choices, origin: Origin, run_threads: RunThreads
    ) -> None:
        self.loop = loop
        self.were_met = False
        self.time, self.monotonic = (Clock(start, loop.time) for start in origin)
        self.seeded: random.Random | None = None
        self._choices = choices
        self._run_threads = run_threads

    def random(self) -> random.Random:
        """Its seed is chosen at the first draw, so a scenario that makes none has no such choice."""
        if self.seeded is None:
            self._choices.is_complete = False  # no search will try every seed
            # Not the number itself, or this would repeat the draws of `device.rng`.
            self.seeded = random.Random(len(SEEDS) + self._choices.choose(Kind.DRAW, SEEDS))
        return self.seeded

    def wait(self, is_over: Callable[[], bool], seconds: float | None = None) -> float:
        """Block the caller until `is_over`, or for `seconds`.

        Returns the seconds that are left if the loop's thread has run out of threads to wait for, or else 0.
        """
        seconds = math.inf if seconds is None else seconds
        if is_over() or seconds <= 0:
            return 0
        if (call := this_thread.call) is not None:
            call.sleeps = 0
            call.wait(is_over, seconds)
            return 0
        deadline = self.loop.time() + seconds
        self._run_threads(is_over, deadline)
        return 0 if is_over() else max(deadline - self.loop.time(), 0)

    def pass_time(self, seconds: float) -> None:
        """Nobody else goes meanwhile."""
        self.loop.advance(self.loop.time() + seconds)

    def sleep(self, seconds: float) -> None:
        if (call := this_thread.call) is None:
            deadline = self.loop.time() + seconds
            self._run_threads(never, deadline)
            self.loop.advance(deadline)
            return
        is_free = not may_hold_a_lock(source.calls())
        call.sleeps = 0 if is_free and seconds else call.sleeps + 1
        is_polling = call.sleeps > SLEEPS_BEFORE_POLLING
        if not (is_free or is_polling):
            self.pass_time(seconds)
        elif seconds:
            call.sleep(seconds)
        elif is_polling:
            call.poll()
        else:
            call.pause(lets_others_pass=True)

    def let_others_go(self) -> None:
        """A point at which a real thread is likely to be overtaken."""
        if (call := this_thread.call) is not None and not may_hold_a_lock(source.calls()):
            call.pause()
