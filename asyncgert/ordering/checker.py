"""Judges the order of a program's ops. It knows nothing of the device that runs them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from asyncgert.ordering import wording
from asyncgert.ordering.bits import Bits
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.findings import Finding
from asyncgert.ordering.happens_before import HappensBefore
from asyncgert.ordering.history import Conflict
from asyncgert.ordering.ledger import Ledger, NeededWaits
from asyncgert.ordering.reuse import CheckedMemory, Leftover, Pools
from asyncgert.ranges import Ranges

# The memory, its bytes, whether they are written, and whether this may be their stream's first use of it.
Access = tuple[CheckedMemory, Ranges, bool, bool]


class Checker:
    """Tell it of each op in the host's order, and of each held op once more, when it has run."""

    def __init__(self) -> None:
        self.order = HappensBefore(self._judge)
        self.pools = Pools()
        self.bits = Bits(self.order, partial(self._find, "lost-signal"))
        self._findings = Ledger()
        self._warnings = Ledger()
        self.needed = NeededWaits()
        self._suspects: list[tuple[Leftover, CheckedMemory, CheckedOp]] = []
        self.saw_bits = False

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
        if free is None or op.index < free.index:
            op.accesses.append((memory, ranges, writes, memory.pool is not None and memory.note_use(op)))
        else:
            self._find("use-after-free", (free, op), partial(wording.use_of_freed, memory, free, op))

    def release(self, op: CheckedOp, record: CheckedOp | None) -> None:
        """A held op has run: a callback, or a wait that `record` let pass."""
        after = op.after if record is None else [*op.after, op.bit.released(op, record)]
        self.order.release(op, after)
        suspects, self._suspects = self._suspects, []
        for suspect in suspects:
            self._judge_reuse(*suspect)
        self.order.settle()

    def free(self, memory: CheckedMemory, op: CheckedOp, marked: Iterable[CheckedStream]) -> None:
        """`marked` are the streams that `record_stream` named."""
        self.order.host_acts(op)
        memory.freed = op
        self.pools.free(memory, op, tuple(stream.last for stream in marked if stream.last is not None))

    def empty_wait(self, event: str, wait: CheckedOp) -> None:
        wait.stream.empty_wait = wait
        self.needed.add(wait.name, wait.site)
        self._warn("empty-wait", (wait,), partial(wording.empty_wait, event, wait))

    def replaced_record(self, event: str, first: CheckedOp, second: CheckedOp) -> None:
        self._warn("replaced-record", (first, second), partial(wording.replaced_record, event, first, second))

    def report(self, finding: Finding) -> None:
        self._findings.add(finding.kind, finding.ops, finding.sites, lambda: finding)

    def _judge(self, op: CheckedOp, implied: bool) -> None:
        if op.role == "work":
            for memory, ranges, writes, is_first in op.accesses:
                if conflicts := memory.history.access(ranges, op, writes):
                    self._report_races(memory, op, writes, conflicts)
                if is_first and memory.inherited:
                    self._check_reuse(memory, op)
            op.accesses.clear()
        elif implied:
            if not self.needed.include(op.name, op.site):
                self._warn("needless-wait", (op,), partial(wording.needless_wait, op))
        elif op.role == "wait":
            if op.stream.empty_wait is not op:
                op.stream.empty_wait = None
            self.needed.add(op.name, op.site)
        elif op.role != "record":
            self.bits.judge(op)

    def _report_races(
        self, memory: CheckedMemory, op: CheckedOp, writes: bool, conflicts: list[Conflict]
    ) -> None:
        by_op: defaultdict[CheckedOp, list[Conflict]] = defaultdict(list)
        for conflict in conflicts:
            by_op[conflict[2]].append(conflict)
        for other, overlap in by_op.items():
            self._find("race", (other, op), partial(wording.race, memory, op, writes, overlap, self.saw_bits))

    def _check_reuse(self, memory: CheckedMemory, op: CheckedOp) -> None:
        for leftovers, count in memory.inherited:
            for leftover in leftovers[:count]:
                if not op.follows(leftover.use):
                    self._judge_reuse(leftover, memory, op)

    def _judge_reuse(self, old: Leftover, new: CheckedMemory, op: CheckedOp) -> None:
        if old.is_covered:
            return
        if old.may_yet_be_covered:
            self._suspects.append((old, new, op))
        else:
            word = partial(wording.early_reuse, old, new, op, self.saw_bits)
            self._find("use-after-free", (old.use, old.free, op), word)

    def _find(self, kind: str, ops: Sequence[CheckedOp], word: Callable[[], Finding]) -> None:
        self._findings.add(kind, [op.name for op in ops], [op.site for op in ops], word)

    def _warn(self, kind: str, ops: Sequence[CheckedOp], word: Callable[[], Finding]) -> None:
        self._warnings.add(kind, [op.name for op in ops], [op.site for op in ops], word)
