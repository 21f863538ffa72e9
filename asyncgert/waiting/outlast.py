"""Waiting that cancellation cannot cut short.

A run that is cancelled must still wait for its threads and its guarders, or their keys would be freed too
early. So `wait_out` notes a cancellation, goes on waiting, and raises it at the end. That also holds when
asyncio's and anyio's cancellations come together, and however often they come.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from contextvars import Context
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


def hide(task: asyncio.Task[T]) -> asyncio.Task[T]:
    """Take a task out of `asyncio.all_tasks()`. Some task of the user's must wait it out.

    A shutdown cancels all tasks. It then reaches this one only through the one that waits for it, as any
    other cancellation does, and so does not cut a clean-up short.
    """
    asyncio._unregister_task(task)
    return task


def start_hidden(work: Coroutine[Any, Any, T], context: Context | None = None) -> asyncio.Task[T]:
    return hide(asyncio.create_task(work, context=context))


async def wait_out(
    future: asyncio.Future[Any],
    on_cancel: Callable[[], object] | None = None,
    cancelled: asyncio.CancelledError | None = None,
) -> None:
    """Return once `future` is done, and never before. Its outcome is left for the caller to take.

    The first cancellation, unless the caller has caught it already, calls `on_cancel`. One is raised at the
    end. The shield is for anyio's scopes, which would cancel again on every turn of the loop.
    """
    while not future.done():
        try:
            with nullcontext() if cancelled is None else anyio.CancelScope(shield=True):
                await _done(future)
        except asyncio.CancelledError as error:
            if cancelled is None and on_cancel is not None:
                on_cancel()
            cancelled = error  # the latest, or an anyio scope would swallow a native one that followed
    if cancelled is not None:
        try:
            raise cancelled
        finally:
            del cancelled  # its traceback holds this frame


def _done(future: asyncio.Future[Any]) -> asyncio.Future[None]:
    signal = future.get_loop().create_future()
    future.add_done_callback(lambda _: None if signal.done() else signal.set_result(None))
    return signal
