"""The two Python frames between which a worker runs. They stay interpreted when the worker is compiled.

Debuggers, anyio and the explorer expect a task's coroutine to be Python's own, and `source.py` needs a frame
at which to stop looking for the user's line.
"""

from __future__ import annotations

import asyncio
import types
from collections.abc import Awaitable, Generator
from contextvars import Context
from typing import Any

from asyncgert import source
from asyncgert.waiting.outlast import hide

DONE = object()


def start_task(
    worker: Awaitable[None], loop: asyncio.AbstractEventLoop, context: Context
) -> asyncio.Task[None]:
    coroutine = _work(worker)
    # Started by hand as far as its first pause, since a task that is cancelled before its first step never
    # runs at all. Not made by the loop's task factory, which may be eager.
    coroutine.send(None)
    return hide(asyncio.Task(coroutine, loop=loop, name="asyncgert worker", context=context))


async def _work(worker: Awaitable[None]) -> None:
    await worker


@types.coroutine
@source.boundary
def awaiting(results: list[Any]) -> Generator[Any, Any, None]:
    """Awaits each coroutine that it is sent, appends the result, and yields DONE.

    Stepping the coroutine itself would end in a StopIteration, which costs more than a small kernel does.
    """
    while True:
        results.append((yield from (yield DONE)))
