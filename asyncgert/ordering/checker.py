"""Judges the order of a program's steps. It knows nothing of the device that runs them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from asyncgert.ordering import wording
from asyncgert.ordering.bits import Bits
from asyncgert.ordering.clocks import Step, Track
from asyncgert.ordering.findings import Finding
from asyncgert.ordering.history import Conflict
from asyncgert.ordering.ledger import Ledger, NeededWaits
from asyncgert.ordering.reuse import Leftover, Memory, Pools
from asyncgert.ordering.timeline import Timeline
from asyncgert.ranges import Ranges

# The memory, its bytes, whether they are written, and whether this may be their track's first use of it.
Access = tuple[Memory, Ranges, bool, bool]


class Checker:
    """Tell it of each step in the host's order, and of each held step once more, when it has run."""

    def __init__(self) -> None:
        self.timeline = Timeline(self._judge)
        self.pools = Pools()
        self.bits = Bits(self.timeline, partial(self._find, "lost-signal"))
        self._findings = Ledger()
        self._warnings = Ledger()
        self.needed = NeededWaits()
        self._suspects: list[tuple[Leftover, Memory, Step]] = []  # of reuse that `record_stream` may cover
        self.saw_bits = False

    @property
    def findings(self) -> list[Finding]:
        self.bits.conclude()
        return list(self._findings.entries.values())

    @property
    def warnings(self) -> list[Finding]:
        return [warning for warning in self._warnings.entries.values() if not self.needed.refute(warning)]

    def touch(self, step: Step, memory: Memory, ranges: Ranges, writes: bool) -> None:
        """Add an access to a step that is about to be enqueued, or to a callback that is running."""
        if not ranges:
            return
        free = memory.freed
        if free is None or step.index < free.index:
            step.accesses.append((memory, ranges, writes, memory.pool is not None and memory.note_use(step)))
        else:
            self._find("use-after-free", (free, step), partial(wording.use_of_freed, memory, free, step))

    def release(self, step: Step, record: Step | None) -> None:
        """A held step has run: a callback, or a wait that `record` let pass."""
        after = step.after if record is None else [*step.after, step.bit.released(step, record)]
        self.timeline.release(step, after)
        suspects, self._suspects = self._suspects, []
        for suspect in suspects:
            self._judge_reuse(*suspect)
        self.timeline.settle()

    def free(self, memory: Memory, step: Step, marked: Iterable[Track]) -> None:
        """`marked` are the streams that `record_stream` named."""
        self.timeline.host_acts(step)
        memory.freed = step
        self.pools.free(memory, step, tuple(track.last for track in marked if track.last is not None))

    def empty_wait(self, event: str, wait: Step) -> None:
        wait.track.empty_wait = wait
        self.needed.add(wait.name, wait.site)
        self._warn("empty-wait", (wait,), partial(wording.empty_wait, event, wait))

    def replaced_record(self, event: str, first: Step, second: Step) -> None:
        self._warn("replaced-record", (first, second), partial(wording.replaced_record, event, first, second))

    def report(self, finding: Finding) -> None:
        self._findings.add(finding.kind, finding.ops, finding.sites, lambda: finding)

    def _judge(self, step: Step, implied: bool) -> None:
        if step.role == "work":
            for memory, ranges, writes, is_first in step.accesses:
                if conflicts := memory.history.access(ranges, step, writes):
                    self._report_races(memory, step, writes, conflicts)
                if is_first and memory.inherited:
                    self._check_reuse(memory, step)
            step.accesses.clear()
        elif implied:
            if not self.needed.include(step.name, step.site):
                self._warn("needless-wait", (step,), partial(wording.needless_wait, step))
        elif step.role == "wait":
            if step.track.empty_wait is not step:
                step.track.empty_wait = None
            self.needed.add(step.name, step.site)
        elif step.role != "record":
            self.bits.judge(step)

    def _report_races(self, memory: Memory, step: Step, writes: bool, conflicts: list[Conflict]) -> None:
        by_step: defaultdict[Step, list[Conflict]] = defaultdict(list)
        for conflict in conflicts:
            by_step[conflict[2]].append(conflict)
        for other, overlap in by_step.items():
            self._find(
                "race", (other, step), partial(wording.race, memory, step, writes, overlap, self.saw_bits)
            )

    def _check_reuse(self, memory: Memory, step: Step) -> None:
        for leftovers, count in memory.inherited:
            for leftover in leftovers[:count]:
                if not step.follows(leftover.use):
                    self._judge_reuse(leftover, memory, step)

    def _judge_reuse(self, old: Leftover, new: Memory, step: Step) -> None:
        if old.is_covered:
            return
        if old.may_yet_be_covered:
            self._suspects.append((old, new, step))
        else:
            word = partial(wording.early_reuse, old, new, step, self.saw_bits)
            self._find("use-after-free", (old.use, old.free, step), word)

    def _find(self, kind: str, steps: Sequence[Step], word: Callable[[], Finding]) -> None:
        self._findings.add(kind, [step.name for step in steps], [step.site for step in steps], word)

    def _warn(self, kind: str, steps: Sequence[Step], word: Callable[[], Finding]) -> None:
        self._warnings.add(kind, [step.name for step in steps], [step.site for step in steps], word)
