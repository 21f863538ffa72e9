"""Happens-before, built as the host enqueues.

Most steps are placed at once. Which record releases a notify's wait, and what a callback touches, are known
only when they run, so these are held, and so is whatever follows them. Steps are thus placed in some order
that happens-before allows, and in the host's order as far as it does.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush

from asyncgert.ordering.clocks import Clock, Step, Track, advance, has_seen, join, settle


class Timeline:
    """Calls `judge(step, implied)` as it places each step.

    `implied` says that the device's other order already put the step after all that it names in `after`.
    """

    def __init__(self, judge: Callable[[Step, bool], None]) -> None:
        self.host = Track(0, "host")
        self._judge = judge
        self._indices = itertools.count(1)
        self._host_clock: Clock = {}  # what the host has learnt since the oldest unplaced step
        self._last_settled: Clock = {}
        self._unplaced: deque[Step] = deque()

    def enqueue(self, step: Step, after: Sequence[Step], held: bool) -> None:
        track = step.track
        previous, track.last = track.last, step
        step.index, step.clock, step.after = next(self._indices), self._host_clock, after
        if held or self._unplaced:
            step.missing = int(held)
            self._await(step, after if previous is None else (previous, *after))
        if step.missing:
            self._unplaced.append(step)
        else:
            self._place(step)

    def release(self, step: Step, after: Sequence[Step]) -> None:
        """A held step has run, so all that it followed has too. Call `settle` next."""
        step.after = after
        step.missing -= 1
        ready = [] if step.missing else [(step.index, step)]
        while ready:
            step = heappop(ready)[1]
            self._place(step)
            followers, step.followers = step.followers or (), None
            for follower in followers:
                follower.missing -= 1
                if not follower.missing:
                    heappush(ready, (follower.index, follower))

    def host_acts(self, step: Step) -> None:
        step.index, step.clock = next(self._indices), self._host_clock
        self._judge(step, False)
        self.host_waited([step])

    def host_waited(self, steps: Iterable[Step]) -> None:
        for step in steps:
            track, clock = step.track, self._host_clock
            track.awaited = max(track.awaited, step.index)
            if not has_seen(clock, track, step.index):
                if not track.is_host and not has_seen(clock, *step.origin):
                    clock = join(clock, step.clock)
                self._host_clock = advance(clock, step)
                if not self._unplaced:
                    self.settle()

    def host_has_seen(self, step: Step) -> bool:
        return has_seen(self._host_clock, step.track, step.index)

    def settle(self) -> None:
        """Take for granted from now on what the host knew when it enqueued the oldest unplaced step."""
        unplaced = self._unplaced
        while unplaced and not unplaced[0].missing:
            unplaced.popleft()
        known = unplaced[0].clock if unplaced else self._host_clock
        settle(known, self._last_settled)
        self._last_settled = known
        if not unplaced:
            self._host_clock = {}

    def _await(self, step: Step, earlier_steps: Iterable[Step]) -> None:
        for earlier in earlier_steps:
            if earlier.missing:
                step.missing += 1
                if earlier.followers is None:
                    earlier.followers = []
                earlier.followers.append(step)

    def _place(self, step: Step) -> None:
        track, host_knew = step.track, step.clock
        if host_knew:
            step.clock, step.origin = join(track.clock, host_knew), (track, step.index)
        else:
            step.clock, step.origin = track.clock, track.origin
        brings_order = implied = False
        for earlier in step.after:
            # Waiting for a record means waiting for the work before it, which a second record may share.
            if earlier.track is not track and not has_seen(step.clock, earlier.track, earlier.since):
                brings_order = True
            if not step.follows(earlier):
                step.learn_from(earlier)
        if step.role == "wait" and step.after and not brings_order:
            # By the default-stream rule a record may bring order itself, and `wait_stream` makes one.
            record = step.after[0]
            implied = record.since != record.index and not has_seen(host_knew, record.track, record.since)
        if brings_order or step.role not in ("record", "wait"):
            track.since = step.index
        track.clock, track.origin = step.clock, step.origin
        step.since, step.after = track.since, ()
        self._judge(step, implied)
