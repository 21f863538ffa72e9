"""An attempt's timeout, which does not count the wait for a thread.

A kernel may have several jobs for the session's threads at once, through its tasks and nested runs. Its clock
stands still while some of them are queued and none is running.
"""

from __future__ import annotations

import asyncio
from contextvars import ContextVar

_enclosing: ContextVar[tuple[Deadline, ...]] = ContextVar("asyncgert.deadlines", default=())


class Deadline:
    """Made in the attempt's own context, and used as `async with deadline.timeout`."""

    def __init__(self, seconds: float) -> None:
        self.timeout = asyncio.timeout(seconds)
        self.loop = asyncio.get_running_loop()
        self._queued = self._running = 0
        self._left: float | None = None  # seconds, while the clock stands still
        self._has_ended = False
        _enclosing.set((*_enclosing.get(), self))

    def count(self, *, queued: int = 0, running: int = 0) -> None:
        self._queued += queued
        self._running += running
        if self._has_ended or self.timeout.expired():
            return
        stands_still, when, now = self._queued and not self._running, self.timeout.when(), self.loop.time()
        if stands_still and when is not None and when > now:
            self._left = when - now
            self.timeout.reschedule(None)
        elif not stands_still and self._left is not None:
            self.timeout.reschedule(now + self._left)
            self._left = None

    def spend(self, seconds: float) -> bool:
        """Count time that passed while the clock stood still. False if none is left."""
        if self._left is not None:
            self._left -= seconds
        return self._left is not None and self._left > 0

    def end(self) -> None:
        self._has_ended = True


class CountedJob:
    """One job for a thread, as the deadlines around it see it."""

    def __init__(self, deadlines: tuple[Deadline, ...], is_queued: bool) -> None:
        self._deadlines = deadlines
        self._queued = self._running = False
        self._become(queued=is_queued, running=not is_queued)

    @staticmethod
    def if_timed(loop: asyncio.AbstractEventLoop, is_queued: bool) -> CountedJob | None:
        if not (deadlines := _enclosing.get()):
            return None
        return CountedJob(tuple(each for each in deadlines if each.loop is loop), is_queued)

    def start(self) -> None:
        self._become(queued=False, running=self._queued)

    def end(self) -> None:
        self._become(queued=False, running=False)

    def _become(self, queued: bool, running: bool) -> None:
        for deadline in self._deadlines:
            deadline.count(queued=queued - self._queued, running=running - self._running)
        self._queued, self._running = queued, running
