"""Depth-first search of every schedule, less those that only swap turns which cannot affect each other.

Three streams with one launch each can run in six orders. But if a writes x, b reads x and c writes y, then
all that matters is whether a or b goes first, and two runs are enough:

    run 1:  a b c     a and b conflict, so note at the first fork that b must be tried there too
    run 2:  b a c     nothing new is noted, so the search is over

A *fork* is a choice in the present run. After each run, the search looks for races in it: pairs of turns that
conflict and could have gone the other way round (`races.py`). For each it notes, at the fork of the earlier
turn, a process to try there instead. The next run is the same up to the deepest fork with something left to
try. Choices that are not turns, such as draws, have all their options tried.

Run 2 has the same race the other way round, and to reverse that would repeat run 1. So an actor that has been
tried at a fork is *asleep* in the fork's other branches, and is not chosen until some turn conflicts with its
own. If everyone who could go is asleep, the rest of the run is redundant.

This is source-set partial-order reduction with sleep sets (Abdulla et al., POPL 2014). It loses no outcome as
long as no footprint leaves anything out, so `footprints.py` errs on the side of more.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from asyncgert.explorer.choices import Kind, Strategy
from asyncgert.explorer.races import Races
from asyncgert.explorer.turn import Footprint, Turn, process_of


@dataclass(eq=False, slots=True)
class _Fork:
    kind: Kind
    options: Sequence[int]
    taken: int
    # These are for a choice of who goes next. Each actor is kept with the footprint of the turn that it took.
    asleep: dict[int, Footprint] = field(default_factory=dict)
    tried: dict[int, Footprint] = field(default_factory=dict)  # actors that have gone from here
    processes: set[int] = field(default_factory=set)  # those that must go from here


class Exhaustive(Strategy):
    """Makes the choices of one run after another, with `advance` in between."""

    turns: list[Turn]  # of the present run

    def __init__(self) -> None:
        self.turns = []
        self.has_diverged = False  # a run did not meet the choices that the one before it did
        self._path: list[_Fork] = []  # the forks that the next run repeats, and then adds to
        self._depth = 0  # how many of them the present run has passed
        self._is_redundant = False  # whatever this run does from here, another has done

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        if self._is_redundant or self.has_diverged:
            return 0
        if self._depth == len(self._path):
            fork = self._new_fork(kind, options)
            if fork is None:
                self._is_redundant = True
                return 0
            self._path.append(fork)
        fork = self._path[self._depth]
        self._depth += 1
        self.has_diverged = (fork.kind, fork.options) != (kind, options)
        return 0 if self.has_diverged else fork.taken

    def advance(self) -> bool:
        """Take in the run that has ended, and set up the next. False if there is none."""
        self.has_diverged |= self._depth < len(self._path)
        forks = [fork for fork in self._path if fork.kind is Kind.TURN]  # one for each turn
        del self.turns[len(forks) :]  # the redundant rest
        for fork, turn in zip(forks, self.turns, strict=False):
            # An actor's turn may touch other things after another draw, so its footprints add up.
            if fork.tried.setdefault(turn.actor, turn.footprint) is not turn.footprint:
                fork.tried[turn.actor].include(turn.footprint)
        if not self.has_diverged:
            self._reverse_races(forks)
        self.turns.clear()
        self._depth, self._is_redundant = 0, False
        while self._path:
            fork = self._path[-1]
            if (following := next(self._untried(fork), None)) is not None:
                fork.taken = following
                return True
            self._path.pop()
        return False

    def _untried(self, fork: _Fork) -> Iterator[int]:
        if fork.kind is not Kind.TURN:
            return iter(range(fork.taken + 1, len(fork.options)))
        return (
            index
            for index, actor in enumerate(fork.options)
            if process_of(actor) in fork.processes and actor not in fork.tried and actor not in fork.asleep
        )

    def _new_fork(self, kind: Kind, options: Sequence[int]) -> _Fork | None:
        """A fork that takes its first option that is awake. None if all are asleep."""
        fork = _Fork(kind, options, 0)
        if kind is not Kind.TURN:
            return fork
        if self.turns:  # whoever slept or was tried at the last fork sleeps on, unless that turn wakes it
            last = self.turns[-1]
            before = next(fork for fork in reversed(self._path) if fork.kind is Kind.TURN)
            fork.asleep = {
                actor: footprint
                for actor, footprint in (before.asleep | before.tried).items()
                if actor != last.actor and not footprint.conflicts(last.footprint)
            }
        awake = [index for index, actor in enumerate(options) if actor not in fork.asleep]
        if not awake:
            return None
        fork.taken = awake[0]
        fork.processes.add(process_of(options[fork.taken]))
        return fork

    def _reverse_races(self, forks: list[_Fork]) -> None:
        """See that for each race, some process will be tried that puts its later turn first."""
        for fork, turn in zip(forks, self.turns, strict=False):
            # A host call that moves the device ends operations within its own turn. Their streams then have
            # no turn that could race with it, so everyone is tried here.
            if turn.footprint.is_everything:
                fork.processes.update(map(process_of, fork.options))
        races = Races(self.turns)
        for early, late in races.pairs:
            fork = forks[early]
            starters = races.starters(early, late, map(process_of, fork.options))
            if starters and fork.processes.isdisjoint(starters):
                fork.processes.add(starters[0])
