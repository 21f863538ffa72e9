"""What a session is doing now. It reads the scheduler's own state, so nothing need be switched on."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import Literal

from asyncgert import source
from asyncgert.hooks import RunInfo
from asyncgert.runtime.state import SessionState
from asyncgert.scheduler.attempt import State
from asyncgert.scheduler.limits import KeyStats
from asyncgert.scheduler.ready import WorkerState
from asyncgert.scheduler.request import NamedRequest
from asyncgert.scheduler.run import Run
from asyncgert.text import printable

RunState = Literal["running", "stopping", "waiting for the device"]
Reason = Literal["keys", "a thread", "a worker", "its next attempt", "its batch", "a cached call"]
# Those that wait for keys are listed from the keys' lines, in their turn.
_REASONS: dict[State, Reason] = {
    "ready": "a worker",
    "for thread": "a thread",
    "paused": "its next attempt",
    "for batch": "its batch",
    "for cache": "a cached call",
}
_PLUMBING = ("asyncgert.scheduler.", "asyncgert.waiting.", __name__)


@dataclass(frozen=True)
class LiveRun:
    """A run that is under way."""

    number: int
    """As in `RunInfo`."""
    graph: str
    """The graph's name."""
    label: str | None
    """The `label` that the run was given."""
    elapsed: float
    """Seconds since it began."""
    state: RunState
    """One of "running", "stopping" or "waiting for the device"."""

    def __str__(self) -> str:
        return f"run {self.number} of {self.graph!r}" + ("" if self.label is None else f" ({self.label})")


@dataclass(frozen=True)
class RunningKernel:
    """A kernel that has started and not ended."""

    node: str
    """Its node's name."""
    run: LiveRun
    """The run that it is part of."""
    elapsed: float
    """Seconds since it started."""
    keys: list[str]
    """Those that the node holds."""
    stack: list[str]
    """Its awaits, or its thread's calls, from the kernel inwards."""
    waits_for: str | None = None
    """If it is waiting on a flow: "its readers", or the name of the node whose next item it needs."""


@dataclass(frozen=True)
class WaitingKernel:
    """A kernel that has its inputs, but cannot start yet."""

    node: str
    """Its node's name."""
    run: LiveRun
    """The run that it is part of."""
    keys: list[str]
    """Those that it asks for, if they are the reason."""
    reason: Reason
    """One of "keys", "a thread", "a worker", "its next attempt", "its batch" or "a cached call"."""


@dataclass(frozen=True)
class KeyState:
    """Nodes are given by name, and critical sections by their file and line."""

    limit: int | None
    """How many may hold it at once; None for any number."""
    holders: list[str]
    """Those that hold it, the earliest first."""
    waiters: list[str]
    """Those that want it, in the order of their turns."""


@dataclass(frozen=True)
class Snapshot:
    """What a session is doing at one moment. Print it for a report."""

    runs: list[LiveRun]
    """The runs under way, the oldest first."""
    running: list[RunningKernel]
    """The kernels that have started."""
    waiting: list[WaitingKernel]
    """The kernels that have their inputs, but cannot start yet."""
    keys: dict[str, KeyState]
    """The state of each key that is in use."""

    def __str__(self) -> str:
        doing: dict[LiveRun, list[str]] = {run: [] for run in self.runs}
        for kernel in self.running:
            holding = f", holding {', '.join(kernel.keys)}" if kernel.keys else ""
            waits = f", and waits for {kernel.waits_for}" if kernel.waits_for else ""
            doing[kernel.run].append(f"  {kernel.node} has run for {kernel.elapsed:.3f} s{holding}{waits}")
            doing[kernel.run] += [f"    {frame}" for frame in kernel.stack]
        for waiter in self.waiting:
            doing[waiter.run].append(f"  {waiter.node} waits for {', '.join(waiter.keys) or waiter.reason}")
        lines = []
        for run in self.runs:
            state = "" if run.state == "running" else f", {run.state}"
            lines += [f"{run}, {run.elapsed:.3f} s old{state}", *doing[run]]
        for name, key in self.keys.items():
            line = f"; {len(key.waiters)} waiting, first {key.waiters[0]}" if key.waiters else ""
            lines.append(f"key {name!r} is held by {', '.join(key.holders) or 'nobody'}{line}")
        return "\n".join(map(printable, lines)) or "The session is idle."


