"""The one sequence of choices that decides everything about a run.

Wherever a run could go on in several ways, the code lists the options and asks a strategy for one. Option 0
is always the default. So a run is known by its *departures*, the few choices that took another option:

    position   kind   options                 taken
    0          TURN   task 2, stream a        0
    1          TURN   task 2, stream a, b     2       the departures are {1: 2}
    2          DRAW   0, 1, 2                 0

To replay the run is to take the same departures. That works only if the same choices come up again, so every
choice on offer goes into a *fingerprint*, and a replay that ends with another one is refused.

Saved schedules count positions and options. So to add, remove or reorder either one breaks them. A new kind
of choice is offered only under a letter in the string (`schedule.py`). One with a single option takes no
position.
"""

from __future__ import annotations

import enum
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from asyncgert.explorer.schedule import FINGERPRINT_BITS, Schedule
from asyncgert.explorer.turn import Turn

# An *actor* is whatever can be given a turn, by its number. The loop's plain callbacks and its clock have
# these two, tasks and threads count up from 2, and the stream with the id `n` has `~n`, which is negative.
CALLBACKS, CLOCK = 0, 1
SEEDS = range(2**24)  # the options of the one choice that seeds `device.rng`, and of that for `random`
_MOST_LISTED = 64  # a draw from more values than this comes from a seed instead
_MODULUS = 2**61 - 1


class Kind(enum.IntEnum):
    TURN = 0  # who goes next
    NODE = 1  # which of a run's ready nodes
    YIELD = 2  # whether a worker lets the loop turn
    DRAW = 3  # from `device.rng`
    FORCED = 4  # which stream moves when a host call needs one to, as a false query does
    TIMEOUT = 5  # whether the next pending timeout fires now
    BLOCKED = 6  # which thread goes while the loop is blocked


class Choice(NamedTuple):
    kind: Kind
    options: Sequence[int]
    taken: int  # an index into the options
    fingerprint: int  # of this choice and all before it


class Strategy:
    """Makes the choices of one run. This one takes every default."""

    # A strategy that learns from each run keeps a list here, and every turn's footprint is added to it. So
    # that the two stay in step, it is also asked where there is only one option.
    turns: list[Turn] | None = None

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        """The index of the option to take."""
        return 0


class Follow(Strategy):
    """Replays a schedule's departures."""

    def __init__(self, departures: dict[int, int]) -> None:
        self._departures = departures

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        option = self._departures.get(position, 0)
        return option if option < len(options) else 0  # the fingerprint will show that it does not fit


class Choices:
    """Asks the strategy, and keeps the record of one run."""

    def __init__(self, strategy: Strategy) -> None:
        self.made: list[Choice] = []
        self.turns = strategy.turns
        self.is_complete = True  # False once no search could try every option, as when one was withheld
        self.on_departure: Callable[[Choice], None] | None = None
        self._strategy: Strategy | None = strategy
        self._fingerprint = 1

    def choose(self, kind: Kind, options: Sequence[int]) -> int:
        strategy = self._strategy
        if strategy is None:
            return 0
        if len(options) == 1:
            return strategy.choose(len(self.made), kind, options) if strategy.turns is not None else 0
        self.note(len(options) * 8 + kind + (sum(options) << 8 if kind is Kind.TURN else 0))
        taken = strategy.choose(len(self.made), kind, options)
        self.made.append(Choice(kind, options, taken, self._fingerprint))
        if taken and self.on_departure is not None:
            self.on_departure(self.made[-1])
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
        """`random.Random` calls this for every draw of an integer."""
        if n > _MOST_LISTED:
            return self.getrandbits(n.bit_length() + 64) % n
        # The default varies from draw to draw, or a loop that draws until it gets another value would spin.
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
            self._choices.is_complete = False  # no search will try every seed
            self.seed(self._choices.choose(Kind.DRAW, SEEDS))
