"""`explore` and `replay`: many runs of one scenario, summed up in one report.

A campaign keeps the first run that showed each finding. At the end it shrinks that run's schedule, and runs
the result once more, so that no finding comes with a string that does not replay it.

All of this rests on the scenario being deterministic. That cannot be proved, so it is tested wherever two
runs should agree: the default schedule against itself, and every run against it up to its first departure.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, Literal, NoReturn, get_args

from asyncgert import remote
from asyncgert.arguments import checked_count
from asyncgert.device import DeviceProfile
from asyncgert.errors import ScenarioError
from asyncgert.explorer import story
from asyncgert.explorer.choices import Follow, Kind, Strategy
from asyncgert.explorer.exhaustive import Exhaustive
from asyncgert.explorer.exits import raise_if_from_outside
from asyncgert.explorer.harness import Harness, Outcome, Scenario
from asyncgert.explorer.schedule import Schedule, refusal
from asyncgert.explorer.shrink import Shrinker
from asyncgert.explorer.strategies import Priorities, Uniform
from asyncgert.ordering.findings import Finding, Report, first_of_each
from asyncgert.ordering.ledger import NeededWaits
from asyncgert.trace import Trace

StrategyName = Literal["random", "pct", "exhaustive"]
MAX_STEPS = 200_000
BATCHES = 64  # the most that a pool is given at a time
_CHOICES_IN_A_BATCH = 10_000  # under a second of work
_SET_UP_IN_CHOICES = 20  # what a run costs besides its choices
_MOST_SCHEDULES = sys.maxsize  # a longer range has no `len`
_Found = dict[object, Outcome]  # the first run to show each finding's key, needed wait or unchecked thing


def explore(
    scenario: Scenario,
    schedules: int = 100,
    seed: int = 0,
    strategy: StrategyName = "pct",
    profile: str | DeviceProfile = "ascend",
    pool: concurrent.futures.Executor | None = None,
    *,
    timeouts: bool = False,
    max_steps: int = MAX_STEPS,
    progress: Callable[[int], object] | None = None,
) -> Report:
    """Run `scenario(device)` under up to `schedules` schedules, and give each finding one that shows it.

    With `timeouts`, a pending timeout may fire at any point, to show what it leaks.
    A `pool` shares out the runs and does not change the result. `progress` is told how many have ended.

    Raises:
        ScenarioError: The scenario is not deterministic, does real I/O or never ends.
    """
    harness = _harness(scenario, profile, max_steps)
    schedules = min(checked_count(schedules, "`schedules`", ScenarioError), _MOST_SCHEDULES)
    if not hasattr(seed, "__index__"):
        raise ScenarioError(f"`seed` must be an integer, not {seed!r}")
    if strategy not in get_args(StrategyName):
        raise ScenarioError(f"there is no strategy {strategy!r}; use one of {get_args(StrategyName)}")
    if pool is not None and not hasattr(pool, "submit"):
        raise ScenarioError(f"`pool` must be a concurrent.futures.Executor, not {pool!r}")
    if not isinstance(timeouts, bool):
        raise ScenarioError(f"`timeouts` must be True or False, not {timeouts!r}")
    campaign = _Campaign(dataclasses.replace(harness, timeouts=timeouts), progress or (lambda count: None))
    if strategy == "exhaustive":
        return campaign.search(schedules)
    return campaign.sample(schedules, int(seed), strategy, pool)


def replay(
    scenario: Scenario,
    schedule: str,
    profile: str | DeviceProfile | None = None,
    *,
    max_steps: int = MAX_STEPS,
) -> Report:
    """Run the one schedule again. The report's `trace` shows its steps, and marks its findings.

    The schedule knows a built-in profile, so only one of your own has to be given.

    Raises:
        ScheduleError: The schedule is garbled, is of another version, or does not fit the scenario.
    """
    wanted = Schedule.parse(schedule)
    if profile is None and wanted.profile == "custom":
        raise refusal(
            schedule, "was explored under a DeviceProfile that is not built in; pass that as `profile`"
        )
    harness = _harness(scenario, wanted.profile if profile is None else profile, max_steps)
    trace = Trace()
    outcome = harness.for_replay(wanted).run(Follow(wanted.departures), trace, with_steps=True)
    if outcome.schedule != wanted:
        raise refusal(
            schedule,
            f"does not fit the scenario {harness.name}: the scenario has changed, is not deterministic, "
            "or was explored under another profile; explore it again",
        )
    outcome = dataclasses.replace(outcome, schedule=wanted)
    findings, warnings = (
        [_with_schedule(finding, outcome) for finding in first_of_each(listed).values()]
        for listed in (outcome.findings, outcome.warnings)
    )
    assert outcome.steps is not None
    trace.recorder().add_steps(list(story.records(outcome.steps, findings)))
    for finding in findings:
        trace.add_finding(finding.op_ids, str(finding))
    return Report(
        findings,
        warnings,
        trace=trace,
        unchecked=list(dict.fromkeys(outcome.unchecked)),
        coverage=outcome.coverage,
    )


class _Campaign:
    def __init__(self, harness: Harness, progress: Callable[[int], object]) -> None:
        self._harness, self._progress = harness, progress
        self._found: _Found = {}
        self._count = 0

    def sample(
        self, schedules: int, seed: int, strategy: str, pool: concurrent.futures.Executor | None
    ) -> Report:
        default = self._harness.run(Strategy())
        self._add(1, _found_in(default))
        if schedules > 2:  # the second run repeats the first, to test that it can
            _confirm(self._harness, default)
            self._add(1, {})
        sampler = _Sampler(self._harness, default, seed, strategy)
        numbers = range(self._count, schedules)
        if pool is None:
            for number in numbers:
                self._add(1, sampler.run([number]))
        else:
            with closing(_spread(sampler, numbers, pool)) as batches:
                seen: set[object] = set()
                for count, found in batches:
                    # A pickled function has lost its file name, so each run that shows something new is
                    # made again here, where its findings cite the right lines.
                    for outcome in dict.fromkeys(first for key, first in found.items() if key not in seen):
                        _keep_firsts(self._found, _found_in(_confirm(self._harness, outcome)))
                    seen |= found.keys()
                    self._add(count, {})
        return self._report(default, exhausted=False)

    def search(self, schedules: int) -> Report:
        search, default, is_complete, has_more = Exhaustive(), None, True, True
        while has_more and self._count < schedules:
            outcome = self._harness.run(search)
            default = default or outcome
            is_complete &= outcome.is_complete
            has_more = search.advance()
            if search.has_diverged:
                _refuse_as_not_deterministic(self._harness)
            self._add(1, _found_in(outcome))
        assert default is not None
        if self._count == 1 < schedules:
            _confirm(self._harness, default)
        return self._report(default, exhausted=is_complete and not has_more)

    def _add(self, count: int, found: _Found) -> None:
        _keep_firsts(self._found, found)
        self._count += count
        self._progress(self._count)

    def _report(self, default: Outcome, exhausted: bool) -> Report:
        report = Report(schedules=self._count, exhausted=exhausted, coverage=default.coverage)
        runs, needed = dict.fromkeys(self._found.values()), NeededWaits()
        report.unchecked = list(dict.fromkeys(what for run in runs for what in run.unchecked))
        # A wait that one schedule did not need may be needed by another.
        needed.update(wait for run in runs for wait in run.needed)
        listed = {key: each for run in runs for key, each in run.reported.items()}
        told_default = _with_steps(self._harness, default) if default.findings else default
        for key in (key for key, each in listed.items() if not needed.refute(each)):
            outcome = self._found[key]
            if outcome is default:
                outcome = told_default
            else:
                outcome = Shrinker(self._harness, default, outcome, key).shrink()
                outcome = _with_steps(self._harness, outcome, must_repeat=True)
            finding = outcome.reported[key]
            listing = report.warnings if finding in outcome.warnings else report.findings
            listing.append(_with_schedule(finding, outcome))
        return report


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Makes runs by number. The number decides everything, so any process may make any run."""

    harness: Harness
    default: Outcome
    seed: int
    strategy: str

    def run(self, numbers: Iterable[int]) -> _Found:
        found: _Found = {}
        length = len(self.default.choices)
        chances = sum(choice.kind is Kind.TIMEOUT for choice in self.default.choices) + self.harness.timeouts
        for number in numbers:
            rng = random.Random((self.seed << 32) + number)
            strategy = (
                Uniform(rng, chances) if self.strategy == "random" else Priorities(rng, length, chances)
            )
            outcome = self.harness.run(strategy)
            if not _starts_alike(outcome, self.default):
                _refuse_as_not_deterministic(self.harness)
            _keep_firsts(found, _found_in(outcome))
        return found


