"""The wait-for graph, in which deadlocks are found.

There is no graph object: each party says what it is waiting for at this moment, and the search follows
those answers. So keys, leases, streams and callbacks join one graph without knowing of each other.

A party waits for groups, and needs one member of each to finish. A request for two keys may answer

    [{x, y}, {z}]    # x or y must release the first key, and z the second

So a cycle alone is no deadlock: x may wait for this very request, as long as y does not. `find_stuck` lets
every party that waits for nothing finish, then those that this frees, and so on. Whoever is left is stuck.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import methodcaller

from asyncgert.errors import DeadlockError


class Party:
    """Anything that waits or is waited for. Its `str` is its line in a deadlock report."""

    __slots__ = ()
    remedy = ""  # for a deadlock that it is part of, if it knows better than whoever finds that

    def blockers(self) -> Sequence[Collection[Party]]:
        """Groups of parties. This one can finish once some member of every group has."""
        return ()

    def delayers(self) -> Sequence[Collection[Party]]:
        """As `blockers`, but also counting those who are merely ahead of it in a line."""
        return self.blockers()


Blockers = Callable[[Party], Sequence[Collection[Party]]]
_own_blockers: Blockers = methodcaller("blockers")
delayers: Blockers = methodcaller("delayers")


def reachable(parties: Iterable[Party], blockers: Blockers = _own_blockers) -> dict[Party, None]:
    """`parties`, and all that they wait for, directly or not."""
    found = dict.fromkeys(parties)
    unseen = list(found)
    while unseen:
        for group in blockers(unseen.pop()):
            for party in group:
                if party not in found:
                    found[party] = None
                    unseen.append(party)
    return found


def find_stuck(start: Party, blockers: Blockers = _own_blockers) -> dict[Party, Party]:
    """Map `start`, and the parties that keep it from ever finishing, to a stuck party that each waits for.

    Empty if `start` itself can finish. The cost is linear in what `start` reaches.
    """
    unmet: dict[Party, dict[int, Collection[Party]]] = {}
    needed_by: defaultdict[Party, list[tuple[Party, int]]] = defaultdict(list)
    unseen = [start]
    while unseen:
        party = unseen.pop()
        if party not in unmet:
            # A key may have thousands of holders. It is enough that one of them waits for nothing.
            groups = [group for group in blockers(party) if len(group) == 1 or all(map(blockers, group))]
            unmet[party] = dict(enumerate(groups))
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


def deadlock_error(
    parties: Iterable[Party],
    remedy: str,
    why: str = "each of these waits for the next, and the last for the first",
) -> DeadlockError:
    parties = list(parties)
    lines, remedy = tuple(map(str, parties)), next((each.remedy for each in parties if each.remedy), remedy)
    problem = f"{why}." + "".join(f"\n  {number}. {line}" for number, line in enumerate(lines, 1))
    error = DeadlockError(f"Deadlock: {problem}\n{remedy}", lines)
    error.problem, error.remedy = problem, remedy
    return error
