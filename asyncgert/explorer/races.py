"""Which turns of a run could have gone the other way round, to a different end.

These races only tell the exhaustive search what to try next. Those that users are told of are the checker's.

A turn *follows* its causes, its process's previous turn, every earlier turn that it conflicts with, and all
that those follow. Two turns *race* if their conflict is all that puts one after the other:

    stream a:  write x, record e
    stream b:  wait e, read x       no race with the write, which it follows through the event
    stream c:  read x               a race: another run can swap the two

To ask quickly whether one turn follows another, the turns are dealt into *chains*, in which each follows the
one before. A turn's *clock* gives the latest turn of each chain that it follows. One chain for each process
would do, but a run may use a thousand streams one after another. So a stream takes over the chain of another
whose last turn it follows, and clocks grow only with the number of streams that overlap.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable

from asyncgert.explorer.turn import HOST_PROCESS, Access, Turn, process_of

_Clock = dict[int, int]  # a turn's position, by its chain
_Nodes = tuple[int, ...]  # unlike lists, these are no work for the garbage collector
_HOST_CHAIN = 0
_EVERYTHING = "everything"  # every turn reads it, so a turn that writes it conflicts with all


class Races:
    def __init__(self, turns: list[Turn]) -> None:
        self.pairs: list[tuple[int, int]] = []  # the earlier and the later turn of each race
        self._own: dict[int, list[int]] = defaultdict(list)  # each process's turns
        self._latest_followed: list[int] = []  # for each turn, the latest turn that it follows, or -1
        self._clocks: list[_Clock] = []
        self._chains: list[int] = []  # of each turn
        self._tails = [-1]  # the last turn of each chain
        accesses = [
            (*turn.footprint.accesses, (_EVERYTHING, 0, 1, turn.footprint.is_everything)) for turn in turns
        ]
        log = _AccessLog(access for each in accesses for access in each)
        for position, turn in enumerate(turns):
            self._add(position, turn, log.conflicts(accesses[position]))
            log.add(accesses[position], self._chains[position], position)

    def starters(self, early: int, late: int, processes: Iterable[int]) -> list[int]:
        """Those of `processes` that can go in place of `early`, in a run where `late` comes ahead of it.

        A process can if its next turn is `late` or comes before it, and needs no turn from `early` on.
        """
        starters = {}
        for process in processes:
            own = self._own[process]
            index = bisect_right(own, early)
            if index < len(own) and (first := own[index]) <= late:
                needed = self._latest_followed[first]
                if needed < early or (first, needed) == (late, early):
                    starters[first] = process
        return [starters[first] for first in sorted(starters)]

    def _add(self, position: int, turn: Turn, conflicts: set[int]) -> None:
        process = process_of(turn.actor)
        own = self._own[process]
        clock: _Clock = {}
        # The latest go first. If its clock covers an earlier conflict, that one is ordered and is no race.
        for cause in sorted((*turn.causes, *own[-1:]), reverse=True):
            self._follow(clock, cause)
        for early in sorted(conflicts, reverse=True):
            if self._follow(clock, early):
                self.pairs.append((early, position))
        self._latest_followed.append(max(clock.values(), default=-1))
        chain = _HOST_CHAIN if process == HOST_PROCESS else self._chain_for(own, clock)
        clock[chain] = self._tails[chain] = position
        self._clocks.append(clock)
        self._chains.append(chain)
        own.append(position)

    def _follow(self, clock: _Clock, earlier: int) -> bool:
        """Make `clock` cover the turn `earlier`. False if it did already."""
        if clock.get(self._chains[earlier], -1) >= earlier:
            return False
        if not clock:
            clock.update(self._clocks[earlier])
            return True
        for chain, position in self._clocks[earlier].items():
            if position > clock.get(chain, -1):
                clock[chain] = position
        return True

    def _chain_for(self, own: list[int], clock: _Clock) -> int:
        """The stream's chain if it still has one; or else any that it can continue, or a new one."""
        if own and self._tails[self._chains[own[-1]]] == own[-1]:
            return self._chains[own[-1]]
        for chain, position in clock.items():
            if chain != _HOST_CHAIN and self._tails[chain] == position:
                return chain
        self._tails.append(-1)
        return len(self._tails) - 1


class _AccessLog:
    """Finds the latest turn of each chain that conflicts with an access, without a walk back through the run.

    The bytes of each thing form a segment tree: its leaves lie between the ends of all the run's ranges, node
    1 is the root, and node n has the halves 2n and 2n + 1. A range is made up of a few nodes, and two ranges
    overlap if a node of one is at or below a node of the other.
    """

    def __init__(self, accesses: Iterable[Access]) -> None:
        ranges = defaultdict(set)
        for what, start, end, _ in accesses:
            ranges[what].add((start, end))
        self._nodes: dict[tuple[Hashable, int, int], tuple[_Nodes, _Nodes]] = {}
        for what, its_ranges in ranges.items():
            cuts = sorted({cut for each in its_ranges for cut in each})
            first_leaf = 1 << max(len(cuts) - 2, 0).bit_length()
            leaves = {cut: leaf for leaf, cut in enumerate(cuts, first_leaf)}
            for start, end in its_ranges:
                self._nodes[what, start, end] = _nodes_between(leaves[start], leaves[end])
        # The latest accesses, by what, node, and whether they wrote.
        self._at: dict[tuple[Hashable, int, bool], _Clock] = defaultdict(dict)
        self._below: dict[tuple[Hashable, int, bool], _Clock] = defaultdict(dict)

    def add(self, accesses: Iterable[Access], chain: int, position: int) -> None:
        for what, start, end, writes in accesses:
            nodes, above = self._nodes[what, start, end]
            for node in nodes:
                self._at[what, node, writes][chain] = position
            for node in above:
                self._below[what, node, writes][chain] = position

    def conflicts(self, accesses: Iterable[Access]) -> set[int]:
        found: set[int] = set()
        for what, start, end, writes in accesses:
            nodes, above = self._nodes[what, start, end]
            for wrote in (True, False) if writes else (True,):
                for table, wanted in (self._at, nodes), (self._below, nodes), (self._at, above):
                    for node in wanted:
                        if latest := table.get((what, node, wrote)):
                            found.update(latest.values())
        return found


def _nodes_between(low: int, high: int) -> tuple[_Nodes, _Nodes]:
    """The fewest nodes that make up the leaves `low:high`, and all nodes above those."""
    nodes, above = [], set()
    while low < high:
        if low % 2:
            nodes.append(low)
        if high % 2:
            nodes.append(high - 1)
        low, high = (low + 1) // 2, high // 2
    for node in nodes:
        while (node := node // 2) and node not in above:
            above.add(node)
    return tuple(nodes), tuple(above)
