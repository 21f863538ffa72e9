"""The wait-for graph.

There is no graph object: each party says what it is waiting for at this moment, and the search follows
those answers. So keys, streams and callbacks join one graph without knowing of each other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import methodcaller

from asyncgert.errors import DeadlockError


class Party:
    """Anything that waits or is waited for. Its `str` is its line in a deadlock report."""

    __slots__ = ()

    def blockers(self) -> Iterable[Collection[Party]]:
        """Groups of parties. This one can finish once some member of every group has."""
        return ()

    def delayers(self) -> Iterable[Collection[Party]]:
        """As `blockers`, but also counting those who are merely ahead of it in a line."""
        return self.blockers()

    def jump(self) -> bool:
        """Get what it waits for out of turn, if only a line keeps it from that."""
        return False


Blockers = Callable[[Party], Iterable[Collection[Party]]]
_own_blockers: Blockers = methodcaller("blockers")
delayers: Blockers = methodcaller("delayers")


def find_stuck(start: Party, blockers: Blockers = _own_blockers) -> dict[Party, Party]:
    """Map each party reachable from `start` that can never finish to a stuck party that it waits for.

    Empty if `start` itself can finish. The cost is linear in what `start` reaches.
    """
    unmet: dict[Party, dict[int, Collection[Party]]] = {}
    needed_by: defaultdict[Party, list[tuple[Party, int]]] = defaultdict(list)
    unseen = [start]
    while unseen:
        party = unseen.pop()
        if party not in unmet:
            unmet[party] = dict(enumerate(blockers(party)))
            for index, group in unmet[party].items():
                unseen.extend(group)
                for member in group:
                    needed_by[member].append((party, index))

    finishing = [party for party, groups in unmet.items() if not groups]
    while finishing:
        for party, index in needed_by[finishing.pop()]:
            if unmet[party].pop(index, None) and not unmet[party]:
                finishing.append(party)

    if not unmet[start]:
        return {}
    return {party: next(iter(next(iter(groups.values())))) for party, groups in unmet.items() if groups}


def find_cycle(start: Party) -> list[Party]:
    """A cycle of waits that keeps `start` from ever finishing, or an empty list."""
    waits_for = find_stuck(start)
    if not waits_for:
        return []
    position: dict[Party, int] = {}
    party = start
    while party not in position:
        position[party] = len(position)
        party = waits_for[party]
    return list(position)[position[party] :]


def deadlock_error(cycle: Sequence[Party], remedy: str) -> DeadlockError:
    lines = tuple(map(str, cycle))
    listing = "".join(f"\n  {number}. {line}" for number, line in enumerate(lines, 1))
    return DeadlockError(
        f"Deadlock: each of these waits for the next, and the last for the first.{listing}\n{remedy}", lines
    )
