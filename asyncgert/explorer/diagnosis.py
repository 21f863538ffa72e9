"""Findings for what the checker cannot see: exceptions, deadlocks over keys, and hangs."""

from __future__ import annotations

import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from asyncgert import source
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.errors import DeadlockError, DeviceError
from asyncgert.explorer.loop import DeterministicLoop
from asyncgert.ordering.edits import Site
from asyncgert.ordering.findings import Finding, quote

# A task that waits inside anyio or pytest is cited at the line that called the library.
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))
_MOST_LISTED = 12
Stack = list[tuple[FrameType, int]]  # each frame and its line, the innermost last


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The error, or all that its groups hold."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def stack_of(error: BaseException) -> Stack:
    """The user's frames that it passed through."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, DeviceError) and error.__cause__ is not None:  # the cause shows which launch failed
        frames += traceback.walk_tb(error.__cause__.__traceback__)
    return [(frame, line or 0) for frame, line in frames if source.is_users(frame.f_code, _LIBRARIES)]


def users_stack(frames: Iterable[FrameType]) -> Stack:
    """The user's among frames that are still running, each at its present line."""
    return [(frame, frame.f_lineno or 0) for frame in frames if source.is_users(frame.f_code, _LIBRARIES)]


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
    waiting = waiters(loop)
    return Finding(
        "deadlock",
        tuple(who for who, _ in waiting),
        "make sure that what each of them waits for happens in every order, and take locks in one order",
        message="\n".join(["nothing is left to run, and the scenario has not ended", *waiting.values()]),
        sites=tuple(site for _, site in waiting),
    )


def waiters(loop: DeterministicLoop) -> dict[tuple[str, Site], str]:
    """Each line of the user's at which a task or a thread stands, and that in words."""
    waiting = (loop.stepped_by_hand.get(task, task) for task in loop.tasks if not task.done())
    stacks = [("task", users_stack(source.awaits(task))) for task in waiting]
    stacks += [("thread", users_stack(call.frames())) for call in loop.threads.calls.values()]
    places = dict.fromkeys((who, _sites(stack)[-1]) for who, stack in stacks if stack)
    return {(who, site): f"a {who} waits at {quote(site)}" for who, site in list(places)[:_MOST_LISTED]}


def stuck_streams(controls: DeviceControls) -> list[str]:
    heads = controls.parked_operations()
    return [f"stream {op.stream.name!r} waits at {quote(op.site)}" for op in heads[:_MOST_LISTED]]


def _sites(stack: Stack) -> list[Site]:
    return [(frame.f_code.co_filename, line) for frame, line in stack]
