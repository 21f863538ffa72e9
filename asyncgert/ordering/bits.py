"""Finds signals that can get lost.

A notify or a flag is one bit. A record sets it, and a wait blocks until it is set. A notify's wait then
clears the bit, and a flag's leaves that to a reset. So a wait can hang in three ways:

    merged     a: record  record             the second record finds the bit set and does nothing,
               b: wait    wait               so b's second wait hangs

    stranded   a: record                     b's reset may clear the flag before c has reached its wait
               b: wait    reset
               c: wait

    taken      a: record  wait for b  record     c may take the notify's first record, and the second
               b: wait                           comes only once b has passed
               c: wait

All three are judged by order, so a run in which every wait passed shows them too. `Bit` finds merged records,
`FlagBit` stranded waits, and `NotifyBit` taken records.

A wait that misses one record is saved by a later one, unless that record itself comes after the wait. So the
last two are only *suspected* at first, and are reported once no record that could save the wait can come.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from asyncgert.ordering import wording
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.findings import Finding
from asyncgert.ordering.happens_before import HappensBefore

_SWEEP_EVERY = 16  # ops, at least
_Report = Callable[[Sequence[CheckedOp], Callable[[], Finding]], None]


class Bits:
    """Keeps those of a device's flags and notifies that are under suspicion."""

    def __init__(self, order: HappensBefore, report: _Report) -> None:
        self.order = order
        self.report = report
        self.records_enqueued = 0
        self.flags: dict[FlagBit, None] = {}
        self.notifies: dict[NotifyBit, None] = {}
        self._sweep_at = _SWEEP_EVERY

    def judge(self, op: CheckedOp) -> None:
        """Call this as an op that acts on a bit is placed."""
        if op.role == "set":
            for notify in list(self.notifies):
                notify.consider_rescue(op)
        op.bit.judge(op)
        if len(self.flags) > self._sweep_at:
            self.conclude()

    def conclude(self) -> None:
        """Report what nothing can save any more."""
        for bit in (*self.flags, *self.notifies):
            bit.conclude()
        self._sweep_at = _SWEEP_EVERY + 2 * len(self.flags)


class Bit:
    """What a flag and a notify share: between two records, something must clear the bit."""

    cleared_by: str

    def __init__(self, name: str, bits: Bits) -> None:
        self.name = name
        self._bits = bits
        self._record: CheckedOp | None = None  # the latest
        self._clears: dict[CheckedStream, CheckedOp] = {}  # the first on each stream that follows that record
        # The other two rules assume that records come in a fixed order, so they are silent after a merge.
        self._has_merged = False

    def judge(self, op: CheckedOp) -> None:
        # Each record must follow a clear that follows the previous record. Older ones need no check.
        previous = self._record
        if op.role == "clear":
            if previous is not None and op.follows(previous):
                self._clears.setdefault(op.stream, op)
        elif op.role == "set":
            if previous is not None and not any(map(op.follows, self._clears.values())):
                self._has_merged = True
                first, second = sorted((previous, op), key=lambda record: record.index)
                describe = partial(wording.merged_records, self.name, self.cleared_by, first, second)
                self._bits.report((first, second), describe)
            self._record, self._clears = op, {}

    def released(self, wait: CheckedOp, record: CheckedOp) -> CheckedOp:
        """`record` has let `wait` pass, which is yet to be placed. Returns the record to place it after."""
        return record

    def judge_stuck(self, wait: CheckedOp) -> None:
        """`wait` hangs in this run."""

    def conclude(self) -> None:
        """Report each suspicion that has become certain."""


class _Round(NamedTuple):
    """A record of a flag, and the resets that end it."""

    record: CheckedOp
    resets: dict[CheckedStream, CheckedOp]  # the first on each stream that follows it


class _Reset(NamedTuple):
    op: CheckedOp
    follows_record: bool  # the flag's latest; if not, either of the two may come first


class _Stranding(NamedTuple):
    """The record, the reset and the wait may run in this order."""

    record: CheckedOp
    reset: _Reset
    wait: CheckedOp


@dataclass(slots=True)
class _Waiter:
    """One stream's waits that no record follows yet, and the first of them that a reset may strand."""

    waits: deque[CheckedOp] = field(default_factory=deque)
    stranding: _Stranding | None = None


