"""Host functions that run in stream order."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from types import AsyncGeneratorType, GeneratorType
from typing import TYPE_CHECKING

from asyncgert.device.driver import BODY_COST
from asyncgert.device.operation import Lane, Operation
from asyncgert.waiting.holding import Hold, detach, enter

if TYPE_CHECKING:
    from asyncgert.device.engine import Engine

_current: ContextVar[Callback | None] = ContextVar("asyncgert.callback", default=None)


def running_callback(engine: Engine) -> Callback | None:
    """The callback of this device that the caller is part of."""
    callback = _current.get()
    return callback if callback is not None and callback.active and callback.lane.engine is engine else None


class Callback(Hold):
    """It holds its stream as a kernel holds a key, so that what it waits for joins the wait-for graph."""

    __slots__ = ("_abandoned", "_context", "_op", "_task", "lane")

    _task: asyncio.Task[object]

    def __init__(self, op: Operation, lane: Lane, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.lane = lane
        self._op = op
        self._context = copy_context()
        self._abandoned = False

    def start(self, op: Operation) -> bool:
        engine = self.lane.engine
        engine.budget -= BODY_COST
        self.active = True
        try:
            result = self._context.run(self._call, op.subject)
        except BaseException as error:
            self.active = False
            return engine.faults.caught(op, error)
        if not inspect.isawaitable(result):
            self.active = False
            return True
        self._task = self.loop.create_task(self._await(result), context=self._context)
        self._task.add_done_callback(self._done)
        if inspect.iscoroutine(result):  # it never starts if the task is cancelled in this turn
            self._task.add_done_callback(lambda _: result.close())
        engine.park(self.lane, self)
        return False

    def cancel(self) -> asyncio.Task[object]:
        """The lane goes on when the coroutine has really ended."""
        if not self._abandoned:
            self._abandoned = True
            self._task.cancel()
        return self._task

    async def _await(self, result: Awaitable[object]) -> object:
        try:
            return await result
        finally:
            self.active = False

    def _call(self, fn: Callable[[], object]) -> object:
        _current.set(self)
        detach()
        enter(self)
        result = fn()
        if isinstance(result, GeneratorType | AsyncGeneratorType) and not inspect.isawaitable(result):
            raise TypeError("a callback is a plain or async function; remove its `yield`")
        return result

    def _done(self, task: asyncio.Task[object]) -> None:
        self.active = False
        engine = self.lane.engine
        engine.unpark(self.lane)
        try:
            task.result()
        except BaseException as error:
            if not self._abandoned:
                engine.faults.report(self._op, error)

    def __str__(self) -> str:
        return f"{self._op} on stream {self.lane.name!r}"
