"""Depth-first search of every schedule, less those that differ only in the order of independent steps.

The search runs the scenario once, and looks for races in that run: pairs of steps that conflict and could
have gone the other way round (`races.py`). For each it notes, at the fork where the earlier step was taken,
a process to try there instead. Then it runs again, the same up to the deepest fork that has something left.

An actor that has been tried at a fork is *asleep* in the fork's other branches until a step conflicts with
its own: taking it before that would repeat a run that has been made.

This is source-set partial-order reduction with sleep sets (Abdulla et al., POPL 2014). Each stream is a
process, and the host is one more, all of whose own choices are tried.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from asyncgert.explorer.choices import Kind, Strategy
from asyncgert.explorer.races import Races
from asyncgert.explorer.steps import Footprint, Step, process_of


@dataclass(eq=False, slots=True)
class _Fork:
    kind: Kind
    options: Sequence[int]
    taken: int
    # For a turn:
    asleep: dict[int, Footprint] = field(default_factory=dict)
    tried: dict[int, Footprint] = field(default_factory=dict)  # actors that have gone from here
    processes: set[int] = field(default_factory=set)  # those that must go from here


class Exhaustive(Strategy):
    """Makes the choices of one run after another, with `advance` in between."""

    sees_every_turn = True

    def __init__(self, reduces: bool = True) -> None:
        self.steps: list[Step] = []
        self.has_diverged = False  # a run did not meet the choices that the one before it did
        self._reduces = reduces
        self._path: list[_Fork] = []
        self._depth = 0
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
        turns = [fork for fork in self._path if fork.kind is Kind.TURN]
        del self.steps[len(turns) :]
        for fork, step in zip(turns, self.steps, strict=False):
            if fork.tried.setdefault(step.actor, step.footprint) is not step.footprint:
                fork.tried[step.actor].include(step.footprint)
        if self._reduces and not self.has_diverged:
            self._reverse_races(turns)
        self.steps.clear()
        self._depth, self._is_redundant = 0, False
        while self._path:
            fork = self._path[-1]
            if (following := next(self._untried(fork), None)) is not None:
                fork.taken = following
                return True
            self._path.pop()
        return False

    def _untried(self, fork: _Fork) -> Iterator[int]:
        if fork.kind is not Kind.TURN or not self._reduces:
            return iter(range(fork.taken + 1, len(fork.options)))
        return (
            index
            for index, actor in enumerate(fork.options)
            if process_of(actor) in fork.processes and actor not in fork.tried and actor not in fork.asleep
        )

    def _new_fork(self, kind: Kind, options: Sequence[int]) -> _Fork | None:
        fork = _Fork(kind, options, 0)
        if kind is not Kind.TURN or not self._reduces:
            return fork
        if self.steps:
            last = self.steps[-1]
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

    def _reverse_races(self, turns: list[_Fork]) -> None:
        """See that for each race, some process will be tried that puts its later step first."""
        for fork, step in zip(turns, self.steps, strict=False):
            # A step that moves the device from inside a host call takes away the streams' own turns.
            if step.footprint.is_everything:
                fork.processes.update(map(process_of, fork.options))
        races = Races(self.steps)
        for early, late in races.pairs:
            fork = turns[early]
            starters = races.starters(early, late, map(process_of, fork.options))
            if starters and fork.processes.isdisjoint(starters):
                fork.processes.add(starters[0])