class FlagBit(Bit):
    """A wait is suspect if some reset does not follow it, and so may run first.

    A later record that follows the reset, but not the wait, sets the flag again and saves the wait. Once a
    record follows the wait, or the host has seen the wait end, all later records follow the wait too. Then
    none can save it, and the suspicion is reported.

    A wait may also come too early, and pass by an old record whose reset has yet to run. So it is placed
    after the oldest record that it could have found, whichever let it pass in this run.
    """

    cleared_by = "reset"

    def __init__(self, name: str, bits: Bits) -> None:
        super().__init__(name, bits)
        self._rounds: deque[_Round] = deque()
        self._resets: dict[CheckedStream, _Reset] = {}  # the latest on each stream that no record follows
        self._waiters: dict[CheckedStream, _Waiter] = {}
        # Each stream's latest wait that a record follows, with the record before that. Nothing can save it.
        self._past_saving: dict[CheckedStream, tuple[CheckedOp, CheckedOp]] = {}
        self._until_sweep = _SWEEP_EVERY

    def judge(self, op: CheckedOp) -> None:
        if op.role == "pass":
            self._passed(op)
        elif op.role == "clear":
            self._was_reset(op)
        previous = self._record
        super().judge(op)
        if op.role == "set":
            self._recorded(op, previous)
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self._sweep()

    def released(self, wait: CheckedOp, record: CheckedOp) -> CheckedOp:
        if self._has_merged:
            return record
        # The oldest record of which no reset is sure to come before the wait.
        rounds = self._rounds
        oldest = bisect_left(
            rounds, True, key=lambda round: not any(map(wait.is_reached_after, round.resets.values()))
        )
        return rounds[oldest].record if oldest < len(rounds) else record

    def judge_stuck(self, wait: CheckedOp) -> None:
        # A wait that comes after the record's reset in every timing simply lacks a record.
        resets = list(self._resets.values())
        is_spent = any(reset.follows_record and wait.is_reached_after(reset.op) for reset in resets)
        if self._record is not None and resets and not is_spent:
            self._report(_Stranding(self._record, resets[0], wait))

    def conclude(self) -> None:
        self._bits.flags.pop(self, None)
        for waiter in self._waiters.values():
            if waiter.stranding is not None and waiter.stranding.wait.is_settled:
                self._report(waiter.stranding)
                waiter.stranding = None
            elif waiter.stranding is not None:
                self._bits.flags[self] = None

    def _passed(self, wait: CheckedOp) -> None:
        waiter = self._waiters.setdefault(wait.stream, _Waiter())
        waiter.waits.append(wait)
        if self._resets:  # they were placed before this wait, so none of them follows it
            self._suspect(waiter, next(iter(self._resets.values())))

    def _was_reset(self, op: CheckedOp) -> None:
        reset = _Reset(op, self._record is not None and op.follows(self._record))
        self._resets[op.stream] = reset
        for waiter in self._waiters.values():
            self._suspect(waiter, reset)
        if reset.follows_record:
            return
        # It may run before the latest record, and so strand a wait of an earlier round, or end that round.
        for record, wait in self._past_saving.values():
            if not op.follows(wait):
                self._report(_Stranding(record, reset._replace(follows_record=op.follows(record)), wait))
        if followed := bisect_left(self._rounds, True, key=lambda round: not op.follows(round.record)):
            self._rounds[followed - 1].resets.setdefault(op.stream, op)

    def _recorded(self, record: CheckedOp, previous: CheckedOp | None) -> None:
        """Start a round. Each suspect wait is now either saved, or past saving, or suspect anew."""
        self._rounds.append(_Round(record, self._clears))
        resets = [reset.op for reset in self._resets.values() if not record.follows(reset.op)]
        self._resets = {op.stream: _Reset(op, follows_record=False) for op in resets}
        waiters, self._waiters = self._waiters, {}
        for stream, waiter in waiters.items():
            assert previous is not None  # a wait has passed
            stranding, waiter.stranding = waiter.stranding, None
            if stranding is not None and record.follows(stranding.wait):
                self._report(stranding)
            while waiter.waits and record.follows(waiter.waits[0]):
                self._past_saving[stream] = previous, waiter.waits.popleft()
            if waiter.waits:  # this record saves them from the resets that it follows
                self._waiters[stream] = waiter
                for reset in self._resets.values():
                    self._suspect(waiter, reset)

    def _suspect(self, waiter: _Waiter, reset: _Reset) -> None:
        """Keep the earliest of the stream's waits that the reset does not follow."""
        waits = waiter.waits
        first = bisect_left(waits, True, key=lambda wait: not reset.op.follows(wait))
        if first < len(waits) and (not waiter.stranding or waits[first].index < waiter.stranding.wait.index):
            assert self._record is not None
            waiter.stranding = _Stranding(self._record, reset, waits[first])
            self._bits.flags[self] = None

    def _report(self, stranding: _Stranding) -> None:
        record, (reset, follows_record), wait = stranding
        if not self._has_merged:
            describe = partial(wording.stranded_wait, self.name, record, reset, wait, follows_record)
            self._bits.report((record, reset, wait), describe)

    def _sweep(self) -> None:
        """Drop what is settled. This runs whenever the size may have doubled."""
        self.conclude()
        while len(self._rounds) > 1 and self._rounds[1].record.is_settled:
            self._rounds.popleft()
        for waiter in self._waiters.values():
            while waiter.waits and waiter.waits[0].is_settled:
                waiter.waits.popleft()
        self._waiters = {stream: waiter for stream, waiter in self._waiters.items() if waiter.waits}
        self._past_saving = {at: pair for at, pair in self._past_saving.items() if not pair[1].is_settled}
        for stream in [stream for stream, reset in self._resets.items() if reset.op.is_settled][1:]:
            del self._resets[stream]  # one of them is enough to keep the flag clear
        self._until_sweep = _SWEEP_EVERY + len(self._waiters) + len(self._past_saving) + len(self._resets)


