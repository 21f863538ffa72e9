"""An attempt's timeout, which does not count the wait for a thread.

A kernel may have several jobs for the session's threads at once, through its tasks and nested runs. Its clock
stands still while some of them are queued and none is running.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Literal

JobState = Literal["queued", "running", "ended"]
_enclosing: ContextVar[tuple[Deadline, ...]] = ContextVar("asyncgert.deadlines", default=())


class Deadline:
    """Made in the attempt's own context, and used as `async with deadline.timeout`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.timeout = asyncio.timeout(seconds)
        self.loop = asyncio.get_running_loop()
        self._queued: set[int] = set()  # jobs, by their `id`
        self._running: set[int] = set()
        self._left: float | None = None  # seconds, while the clock stands still
        self._has_ended = False
        _enclosing.set((*_enclosing.get(), self))

    def note(self, job_id: int, state: JobState) -> None:
        """Stop or restart the clock, if the job's new state calls for that."""
        self._queued.discard(job_id)
        self._running.discard(job_id)
        if state != "ended":
            (self._queued if state == "queued" else self._running).add(job_id)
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

    def hold(self) -> None:
        """A generator has yielded an item. The clock stands still until `restart`."""
        if self.timeout.expired():  # it swallowed the cancellation
            raise asyncio.CancelledError
        self._left = None
        self.timeout.reschedule(None)

    def restart(self) -> None:
        self.timeout.reschedule(self.loop.time() + self.seconds)

    def end(self) -> None:
        self._has_ended = True


async def call_within(
    seconds: float, work: Callable[[Deadline], Awaitable[None]], is_stopped: Callable[[], bool]
) -> None:
    deadline = Deadline(seconds)
    try:
        async with deadline.timeout:
            await work(deadline)
    except (Exception, asyncio.CancelledError) as error:
        # Before Python 3.13 a TaskGroup that fails leaves its task marked as cancelled, and asyncio then
        # takes the timeout's cancellation for someone else's. Here only a stopping run is someone else.
        if not deadline.timeout.expired() or (is_stopped() and isinstance(error, asyncio.CancelledError)):
            raise
        raise TimeoutError(f"the attempt took more than its timeout of {seconds:g} s") from error
    finally:
        deadline.end()


def enclosing_deadlines(loop: asyncio.AbstractEventLoop) -> list[Deadline]:
    """That of the calling kernel, and those of the kernels whose nested runs it is part of."""
    return [deadline for deadline in _enclosing.get() if deadline.loop is loop]
