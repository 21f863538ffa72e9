"""Notes which of the user's lines each turn runs, for a finding's story and a replay's trace.

It takes a trace function, as a debugger does, so only the one run that tells the story pays for it. A real
debugger comes first: while one is stepping, the lines go unrecorded.

Many turns run no line of the user's, such as those of aiosqlite's thread. To the user such an actor is part
of the task that gave it work, so we also note whom it *helps*.
"""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from asyncgert.device.lowlevel import DeviceControls
from asyncgert.explorer import diagnosis, watchdog
from asyncgert.explorer.choices import CALLBACKS, CLOCK, Choice, Choices, Kind
from asyncgert.explorer.loop import DeterministicLoop
from asyncgert.explorer.timeouts import PendingTimeout
from asyncgert.ordering.edits import Site
from asyncgert.source import Location, line_of

_EXPLORER = os.path.dirname(__file__) + os.sep
_MOST_ALIASES = 4  # in a track's name
# The names that asyncio, threading, anyio and the scheduler make up.
_MADE_UP = re.compile(r"Task-\d|Thread-\d|AnyIO |asyncgert |\w+\.[\w.<>]+$")


class Line(NamedTuple):
    site: Location
    function: str
    waited_at: Location | None = None  # where that function had been waiting, if it had

    @property
    def source(self) -> str:
        return linecache.getline(*self.site).strip()

    @property
    def only_goes_on(self) -> bool:
        """After a wait, it hands on the result, goes round a loop or leaves a block. The next says more."""
        if self.waited_at is None:
            return False
        is_above = self.site.line < self.waited_at.line
        return self.source.startswith(("for ", "with ", "async with ") if is_above else "return ")


@dataclass(eq=False, slots=True)
class Played:
    """One turn."""

    actor: int
    start: float
    helps: int | None
    end: float = 0.0
    is_thread: bool = False
    is_new_job: bool = False  # of a thread, which has nothing to do with its steps before
    task: str = ""  # its name for the user, once the run is over
    function: str | None = None  # the user's outermost
    stood_at: Line | None = None  # the user's innermost line, when it began
    first: Line | None = None  # of the lines that it ran
    last: Line | None = None
    raised: set[Location] = field(default_factory=set)


class Departure(NamedTuple):
    kind: Kind
    turn: int  # the index of the one that it chose, or in which it was made
    passed_over: int | None = None  # the actor that would have gone
    helps: int | None = None  # whom that actor was helping
    timeouts: Sequence[PendingTimeout] = ()  # that fired


class Steps(NamedTuple):
    turns: list[Played]
    departures: list[Departure]
    tracks: dict[int, str]  # a name for each task and thread, by its actor
    waiting: dict[int, Site]  # the line of each that has not ended


