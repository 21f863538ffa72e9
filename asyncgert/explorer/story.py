"""Tells a shrunk schedule as a story: who overtook whom, and the few steps around that.

A departure passes over one actor, its *victim*, who stays behind until its next turn. Whatever ran in that
window has overtaken it, and that is the heart of most bugs:

    get   cache.py:6   value = await db.read(key)      the victim's last step before the window
  > put   cache.py:9   cache.pop(key, None)            inside the window
    get   cache.py:7   cache[key] = value              its first step afterwards
"""

from __future__ import annotations

import asyncio
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from asyncgert.explorer.choices import CALLBACKS, CLOCK, Kind
from asyncgert.explorer.steps import Departure, Line, Steps
from asyncgert.explorer.timeouts import PendingTimeout
from asyncgert.ordering.findings import Finding, Step, Story
from asyncgert.text import columns, counted
from asyncgert.trace.failures import brief_location
from asyncgert.trace.steps import StepRecord

_MOST_LINES = 8
_MOST_TOLD = 3  # departures
_WIDEST_SOURCE = 70
_Row = tuple[int, Line]  # a turn's index, and the line of it to show
_Scene = tuple[str, list[_Row]]  # a sentence and its steps, the most telling first
_OTHER_CHOICES = {
    Kind.DRAW: "`{}` drew other random numbers",
    Kind.NODE: "the scheduler took its ready nodes in another order, at `{}`",
    Kind.YIELD: "the scheduler let others go between two nodes, at `{}`",
    Kind.FORCED: "the streams moved in another order, during a call by `{}`",
}


def tell(steps: Steps, finding: Finding) -> Story:
    return _Teller(steps).story(finding)


def records(steps: Steps, findings: Sequence[Finding]) -> Iterator[StepRecord]:
    """The turns of tasks and threads, for a trace."""
    teller = _Teller(steps)
    failed = {index: finding for finding in findings if (index := teller.turn_that_raised(finding))}
    stuck = {index: finding for finding in findings for index in teller.turns_that_hang(finding)}
    departures = {departure.turn for departure in steps.departures}
    for index, turn in enumerate(steps.turns):
        if turn.actor in steps.tracks and (turn.actor != CALLBACKS or turn.first):
            line = turn.first or turn.stood_at
            details: dict[str, object] = {"source": brief_location(line.site)} if line else {}
            if index in departures:
                details["departure"] = "it went out of the default order"
            if finding := failed.get(index):
                details |= {"error": finding.ops[0], "raised_at": brief_location(finding.sites[-1])}
            if hang := stuck.get(index):
                details |= {"finding": str(hang), "waits_at": brief_location(steps.waiting[turn.actor])}
            name, outcome = line.function if line else "library code", "failed" if finding else "ok"
            yield StepRecord(name, steps.tracks[turn.actor], turn.start, turn.end, outcome, details)


