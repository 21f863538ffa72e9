"""The one sequence of choices that decides everything about a run. Option 0 is always the default."""

from __future__ import annotations

import enum
import random
from collections.abc import Sequence
from typing import NamedTuple

from asyncgert.explorer.schedule import FINGERPRINT_BITS, Schedule

# The options of a turn are actors: these two, tasks and threads above them, and streams below zero.
CALLBACKS, CLOCK = 0, 1
SEEDS = range(2**24)
_MOST_LISTED = 64  # a draw from more values than this comes from a seed instead
_MODULUS = 2**61 - 1


class Kind(enum.IntEnum):
    TURN = 0  # who goes next
    NODE = 1  # which of a run's ready nodes
    YIELD = 2  # whether a worker lets the loop turn
    DRAW = 3  # from `device.rng`
    FORCED = 4  # which stream moves when a host call needs one to, as a false query does


class Choice(NamedTuple):
    kind: Kind
    options: Sequence[int]
    taken: int
    fingerprint: int  # of this choice and all before it


class Strategy:
    """Makes the choices of one run. This one takes every default."""

    sees_every_turn = False  # even those with one option

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        return 0


class Follow(Strategy):
    def __init__(self, departures: dict[int, int]) -> None:
        self._departures = departures

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        option = self._departures.get(position, 0)
        return option if option < len(options) else 0  # the misfit shows in the schedule that results


class Choices:
    def __init__(self, strategy: Strategy) -> None:
        self.made: list[Choice] = []
        self.is_complete = True  # False once some option has been withheld from the strategy
        self._strategy: Strategy | None = strategy
        self._fingerprint = 1

    def choose(self, kind: Kind, options: Sequence[int]) -> int:
        strategy = self._strategy
        if strategy is None:
            return 0
        if len(options) == 1:
            return strategy.choose(len(self.made), kind, options) if strategy.sees_every_turn else 0
        self.note(len(options) * 8 + kind + (sum(options) << 8 if kind is Kind.TURN else 0))
        taken = strategy.choose(len(self.made), kind, options)
        self.made.append(Choice(kind, options, taken, self._fingerprint))
        return taken

    def note(self, number: int) -> None:
        """Add to the fingerprint. Unlike `hash`, this gives the same in every process."""
        self._fingerprint = (self._fingerprint * 0x9E3779B97F4A7C1 + number) % _MODULUS

    def close(self) -> Schedule:
        """End the record. Clean-up gets the defaults."""
        self._strategy = None
        self.note(0)
        departures = {position: choice.taken for position, choice in enumerate(self.made) if choice.taken}
        return Schedule(departures, self._fingerprint % 2**FINGERPRINT_BITS)


class ChosenRandom(random.Random):
    """`device.rng`. A draw from a few values is a choice, and all other draws follow from one chosen seed."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._small_draws = 0
        self._is_seeded = False
        self.gauss_next = None

    def _randbelow(self, n: int) -> int:
        if n > _MOST_LISTED:
            return self.getrandbits(n.bit_length() + 64) % n
        # The default varies, or a loop that draws until it gets another value would never end.
        self._small_draws += 1
        default = (self._small_draws**2 * 0x9E3779B1) >> 16
        return (default + self._choices.choose(Kind.DRAW, range(n))) % n

    def random(self) -> float:
        self._seed_once()
        return super().random()

    def getrandbits(self, k: int) -> int:
        self._seed_once()
        return super().getrandbits(k)

    def _seed_once(self) -> None:
        if not self._is_seeded:
            self._is_seeded = True
            self.seed(self._choices.choose(Kind.DRAW, SEEDS))
