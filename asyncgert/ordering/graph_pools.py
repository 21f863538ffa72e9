"""The memory that graphs allocate while they are captured.

Such memory keeps its address in every replay, freed or not. So a block that one graph uses for a temporary
may be the output of a graph that was captured later into the same pool:

    capture g1:  t = alloc, launch(writes=[t]), free(t)
    capture g2:  y = alloc, launch(writes=[y])              y gets the block of t
    replay g2, replay g1, read y                            a finding: g1 has overwritten y

There are three rules:

- Within one replay, frees are judged as `reuse.py` judges any others, in pools that only that replay has.
- Replays must never overlap, so each writes `whole`, which stands for the pool, from its start to its end.
- The rest goes by address, which is the same under every timing: an output that another graph has
  overwritten, and outside work that races for a block. The replay of another pool's graph is outside work.
"""

from __future__ import annotations

from collections import defaultdict

from asyncgert.ordering.clocks import CheckedOp, CheckedStream, Interval
from asyncgert.ordering.history import Conflicts, History
from asyncgert.ordering.reuse import CheckedMemory, FreedUse, Pool
from asyncgert.ranges import RangeMap, Ranges

_DEVICE_SPAN = 1 << 62  # each device numbers its addresses from 0, and a capture may span several


class GraphMemory(CheckedMemory):
    """An allocation that was made during a capture. Its `pool` is the stream that it was made for then."""

    __slots__ = ("capture", "overwritten")

    def __init__(
        self, name: str, nbytes: int, address: int, pool: CheckedStream | None, capture: int
    ) -> None:
        super().__init__(name, nbytes, address, pool)
        self.capture = capture  # a number that only its own capture has
        self.overwritten: RangeMap[CheckedOp] = RangeMap()  # where another graph's values are now

    @property
    def base(self) -> int:
        assert self.pool is not None
        return self.pool.device * _DEVICE_SPAN + self.address

    def note_use(self, op: CheckedOp) -> bool:
        """Only the uses in a replay of its own pool count, and only until the end of that."""
        replay: Replay | None = self.graph_pool.replay
        if replay is None:
            return False
        op.replayed_pool = self.graph_pool
        replay.memories.add(self)
        return CheckedMemory.note_use(self, op)

    def overwriter(self, ranges: Ranges) -> CheckedOp | None:
        found = (entry for start, stop in ranges for entry in self.overwritten.overlapping(start, stop))
        return next((op for _, _, op in found), None)


class Replay:
    """One that is being enqueued."""

    def __init__(self, start: CheckedOp) -> None:
        self.interval = Interval(start, [*start.accesses])
        self.memories: set[GraphMemory] = set()  # that it has allocated or used
        self._pools: defaultdict[CheckedStream | None, Pool] = defaultdict(Pool)

    def allocate(self, memory: GraphMemory) -> None:
        freed_uses = self._pools[memory.pool].freed_uses
        memory.inherited = [(freed_uses, len(freed_uses))]
        self.memories.add(memory)

    def free(self, memory: GraphMemory) -> None:
        assert memory.freed is not None and memory.pool is not None
        for use in memory.last_uses.values():
            freed = FreedUse(use, memory.freed, (), memory.name, memory.address, memory.nbytes, memory.pool)
            self._pools[memory.pool].add(freed)


class CheckedPool:
    def __init__(self, name: str) -> None:
        self.whole = CheckedMemory(name)
        self.whole.graph_pool = self
        self.is_released = False
        self.replay: Replay | None = None
        self._history = History()
        self._contents: RangeMap[GraphMemory] = RangeMap()  # whose values each address holds

    def begin_replay(self, start: CheckedOp) -> None:
        start.accesses = [(self.whole, [(0, 1)], True, ())]
        self.replay, self.is_released = Replay(start), False

    def end_replay(self, end: CheckedOp) -> None:
        replay, self.replay = self.replay, None
        assert replay is not None
        end.interval, end.accesses = replay.interval, [*replay.interval.accesses]
        for memory in replay.memories:
            memory.last_uses, memory.inherited = {}, ()

    def access(self, memory: GraphMemory, ranges: Ranges, op: CheckedOp, writes: bool) -> Conflicts:
        """Add an access, and return those that it races with, perhaps under another name for the bytes."""
        addresses = _shifted(ranges, memory.base)
        if writes:
            self._overwrite(memory, addresses, op)
            memory.overwritten.assign(ranges, None)
        return _left_to_this_rule(self._history.access(addresses, op, writes), memory, op)

    def writes_not_before(self, memory: GraphMemory, ranges: Ranges, op: CheckedOp) -> Conflicts:
        conflicts = self._history.writes_not_before(_shifted(ranges, memory.base), op)
        return _left_to_this_rule(conflicts, memory, op)

    def _overwrite(self, memory: GraphMemory, addresses: Ranges, op: CheckedOp) -> None:
        for start, stop in addresses:
            for low, high, old in self._contents.overlapping(start, stop):
                if old.capture != memory.capture:
                    old.overwritten.assign([(max(low, start) - old.base, min(high, stop) - old.base)], op)
        self._contents.assign(addresses, memory)


def _shifted(ranges: Ranges, by: int) -> Ranges:
    return [(start + by, stop + by) for start, stop in ranges]


def _left_to_this_rule(conflicts: Conflicts, memory: GraphMemory, op: CheckedOp) -> Conflicts:
    """Those with an op outside the pool's own replays, and in terms of the bytes of `memory`."""
    return tuple(
        conflict._replace(start=conflict.start - memory.base, stop=conflict.stop - memory.base)
        for conflict in conflicts
        if not (op.replayed_pool is conflict.other.replayed_pool is memory.graph_pool)
    )