class _Teller:
    def __init__(self, steps: Steps) -> None:
        self._turns, self._departures, self._waiting = steps.turns, steps.departures, steps.waiting
        self._users = {turn.actor for turn in steps.turns if turn.task}  # actors that the user knows
        self._scenario = next((turn.actor for turn in steps.turns if turn.actor > CLOCK), None)
        self._makers = {turn.actor: turn.helps for turn in steps.turns}
        self._parents = {turn.actor: turn.helps for turn in steps.turns if not turn.is_thread}
        # A turn is a step if it runs a line of the user's, or if an exception passes through one.
        self._lines = {i: line for i, turn in enumerate(steps.turns) if (line := turn.first or turn.last)}
        self._steps = list(self._lines)
        self._marked = {self._step_from(departure.turn) for departure in steps.departures}

    def story(self, finding: Finding) -> Story:
        story = Story(
            Step(self._turns[index].task, *line.site, is_departure=index in self._marked)
            for index, line in self._lines.items()
        )
        scenes = [scene for departure in self._departures[:_MOST_TOLD] if (scene := self._scene(departure))]
        scenes = list({sentence: (sentence, rows) for sentence, rows in scenes}.values())
        # The checker's own findings need no order.
        if not finding.op_ids and not any(map(self._has_a_victim, self._departures)):
            scenes += self._last_overlap(self.turn_that_raised(finding) or len(self._turns))
        story.telling = "\n".join(self._layout(scenes))
        return story

    def turn_that_raised(self, finding: Finding) -> int | None:
        if finding.kind != "exception" or not finding.sites:
            return None
        return next((i for i in reversed(self._lines) if finding.sites[-1] in self._turns[i].raised), None)

    def turns_that_hang(self, finding: Finding) -> list[int]:
        """The last of each task and thread that waits for ever."""
        if finding.kind != "deadlock" or finding.op_ids:
            return []
        last = {turn.actor: index for index, turn in enumerate(self._turns)}
        return [index for actor, index in last.items() if self._waiting.get(actor) in finding.sites]

    def _step_from(self, index: int) -> int | None:
        """The first step from that turn on, or else the last."""
        steps = self._steps
        return steps[min(bisect_left(steps, index), len(steps) - 1)] if steps else None

    def _known_as(self, actor: int | None, helps: int | None) -> int | None:
        """The actor itself if the user knows it, or else the one that it works for."""
        seen = set()
        while actor is not None and actor not in self._users and actor not in seen:
            seen.add(actor)
            actor, helps = helps, self._makers.get(helps or CALLBACKS)
        return actor if actor in self._users else None

    def _steps_of(self, actor: int | None, start: int = 0, stop: int | None = None) -> list[int]:
        stop = len(self._turns) if stop is None else stop
        return [i for i in self._lines if start <= i < stop and self._turns[i].actor == actor]

    def _row(self, index: int) -> _Row:
        return index, self._lines[index]

    def _where_it_waits(self, index: int) -> _Row:
        """The line at which a step has left its actor. The actor's next turn knows that best."""
        turn = self._turns[index]
        after = next((later for later in self._turns[index + 1 :] if later.actor == turn.actor), None)
        resumed = next((self._lines[i] for i in self._steps_of(turn.actor, index + 1)), None)
        if resumed and resumed.waited_at:
            return index, Line(resumed.waited_at, resumed.function)
        return index, (after and after.stood_at) or turn.last or self._lines[index]

    def _has_a_victim(self, departure: Departure) -> bool:
        """One that passes over a callback, or draws other numbers, only leads to a later overlap."""
        victim = self._known_as(departure.passed_over, departure.helps)
        return bool(departure.timeouts) or (departure.kind is Kind.TURN and victim not in (None, CALLBACKS))

    def _scene(self, departure: Departure) -> _Scene | None:
        index = departure.turn
        victim = self._known_as(departure.passed_over, departure.helps)
        if departure.timeouts:
            return self._timeout(index, departure.timeouts)
        if departure.kind is not Kind.TURN:
            if (step := self._step_from(index)) is None:
                return None
            return _OTHER_CHOICES[departure.kind].format(self._turns[step].task), [self._row(step)]
        if index >= len(self._turns):
            return None
        taken = self._known_as(self._turns[index].actor, self._turns[index].helps)
        if victim is None or victim == CALLBACKS:
            steps = self._steps_of(taken, index)[:1] or [i for i in self._lines if i >= index][:1]
            return (f"`{self._turns[steps[0]].task}` went early", [self._row(steps[0])]) if steps else None
        return self._overtaking(index, victim)

    def _overtaking(self, index: int, victim: int) -> _Scene | None:
        before, after = self._steps_of(victim, 0, index)[-1:], self._steps_of(victim, index)[:1]
        if after and self._turns[after[0]].is_new_job:
            before = []
        end = after[0] if after else len(self._turns)
        window = [i for i in self._lines if index <= i < end]
        if not (before or after):
            return None
        name = self._turns[(after or before)[0]].task
        rows = [*map(self._row, after), *map(self._where_it_waits, before)]
        if not window:
            return f"`{name}` was held up", rows
        # The last thing that was really done says most.
        idle = set(self._onlookers(window))
        chief, *others = sorted(window, key=lambda i: (i not in idle, self._does_something(i), i))[::-1]
        sentence = f"`{self._turns[chief].task}` overtook `{name}`: {self._between(chief, before, after)}"
        return sentence, [self._row(chief), *rows, *map(self._row, others), *self._sequel(chief, end)]

    def _onlookers(self, window: list[int]) -> Iterator[int]:
        """The scenario's steps, and those that pick up the result of a child task, as a middleware does."""
        parents: set[int] = set()
        for index in window:
            turn = self._turns[index]
            if turn.actor == self._scenario or turn.actor in parents:
                parents.discard(turn.actor)
                yield index
            task = turn.helps if turn.is_thread else turn.actor  # a thread's work is a part of its caller's
            while task is not None and (task := self._parents.get(task)) is not None:
                parents.add(task)

    def _sequel(self, chief: int, end: int) -> list[_Row]:
        """If the overtaker is only halfway when its victim goes on, that overlap may be the real trouble."""
        following = self._steps_of(self._turns[chief].actor, chief + 1)[:1]
        if not following or following[0] < end:
            return []
        waiting = self._where_it_waits(chief)
        return [*([] if waiting[1].site == self._lines[chief].site else [waiting]), self._row(*following)]

    def _does_something(self, index: int) -> bool:
        return not self._lines[index].source.startswith(("return ", "with ", "async with "))

    def _between(self, chief: int, before: list[int], after: list[int]) -> str:
        """Such as "`put` ran at cache.py:9, between `get`'s lines 6 and 7"."""
        line = self._lines[chief]
        waits = self._where_it_waits(before[0])[1] if before else None
        goes_on = self._lines[after[0]] if after else None
        other = goes_on or waits
        assert other is not None
        who, whom = line.function, other.function
        if who == whom or "<" in who + whom:
            who, whom = self._turns[chief].task, self._turns[(after or before)[0]].task
        ran = f"`{who}` ran at {brief_location(line.site)}"
        if waits is None:
            return f"{ran}, before `{whom}` began at {brief_location(other.site)}"
        if goes_on is None or (waits.function == goes_on.function and waits.site >= goes_on.site):
            return f"{ran}, while `{whom}` waited at {brief_location(waits.site)}"
        if (waits.function, waits.site.file) != (goes_on.function, goes_on.site.file):
            return f"{ran}, before `{whom}` got to {brief_location(goes_on.site)}"
        place = "" if line.site.file == goes_on.site.file else f" of {brief_location((goes_on.site.file, 0))}"
        return f"{ran}, between `{whom}`'s lines {waits.site.line} and {goes_on.site.line}{place}"

    def _working_under(self, timeout: PendingTimeout, index: int) -> int | None:
        if asyncio.isfuture(timeout.scope):  # Python 3.11's `wait_for`, whose work is a task of its own
            for turn in reversed(self._turns[:index]):
                if turn.helps == timeout.actor and turn.actor in self._users:
                    return turn.actor
        return self._known_as(timeout.actor, self._makers.get(timeout.actor or CALLBACKS))

    def _timeout(self, index: int, timeouts: Sequence[PendingTimeout]) -> _Scene:
        """Of those that were due together, tell of the first whose work was still under way."""
        victims = {self._working_under(timeout, index): timeout for timeout in timeouts}
        victim = max(victims, key=lambda actor: bool(self._steps_of(actor, index)))
        fired = f"a timeout of {victims[victim].seconds:.6g} s fired"
        later = [self._row(i) for i in self._lines if i >= index][:3]
        if not (before := self._steps_of(victim, 0, index)):
            return fired, later
        step, line = self._where_it_waits(before[-1])
        after = next((turn for turn in self._turns[index:] if turn.actor == victim), None)
        line = (after and after.stood_at) or line
        where = f"`{self._turns[step].task}` waited at {brief_location(line.site)}"
        return f"{fired} while {where}", [(step, line), *later]

    def _last_overlap(self, end: int) -> list[_Scene]:
        """With no victim to go by: the last time that one task ran between two steps of another."""
        start, when = (
            (self._departures[-1].turn, "then") if self._departures else (0, "in asyncio's own order,")
        )
        steps = [i for i in self._lines if i <= end and self._scenario != self._turns[i].actor > CLOCK]
        for chief, following in zip(reversed(steps[:-1]), reversed(steps), strict=False):
            if chief < start:
                break
            if self._turns[following].is_new_job:
                continue
            victim = self._turns[following].actor
            if victim != self._turns[chief].actor and (before := self._steps_of(victim, 0, chief)[-1:]):
                sentence = f"{when} {self._between(chief, before, [following])}"
                others = [self._row(i) for i in reversed(steps) if before[0] < i < chief]
                return [
                    (
                        sentence,
                        [self._row(chief), self._row(following), self._where_it_waits(*before), *others],
                    )
                ]
        return []

    def _layout(self, scenes: list[_Scene]) -> Iterator[str]:
        untold = len(self._departures[_MOST_TOLD:])
        for sentence, rows in scenes:
            room = min((_MOST_LINES - bool(untold)) // len(scenes) - 1, 5)
            yield sentence
            yield from columns(
                [
                    "  >" if index in self._marked and line == self._lines[index] else "   ",
                    self._turns[index].task,
                    brief_location(line.site),
                    _shortened(line.source),
                ]
                for index, line in sorted(rows[:room], key=lambda row: row[0])
            )
        if untold:
            yield f"and {counted(untold, 'more departure')}, which `story` marks"


def _shortened(source: str) -> str:
    return source if len(source) <= _WIDEST_SOURCE else source[: _WIDEST_SOURCE - 3] + "..."
