"""What a session is doing now. It reads the scheduler's own state, so nothing need be switched on."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from time import perf_counter
from traceback import walk_stack
from types import FrameType
from typing import Any

from asyncgert import ordering, scheduler
from asyncgert.hooks import RunInfo
from asyncgert.runtime.scope import Scope
from asyncgert.scheduler.keys import Claim, KeyTable
from asyncgert.scheduler.worker import Worker
from asyncgert.text import printable

_PLUMBING = (os.path.dirname(scheduler.__file__) + os.sep, os.path.dirname(ordering.__file__) + os.sep)


@dataclass(frozen=True)
class LiveRun:
    number: int
    graph: str
    label: str | None
    elapsed: float  # seconds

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
    keys: list[str]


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
            doing[waiter.run].append(f"  {waiter.node} waits for {', '.join(waiter.keys)}")
        lines = [line for run in self.runs for line in (f"{run}, {run.elapsed:.3f} s old", *doing[run])]
        for name, key in self.keys.items():
            line = f"; {len(key.waiters)} waiting, first {key.waiters[0]}" if key.waiters else ""
            lines.append(f"key {name!r} is held by {', '.join(key.holders) or 'nobody'}{line}")
        return "\n".join(map(printable, lines)) or "The session is idle."


def take_snapshot(scopes: Iterable[Scope], table: KeyTable, loop_thread: int) -> Snapshot:
    """Another thread may call this while the loop goes on, so collections are copied before they are read."""
    now, threads = perf_counter(), sys._current_frames()
    runs: dict[RunInfo, LiveRun] = {}
    running = []
    for scope in list(scopes):
        if (run := scope.run) is not None:
            info = run.info
            runs[info] = live = LiveRun(info.number, info.graph, info.label, now - scope.started)
            running += [_running(worker, live, now, threads, loop_thread) for worker in list(run.workers)]
    del threads  # it holds this frame

    keys: dict[str, KeyState] = {}
    waiting: dict[Claim, WaitingKernel] = {}
    for key in list(table.keys.values()):
        line = sorted(key.waiters.copy(), key=lambda claim: claim.order)
        keys[key.name] = KeyState(key.limit, list(map(_name, key.holders.copy())), list(map(_name, line)))
        for claim in line:
            if claim.execution and claim.execution.run in runs and not isinstance(claim.owner, str):
                waiting[claim] = WaitingKernel(_name(claim), runs[claim.execution.run], list(claim.names))
    return Snapshot(list(runs.values()), list(filter(None, running)), list(waiting.values()), keys)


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
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PLUMBING)


def _name(claim: Claim) -> str:
    return claim.owner if isinstance(claim.owner, str) else claim.owner.name