@dataclass(frozen=True)
class Stats:
    """A session's totals, for metrics."""

    keys: dict[str, KeyStats]
    """For each entry of `limits`."""
    runs: int
    """How many are under way, with nested ones, but without batches and cached calls."""


def take_stats(state: SessionState) -> Stats:
    now, entries = state.now(), state.resources.keys.limits.entries
    return Stats({name: entry.stats(now) for name, entry in entries.items()}, state.own_runs)


def take_snapshot(state: SessionState) -> Snapshot:
    """Another thread may call this while the loop goes on, so collections are copied before they are read."""
    now, threads = perf_counter(), source.frames_of_threads()
    runs: dict[RunInfo, LiveRun] = {}
    running, parked = [], []
    for scope in list(state.scopes):
        if (run := scope.run) is not None:
            info = run.info
            runs[info] = live = LiveRun(info.number, info.graph, info.label, now - scope.started, _state(run))
            running += [
                _running(each, live, now, threads, state.loop_thread) for each in list(run.ready.workers)
            ]
            for attempt in list(run.parking.attempts.values()):
                if (reason := _REASONS.get(attempt.state)) is not None:
                    parked.append(WaitingKernel(attempt.call.node.name, live, [], reason))
    del threads  # it holds this frame

    keys: dict[str, KeyState] = {}
    waiting: dict[NamedRequest, WaitingKernel] = {}
    for key in list(state.resources.keys.keys.values()):
        line = sorted(key.waiters.copy(), key=lambda request: request.order)
        if (holders := list(map(_name, key.holders.copy()))) or line:  # an idle one's bucket is filling
            keys[key.name] = KeyState(key.entry.limit.holders, holders, list(map(_name, line)))
        for request in line:
            if request.execution and request.execution.run in runs and not isinstance(request.owner, str):
                live = runs[request.execution.run]
                waiting[request] = WaitingKernel(_name(request), live, list(request.names), "keys")
    waiters = [*waiting.values(), *parked]
    return Snapshot(list(runs.values()), list(filter(None, running)), waiters, keys)


def _state(run: Run) -> RunState:
    if run.queued is not None and not (run.ready.workers or run.parking.attempts or run.ready.items):
        return "waiting for the device"
    return "stopping" if run.is_stopping else "running"


def _running(
    worker: WorkerState, run: LiveRun, now: float, threads: dict[int, FrameType], loop_thread: int
) -> RunningKernel | None:
    step, attempt, stepper = worker.step, worker.attempt, worker.stepper
    is_on_loop = stepper is not None and stepper.is_running()
    if step is None or stepper is None or not (worker.is_suspended or is_on_loop):
        return None
    thread = loop_thread if is_on_loop else attempt and attempt.thread
    frames = source.calls(threads[thread]) if thread in threads else source.awaits(stepper)
    stack = [
        f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}"
        for frame in frames
        if not str(frame.f_globals.get("__name__")).startswith(_PLUMBING)
    ]
    if attempt is None:
        return RunningKernel(step.node.name, run, max(0, now - worker.since), [], stack)
    keys = list(request.names) if (request := attempt.request) and request.active else []
    elapsed = max(0, now - (attempt.execution.start or worker.since))
    waits_for = next((reader.flow.node.name for reader in attempt.readers if reader.is_waiting), None)
    if attempt.flow is not None and attempt.flow.is_waiting:
        waits_for = "its readers"
    return RunningKernel(attempt.call.node.name, run, elapsed, keys, stack, waits_for)


def _name(request: NamedRequest) -> str:
    return request.owner if isinstance(request.owner, str) else request.owner.name
