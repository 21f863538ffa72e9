"""What a kernel may call: `ag.current_session`, `ag.to_thread` and `ag.span`."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import ParamSpec, TypeVar

from asyncgert.errors import StateError
from asyncgert.hooks import UserSpan, outcome_of
from asyncgert.listeners import logger
from asyncgert.runtime.session import Session
from asyncgert.runtime.state import SessionState, current_scope, live_scope, running_kernel
from asyncgert.scheduler.threads import Job

P = ParamSpec("P")
T = TypeVar("T")


def _current_state() -> SessionState:
    if (scope := current_scope.get()) is None:
        raise StateError("there is no current session outside a kernel; use the Session object itself")
    return scope.state


def current_session() -> Session:
    """The session that runs the calling kernel."""
    session: Session = _current_state().session
    return session


async def to_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` on one of the session's threads.

    Unlike `asyncio.to_thread`, a cancellation is raised only once `fn` has returned, so the calling kernel's
    keys cover all of it. Its result is then discarded.
    """
    threads = _current_state().require_open().threads
    job = Job(partial(contextvars.copy_context().run, fn, *args, **kwargs))
    try:
        await threads.run(job)
    except asyncio.CancelledError:
        if job.error is not None:
            logger.error("%r failed in its thread after a cancellation", fn, exc_info=job.error)
        raise
    return job.outcome()  # type: ignore[no-any-return]


@contextmanager
def span(name: str) -> Iterator[None]:
    """Give the block a span of its own. Outside a kernel of a traced run it does nothing."""
    scope, execution = live_scope(), running_kernel()
    subscribers = scope.run.subscribers if scope and scope.run else None
    if subscribers is None or execution is None:
        yield
        return
    record = UserSpan(str(name), execution, perf_counter())
    subscribers.tell("span_start", record)

    def end(error: BaseException | None) -> None:
        record.end, record.outcome = perf_counter(), outcome_of(error)
        subscribers.tell("span_end", record, error)

    try:
        yield
    except BaseException as error:
        end(error)
        raise
    end(None)
