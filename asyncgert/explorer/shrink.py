"""From a schedule that shows a finding to one with the fewest departures that still does.

A random schedule departs from the default at dozens of choices, and usually one or two of those matter. The
shrinker first takes departures out for as long as the finding stays. What is left may still be a roundabout
way to the bug, so it then tries every schedule with fewer departures, for as long as its runs last.

Departures cannot be taken out by position, because without one the run goes differently, and all later
choices move. So here a departure is tied to an *anchor* that stays put:

    by position    at choice 41, take option 2
    by anchor      when task 3 is the default and has had 5 turns, let stream b go instead
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from asyncgert.explorer.choices import SEEDS, Choice, Follow, Kind, Strategy
from asyncgert.explorer.harness import Harness, Outcome

MOST_RUNS = 400  # for each finding
_Anchor = tuple[Kind, int, int]  # a choice's kind, its default, and how often that has been taken before
_Departure = tuple[_Anchor, int]  # and the option to take there: the actor or value itself, not its index


class _Progress:
    """Follows a run, to give each choice its anchor. Choices that are not turns are simply counted."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Kind, int]] = Counter()

    def anchor(self, kind: Kind, options: Sequence[int]) -> _Anchor:
        return kind, options[0], self._counts[kind, options[0]]

    def take(self, kind: Kind, options: Sequence[int], taken: int) -> None:
        self._counts[kind, options[taken if kind is Kind.TURN else 0]] += 1


class _FollowAnchors(Strategy):
    def __init__(self, departures: Sequence[_Departure]) -> None:
        self._progress = _Progress()
        self._planned: dict[_Anchor, deque[int]] = {}
        for anchor, option in departures:
            self._planned.setdefault(anchor, deque()).append(option)

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        planned, taken = self._planned.get(self._progress.anchor(kind, options)), 0
        while planned and not taken:
            option = planned.popleft()
            taken = options.index(option) if option in options else 0
        self._progress.take(kind, options, taken)
        return taken


def _departures(choices: Sequence[Choice]) -> list[_Departure]:
    progress, departures = _Progress(), []
    for kind, options, taken, _ in choices:
        if taken:
            departures.append((progress.anchor(kind, options), options[taken]))
        progress.take(kind, options, taken)
    return departures


class Shrinker:
    def __init__(self, harness: Harness, default: Outcome, failing: Outcome, key: object) -> None:
        self._harness, self._default, self._key = harness, default, key
        self._best = failing
        self._runs_left = MOST_RUNS

    def shrink(self) -> Outcome:
        self._remove_departures()
        self._search_smaller()
        return self._best

    def _try(self, strategy: Strategy) -> tuple[Outcome, bool]:
        self._runs_left -= 1
        outcome = self._harness.run(strategy)
        is_shorter = len(outcome.schedule.departures) < len(self._best.schedule.departures)
        is_better = is_shorter and self._key in outcome.reported
        if is_better:
            self._best = outcome
        return outcome, is_better

    def _remove_departures(self) -> None:
        """Delta debugging: take out ever shorter stretches, for as long as any can go."""
        departures = _departures(self._best.choices)
        size = len(departures) // 2
        while size and len(departures) > 1:
            start, before = 0, len(departures)
            while start < len(departures) and self._runs_left > 0:
                if self._try(_FollowAnchors(departures[:start] + departures[start + size :]))[1]:
                    departures = _departures(self._best.choices)
                else:
                    start += size
            if size > 1 or len(departures) == before:
                size //= 2

    def _search_smaller(self) -> None:
        """Try every schedule of one departure, then of two, and so on, until one shows the finding."""
        level = [self._default]
        for _ in range(1, len(self._best.schedule.departures)):
            parents, level = level, []
            for departures in (child for parent in parents for child in _one_more(parent)):
                if self._runs_left <= 0:
                    return
                outcome, is_better = self._try(Follow(departures))
                if is_better:
                    return
                level.append(outcome)


def _one_more(outcome: Outcome) -> Iterator[dict[int, int]]:
    """Its departures, with each one that could come after them. Seeds are too many to try."""
    departures = outcome.schedule.departures
    for position in range(max(departures, default=-1) + 1, len(outcome.choices)):
        options = outcome.choices[position].options
        for option in range(1, len(options) if options is not SEEDS else 0):
            yield {**departures, position: option}
