"""Finds memory that is used again while its last user may still be at work.

A free puts the block back into its stream's pool at once, without waiting for the device. That is safe for
that stream, whose next use queues behind the old ones. It is not safe if another stream uses the block too:

    x = alloc(stream=a)
    b.launch(reads=[x])      this use is left in a's pool by the free
    free(x)
    y = alloc(stream=a)      y inherits all the uses that are in the pool now
    a.launch(writes=[y])     a finding, since it does not follow b's read

Any later allocation from a pool may get any block that was freed into it. So the rule is about pools, and the
verdict does not depend on which block the allocator picked.

`x.record_stream(b)` holds the block back until all that b had queued at the free has ended. A use that
happens before that end is *covered*, and nothing need follow it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.history import History

_SWEEP_EVERY = 16  # uses, at least
Inherited = Sequence[tuple[list["FreedUse"], int]]


class CheckedMemory:
    """One allocation, or one plain array. Only device memory has a `pool` and an `address`."""

    __slots__ = (
        *("_sweep_at", "address", "freed", "graph_pool", "history", "inherited", "last_uses", "name"),
        *("nbytes", "pool", "private_pool"),
    )

    def __init__(
        self, name: str, nbytes: int = 0, address: int = 0, pool: CheckedStream | None = None
    ) -> None:
        self.name = name
        self.nbytes = nbytes
        self.address = address
        self.pool = pool
        self.history = History()
        self.freed: CheckedOp | None = None
        self.last_uses: dict[CheckedStream, CheckedOp] = {}
        # The pools' lists, each with its length at the allocation. To copy them would take quadratic time.
        self.inherited: Inherited = ()
        self.graph_pool: Any = None  # a `graph_pools.CheckedPool`, if it was allocated during a capture
        self.private_pool: Pool | None = (
            None  # which it comes from and goes back to, in place of its stream's
        )
        self._sweep_at = _SWEEP_EVERY

    def note_use(self, op: CheckedOp) -> bool:
        """Returns whether this may be the first use on its stream, which must follow what is inherited."""
        streams = len(self.last_uses)
        self.last_uses[op.stream] = op
        if len(self.last_uses) == streams:
            return False
        if streams >= self._sweep_at:
            self.last_uses = {stream: use for stream, use in self.last_uses.items() if not use.is_settled}
            self._sweep_at = _SWEEP_EVERY + 2 * len(self.last_uses)
        return True


@dataclass(frozen=True, slots=True, eq=False)
class FreedUse:
    """A stream's last use of a freed buffer. The block stays out of use until the ops `held_for` end."""

    use: CheckedOp
    free: CheckedOp
    held_for: tuple[CheckedOp, ...]
    name: str
    address: int
    nbytes: int
    pool: CheckedStream

    @property
    def is_covered(self) -> bool:
        return any(op.follows(self.use) for op in self.held_for)

    @property
    def may_yet_be_covered(self) -> bool:
        return any(op.missing for op in self.held_for)


class Pool:
    """The freed uses that a new allocation inherits. The list is only appended to, or replaced whole."""

    __slots__ = ("_sweep_at", "freed_uses")

    def __init__(self) -> None:
        self.freed_uses: list[FreedUse] = []
        self._sweep_at = _SWEEP_EVERY

    def add(self, freed: FreedUse) -> None:
        if not (freed.use.is_settled or freed.is_covered):
            self.freed_uses.append(freed)
            if len(self.freed_uses) > self._sweep_at:
                self._sweep()

    def _sweep(self) -> None:
        """Drop each use that a later one follows. Whoever does not follow the first misses the second too."""
        kept: list[FreedUse] = []
        # Asking every later use would be quadratic, so only the newest of all and of the same stream count.
        latest: dict[CheckedStream, CheckedOp] = {}
        newest: CheckedOp | None = None
        for freed in reversed(self.freed_uses):
            use = freed.use
            later_uses = filter(None, (newest, latest.get(use.stream)))
            if use.is_settled or freed.is_covered or any(op.follows(use) for op in later_uses):
                continue
            kept.append(freed)
            if not freed.may_yet_be_covered:
                latest[use.stream] = use
                newest = newest or use
        self.freed_uses = kept[::-1]
        self._sweep_at = _SWEEP_EVERY + 2 * len(kept)


class Pools:
    """One pool for each stream. A closed stream's blocks go to all of its device once its work has ended."""

    def __init__(self) -> None:
        self._own: defaultdict[CheckedStream, Pool] = defaultdict(Pool)
        self._shared: defaultdict[int, Pool] = defaultdict(Pool)  # by device

    def allocate(self, memory: CheckedMemory) -> None:
        if memory.pool is not None:
            pools = memory.private_pool or self._own.get(memory.pool), self._shared[memory.pool.device]
            memory.inherited = [
                (pool.freed_uses, len(pool.freed_uses)) for pool in pools if pool and pool.freed_uses
            ]

    def free(self, memory: CheckedMemory, free: CheckedOp, held_for: tuple[CheckedOp, ...]) -> None:
        if (stream := memory.pool) is not None:
            marked = {op.stream for op in held_for}  # each covers its own use, which spares a search
            add = self._add if memory.private_pool is None else memory.private_pool.add
            for use in [use for use in memory.last_uses.values() if use.stream not in marked]:
                add(FreedUse(use, free, held_for, memory.name, memory.address, memory.nbytes, stream))

    def close(self, stream: CheckedStream) -> None:
        stream.closed = True
        if pool := self._own.pop(stream, None):
            for freed in pool.freed_uses:
                self._add(freed)

    def _add(self, freed: FreedUse) -> None:
        stream = freed.pool
        if not stream.closed:
            self._own[stream].add(freed)
        elif stream.last is None:
            self._shared[stream.device].add(freed)
        else:  # as if `record_stream` had named the closed stream
            self._shared[stream.device].add(replace(freed, held_for=(*freed.held_for, stream.last)))
