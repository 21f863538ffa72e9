"""What a session is doing now. It reads the scheduler's own state, so nothing need be switched on."""

from __future__ import annotations

import asyncio
import gc
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from time import perf_counter
from traceback import walk_stack
from types import FrameType
from typing import Any, Literal

from asyncgert import ordering, scheduler
from asyncgert.hooks import RunInfo
from asyncgert.runtime.scope import Scope
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.keys import Claim, KeyTable
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.worker import Worker
from asyncgert.text import printable

_PLUMBING = (os.path.dirname(scheduler.__file__) + os.sep, os.path.dirname(ordering.__file__) + os.sep)
# What the interpreter puts between an `await` and a generator or a task. They have no attribute for it.
_WRAPPERS = (
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
    "FutureIter",
)
_FRAMES = {"cr_frame": "cr_await", "gi_frame": "gi_yieldfrom", "ag_frame": "ag_await"}

RunState = Literal["running", "stopping", "waiting for the device"]
Reason = Literal["keys", "a thread", "a worker", "its next attempt"]


@dataclass(frozen=True)
class LiveRun:
    number: int
    graph: str
    label: str | None
    elapsed: float  # seconds
    state: RunState

    def __str__(self) -> str:
        return f"run {self.number} of {self.graph!r}" + ("" if self.label is None else f" ({self.label})")


@dataclass(frozen=True)
class RunningKernel:
    node: str
    run: LiveRun
    elapsed: float  # seconds
    keys: list[str]  # those that the node holds
    stack: list[str]  # its awaits, or its thread's calls, from the kernel inwards


@dataclass(frozen=True)
class WaitingKernel:
    node: str
    run: LiveRun
    keys: list[str]  # empty unless they are the reason
    reason: Reason


@dataclass(frozen=True)
class KeyState:
    """Nodes are given by name, and critical sections by their file and line."""

    limit: int
    holders: list[str]
    waiters: list[str]  # in the order in which they will be served


@dataclass(frozen=True)
class Snapshot:
    runs: list[LiveRun]  # the oldest first
    running: list[RunningKernel]
    waiting: list[WaitingKernel]
    keys: dict[str, KeyState]  # those in use

    def __str__(self) -> str:
        doing: dict[LiveRun, list[str]] = {run: [] for run in self.runs}
        for kernel in self.running:
            holding = f", holding {', '.join(kernel.keys)}" if kernel.keys else ""
            doing[kernel.run].append(f"  {kernel.node} has run for {kernel.elapsed:.3f} s{holding}")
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


def take_snapshot(scopes: Iterable[Scope], table: KeyTable, loop_thread: int) -> Snapshot:
    """Another thread may call this while the loop goes on, so collections are copied before they are read."""
    now, threads = perf_counter(), sys._current_frames()
    runs: dict[RunInfo, LiveRun] = {}
    running, parked = [], []
    for scope in list(scopes):
        if (run := scope.run) is not None:
            info = run.info
            runs[info] = live = LiveRun(info.number, info.graph, info.label, now - scope.started, _state(run))
            running += [_running(worker, live, now, threads, loop_thread) for worker in list(run.workers)]
            parked += [_parked(attempt, live) for attempt in list(run.parking.attempts.values())]
    del threads  # it holds this frame

    keys: dict[str, KeyState] = {}
    waiting: dict[Claim, WaitingKernel] = {}
    for key in list(table.keys.values()):
        line = sorted(key.waiters.copy(), key=lambda claim: claim.order)
        keys[key.name] = KeyState(key.limit, list(map(_name, key.holders.copy())), list(map(_name, line)))
        for claim in line:
            if claim.execution and claim.execution.run in runs and not isinstance(claim.owner, str):
                live = runs[claim.execution.run]
                waiting[claim] = WaitingKernel(_name(claim), live, list(claim.names), "keys")
    waiters = [*waiting.values(), *filter(None, parked)]
    return Snapshot(list(runs.values()), list(filter(None, running)), waiters, keys)


def _state(run: Run) -> RunState:
    if run.queued is not None and not (run.workers or run.parking.attempts or run.ready):
        return "waiting for the device"
    return "stopping" if run.is_stopping else "running"


def _parked(attempt: Attempt, run: LiveRun) -> WaitingKernel | None:
    """None if it stands in line at a key, which lists it in its turn."""
    node, claim = attempt.call.node, attempt.claim
    if claim is not None and claim.waiting:
        return None
    if attempt.timer is not None:
        return WaitingKernel(node.name, run, [], "its next attempt")
    needs_thread = claim is None and node.runs_on in ("thread", "compute")
    return WaitingKernel(node.name, run, [], "a thread" if needs_thread else "a worker")


def _running(
    worker: Worker, run: LiveRun, now: float, threads: dict[int, FrameType], loop_thread: int
) -> RunningKernel | None:
    step, attempt, consumer = worker.step, worker.attempt, getattr(worker, "consumer", None)
    if step is None or consumer is None or not (worker.is_suspended or consumer.gi_running):
        return None
    thread = loop_thread if consumer.gi_running else attempt and attempt.thread
    frames = _calls(threads[thread]) if thread in threads else _awaits(consumer)
    stack = [
        f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}"
        for frame in frames
        if not _is_plumbing(frame)
    ]
    if attempt is None:
        return RunningKernel(step.node.name, run, max(0, now - worker.since), [], stack)
    keys = list(claim.names) if (claim := attempt.claim) and claim.active else []
    elapsed = max(0, now - (attempt.execution.start or worker.since))
    return RunningKernel(attempt.call.node.name, run, elapsed, keys, stack)


def _calls(innermost: FrameType) -> Iterable[FrameType]:
    frames = (frame for frame, _ in walk_stack(innermost) if frame.f_code.co_filename != __file__)
    return list(takewhile(lambda frame: not _is_plumbing(frame), frames))[::-1]


def _awaits(awaited: Any) -> Iterator[FrameType]:
    """Through coroutines, generators of either kind, and tasks, which may await each other in a ring."""
    seen: dict[int, object] = {}
    while awaited is not None and id(awaited) not in seen:
        seen[id(awaited)] = awaited
        if isinstance(awaited, asyncio.Task):
            awaited = awaited.get_coro()
        elif type(awaited).__name__ in _WRAPPERS:
            awaited = next((each for each in gc.get_referents(awaited) if not isinstance(each, type)), None)
        else:
            for frame_name, next_name in _FRAMES.items():
                if (frame := getattr(awaited, frame_name, None)) is not None:
                    yield frame
                    awaited = getattr(awaited, next_name, None)
                    break


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PLUMBING)


def _name(claim: Claim) -> str:
    return claim.owner if isinstance(claim.owner, str) else claim.owner.name
