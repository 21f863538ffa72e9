"""Judges the order of a program's operations, or *ops*. It knows nothing of the device that runs them.

It never looks at when an op ran, only at what the program put before it. That is why one run finds a race
that would show only under another timing. This is how it finds the one between these two launches:

    a.launch(writes=[x[4:]], name="fill")      op 1
    b.launch(reads=[x], name="use")            op 2

1. `touch` attaches to each op the bytes that it reads and writes, and the op is then enqueued.
2. `happens_before.py` *places* the op, which gives it a clock: the latest op of each other stream that is
   sure to be over when it starts. Stream b has waited for nothing, so the clock of "use" is empty.
3. `_judge` hands the op's accesses to the history of x (`history.py`). That knows that "fill" last wrote
   bytes 16:32, and asks whether "use" follows "fill". Its clock has no entry for a, so it does not.
4. `wording.py` makes a Finding of the two ops. The fix is the wait that would add that entry.

`b.wait_stream(a)` would put a record on a, as op 2, and a wait for it on b. The clock of "use" would then be
`{a: 2}`, which covers op 1, and there would be no race.

The same question, `op.follows(earlier)`, decides reuse of memory (`reuse.py`) and lost signals (`bits.py`).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from asyncgert.ordering import wording
from asyncgert.ordering.bits import Bits
from asyncgert.ordering.clocks import CheckedOp, CheckedStream, Interval
from asyncgert.ordering.collectives import CallOrder
from asyncgert.ordering.findings import Finding
from asyncgert.ordering.graph_pools import GraphMemory
from asyncgert.ordering.happens_before import HappensBefore
from asyncgert.ordering.history import Conflict, Conflicts
from asyncgert.ordering.ledger import Ledger, NeededWaits
from asyncgert.ordering.reuse import CheckedMemory, FreedUse, Inherited, Pools
from asyncgert.ranges import RangeMap, Ranges


class Checker:
    """Tell it of each op in the host's order.

    A callback, the end of a collective, or a wait for a notify or a flag, is *held*: it can be judged only
    when it has run, so tell `release` of it then.
    """

    def __init__(self) -> None:
        self._findings = Ledger()
        self._warnings = Ledger()
        self.order = HappensBefore(self._judge)
        self.pools = Pools()
        self.call_order = CallOrder(self.report)
        self.bits = Bits(self.order, partial(self._findings.add, "lost-signal"))
        self.needed = NeededWaits()
        self._undecided_reuses: list[tuple[FreedUse, CheckedMemory, CheckedOp]] = []
        self.saw_bits = self.saw_collectives = False

    @property
    def findings(self) -> list[Finding]:
        self.bits.conclude()
        return list(self._findings.entries.values())

    @property
    def warnings(self) -> list[Finding]:
        return [warning for warning in self._warnings.entries.values() if not self.needed.refute(warning)]

    def forget_findings(self) -> None:
        """So that the same ones are listed anew if they recur."""
        self._findings.clear()
        self._warnings.clear()

    def on_finding(self, tell: Callable[[Finding], object]) -> None:
        """Call `tell` with each new finding, from now on, in place of whoever was told before."""
        self._findings.on_new = tell

    def touch(self, op: CheckedOp, memory: CheckedMemory, ranges: Ranges, writes: bool) -> None:
        """Add an access to an op that is about to be enqueued, or to a callback that is running."""
        if not ranges:
            return
        free = memory.freed
        # A callback may have been enqueued before the free.
        if free is None or op.index < free.index or _stays_for_replay(memory, free, op):
            is_first = memory.pool is not None and memory.note_use(op)
            access = memory, ranges, writes, memory.inherited if is_first else ()
            if op.accesses:
                op.accesses.append(access)
            else:
                op.accesses = [access]
        else:
            self._findings.add("use-after-free", (free, op), partial(wording.use_of_freed, memory, free, op))

    def judge_batch(self, op: CheckedOp) -> None:
        """For sends and receives that are one op: nothing orders them among themselves."""
        written: defaultdict[CheckedMemory, RangeMap[CheckedOp]] = defaultdict(RangeMap)
        for memory, ranges, writes, _ in sorted(op.accesses, key=lambda access: not access[2]):
            if any(written[memory].overlapping(start, stop) for start, stop in ranges):
                self._findings.add("race", (op, op), partial(wording.overlap_in_batch, memory, op))
            if writes:
                written[memory].assign(ranges, op)

    def release(self, op: CheckedOp, released_by: Sequence[CheckedOp]) -> None:
        """A held op has run, after these: a wait's record, or the starts that a collective needed."""
        if op.bit is not None:
            released_by = [op.bit.released(op, record) for record in released_by]
        self.order.release(op, [*op.after, *released_by])
        reuses, self._undecided_reuses = self._undecided_reuses, []
        for reuse in reuses:
            self._judge_reuse(*reuse)
        self.order.settle()

    def free(self, memory: CheckedMemory, op: CheckedOp, marked: Iterable[CheckedStream]) -> None:
        """The host frees `memory`. `marked` are the streams that `record_stream` named."""
        self.order.host_acts(op)
        memory.freed = op
        if memory.graph_pool is None:
            self.pools.free(memory, op, tuple(stream.last for stream in marked if stream.last is not None))

    def empty_wait(self, event: str, wait: CheckedOp) -> None:
        wait.stream.empty_wait = wait
        self.needed.add(wait.name, wait.site)
        self._warnings.add("empty-wait", (wait,), partial(wording.empty_wait, event, wait))

    def replaced_record(self, event: str, first: CheckedOp, second: CheckedOp) -> None:
        self._warnings.add(
            "replaced-record", (first, second), partial(wording.replaced_record, event, first, second)
        )

    def report(self, finding: Finding) -> None:
        """List a finding that the device has made itself."""
        self._findings.add_finding(finding)

    def _judge(self, op: CheckedOp, is_needless: bool) -> None:
        """Called as each op is placed, so every op that happens before it has been judged already."""
        if op.role == "work":
            if op.interval is not None:
                self._judge_interval(op, op.interval)
            uses_graph_pool = False
            for memory, ranges, writes, inherited in op.accesses:
                if conflicts := memory.history.access(ranges, op, writes):
                    self._report_races(memory, op, writes, conflicts)
                if inherited:  # only for a stream's first use, as its later ops follow all that this one does
                    self._check_reuse(memory, inherited, op)
                if memory.graph_pool is not None:
                    uses_graph_pool = True
            if uses_graph_pool:
                self._judge_in_graph_pools(op)
            op.accesses = ()
        elif is_needless and op.replayed is None:  # a capture may need a wait that its replays do not
            if not self.needed.include(op.name, op.site):
                self._warnings.add("needless-wait", (op,), partial(wording.needless_wait, op))
        elif op.role == "wait":
            if op.stream.empty_wait is not op:
                op.stream.empty_wait = None
            self.needed.add(op.name, op.site)
        elif op.role != "record":
            self.bits.judge(op)

    def _report_races(self, memory: CheckedMemory, op: CheckedOp, writes: bool, conflicts: Conflicts) -> None:
        """One finding for each other op, however many ranges the two share."""
        by_op: defaultdict[CheckedOp, list[Conflict]] = defaultdict(list)
        for conflict in conflicts:
            by_op[conflict.other].append(conflict)
        for other, overlap in by_op.items():
            describe = partial(wording.race, memory, op, writes, tuple(overlap), self._needs_event(other, op))
            self._findings.add("race", (other, op), describe)

    def _needs_event(self, one: CheckedOp, other: CheckedOp) -> bool:
        """Whether a fix must wait for one op alone, since a wait for its whole stream could deadlock."""
        return self.saw_bits or (self.saw_collectives and one.stream.device != other.stream.device)

    def _judge_interval(self, end: CheckedOp, interval: Interval) -> None:
        """Finds a write that is ordered after the start and before the end, and so races with neither."""
        end.interval = None
        for memory, ranges, writes, _ in interval.accesses:
            conflicts = memory.history.writes_not_before(ranges, interval.start)
            if isinstance(memory, GraphMemory):
                conflicts += memory.graph_pool.writes_not_before(memory, ranges, interval.start)
            self._report_races(memory, end, writes, conflicts)

    def _judge_in_graph_pools(self, op: CheckedOp) -> None:
        # Reads go first: an op that updates an output in place reads what was there before.
        for memory, ranges, writes, _ in sorted(op.accesses, key=lambda access: access[2]):
            if isinstance(memory, GraphMemory):
                writer = None if writes else memory.overwriter(ranges)
                if writer is not None and op.follows(writer):  # otherwise the two race, which is found below
                    describe = partial(wording.overwritten, memory, writer, op)
                    self._findings.add("use-after-free", (writer, op), describe)
                self._report_races(memory, op, writes, memory.graph_pool.access(memory, ranges, op, writes))

    def _check_reuse(self, memory: CheckedMemory, inherited: Inherited, op: CheckedOp) -> None:
        for freed_uses, count in inherited:
            for freed in freed_uses[:count]:
                if not op.follows(freed.use):
                    self._judge_reuse(freed, memory, op)

    def _judge_reuse(self, old: FreedUse, new: CheckedMemory, op: CheckedOp) -> None:
        """`op` does not follow the old use. That is a bug, unless `record_stream` held the block back."""
        if old.is_covered:
            return
        if old.may_yet_be_covered:  # by an op that is not placed yet
            self._undecided_reuses.append((old, new, op))
        else:
            describe = partial(wording.early_reuse, old, new, op, self._needs_event(old.use, op))
            self._findings.add("use-after-free", (old.use, old.free, op), describe)


def _stays_for_replay(memory: CheckedMemory, free: CheckedOp, op: CheckedOp) -> bool:
    """A graph pool's memory outlives its free, for the work that had been captured by then."""
    if memory.graph_pool is None or op.replayed is None:
        return False
    return op.replayed.captured_id < free.op_id and not memory.graph_pool.is_released
