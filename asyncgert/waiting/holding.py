"""What the running code holds, so that its waits can be charged to the right parties.

A kernel holds the key "db", and starts a nested run that asks for "cache". Then "db" is not released before
that request is granted, and the wait-for graph needs that edge. So each hold is entered in a context
variable, which reaches nested runs and the tasks that a kernel starts. Whatever begins to wait asks for
`blocked_holds()`, and adds itself to their `waits`.

Nothing is ever taken out of a context: a hold that has ended is no longer `active`, and is passed over.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from asyncgert.waiting.outlast import start_hidden
from asyncgert.waiting.waitfor import Party

T = TypeVar("T")


class Hold(Party):
    """Something held, such as keys or a lease. It cannot end while the code that runs under it waits."""

    __slots__ = ("active", "loop", "waits")
    keeps_others_out = True

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.active = False
        self.waits: dict[Party, None] = {}

    def blockers(self) -> Sequence[Collection[Party]]:
        return [(wait,) for wait in self.waits]


class Progress(Hold):
    """Work that others wait for, such as a generator's next item. It keeps nobody out of anything."""

    __slots__ = ("remedy", "subject", "verb")
    keeps_others_out = False

    def __init__(self, loop: asyncio.AbstractEventLoop, subject: object, verb: str, remedy: str) -> None:
        super().__init__(loop)
        self.active = True
        self.subject, self.verb, self.remedy = subject, verb, remedy

    def __str__(self) -> str:
        return f"{self.subject} {self.verb}"


class _Entry:
    """One hold, and a link to those taken before it. Nested code shares the chain, and copies nothing."""

    __slots__ = ("hold", "outer", "task", "until_sweep")

    def __init__(self, hold: Hold, task: object, outer: _Entry | None) -> None:
        self.hold = hold
        self.task = task
        while outer is not None and not outer.hold.active:
            outer = outer.outer
        self.outer: _Entry | None = outer
        # Walking the chain unlinks what was released. Doing so whenever it has doubled costs little.
        self.until_sweep: int = 0 if outer is None else outer.until_sweep - 1
        if self.until_sweep < 0:
            self.until_sweep = len(_live(outer))


# Holds that every task with this context blocks when it waits, and holds that only the entry's task does.
_shared: ContextVar[_Entry | None] = ContextVar("asyncgert.held", default=None)
_personal: ContextVar[_Entry | None] = ContextVar("asyncgert.held by one task", default=None)


def _live(entry: _Entry | None) -> list[_Entry]:
    """The entries whose holds are still active, the innermost first. The others are unlinked."""
    live: list[_Entry] = []
    inner = None
    while entry is not None:
        if entry.hold.active:
            live.append(inner := entry)
        elif inner is not None:
            inner.outer = entry.outer
        entry = entry.outer
    return live


def enter(hold: Hold, this_task_only: bool = False) -> None:
    """Run the rest of this context under `hold`, for as long as it is active."""
    if this_task_only:
        _personal.set(_Entry(hold, asyncio.current_task(hold.loop), _personal.get()))
    else:
        _shared.set(_Entry(hold, None, _shared.get()))


def holds_anything() -> bool:
    """Whether this context has something that keeps others out."""
    for chain in _shared, _personal:
        entry = chain.get()
        while (
            entry is not None
        ):  # most chains begin with the answer, so this does not walk them as `_live` does
            hold = entry.hold
            if hold.active and hold.keeps_others_out and hold.loop is asyncio.get_running_loop():
                return True
            entry = entry.outer
    return False


def _held_by_this_task() -> list[Hold]:
    entries = _live(_personal.get())
    task = asyncio.current_task() if entries else None
    return [entry.hold for entry in entries if entry.task is task]


def blocked_holds() -> tuple[Hold, ...]:
    """The holds that cannot finish while the current task waits."""
    holds = _held_by_this_task()
    if entries := _live(_shared.get()):
        loop = asyncio.get_running_loop()
        holds = [entry.hold for entry in entries if entry.hold.loop is loop] + holds
    return tuple(dict.fromkeys(reversed(holds)) if len(holds) > 1 else holds)


def delegate(with_progress: bool = True) -> None:
    """For a context that the current task will wait for: what only this task holds, that code holds too.

    If the task may do other things first, its progress does not depend on that code.
    """
    if _personal.get() is not None:
        for hold in reversed(_held_by_this_task()):
            if with_progress or hold.keeps_others_out:
                enter(hold)
        if not with_progress:
            _personal.set(None)


def start_for_current_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that the current one will wait for."""
    context = copy_context()
    context.run(delegate)
    return start_hidden(work, context)


def detach() -> None:
    """Make the rest of this context independent of what its creator holds."""
    _shared.set(None)
    _personal.set(None)


@contextmanager
def blocking(wait: Party, only: Sequence[Hold] | None = None) -> Iterator[None]:
    """Charge `wait` to the current task's holds, or `only` to these, for the length of the block."""
    holds = blocked_holds() if only is None else only
    for hold in holds:
        hold.waits[wait] = None
    try:
        yield
    finally:
        for hold in holds:
            del hold.waits[wait]