def _spread(
    sampler: _Sampler, numbers: range, pool: concurrent.futures.Executor
) -> Generator[tuple[int, _Found], None, None]:
    """Share the runs out in batches. Yields each one's size and what it found, in order."""
    # A pool finishes each batch that it has begun, so long ones would keep it busy after Ctrl-C.
    most = _CHOICES_IN_A_BATCH // (len(sampler.default.choices) + _SET_UP_IN_CHOICES)
    size = min(len(numbers) // BATCHES, most) + 1
    batches = (numbers[start : start + size] for start in range(0, len(numbers), size))
    pending: deque[tuple[int, remote.Pending]] = deque()
    what = f"the scenario {sampler.harness.name}"
    try:
        while True:
            for batch in islice(batches, BATCHES - len(pending)):
                pending.append((len(batch), remote.submit(pool, what, partial(sampler.run, batch))))
            if not pending:
                return
            count, future = pending[0]
            yield count, remote.unpack(future)
            pending.popleft()
    except ScenarioError:
        raise
    except Exception as error:
        raise ScenarioError(f"the pool could not run {what}: {error}") from error
    except SystemExit as error:
        raise_if_from_outside(error)
        raise ScenarioError(
            f"the pool could not run {what}: a worker called `sys.exit({error.code!r})` while loading it; "
            'put the code that exits under `if __name__ == "__main__":`'
        ) from error
    finally:
        for _, future in pending:
            future.cancel()


def _found_in(outcome: Outcome) -> _Found:
    return dict.fromkeys((*outcome.reported, *outcome.needed, *outcome.unchecked), outcome)


def _keep_firsts(found: _Found, later: _Found) -> None:
    for key, outcome in later.items():
        found.setdefault(key, outcome)


def _with_schedule(finding: Finding, outcome: Outcome) -> Finding:
    told = story.tell(outcome.steps, finding) if outcome.steps and finding not in outcome.warnings else ()
    return dataclasses.replace(finding, schedule=str(outcome.schedule), story=told)


def _with_steps(harness: Harness, outcome: Outcome, must_repeat: bool = False) -> Outcome:
    """Run its schedule once more, for the story. The findings stay those of the first run."""
    again = harness.run(Follow(outcome.schedule.departures), with_steps=True)
    if _is_same_run(again, outcome):
        return dataclasses.replace(outcome, schedule=again.schedule, steps=again.steps)
    if must_repeat:
        _refuse_as_not_deterministic(harness)
    return outcome


def _starts_alike(outcome: Outcome, default: Outcome) -> bool:
    """Up to its first departure, every run must be the default one."""
    first = next(iter(outcome.schedule.departures), None)
    if first is None:
        return _is_same_run(outcome, default)
    mine, usual = outcome.choices, default.choices
    return first < len(usual) and mine[first].fingerprint == usual[first].fingerprint


def _is_same_run(one: Outcome, other: Outcome) -> bool:
    found = [{(finding.kind, finding.ops) for finding in run.findings} for run in (one, other)]
    return one.schedule == other.schedule and found[0] == found[1]


def _confirm(harness: Harness, outcome: Outcome) -> Outcome:
    """Run its schedule again, and refuse a scenario that then does something else."""
    again = harness.run(Follow(outcome.schedule.departures))
    if not _is_same_run(again, outcome):
        _refuse_as_not_deterministic(harness)
    return again


def _refuse_as_not_deterministic(harness: Harness) -> NoReturn:
    raise ScenarioError(
        f"the scenario {harness.name} is not deterministic: it did something else on the same schedule; "
        "make its state inside it, and do not let `datetime.now()`, `uuid4()`, an unseeded `Random()`, "
        "an `id` or the order of a set decide anything"
    )


def _harness(scenario: Any, profile: str | DeviceProfile, max_steps: int) -> Harness:
    if inspect.iscoroutine(scenario):
        scenario.close()
        raise ScenarioError("the scenario has been called already; pass the function, without parentheses")
    try:
        inspect.signature(scenario).bind(None)
    except TypeError:
        raise ScenarioError(
            f"a scenario is an async function of one argument, the device, and {scenario!r} is not; "
            "write `async def scenario(device)`"
        ) from None
    return Harness(scenario, profile, checked_count(max_steps, "`max_steps`", ScenarioError))
