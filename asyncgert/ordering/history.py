"""Who last read and wrote each byte of one piece of memory."""

from __future__ import annotations

from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ranges import RangeMap, Ranges

Conflict = tuple[int, int, CheckedOp, bool]  # the bytes, the other op, and whether that one wrote them

_FEW_WRITERS = 64
_SWEEP_EVERY = 64  # ranges, at least


class Spans(RangeMap[CheckedOp]):
    """Sorted, separate byte ranges, each with the op that read it, or that wrote it."""

    __slots__ = ("written",)

    def __init__(self, written: bool = False) -> None:
        self.written = written

    def unordered(self, ranges: Ranges, op: CheckedOp) -> list[Conflict]:
        """The parts of `ranges` whose op does not happen before `op`."""
        found: list[Conflict] = []
        if not self or (len(self) == 1 and op.follows(self[0][2])):
            return found
        for start, stop in ranges:
            for low, high, other in self.overlapping(start, stop):
                if not op.follows(other):
                    found.append((max(low, start), min(high, stop), other, self.written))
        return found


class History:
    """Each byte's last write, and the reads since that no later read follows.

    Forgetting the others loses no verdict: what races with a forgotten access also races with the one that
    displaced it, unless those two raced, which was reported.
    """

    __slots__ = ("_credit", "_parallel_reads", "_reads", "_writers", "_writes")

    def __init__(self) -> None:
        self._writes = Spans(written=True)
        self._writers: dict[CheckedStream, CheckedOp] = {}
        self._reads = Spans()
        self._parallel_reads: dict[CheckedStream, Spans] = {}
        self._credit = _SWEEP_EVERY

    def access(self, ranges: Ranges, op: CheckedOp, writes: bool) -> list[Conflict]:
        """Add an access, and return the earlier ones that it races with."""
        self._credit -= len(ranges)
        if self._credit < 0:
            self._sweep()
        if writes:
            return self._write(ranges, op)
        spans = self._parallel_reads.get(op.stream)
        if spans is None:
            spans = self._reads
            if spans and spans.unordered(ranges, op):
                spans = self._parallel_reads[op.stream] = Spans()
        spans.assign(ranges, op)
        # Asking each writer first keeps a read of a whole buffer cheap after many small writes.
        writers = self._writers.values()
        if len(self._writes) > len(writers) <= _FEW_WRITERS and all(map(op.follows, writers)):
            return []
        return self._writes.unordered(ranges, op)

    def _write(self, ranges: Ranges, op: CheckedOp) -> list[Conflict]:
        conflicts = self._writes.unordered(ranges, op)
        self._writes.assign(ranges, op)
        self._writers[op.stream] = op
        for spans in (self._reads, *self._parallel_reads.values()):
            if spans:
                conflicts += spans.unordered(ranges, op)
                spans.assign(ranges, None)
        if self._parallel_reads:
            self._drop_empty_readers()
        return conflicts

    def _sweep(self) -> None:
        """Drop what the host has seen end. This runs each time that the history may have doubled."""
        everything = self._writes, self._reads, *self._parallel_reads.values()
        for spans in everything:
            spans[:] = [span for span in spans if not span[2].is_settled]
        self._drop_empty_readers()
        self._writers = {stream: op for stream, op in self._writers.items() if not op.is_settled}
        self._credit = _SWEEP_EVERY + len(self._writers) + sum(map(len, everything))

    def _drop_empty_readers(self) -> None:
        self._parallel_reads = {stream: spans for stream, spans in self._parallel_reads.items() if spans}
