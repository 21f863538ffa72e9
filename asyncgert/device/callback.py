"""Host functions that run in stream order.

A plain function runs at its turn, like a launch. A coroutine becomes a task, and its stream is parked until
that ends. Either way it runs in the context of the call that enqueued it.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from types import AsyncGeneratorType, GeneratorType

from asyncgert.device.core.driver import FUNCTION_COST
from asyncgert.device.core.engine import Engine
from asyncgert.device.core.operation import Operation
from asyncgert.device.faults import Faults
from asyncgert.source import boundary
from asyncgert.waiting.holding import Hold, detach, enter

_current: ContextVar[Callback | None] = ContextVar("asyncgert.callback", default=None)


def running_callback(engine: Engine) -> Callback | None:
    """The callback that the caller is part of, if that runs under `engine`."""
    callback = _current.get()
    return callback if callback is not None and callback.active and callback.engine is engine else None


def prepare_callback(op: Operation) -> None:
    """Nobody has to wait for a callback, so it is wanted from the start."""
    device = op.stream.device
    device.driver.waits.want(op)
    op.watch(device.driver.waits.satisfied)
    op.action = Callback(op, device.engine, device.faults).start


class Callback(Hold):
    """It holds its stream as a kernel holds a key, so that what it waits for joins the wait-for graph."""

    __slots__ = ("_abandoned", "_context", "_faults", "_task", "engine", "op")

    _task: asyncio.Task[object]

    def __init__(self, op: Operation, engine: Engine, faults: Faults) -> None:
        super().__init__(asyncio.get_running_loop())
        self.engine = engine
        self._faults = faults
        self.op = op
        self._context = copy_context()
        self._abandoned = False

    def start(self, op: Operation) -> bool:
        self.engine.budget -= FUNCTION_COST
        self.active = True
        try:
            result = self._context.run(self._call, op.subject)
        except BaseException as error:
            self.active = False
            return self._faults.caught(op, error)
        if not inspect.isawaitable(result):
            self.active = False
            return True
        self._task = self.loop.create_task(self._await(result), context=self._context)
        self._task.add_done_callback(self._done)
        if inspect.iscoroutine(result):  # it never starts if the task is cancelled in this turn
            self._task.add_done_callback(lambda _: result.close())
        self.engine.park(self.op.stream, self)
        return False

    def cancel(self) -> asyncio.Task[object]:
        """The stream goes on when the coroutine has really ended."""
        if not self._abandoned:
            self._abandoned = True
            self._task.cancel()
        return self._task

    async def _await(self, result: Awaitable[object]) -> object:
        try:
            return await result
        finally:
            self.active = False

    @boundary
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
        self.engine.unpark(self.op.stream)
        try:
            task.result()
        except BaseException as error:
            if not self._abandoned:
                self._faults.report(self.op, error)

    def __str__(self) -> str:
        return f"{self.op} on stream {self.op.stream.name!r}"
