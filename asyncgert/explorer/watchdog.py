"""Notices code that never gives its turn back, such as a task in `time.sleep(3600)` or `while True: pass`.

Whether to give up is all that the wall clock ever decides here. A turn that uses no CPU is blocked, and gets
a few seconds. One that computes may yet end, and gets longer. One that stands in a debugger gets for ever.
"""

from __future__ import annotations

import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from asyncgert import source

IDLE_SECONDS = 5.0
BUSY_SECONDS = 30.0
_DEBUGGER = re.compile(r"bdb$|pdb$|_?pydevd")  # by the name of its module


class Watchdog:
    """Times one turn. Ask it every `IDLE_SECONDS`."""

    def __init__(self) -> None:
        self._deadline = time.perf_counter() + BUSY_SECONDS
        self._used = time.process_time()

    def has_expired(self) -> bool:
        before, self._used = self._used, time.process_time()
        if _is_in_debugger():
            self._deadline = time.perf_counter() + BUSY_SECONDS
            return False
        return self._used - before < IDLE_SECONDS / 100 or time.perf_counter() > self._deadline


def is_debuggers(function: object) -> bool:
    return bool(_DEBUGGER.match(getattr(function, "__module__", None) or ""))


def _is_in_debugger() -> bool:
    """In any thread, since the loop waits for a kernel's thread that stands at a breakpoint."""
    frames = (frame for top in source.frames_of_threads().values() for frame, _ in traceback.walk_stack(top))
    return any(_DEBUGGER.match(frame.f_globals.get("__name__") or "") for frame in frames)


def innermost_lines(frames: list[FrameType]) -> str:
    """Where code is blocked, without our own stand-ins."""
    lines = [(frame, frame.f_lineno) for frame in frames if not source.is_ours(frame.f_code.co_filename)]
    return "".join(traceback.StackSummary.extract(iter(lines[-3:])).format())


@contextmanager
def watching(step: Callable[[], int | None], give_up: Callable[[str], object]) -> Iterator[None]:
    """Call `give_up` with the stack, from inside the stalled code, if `step` stays at one number.

    Only a signal can interrupt a blocked call, so this does nothing off the main thread, on Windows, or if
    the alarm is someone else's.
    """
    if (
        sys.platform == "win32"
        or threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGALRM) is not signal.SIG_DFL
        or signal.getitimer(signal.ITIMER_REAL)[0]
    ):
        yield
        return
    seen: int | None = None
    watchdog = Watchdog()

    def on_alarm(number: int, frame: FrameType | None) -> None:
        nonlocal seen, watchdog
        if seen is None or step() != seen:
            seen, watchdog = step(), Watchdog()
        elif watchdog.has_expired():
            give_up(innermost_lines(source.calls(frame)))

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, IDLE_SECONDS, IDLE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
