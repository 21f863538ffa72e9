"""The memory that graphs allocate while they are captured.

Such memory keeps its address in every replay, freed or not. So a block that one graph uses for a temporary
may be the output of a graph that was captured later into the same pool:

    capture g1:  t = alloc, launch(writes=[t]), free(t)
    capture g2:  y = alloc, launch(writes=[y])              y gets the block of t
    replay g2, replay g1, read y                            a finding: g1 has overwritten y

Within one replay, `reuse.py` judges the frees as it does any others. The rest is judged here, by address: an
output that another graph has overwritten, and work outside the graphs that races with a replay for a block.
Replays themselves must never overlap, so each writes `whole`, which stands for the pool.
"""

from __future__ import annotations

from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.history import Conflicts, History
from asyncgert.ordering.reuse import CheckedMemory
from asyncgert.ranges import RangeMap, Ranges

_DEVICE_SPAN = 1 << 62  # each device numbers its addresses from 0, and a capture may span several


class GraphMemory(CheckedMemory):
    """An allocation that was made during a capture. It has a `pool` only once a replay has come to it."""

    __slots__ = ("base", "capture", "overwritten")

    def __init__(
        self, name: str, nbytes: int, address: int, device: int, pool: CheckedPool, capture: int
    ) -> None:
        super().__init__(name, nbytes, address, graph_pool=pool)
        self.base = device * _DEVICE_SPAN + address
        self.capture = capture  # a number that only its own capture has
        self.overwritten: RangeMap[CheckedOp] = RangeMap()  # the bytes that now hold another graph's values

    def overwriter(self, ranges: Ranges) -> CheckedOp | None:
        found = (entry for start, stop in ranges for entry in self.overwritten.overlapping(start, stop))
        return next((op for _, _, op in found), None)


class CheckedPool:
    def __init__(self, name: str) -> None:
        self.whole = CheckedMemory(name, graph_pool=self)
        self.is_released = False
        self._history = History()
        self._contents: RangeMap[GraphMemory] = RangeMap()  # whose values each address holds

    def access(self, memory: GraphMemory, ranges: Ranges, op: CheckedOp, writes: bool) -> Conflicts:
        """Add an access, and return those that it races with under another name for the same bytes."""
        base = memory.base
        addresses = [(base + start, base + stop) for start, stop in ranges]
        if writes:
            self._overwrite(memory, addresses, op)
            memory.overwritten.assign(ranges, None)
        return [
            conflict._replace(start=conflict.start - base, stop=conflict.stop - base)
            for conflict in self._history.access(addresses, op, writes)
            if op.replayed is None or conflict.other.replayed is None
        ]

    def _overwrite(self, memory: GraphMemory, addresses: Ranges, op: CheckedOp) -> None:
        for start, stop in addresses:
            for low, high, old in self._contents.overlapping(start, stop):
                if old.capture != memory.capture:
                    old.overwritten.assign([(max(low, start) - old.base, min(high, stop) - old.base)], op)
        self._contents.assign(addresses, memory)
