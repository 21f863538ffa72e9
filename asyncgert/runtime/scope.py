"""Which run the current code belongs to."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from asyncgert.errors import StateError
from asyncgert.hooks import Execution
from asyncgert.scheduler.failure import logger
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.subscribers import current_execution
from asyncgert.scheduler.threads import Job
from asyncgert.trace.recorder import Recorder

if TYPE_CHECKING:
    from asyncgert.runtime.executor import Executor
    from asyncgert.runtime.session import Session

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Scope:
    session: Session
    executor: Executor
    parent: Scope | None  # the run whose kernel waits for this one
    run: Run | None  # None once it has ended
    recorders: tuple[Recorder, ...]  # of the traces that it or an enclosing run was given
    started: float
    is_detached: bool

    def lineage(self) -> Iterator[Scope]:
        """This run and those that wait for it, as far as they are still going."""
        scope: Scope | None = self
        while scope is not None and scope.run is not None:
            yield scope
            scope = scope.parent


class Scopes(dict[Scope, None]):
    """A session's runs under way, the oldest first."""

    def __init__(self) -> None:
        self._unseen: list[Scope] | None = None  # until someone asks for the outermost ones
        self._nested: dict[Scope, list[Scope]] = {}  # those that were passed over, by their parent

    def add(self, scope: Scope) -> None:
        self[scope] = None
        if self._unseen is not None:
            self._unseen.append(scope)

    def remove(self, scope: Scope) -> None:
        del self[scope]
        if self._unseen is not None:
            self._unseen += self._nested.pop(scope, ())

    def newly_outermost(self) -> Iterator[Scope]:
        """The runs that are inside no other of these, each only once however often this is called."""
        unseen, self._unseen = list(self) if self._unseen is None else self._unseen, []
        for scope in unseen:
            if scope.parent is not None and scope.parent in self:
                self._nested.setdefault(scope.parent, []).append(scope)
            else:
                yield scope


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("asyncgert.scope", default=None)


def live_scope() -> Scope | None:
    scope = current_scope.get()
    return scope if scope is not None and scope.run is not None else None


def running_kernel() -> Execution | None:
    """The kernel that the caller is part of, if its run has subscribers."""
    scope, execution = live_scope(), current_execution.get()
    return execution if scope and scope.run and execution and execution.run is scope.run.info else None


def current_session() -> Session:
    """The session that runs the calling kernel."""
    if (scope := current_scope.get()) is None:
        raise StateError("there is no current session outside a kernel; use the Session object itself")
    return scope.session


async def to_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` on one of the session's threads.

    Unlike `asyncio.to_thread`, a cancellation is raised only once `fn` has returned, so the calling kernel's
    keys cover all of it. Its result is then discarded.
    """
    threads = current_session()._open_resources().threads
    job = Job(partial(contextvars.copy_context().run, fn, *args, **kwargs))
    try:
        await threads.run(job)
    except asyncio.CancelledError:
        if job.error is not None:
            logger.error("%r failed in its thread after a cancellation", fn, exc_info=job.error)
        raise
    return job.outcome()  # type: ignore[no-any-return]
