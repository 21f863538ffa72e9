"""A worker's task. This stays interpreted when the worker is compiled.

Debuggers, anyio and the explorer expect a task's coroutine to be Python's own, and `source.py` needs a frame
at which to stop looking for the user's line.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextvars import Context

from asyncgert import source
from asyncgert.waiting.outlast import hide


def start_task(
    worker: Awaitable[None], loop: asyncio.AbstractEventLoop, context: Context
) -> asyncio.Task[None]:
    coroutine = _work(worker)
    # Started by hand as far as its first pause, since a task that is cancelled before its first step never
    # runs at all. Not made by the loop's task factory, which may be eager.
    coroutine.send(None)
    return hide(asyncio.Task(coroutine, loop=loop, name="asyncgert worker", context=context))


@source.boundary
async def _work(worker: Awaitable[None]) -> None:
    await worker
