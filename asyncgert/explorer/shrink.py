"""From a schedule that shows a finding to one with the fewest departures that still does."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from asyncgert.explorer.choices import SEEDS, Choice, Follow, Kind, Strategy
from asyncgert.explorer.trial import Outcome, Subject

MOST_RUNS = 400  # for each finding
# Removing a departure moves all later choices, so here one is known by how far its default actor has got.
_Place = tuple[Kind, int, int]
_Departure = tuple[_Place, int]


class _Progress:
    def __init__(self) -> None:
        self._counts: Counter[tuple[Kind, int]] = Counter()

    def place(self, kind: Kind, options: Sequence[int]) -> _Place:
        return kind, options[0], self._counts[kind, options[0]]

    def take(self, kind: Kind, options: Sequence[int], taken: int) -> None:
        self._counts[kind, options[taken if kind is Kind.TURN else 0]] += 1


class _Loosely(Strategy):
    def __init__(self, departures: Sequence[_Departure]) -> None:
        self._progress = _Progress()
        self._planned: dict[_Place, deque[int]] = {}
        for place, option in departures:
            self._planned.setdefault(place, deque()).append(option)

    def choose(self, position: int, kind: Kind, options: Sequence[int]) -> int:
        planned, taken = self._planned.get(self._progress.place(kind, options)), 0
        while planned and not taken:
            option = planned.popleft()
            taken = options.index(option) if option in options else 0
        self._progress.take(kind, options, taken)
        return taken


def _departures(choices: Sequence[Choice]) -> list[_Departure]:
    progress, departures = _Progress(), []
    for kind, options, taken, _ in choices:
        if taken:
            departures.append((progress.place(kind, options), options[taken]))
        progress.take(kind, options, taken)
    return departures


class Shrinker:
    def __init__(self, subject: Subject, default: Outcome, failing: Outcome, key: object) -> None:
        self._subject, self._default, self._key = subject, default, key
        self._best = failing
        self._runs_left = MOST_RUNS

    def shrink(self) -> Outcome:
        self._remove_departures()
        self._search_smaller()
        return self._best

    def _try(self, strategy: Strategy) -> tuple[Outcome, bool]:
        self._runs_left -= 1
        outcome = self._subject.run(strategy)
        is_better = len(outcome.schedule.departures) < len(self._best.schedule.departures) and any(
            finding.key == self._key for finding in (*outcome.findings, *outcome.warnings)
        )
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
                if self._try(_Loosely(departures[:start] + departures[start + size :]))[1]:
                    departures = _departures(self._best.choices)
                else:
                    start += size
            if size > 1 or len(departures) == before:
                size //= 2

    def _search_smaller(self) -> None:
        """Try every schedule of one departure, then of two, and so on. So the first that fails is least."""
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
    departures = outcome.schedule.departures
    for position in range(max(departures, default=-1) + 1, len(outcome.choices)):
        options = outcome.choices[position].options
        for option in range(1, len(options) if options is not SEEDS else 0):
            yield {**departures, position: option}
