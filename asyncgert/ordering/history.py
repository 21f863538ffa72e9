"""Who last read and wrote each byte of one piece of memory. This is where races are found.

Two accesses race if they share a byte, one of them writes, and neither follows the other. Ops arrive in an
order that happens-before allows, so an earlier arrival never follows a later one, and one question is enough:
does the new op follow the old one? A read asks that of the last write of its bytes. A write also asks it of
the reads since, and then replaces them all.

    op                     writes afterwards      reads afterwards      asks
    1  a: write 0:8        0:8 by 1
    2  b: read  4:8        0:8 by 1               4:8 by 2              follows 1?
    3  a: write 0:6        0:6 by 3, 6:8 by 1     6:8 by 2              follows 1? follows 2?

To forget an access that a later one replaced loses no verdict. Whatever races with the old one also races
with the new one, unless those two raced, which has been reported. A read is replaced by a later read only if
that follows it, since a write must come after both of two parallel reads.
"""

from __future__ import annotations

from typing import NamedTuple

from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ranges import Entries, Ranges, assign, overlapping

_FEW_WRITERS = 64
_SWEEP_EVERY = 64  # ranges, at least


class Conflict(NamedTuple):
    start: int
    stop: int
    other: CheckedOp
    other_writes: bool


Conflicts = tuple[Conflict, ...]  # mostly empty, and an empty tuple costs nothing
Accesses = Entries[CheckedOp]  # the op that read each byte, or the one that wrote it


class History:
    """Each byte's last write, and the reads since that no later read follows."""

    __slots__ = ("_parallel_reads", "_reads", "_until_sweep", "_writers", "_writes")

    def __init__(self) -> None:
        self._writes: Accesses = []
        self._writers: dict[CheckedStream, CheckedOp] = {}  # each stream's latest write
        self._reads: Accesses = []
        # Most reads follow the ones before, and replace them above. A stream whose reads do not gets its own.
        self._parallel_reads: dict[CheckedStream, Accesses] = {}
        self._until_sweep = _SWEEP_EVERY

    def access(self, ranges: Ranges, op: CheckedOp, writes: bool) -> Conflicts:
        """Add an access, and return the earlier ones that it races with."""
        self._until_sweep -= len(ranges)
        if self._until_sweep < 0:
            self._sweep()
        if writes:
            return self._write(ranges, op)
        accesses = self._parallel_reads.get(op.stream) if self._parallel_reads else None
        if accesses is None:
            accesses = self._reads
            if accesses and _unordered(accesses, ranges, op, False):
                accesses = self._parallel_reads[op.stream] = []
        assign(accesses, ranges, op)
        # After many small writes, it is cheaper to ask about each stream's latest than about every range.
        is_cheaper = len(self._writes) > len(self._writers) <= _FEW_WRITERS
        if is_cheaper and all(map(op.follows, self._writers.values())):
            return ()
        return _unordered(self._writes, ranges, op, True)

    def writes_not_before(self, ranges: Ranges, op: CheckedOp) -> Conflicts:
        return _unordered(self._writes, ranges, op, True)

    def _write(self, ranges: Ranges, op: CheckedOp) -> Conflicts:
        conflicts = _unordered(self._writes, ranges, op, True)
        assign(self._writes, ranges, op)
        self._writers[op.stream] = op
        if self._reads:
            conflicts += _unordered(self._reads, ranges, op, False)
            assign(self._reads, ranges, None)
        if self._parallel_reads:
            for accesses in self._parallel_reads.values():
                conflicts += _unordered(accesses, ranges, op, False)
                assign(accesses, ranges, None)
            self._drop_empty_readers()
        return conflicts

    def _sweep(self) -> None:
        """Drop what is settled, as nothing can race with it. This runs whenever the size may have doubled."""
        everything = self._writes, self._reads, *self._parallel_reads.values()
        for accesses in everything:
            accesses[:] = [(start, stop, op) for start, stop, op in accesses if not op.is_settled]
        self._drop_empty_readers()
        self._writers = {stream: op for stream, op in self._writers.items() if not op.is_settled}
        self._until_sweep = _SWEEP_EVERY + len(self._writers) + sum(map(len, everything))

    def _drop_empty_readers(self) -> None:
        self._parallel_reads = {
            stream: accesses for stream, accesses in self._parallel_reads.items() if accesses
        }


def _unordered(accesses: Accesses, ranges: Ranges, op: CheckedOp, are_writes: bool) -> Conflicts:
    """The parts of `ranges` whose op does not happen before `op`."""
    if not accesses or (len(accesses) == 1 and op.follows(accesses[0][2])):
        return ()
    found = []
    for start, stop in ranges:
        for low, high, other in overlapping(accesses, start, stop):
            if not op.follows(other):
                found.append(Conflict(max(low, start), min(high, stop), other, are_writes))
    return tuple(found)
