"""An attempt's timeout. Its clock stops while the attempt queues for a thread or in a pool."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar

_current: ContextVar[Deadline | None] = ContextVar("asyncgert.deadline", default=None)


class Deadline:
    """Made in the attempt's own context, and used as `async with deadline.timeout`."""

    def __init__(self, seconds: float) -> None:
        self.timeout = asyncio.timeout(seconds)
        self._task = asyncio.current_task()
        self._left: float | None = None  # seconds, while it is paused
        _current.set(self)

    @staticmethod
    def pause_current() -> Deadline | None:
        """Stop the calling kernel's clock. A task that it started may not: the kernel works on meanwhile."""
        self = _current.get()
        if self is None or self._task is not asyncio.current_task() or self.timeout.expired():
            return None
        when, now = self.timeout.when(), asyncio.get_running_loop().time()
        if when is None or when <= now:
            return None
        self._left = when - now
        self.timeout.reschedule(None)
        return self

    def resume(self, seconds_used: float = 0) -> bool:
        """Start the clock again, unless that was done already. False if no time is left."""
        left, self._left = self._left, None
        if left is not None:
            self.timeout.reschedule(asyncio.get_running_loop().time() + left - seconds_used)
        return left is None or seconds_used < left

    def end(self) -> None:
        self._task = None
