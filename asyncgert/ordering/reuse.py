"""What the next user of a pool's memory has to come after.

Any later allocation from a pool may get any block that was freed into it. So the rule is about pools, and
the verdict does not depend on which block the allocator picked.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from asyncgert.ordering.clocks import Step, Track
from asyncgert.ordering.history import History

_COMPACT_AT = 16


class Memory:
    """One allocation, or one plain array. Only device memory has a `pool` and an `address`."""

    __slots__ = ("_room", "address", "freed", "history", "inherited", "last_uses", "name", "nbytes", "pool")

    def __init__(self, name: str, nbytes: int = 0, address: int = 0, pool: Track | None = None) -> None:
        self.name = name
        self.nbytes = nbytes
        self.address = address
        self.pool = pool
        self.history = History()
        self.freed: Step | None = None
        self.last_uses: dict[Track, Step] = {}
        self.inherited: list[tuple[list[Leftover], int]] = []  # the first so many of each list
        self._room = _COMPACT_AT

    def note_use(self, step: Step) -> bool:
        """Returns whether this may be the first use on its track."""
        is_first = step.track not in self.last_uses
        if is_first and len(self.last_uses) >= self._room:
            self.last_uses = {track: use for track, use in self.last_uses.items() if not use.is_settled}
            self._room = _COMPACT_AT + 2 * len(self.last_uses)
        self.last_uses[step.track] = step
        return is_first


@dataclass(frozen=True, slots=True, eq=False)
class Leftover:
    """A track's last use of a freed buffer. The block stays out of use until the steps `held_for` end."""

    use: Step
    free: Step
    held_for: tuple[Step, ...]
    name: str
    address: int
    nbytes: int
    pool: Track

    @property
    def is_covered(self) -> bool:
        return any(step.follows(self.use) for step in self.held_for)

    @property
    def may_yet_be_covered(self) -> bool:
        return any(step.missing for step in self.held_for)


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
        latest: dict[Track, Step] = {}
        newest: Step | None = None
        for leftover in reversed(self.leftovers):
            use = leftover.use
            rivals = filter(None, (newest, latest.get(use.track)))
            if use.is_settled or leftover.is_covered or any(rival.follows(use) for rival in rivals):
                continue
            kept.append(leftover)
            if not leftover.may_yet_be_covered:
                latest[use.track] = use
                newest = newest or use
        self.leftovers = kept[::-1]
        self._room = _COMPACT_AT + 2 * len(kept)


class Pools:
    """One pool for each stream. A closed stream's blocks go to every stream once its work has ended."""

    def __init__(self) -> None:
        self._own: dict[Track, Pool] = {}
        self._shared = Pool()

    def allocate(self, memory: Memory) -> None:
        if memory.pool is not None:
            for pool in self._own.get(memory.pool), self._shared:
                if pool is not None and pool.leftovers:
                    memory.inherited.append((pool.leftovers, len(pool.leftovers)))

    def free(self, memory: Memory, free: Step, held_for: tuple[Step, ...]) -> None:
        if (track := memory.pool) is not None:
            marked = {step.track for step in held_for}  # each covers its own use, which spares a search
            for use in [use for use in memory.last_uses.values() if use.track not in marked]:
                self._add(Leftover(use, free, held_for, memory.name, memory.address, memory.nbytes, track))

    def close(self, track: Track) -> None:
        track.closed = True
        if pool := self._own.pop(track, None):
            for leftover in pool.leftovers:
                self._add(leftover)

    def _add(self, leftover: Leftover) -> None:
        track = leftover.pool
        if not track.closed:
            if track not in self._own:
                self._own[track] = Pool()
            self._own[track].add(leftover)
        elif track.last is None:
            self._shared.add(leftover)
        else:
            self._shared.add(replace(leftover, held_for=(*leftover.held_for, track.last)))
