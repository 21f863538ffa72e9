"""What the next user of a pool's memory has to come after.

Any later allocation from a pool may get any block that was freed into it. So the rule is about pools, and
the verdict does not depend on which block the allocator picked.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.history import History

_COMPACT_AT = 16


class CheckedMemory:
    """One allocation, or one plain array. Only device memory has a `pool` and an `address`."""

    __slots__ = ("_room", "address", "freed", "history", "inherited", "last_uses", "name", "nbytes", "pool")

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
        self.inherited: list[tuple[list[Leftover], int]] = []  # the first so many of each list
        self._room = _COMPACT_AT

    def note_use(self, op: CheckedOp) -> bool:
        """Returns whether this may be the first use on its stream."""
        is_first = op.stream not in self.last_uses
        if is_first and len(self.last_uses) >= self._room:
            self.last_uses = {stream: use for stream, use in self.last_uses.items() if not use.is_settled}
            self._room = _COMPACT_AT + 2 * len(self.last_uses)
        self.last_uses[op.stream] = op
        return is_first


@dataclass(frozen=True, slots=True, eq=False)
class Leftover:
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
    """A list that only grows until it is replaced, so that an allocation can keep a prefix for nothing."""

    __slots__ = ("_room", "leftovers")

    def __init__(self) -> None:
        self.leftovers: list[Leftover] = []
        self._room = _COMPACT_AT

    def add(self, leftover: Leftover) -> None:
        if not (leftover.use.is_settled or leftover.is_covered):
            self.leftovers.append(leftover)
            if len(self.leftovers) > self._room:
                self._compact()

    def _compact(self) -> None:
        """Drop each use that a later leftover follows: to miss the first is to miss the second too."""
        kept: list[Leftover] = []
        latest: dict[CheckedStream, CheckedOp] = {}
        newest: CheckedOp | None = None
        for leftover in reversed(self.leftovers):
            use = leftover.use
            rivals = filter(None, (newest, latest.get(use.stream)))
            if use.is_settled or leftover.is_covered or any(rival.follows(use) for rival in rivals):
                continue
            kept.append(leftover)
            if not leftover.may_yet_be_covered:
                latest[use.stream] = use
                newest = newest or use
        self.leftovers = kept[::-1]
        self._room = _COMPACT_AT + 2 * len(kept)


class Pools:
    """One pool for each stream. A closed stream's blocks go to every stream once its work has ended."""

    def __init__(self) -> None:
        self._own: dict[CheckedStream, Pool] = {}
        self._shared = Pool()

    def allocate(self, memory: CheckedMemory) -> None:
        if memory.pool is not None:
            for pool in self._own.get(memory.pool), self._shared:
                if pool is not None and pool.leftovers:
                    memory.inherited.append((pool.leftovers, len(pool.leftovers)))

    def free(self, memory: CheckedMemory, free: CheckedOp, held_for: tuple[CheckedOp, ...]) -> None:
        if (stream := memory.pool) is not None:
            marked = {op.stream for op in held_for}  # each covers its own use, which spares a search
            for use in [use for use in memory.last_uses.values() if use.stream not in marked]:
                self._add(Leftover(use, free, held_for, memory.name, memory.address, memory.nbytes, stream))

    def close(self, stream: CheckedStream) -> None:
        stream.closed = True
        if pool := self._own.pop(stream, None):
            for leftover in pool.leftovers:
                self._add(leftover)

    def _add(self, leftover: Leftover) -> None:
        stream = leftover.pool
        if not stream.closed:
            if stream not in self._own:
                self._own[stream] = Pool()
            self._own[stream].add(leftover)
        elif stream.last is None:
            self._shared.add(leftover)
        else:
            self._shared.add(replace(leftover, held_for=(*leftover.held_for, stream.last)))
