"""Who last read and wrote each byte of one piece of memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from asyncgert.ordering.clocks import Step, Track

Ranges = Sequence[tuple[int, int]]  # sorted, separate and not empty
Span = tuple[int, int, Step]
Conflict = tuple[int, int, Step, bool]  # the bytes, the other step, and whether that one wrote them

_FEW_WRITERS = 64
_SWEEP_EVERY = 64  # ranges, at least


class Spans(list[Span]):
    """Sorted, separate byte ranges, each with the step that read it, or that wrote it."""

    __slots__ = ("written",)

    def __init__(self, written: bool = False) -> None:
        self.written = written

    def window(self, start: int, stop: int, low: int = 0) -> tuple[int, int]:
        """The slice of the spans that overlap `start:stop`."""
        first = bisect_left(self, (start,), low)
        if first > low and self[first - 1][1] > start:
            first -= 1
        return first, bisect_left(self, (stop,), first)

    def unordered(self, ranges: Ranges, step: Step) -> list[Conflict]:
        """The parts of `ranges` whose step does not happen before `step`."""
        found: list[Conflict] = []
        if not self or (len(self) == 1 and step.follows(self[0][2])):
            return found
        for start, stop in ranges:
            first, end = self.window(start, stop)
            for low, high, other in self[first:end]:
                if not step.follows(other):
                    found.append((max(low, start), min(high, stop), other, self.written))
        return found

    def assign(self, ranges: Ranges, step: Step | None) -> None:
        """Give `ranges` to `step`, or to nobody. It splices once, as a strided view has many ranges."""
        start, stop = ranges[0]
        if len(ranges) == 1 and (not self or (start <= self[0][0] and self[-1][1] <= stop)):
            self[:] = () if step is None else ((start, stop, step),)
            return
        rebuilt: list[Span] = []
        begin = done = -1
        for start, stop in ranges:
            first, end = self.window(start, stop, max(done, 0))
            if begin < 0:
                begin = done = first
            rebuilt += self[done:first]
            done = end
            if first < end:
                low, _, other = self[first]
                if low < start:
                    rebuilt.append((low, start, other))
                _, high, other = self[end - 1]
                if high > stop:
                    done -= 1
                    self[done] = stop, high, other
            if step is not None:
                rebuilt.append((start, stop, step))
        self[begin:done] = rebuilt


class History:
    """Each byte's last write, and the reads since that no later read follows.

    Forgetting the others loses no verdict: what races with a forgotten access also races with the one that
    displaced it, unless those two raced, which was reported.
    """

    __slots__ = ("_credit", "_parallel_reads", "_reads", "_writers", "_writes")

    def __init__(self) -> None:
        self._writes = Spans(written=True)
        self._writers: dict[Track, Step] = {}
        self._reads = Spans()
        self._parallel_reads: dict[Track, Spans] = {}  # those that could not displace what is in `_reads`
        self._credit = _SWEEP_EVERY

    def access(self, ranges: Ranges, step: Step, writes: bool) -> list[Conflict]:
        """Add an access, and return the earlier ones that it races with."""
        self._credit -= len(ranges)
        if self._credit < 0:
            self._sweep()
        if writes:
            return self._write(ranges, step)
        spans = self._parallel_reads.get(step.track)
        if spans is None:
            spans = self._reads
            if spans and spans.unordered(ranges, step):
                spans = self._parallel_reads[step.track] = Spans()
        spans.assign(ranges, step)
        # Asking each writer first keeps a read of a whole buffer cheap after many small writes.
        writers = self._writers.values()
        if len(self._writes) > len(writers) <= _FEW_WRITERS and all(map(step.follows, writers)):
            return []
        return self._writes.unordered(ranges, step)

    def _write(self, ranges: Ranges, step: Step) -> list[Conflict]:
        conflicts = self._writes.unordered(ranges, step)
        self._writes.assign(ranges, step)
        self._writers[step.track] = step
        for spans in (self._reads, *self._parallel_reads.values()):
            if spans:
                conflicts += spans.unordered(ranges, step)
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
        self._writers = {track: step for track, step in self._writers.items() if not step.is_settled}
        self._credit = _SWEEP_EVERY + len(self._writers) + sum(map(len, everything))

    def _drop_empty_readers(self) -> None:
        self._parallel_reads = {track: spans for track, spans in self._parallel_reads.items() if spans}
