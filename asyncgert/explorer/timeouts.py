"""`timeouts=True`: before any turn, the next pending timeout may fire, as if the work under it were slow.

The clock jumps to the timeout, whose callback goes ahead of the sleeps that it has passed. The TimeoutError
that follows is our doing, so it is *excused*. But a timeout that fires later, because something has leaked,
is *earned*, and its error is the very finding that we want:

    async with asyncio.timeout(5):              we fire this one
        await slots.acquire(); await work(); slots.release()
    await asyncio.wait_for(slots.acquire(), 1)  nobody can go, so this one fires by itself

A timeout that was pending at a jump has lost time to it. It is earned only if that would not have helped.
"""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from asyncgert.explorer.choices import Choices, Kind
from asyncgert.explorer.loop import DeterministicLoop

# The callbacks of `asyncio.timeout`, of `asyncio.wait` and Python 3.11's `wait_for`, and of anyio's scopes.
_CALLBACKS = "Timeout._on_timeout", "_release_waiter", "CancelScope._timeout"
_MOST_JUMPS = 4  # in one run, or a loop that retries might never end


@dataclass(eq=False, slots=True)
class PendingTimeout:
    scope: object  # the object that raises its TimeoutError
    actor: int | None  # the task that set it
    seconds: float
    lost: float = 0.0  # to jumps


class Timeouts:
    def __init__(self, loop: DeterministicLoop, choices: Choices) -> None:
        self._jumps = 0
        self._loop, self._choices = loop, choices
        self._pending: dict[int, tuple[asyncio.TimerHandle, PendingTimeout]] = {}  # by the handle's id
        self._earned: list[object] = []  # their scopes
        loop.timer_set, loop.timer_due = self._timer_set, self._timer_due

    def _timer_set(self, handle: asyncio.TimerHandle, callback: Callable[..., Any], args: Any) -> None:
        if getattr(callback, "__qualname__", None) in _CALLBACKS:
            scope = args[0] if args else getattr(callback, "__self__", None)
            task = asyncio.current_task(self._loop)
            actor = None if task is None else self._loop.tasks.get(task)
            self._pending[id(handle)] = (
                handle,
                PendingTimeout(scope, actor, handle.when() - self._loop.time()),
            )

    def _timer_due(self, handles: list[asyncio.TimerHandle]) -> None:
        loop = self._loop
        due = [self._pending.pop(id(handle)) for handle in handles if id(handle) in self._pending]
        next_event = loop.time() if len(due) < len(handles) else loop.next_timer()[0]
        self._earned += (
            timeout.scope
            for handle, timeout in due
            if not timeout.lost or handle.when() + timeout.lost < next_event
        )

    def can_fire(self) -> bool:
        """A timer never passes a callback or a task's first step, so it waits until none is queued."""
        self._pending = {key: entry for key, entry in self._pending.items() if not entry[0].cancelled()}
        if self._pending and self._jumps >= _MOST_JUMPS:
            self._choices.is_complete = False
            return False
        return bool(self._pending) and all(entry.is_wake_up for entry in self._loop.ready)

    def maybe_fire(self) -> list[PendingTimeout]:
        """Returns those that it fired, which were due together."""
        if not self._choices.choose(Kind.TIMEOUT, range(2)):
            return []
        when = min(handle.when() for handle, _ in self._pending.values())
        due = [entry for entry in self._pending.values() if entry[0].when() == when]
        for handle, _ in due:
            del self._pending[id(handle)]
        for _, timeout in self._pending.values():
            timeout.lost += when - self._loop.time()
        self._jumps += 1
        self._loop.hasten([handle for handle, _ in due])
        return [timeout for _, timeout in due]

    def excuses(self, error: BaseException) -> bool:
        if not self._jumps or not isinstance(error, TimeoutError):
            return False
        earned = set(map(id, self._earned))
        return earned.isdisjoint(map(id, _raisers(error)))


def _raisers(error: BaseException | None) -> Iterator[object]:
    """The variables of the function that raised it, among which is its timeout. A wrapper's error has two."""
    seen = set()
    while isinstance(error, TimeoutError) and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
            yield from frame.f_locals.values()
        error = error.__cause__ or error.__context__
