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
from collections.abc import Iterable
from functools import partial

from asyncgert.ordering import wording
from asyncgert.ordering.bits import Bits
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.findings import Finding
from asyncgert.ordering.happens_before import HappensBefore
from asyncgert.ordering.history import Conflicts
from asyncgert.ordering.ledger import Ledger, NeededWaits
from asyncgert.ordering.reuse import CheckedMemory, FreedUse, Pools
from asyncgert.ranges import Ranges


class Checker:
    """Tell it of each op in the host's order.

    A callback, or a wait for a notify or a flag, is *held*: it can be judged only when it has run, so tell
    `release` of it then.
    """

    def __init__(self) -> None:
        self._findings = Ledger()
        self._warnings = Ledger()
        self.order = HappensBefore(self._judge)
        self.pools = Pools()
        self.bits = Bits(self.order, partial(self._findings.add, "lost-signal"))
        self.needed = NeededWaits()
        self._undecided_reuses: list[tuple[FreedUse, CheckedMemory, CheckedOp]] = []
        self.saw_bits = False  # if so, a fix must not wait for a whole stream, which could deadlock

    @property
    def findings(self) -> list[Finding]:
        self.bits.conclude()
        return list(self._findings.entries.values())

    @property
    def warnings(self) -> list[Finding]:
        return [warning for warning in self._warnings.entries.values() if not self.needed.refute(warning)]

    def touch(self, op: CheckedOp, memory: CheckedMemory, ranges: Ranges, writes: bool) -> None:
        """Add an access to an op that is about to be enqueued, or to a callback that is running."""
        if not ranges:
            return
        free = memory.freed
        if free is None or op.index < free.index:  # a callback may have been enqueued before the free
            is_first = memory.pool is not None and memory.note_use(op)
            op.accesses.append((memory, ranges, writes, is_first))
        else:
            self._findings.add("use-after-free", (free, op), partial(wording.use_of_freed, memory, free, op))

    def release(self, op: CheckedOp, record: CheckedOp | None) -> None:
        """A held op has run: a callback, or a wait that `record` let pass."""
        after = op.after if record is None else [*op.after, op.bit.released(op, record)]
        self.order.release(op, after)
        reuses, self._undecided_reuses = self._undecided_reuses, []
        for reuse in reuses:
            self._judge_reuse(*reuse)
        self.order.settle()

    def free(self, memory: CheckedMemory, op: CheckedOp, marked: Iterable[CheckedStream]) -> None:
        """The host frees `memory`. `marked` are the streams that `record_stream` named."""
        self.order.host_acts(op)
        memory.freed = op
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
            for memory, ranges, writes, is_first in op.accesses:
                if conflicts := memory.history.access(ranges, op, writes):
                    self._report_races(memory, op, writes, conflicts)
                if is_first and memory.inherited:  # later ops of this stream follow all that this one does
                    self._check_reuse(memory, op)
            op.accesses.clear()
        elif is_needless:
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
        by_op: defaultdict[CheckedOp, Conflicts] = defaultdict(list)
        for conflict in conflicts:
            by_op[conflict.other].append(conflict)
        for other, overlap in by_op.items():
            self._findings.add(
                "race", (other, op), partial(wording.race, memory, op, writes, overlap, self.saw_bits)
            )

    def _check_reuse(self, memory: CheckedMemory, op: CheckedOp) -> None:
        for freed_uses, count in memory.inherited:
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
            describe = partial(wording.early_reuse, old, new, op, self.saw_bits)
            self._findings.add("use-after-free", (old.use, old.free, op), describe)
