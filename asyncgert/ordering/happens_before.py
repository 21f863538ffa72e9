"""Happens-before, built as the host enqueues.

Most ops are placed at once. Which record releases a notify's wait, and what a callback touches, are known
only when they run, so these are held, and so is whatever follows them. Steps are thus placed in some order
that happens-before allows, and in the host's order as far as it does.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush

from asyncgert.ordering.clocks import CheckedOp, CheckedStream, Clock, advance, has_seen, join, settle


class HappensBefore:
    """Calls `judge(op, implied)` as it places each op.

    `implied` says that the device's other order already put the op after all that it names in `after`.
    """

    def __init__(self, judge: Callable[[CheckedOp, bool], None]) -> None:
        self.host = CheckedStream(0, "host")
        self._judge = judge
        self._indices = itertools.count(1)
        self._host_clock: Clock = {}  # what the host has learnt since the oldest unplaced op
        self._last_settled: Clock = {}
        self._unplaced: deque[CheckedOp] = deque()

    def enqueue(self, op: CheckedOp, after: Sequence[CheckedOp], held: bool) -> None:
        stream = op.stream
        previous, stream.last = stream.last, op
        op.index, op.clock, op.after = next(self._indices), self._host_clock, after
        if held or self._unplaced:
            op.missing = int(held)
            self._await(op, after if previous is None else (previous, *after))
        if op.missing:
            self._unplaced.append(op)
        else:
            self._place(op)

    def release(self, op: CheckedOp, after: Sequence[CheckedOp]) -> None:
        """A held op has run, so all that it followed has too. Call `settle` next."""
        op.after = after
        op.missing -= 1
        ready = [] if op.missing else [(op.index, op)]
        while ready:
            op = heappop(ready)[1]
            self._place(op)
            followers, op.followers = op.followers or (), None
            for follower in followers:
                follower.missing -= 1
                if not follower.missing:
                    heappush(ready, (follower.index, follower))

    def host_acts(self, op: CheckedOp) -> None:
        op.index, op.clock = next(self._indices), self._host_clock
        self._judge(op, False)
        self.host_waited([op])

    def host_waited(self, ops: Iterable[CheckedOp]) -> None:
        for op in ops:
            stream, clock = op.stream, self._host_clock
            stream.awaited = max(stream.awaited, op.index)
            if not has_seen(clock, stream, op.index):
                if not stream.is_host and not has_seen(clock, *op.origin):
                    clock = join(clock, op.clock)
                self._host_clock = advance(clock, op)
                if not self._unplaced:
                    self.settle()

    def host_has_seen(self, op: CheckedOp) -> bool:
        return has_seen(self._host_clock, op.stream, op.index)

    def settle(self) -> None:
        """Take for granted from now on what the host knew when it enqueued the oldest unplaced op."""
        unplaced = self._unplaced
        while unplaced and not unplaced[0].missing:
            unplaced.popleft()
        known = unplaced[0].clock if unplaced else self._host_clock
        settle(known, self._last_settled)
        self._last_settled = known
        if not unplaced:
            self._host_clock = {}

    def _await(self, op: CheckedOp, earlier_ops: Iterable[CheckedOp]) -> None:
        for earlier in earlier_ops:
            if earlier.missing:
                op.missing += 1
                if earlier.followers is None:
                    earlier.followers = []
                earlier.followers.append(op)

    def _place(self, op: CheckedOp) -> None:
        stream, host_knew = op.stream, op.clock
        if host_knew:
            op.clock, op.origin = join(stream.clock, host_knew), (stream, op.index)
        else:
            op.clock, op.origin = stream.clock, stream.origin
        brings_order = implied = False
        for earlier in op.after:
            # Waiting for a record means waiting for the work before it, which a second record may share.
            if earlier.stream is not stream and not has_seen(op.clock, earlier.stream, earlier.since):
                brings_order = True
            if not op.follows(earlier):
                op.learn_from(earlier)
        if op.role == "wait" and op.after and not brings_order:
            # By the default-stream rule a record may bring order itself, and `wait_stream` makes one.
            record = op.after[0]
            implied = record.since != record.index and not has_seen(host_knew, record.stream, record.since)
        if brings_order or op.role not in ("record", "wait"):
            stream.since = op.index
        stream.clock, stream.origin = op.clock, op.origin
        op.since, op.after = stream.since, ()
        self._judge(op, implied)