class StepRecorder:
    """It records inside a `with` block."""

    def __init__(self, loop: DeterministicLoop, controls: DeviceControls, choices: Choices) -> None:
        self._loop, self._controls = loop, controls
        self._turn = Played(CALLBACKS, perf_counter(), None)
        self._turns = [self._turn]
        self._departures: list[Departure] = []
        self._helps: dict[int, int] = {}
        self._threads: dict[int, str] = {}  # their names, by actor
        self._could_go: set[int] = set()  # threads, at the last choice
        self._tasks_seen = 0
        self._waited_at: dict[int, Location] = {}  # by the id of each frame that this turn has resumed
        self._outer_tracer: Any = None
        self._is_recording = False
        choices.on_departure = self._departed
        loop.threads.preparations.append(self._trace_this_thread)

    def __enter__(self) -> None:
        self._is_recording, self._outer_tracer = True, sys.gettrace()
        self._trace_this_thread()

    def __exit__(self, *_: object) -> None:
        self._is_recording, self._turn.end = False, perf_counter()
        if not watchdog.is_debuggers(sys.gettrace()):
            sys.settrace(None if watchdog.is_debuggers(self._outer_tracer) else self._outer_tracer)

    def _trace_this_thread(self) -> None:
        if self._is_recording and not watchdog.is_debuggers(sys.gettrace()):
            sys.settrace(self._called)

    # What the interleaver tells

    def begin(self, actor: int) -> None:
        self._note_helpers()
        self._turn.end = now = perf_counter()
        self._turn = turn = Played(actor, now, self._helps.get(actor))
        self._turns.append(turn)
        self._waited_at.clear()
        if actor < 0:
            op = next(op for _, _, op in self._controls.ready if op.stream.id == ~actor)
            turn.task = f"stream {op.stream.name}"
            turn.first = turn.last = Line(Location(*op.site), turn.task)
        elif (call := self._loop.threads.calls.get(actor)) is not None:
            turn.is_thread = True
            self._threads[actor] = getattr(call.pool, "name", "") if call.is_own_thread else ""
        self._trace_this_thread()  # a debugger that has been told to continue leaves no function

    def go_on(self, actor: int) -> None:
        """The host's turn goes on, perhaps after others had theirs in the middle of it."""
        if self._turn.actor != actor:
            self.begin(actor)

    def timeouts_fired(self, timeouts: Sequence[PendingTimeout]) -> None:
        self._departures.append(Departure(Kind.TIMEOUT, len(self._turns), timeouts=timeouts))

    def _departed(self, choice: Choice) -> None:
        if choice.kind in (Kind.TURN, Kind.BLOCKED):
            self._note_helpers()
            passed = choice.options[: choice.taken]
            if choice.options[choice.taken] < 0:  # what matters is which streams it overtakes, if any
                passed = [actor for actor in passed if actor < 0] or passed
            self._depart(Kind.TURN, len(self._turns), passed[0])
        elif choice.kind is not Kind.TIMEOUT:
            self._depart(choice.kind, len(self._turns) - 1, self._turn.actor)

    def _depart(self, kind: Kind, index: int, actor: int) -> None:
        self._departures.append(Departure(kind, index, actor, self._helps.get(actor)))

    def _note_helpers(self) -> None:
        """The turn that is ending has given work to the tasks that it made, and the threads that it woke."""
        tasks, can_go = self._loop.tasks, set(self._loop.threads.runnable())
        helpers = can_go - self._could_go
        if len(tasks) > self._tasks_seen:
            helpers.update(list(tasks.values())[self._tasks_seen :])
        self._could_go, self._tasks_seen = can_go, len(tasks)
        if (actor := self._turn.actor) > CLOCK:
            self._helps.update(dict.fromkeys(helpers - {actor}, actor))

    # What Python tells

    def _called(self, frame: FrameType, event: str, argument: object) -> Any:
        """A function starts, or a coroutine resumes."""
        turn = self._turn
        if turn.actor < 0 or not self._is_recording or not _is_users(frame):
            return None
        if turn.is_thread and turn.last is None and frame.f_lineno == frame.f_code.co_firstlineno:
            turn.is_new_job = not _outermost(frame.f_back)
        if turn.first is None and frame.f_lineno != frame.f_code.co_firstlineno:
            self._waited_at[id(frame)] = line_of(frame)
            if turn.last is None:  # a result goes inwards through the frames, but an exception outwards
                turn.stood_at = Line(line_of(frame), frame.f_code.co_name)
        return self._ran

    def _ran(self, frame: FrameType, event: str, argument: object) -> Any:
        turn = self._turn
        if turn.actor < 0 or not self._is_recording:
            return None
        if turn.function is None:
            turn.function = _outermost(frame)
        site = Location(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "exception":
            turn.raised.add(site)
            turn.last = Line(site, frame.f_code.co_name)
        elif event == "line":
            turn.last = Line(site, frame.f_code.co_name, self._waited_at.get(id(frame)))
            if turn.first is None or turn.first.only_goes_on:
                turn.first = turn.last
        return self._ran

    def steps(self) -> Steps:
        """Name the actors: as the user did, or after their function. Namesakes get numbers."""
        given = {actor: task.get_name() for task, actor in self._loop.tasks.items()} | self._threads
        names: dict[tuple[int, str], str] = {}
        aliases: dict[int, list[str]] = {}  # such as a request's dependency, and then its route
        taken: Counter[str] = Counter()
        for turn in self._turns:
            if turn.actor >= 0 and turn.function is not None:
                name = given.get(turn.actor, "")
                name = name if name and not _MADE_UP.match(name) else turn.function
                if (turn.actor, name) not in names:
                    taken[name] += 1
                    names[turn.actor, name] = name if taken[name] == 1 else f"{name} #{taken[name]}"
                    aliases.setdefault(turn.actor, []).append(names[turn.actor, name])
                turn.task = names[turn.actor, name]
        tracks = {actor: _listed(own) for actor, own in aliases.items()}
        for actor in sorted(given):
            kind = "thread" if actor in self._threads else "task"
            if actor not in tracks:
                taken[kind] += 1
            tracks[actor] = f"{kind} {tracks[actor]}" if actor in tracks else f"library {kind} {taken[kind]}"
        tracks[CALLBACKS] = "callbacks"
        return Steps(self._turns, self._departures, tracks, diagnosis.waiting_sites(self._loop))


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= _MOST_ALIASES else [*names[:_MOST_ALIASES], "..."])


def _is_users(frame: FrameType) -> bool:
    """Not the code that `dataclass` and `namedtuple` write, which has no file."""
    code = frame.f_code
    is_written = code.co_filename[:1] == "<" and code.co_name.startswith(("__", "<lambda>", "<module>"))
    return not is_written and diagnosis.is_users(code)


def _outermost(frame: FrameType | None) -> str:
    name = ""
    while frame is not None and not frame.f_code.co_filename.startswith(_EXPLORER):
        if _is_users(frame) and not (name and frame.f_code.co_name == "<lambda>"):
            name = frame.f_code.co_name
        frame = frame.f_back
    return name