class _Theft(NamedTuple):
    """`thief` may take `record` from `victim`. In this run it got `next_record`, which follows `victim`."""

    record: CheckedOp
    victim: CheckedOp
    next_record: CheckedOp
    thief: CheckedOp


class NotifyBit(Bit):
    """A wait is suspect if it may be reached before the previous one has passed, and so take its record.

    That is harmless if the waiters are interchangeable, as when each answers or passes the signal on. So it
    is reported only if the thief leads to no record at all, of any bit, that could set things going again.
    """

    cleared_by = "wait"

    def __init__(self, name: str, bits: Bits) -> None:
        super().__init__(name, bits)
        self._taken: tuple[CheckedOp, CheckedOp] | None = None  # the latest wait's record, and that wait
        self._records_then = 0  # how many the host had enqueued, of any bit, when that wait passed
        self._theft: _Theft | None = None

    def released(self, wait: CheckedOp, record: CheckedOp) -> CheckedOp:
        taken, self._taken = self._taken, (record, wait)
        records = self._bits.records_enqueued
        has_new_records, self._records_then = records > self._records_then, records
        if taken is None or wait.is_reached_after(taken[1]):
            return record
        # If the host recorded again after it saw one waiter pass, it may well do the same for the other.
        if not (has_new_records and self._bits.order.host_has_seen(taken[1])):
            self.conclude()
            self._theft = _Theft(*taken, record, wait)
            self._bits.notifies[self] = None
        return record

    def consider_rescue(self, record: CheckedOp) -> None:
        """Drop the suspicion if the thief leads to `record`, which may be of any bit."""
        self.conclude()
        theft = self._theft
        # On these two streams the record would be stuck behind the victim.
        if theft is None or record.stream in (theft.victim.stream, theft.next_record.stream):
            return
        if record.follows(theft.thief):
            self._dismiss()

    def conclude(self) -> None:
        if self._theft is None:
            return
        record, victim, next_record, thief = self._theft
        # Had the record been taken, the host would have hung too, and so made no further record.
        host_hangs = any(op.index <= op.stream.awaited for op in (victim, next_record))
        if host_hangs and thief.is_settled:
            self._dismiss()
            if not self._has_merged:
                describe = partial(wording.taken_record, self.name, record, victim, thief)
                self._bits.report((record, thief, victim), describe)

    def _dismiss(self) -> None:
        self._theft = None
        del self._bits.notifies[self]
