"""Findings for what the checker cannot see: exceptions, deadlocks over keys, and hangs."""

from __future__ import annotations

import asyncio
import os
import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from asyncgert import source
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.errors import DeadlockError, DeviceError
from asyncgert.explorer.loop import DeterministicLoop, is_gathered
from asyncgert.ordering.edits import Site
from asyncgert.ordering.findings import Finding, quote

# A task that waits inside anyio or pytest is cited at the line that called the library.
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))
_MOST_LISTED = 12
Stack = list[tuple[FrameType, int]]  # each frame and its line, the innermost last
_Waiting = dict[tuple[str, Site], str]  # each line at which a task or a thread stands, and that in words
_FIX_FOR_A_HANG = (
    "make sure that what each of them waits for happens in every order, "
    "release with `async with` or `finally`, and take locks in one order"
)


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The error, or all that its groups hold."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def is_users(code: CodeType) -> bool:
    return source.is_users(code, _LIBRARIES)


def stack_of(error: BaseException) -> Stack:
    """The user's frames that it passed through."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, DeviceError) and error.__cause__ is not None:  # the cause shows which launch failed
        frames += traceback.walk_tb(error.__cause__.__traceback__)
    return [(frame, line or 0) for frame, line in frames if is_users(frame.f_code)]


def users_stack(frames: Iterable[FrameType]) -> Stack:
    """The user's among frames that are still running, each at its present line."""
    return [(frame, frame.f_lineno or 0) for frame in frames if is_users(frame.f_code)]


def from_error(error: BaseException) -> Finding:
    if isinstance(error, DeadlockError | DeviceError) and error.finding is not None:
        finding: Finding = error.finding
        return finding
    sites = _sites(stack_of(error))[-_MOST_LISTED:]
    if isinstance(error, DeadlockError):
        fix = error.remedy or error.problem
        return Finding("deadlock", ("keys",), fix, message=error.problem, sites=tuple(sites[-1:]))
    summary = "".join(traceback.format_exception_only(error)).strip()
    fix = "mend the findings beside it, if any; or put a `breakpoint()` there and replay the schedule"
    if isinstance(error, SystemExit):
        fix = "return instead of exiting; or, if the exit is meant, catch `SystemExit` around the call"
    return Finding(
        "exception",
        (type(error).__name__,),
        fix,
        message="\n".join([summary, *(f"at {quote(site)}" for site in reversed(sites))]),
        sites=tuple(sites[-1:]),
    )


def from_hang(loop: DeterministicLoop) -> Finding:
    return _deadlock("nothing is left to run, and the scenario has not ended", waiters(loop))


def from_leak(loop: DeterministicLoop) -> Finding | None:
    """The hang that remains when a timeout has ended the scenario itself, and nobody can go any more.

    An idle worker that the scenario had no time to stop does not count. A task does if the scenario was
    gathering it, or if it wants a lock or a semaphore.
    """
    stuck = [
        task
        for task in loop.tasks
        if not task.done()
        and (is_gathered(task) or any(frame.f_code.co_name == "acquire" for frame in _frames(loop, task)))
    ]
    waiting = _in_words([("task", users_stack(_frames(loop, task))) for task in stuck])
    return _deadlock("a timeout has ended the scenario, and left others waiting", waiting) if stuck else None


def blocked_loop(loop: DeterministicLoop) -> DeadlockError:
    """For a task that blocks on a thread or a thread's lock, and never can go on."""
    problem = "a task blocks the event loop, and no thread is left that could end its wait"
    error = DeadlockError(problem)
    waiting = _in_words([("task", users_stack(source.calls())), *_threads(loop)])
    error.finding = _deadlock(
        problem,
        waiting,
        "wait by `await asyncio.to_thread(...)`, and hold no thread's lock across an `await`",
    )
    return error


def _deadlock(problem: str, waiting: _Waiting, fix: str = _FIX_FOR_A_HANG) -> Finding:
    return Finding(
        "deadlock",
        tuple(who for who, _ in waiting),
        fix,
        message="\n".join([problem, *waiting.values()]),
        sites=tuple(site for _, site in waiting),
    )


def waiters(loop: DeterministicLoop) -> _Waiting:
    tasks = [("task", users_stack(_frames(loop, task))) for task in loop.tasks if not task.done()]
    return _in_words(tasks + _threads(loop))


def waiting_sites(loop: DeterministicLoop) -> dict[int, Site]:
    """The user's line at which each unfinished task and thread stands, by its actor."""
    frames = {actor: _frames(loop, task) for task, actor in loop.tasks.items() if not task.done()}
    frames |= {actor: iter(call.frames()) for actor, call in loop.threads.calls.items()}
    return {actor: _sites(stack)[-1] for actor, own in frames.items() if (stack := users_stack(own))}


def _frames(loop: DeterministicLoop, task: asyncio.Task[Any]) -> Iterator[FrameType]:
    return source.awaits(loop.stepped_by_hand.get(task, task))


def _threads(loop: DeterministicLoop) -> list[tuple[str, Stack]]:
    return [("thread", users_stack(call.frames())) for call in loop.threads.calls.values()]


def _in_words(stacks: list[tuple[str, Stack]]) -> _Waiting:
    places = Counter((who, _sites(stack)[-1]) for who, stack in stacks if stack)
    return {
        (who, site): (f"a {who} waits" if count == 1 else f"{count:,} {who}s wait") + f" at {quote(site)}"
        for (who, site), count in list(places.items())[:_MOST_LISTED]
    }


def stuck_streams(controls: DeviceControls) -> list[str]:
    heads = controls.parked_operations()
    return [f"stream {op.stream.name!r} waits at {quote(op.site)}" for op in heads[:_MOST_LISTED]]


def _sites(stack: Stack) -> list[Site]:
    return [(frame.f_code.co_filename, line) for frame, line in stack]
