"""The two strategies that make their choices at random."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

from asyncgert.explorer.choices import Kind, Strategy

_DEPTHS = (1, 2, 3, 2, 3, 5)  # each run draws one
_TIMEOUTS = (0, 1, 1, 1, 2, 3)  # and one of these, for how many timeouts it fires


class Uniform(Strategy):
    """A fair draw at every choice.

    A timeout would then nearly always fire at its first chance. So it fires at a few, out of about `chances`.
    """

    def __init__(self, rng: random.Random, chances: int = 0) -> None:
        self._draw = rng.random
        self._firings = {rng.randrange(chances) for _ in range(chances and rng.choice(_TIMEOUTS))}
        self._chances = itertools.count()

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        if kind is Kind.TIMEOUT:
            return int(next(self._chances) in self._firings)
        return int(self._draw() * len(options))


class Priorities(Uniform):
    """PCT (Burckhardt et al., ASPLOS 2010): the actor of highest random priority goes.

    Fair draws would almost never keep one task waiting through twenty turns of another, but a low priority
    does. At `depth - 1` random choices out of about `length`, the actor that would go drops below all the
    others. That finds bugs which need `depth` particular orders between the actors' turns.
    """

    def __init__(self, rng: random.Random, length: int, chances: int = 0) -> None:
        super().__init__(rng, chances)
        self._priority: dict[int, float] = {}
        self._drops = {rng.randrange(length + 1) for _ in range(rng.choice(_DEPTHS) - 1)}

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        if kind is not Kind.TURN:
            if position in self._drops:  # only an actor can drop, so that waits for the next choice
                self._drops.add(position + 1)
            return super().choose(position, kind, options)
        priority = self._priority
        for actor in options:
            if actor not in priority:
                priority[actor] = self._draw()
        if position in self._drops:
            priority[max(options, key=priority.__getitem__)] = -1 - position
        return options.index(max(options, key=priority.__getitem__))
