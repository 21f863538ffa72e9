"""Happens-before, built as the host enqueues: it *places* each op, which is to work out the op's clock.

An op comes after three things: the previous op of its stream, the ops that it waits for, and all that the
host had seen end when it enqueued the op. Its clock is the join of theirs.

Most ops are placed at once. But which record releases a wait for a notify or a flag, what a callback
touches, and whom a collective meets, are known only when they run. So these are *held* until then, and
whatever follows them must wait:

    1   b: wait n      held
    2   b: read x      not placed, since op 1 is not
    3   a: write x     placed
    4   a: record n    placed
        The device runs 3, 4 and 1. Now 1 is placed after 4, and then 2, which so follows the write.

Invariants:

- An op is placed after all that happens before it, and otherwise in the host's order as far as possible.
- Nothing is settled that some unplaced op does not follow. What the host learns meanwhile is kept in the
  host's own clock, so that op 2 gets no order from a `synchronize` that came after it was enqueued.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush

from asyncgert.ordering.clocks import CheckedOp, CheckedStream, Clock, advance, has_seen, join, settle


class HappensBefore:
    """Calls `judge(op, is_needless)` as it places each op. Only a wait can be needless."""

    def __init__(self, judge: Callable[[CheckedOp, bool], None]) -> None:
        self.host = CheckedStream(0, "host")
        self._judge = judge
        self._count = 0  # of the ops so far
        self._host_clock: Clock = {}  # what the host has seen end, and is not settled yet
        self._last_settled: Clock = {}
        self._unplaced: deque[CheckedOp] = deque()  # the oldest first; `settle` drops the placed ones

    def enqueue(self, op: CheckedOp, after: Sequence[CheckedOp], held: bool) -> None:
        """`after` are the ops that it waits for. A `held` op is placed only after its `release`."""
        stream = op.stream
        previous, stream.last = stream.last, op
        self._count += 1
        op.index, op.clock, op.after = self._count, self._host_clock, after
        if held or self._unplaced:
            op.missing = int(held)
            self._count_missing(op, after if previous is None else (previous, *after))
        if op.missing:
            self._unplaced.append(op)
        else:
            self._place(op)

    def release(self, op: CheckedOp, after: Sequence[CheckedOp]) -> None:
        """A held op has run: place it, and then all that waited only for it. Call `settle` next."""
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
        """The host itself reads, writes or frees. That is over before it enqueues anything else."""
        self._count += 1
        op.index, op.clock = self._count, self._host_clock
        self._judge(op, False)
        self.host_waited([op])

    def host_waited(self, ops: Iterable[CheckedOp]) -> None:
        """The host has seen `ops` end, and so all that they follow."""
        for op in ops:
            stream, clock = op.stream, self._host_clock
            stream.awaited = max(stream.awaited, op.index)
            if not has_seen(clock, stream, op.index):
                if not stream.is_host and not has_seen(clock, op.origin[0], op.origin[1]):
                    clock = join(clock, op.clock)
                self._host_clock = advance(clock, op)
                if not self._unplaced:
                    self.settle()

    def host_has_seen(self, op: CheckedOp) -> bool:
        return has_seen(self._host_clock, op.stream, op.index)

    def settle(self) -> None:
        """Settle what the host knew when it enqueued the oldest unplaced op, or else all that it knows."""
        unplaced = self._unplaced
        while unplaced and not unplaced[0].missing:
            unplaced.popleft()
        known = unplaced[0].clock if unplaced else self._host_clock
        settle(known, self._last_settled)
        self._last_settled = known
        if not unplaced:
            self._host_clock = {}

    def _count_missing(self, op: CheckedOp, earlier_ops: Iterable[CheckedOp]) -> None:
        for earlier in earlier_ops:
            if earlier.missing:
                op.missing += 1
                if earlier.followers is None:
                    earlier.followers = []
                earlier.followers.append(op)

    def _place(self, op: CheckedOp) -> None:
        """Give `op` its clock, and have it judged. All that it follows has been placed."""
        # It starts from the previous op of its stream, and from what the host knew.
        stream, host_knew = op.stream, op.clock
        if host_knew:
            op.clock, op.origin = join(stream.clock, host_knew), (stream, op.index)
        else:
            op.clock, op.origin = stream.clock, stream.origin

        # Then it takes in each op that it waits for. A record does nothing itself, so to wait for one brings
        # new order only if the work before it is new. Two records in a row stand for the same work.
        brings_order = False
        for earlier in op.after:
            if earlier.stream is not stream and not has_seen(op.clock, earlier.stream, earlier.last_effect):
                brings_order = True
            if not op.follows(earlier):
                op.learn_from(earlier)
        is_work = op.role == "work"
        is_needless = (
            not is_work and op.role == "wait" and not brings_order and _can_be_removed(op, host_knew)
        )

        # The stream's next op starts from here.
        if is_work or brings_order or op.role not in ("record", "wait"):
            stream.last_effect = op.index
        stream.clock, stream.origin = op.clock, op.origin
        op.last_effect, op.after = stream.last_effect, ()
        self._judge(op, is_needless)


def _can_be_removed(wait: CheckedOp, host_knew: Clock) -> bool:
    """For a wait that brought no new order."""
    if not wait.after:  # it had no record, which is a warning of its own
        return False
    record = wait.after[0]
    # Under CUDA's default-stream rule a record can bring order itself, and it would go with a `wait_stream`.
    if record.last_effect == record.index:
        return False
    # What the host happened to know, as from a `query`, it may not know under another timing.
    return not has_seen(host_knew, record.stream, record.last_effect)
