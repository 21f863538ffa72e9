"""The host's waits for the device. They are the demand that moves the clock."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence

from asyncgert.device.core.engine import Engine
from asyncgert.device.core.operation import Operation, StreamCount, StreamState
from asyncgert.waiting.holding import blocking
from asyncgert.waiting.waitfor import Party

# Turns of the loop for a woken task to get through `gather` or a queue, and enqueue at the time that it woke.
GRACE_TURNS = 6


class Waits:
    """All that the host is waiting for under one engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.active: dict[HostWait, None] = {}
        self.wanted = StreamCount()  # the operations that tasks wait for, and the queued callbacks
        self.grace = 0  # turns of the loop for which the clock stands still

    def want(self, op: Operation) -> None:
        self.wanted.add(op.stream)
        self.engine.wake()

    def satisfied(self, op: Operation) -> None:
        """`op` is no longer wanted. If that is because it has just ended, the host goes next."""
        self.wanted.remove(op.stream)
        if self.engine.running:
            self.grace = GRACE_TURNS
            self.engine.pause()


class HostWait(Party):
    """A task's wait for all of some operations, or for any one of them. It is their watcher.

    `gives_up_on` says of a parked stream that no later call will release it, so the wait fails at once.
    """

    def __init__(
        self,
        waits: Waits,
        operations: Iterable[Operation | None],
        what: str,
        *,
        any_one: bool = False,
        gives_up_on: Callable[[StreamState], bool] = lambda stream: False,
    ) -> None:
        self._waits = waits
        self._what = what
        self._any_one = any_one
        self._pending = dict.fromkeys(waits.engine.unfinished(operations, to_wait=not any_one))
        self.gives_up_on = gives_up_on
        self.timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        """Cancelling this ends the demand on the clock, and leaves the queued work alone."""
        if not self._pending:
            return
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waits.active[self] = None
        for op in self._pending:
            op.watch(self)
            self._waits.want(op)
        try:
            with blocking(self):
                await self._over
        finally:
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        self._waits.active.pop(self, None)
        if self.timer is not None:
            self.timer.cancel()
        while self._pending:
            op, _ = self._pending.popitem()
            if op.watchers is not None:
                del op.watchers[self]
            self._waits.satisfied(op)
        if not self._over.done():
            if error is None:
                self._over.set_result(None)
            else:
                self._over.set_exception(error)

    def __call__(self, ended: Operation) -> None:
        if self._any_one or len(self._pending) == 1:
            self.end()
        else:
            del self._pending[ended]
            self._waits.wanted.remove(ended.stream)
            self._waits.engine.pause()  # so that the driver asks again whether time would help

    def blockers(self) -> Sequence[Collection[Party]]:
        streams = [op.stream for op in self._pending]
        return [streams] if self._any_one and streams else [(stream,) for stream in streams]

    def __str__(self) -> str:
        return f"the host, waiting for {self._what}"
