"""What the running code holds, so that its waits can be charged to the right parties.

It travels in a context variable, and so reaches nested runs and the tasks that a kernel starts.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from asyncgert.ordering.waitfor import Party

T = TypeVar("T")


class Holder(Party):
    """A party, such as a held key, that cannot finish while the code running under it waits."""

    __slots__ = ("active", "loop", "waits")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.active = False
        self.waits: dict[Party, None] = {}

    def blockers(self) -> Iterable[Collection[Party]]:
        return [(wait,) for wait in self.waits]


# Each holder, with the one task whose waits block it; None if every task that inherits the entry does.
_held: ContextVar[tuple[tuple[Holder, object], ...]] = ContextVar("asyncgert.held", default=())


def _entries() -> list[tuple[Holder, object]]:
    if not (held := _held.get()):
        return []
    loop = asyncio.get_running_loop()
    return [(holder, task) for holder, task in held if holder.active and holder.loop is loop]


def hold(holder: Holder, *, this_task_only: bool = False) -> None:
    """Run the rest of this context under `holder`, for as long as it is active."""
    _held.set((*_entries(), (holder, asyncio.current_task() if this_task_only else None)))


def holds_anything() -> bool:
    return bool(_entries())


def blocked_holders() -> tuple[Holder, ...]:
    """The holders that cannot finish while the current task waits."""
    return tuple(holder for holder, task in _entries() if task is None or task is asyncio.current_task())


def delegate() -> None:
    """Make whatever inherits this context block the same holders as the current task does."""
    if _held.get():
        current = asyncio.current_task()
        _held.set(tuple((holder, None if task is current else task) for holder, task in _entries()))


def start_for_current_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that the current one will wait for."""
    context = copy_context()
    context.run(delegate)
    return asyncio.create_task(work, context=context)


def detach() -> None:
    """Make the rest of this context independent of what its creator holds."""
    _held.set(())


@contextmanager
def blocking(wait: Party) -> Iterator[None]:
    """Charge `wait` to the current task's holders for the length of the block."""
    holders = blocked_holders()
    for holder in holders:
        holder.waits[wait] = None
    try:
        yield
    finally:
        for holder in holders:
            del holder.waits[wait]
