"""The rules for threads in a schedule string without `v`, such as the first release saved.

Nothing is patched, so sleeps and waits take real time. A profile function on the thread sees each such call
just before it blocks, and gives the turn back first. Saved strings depend on every condition here.
"""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from asyncgert.explorer.held_locks import acquires, is_in_with
from asyncgert.explorer.threads import SLEEPS_BEFORE_POLLING, ThreadCall, this_thread

_CONDITION_WAIT = threading.Condition.wait.__code__


def watch_this_thread() -> None:
    sys.setprofile(_watch)


def _watch(frame: FrameType, event: str, function: Any) -> None:
    if event != "c_call" or (call := this_thread.call) is None:
        return
    if function is time.sleep:
        call.sleeps += 1
        if call.sleeps > SLEEPS_BEFORE_POLLING:
            call.poll()
        elif not any(is_in_with(each) or acquires(each) for each in _callers(frame)):
            call.pause(lets_others_pass=True)
    elif frame.f_code is _CONDITION_WAIT and function.__name__ == "acquire":
        timeout, waiter = frame.f_locals["timeout"], function.__self__
        if waiter.locked() and (timeout is None or timeout > 0):
            call.wait(lambda: not waiter.locked(), math.inf if timeout is None else timeout)


def _callers(innermost: FrameType) -> Iterator[FrameType]:
    outwards = (frame for frame, _ in traceback.walk_stack(innermost))
    return takewhile(lambda frame: frame.f_code is not ThreadCall.run.__code__, outwards)
