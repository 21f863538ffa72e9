"""The parts of the counted lock: a key, and a request for some keys. `lock.py` has the rules."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol

from asyncgert.waiting.holding import Hold, blocked_holds, holds_anything
from asyncgert.waiting.line import Line, Order
from asyncgert.waiting.waitfor import Party, deadlock_error, delayers, find_cycle, find_stuck

NO_LINE = Line()  # stays empty: most keys never have a waiter, and need no lines of their own


class Key:
    """So many slots, who has them, and who wants them."""

    __slots__ = ("holders", "limit", "line", "name", "on_room", "reservers", "waiters")

    def __init__(self, name: str, limit: float) -> None:
        self.name = name
        self.limit = limit
        self.holders: dict[Any, None] = {}
        self.waiters: dict[Any, None] = {}  # all that want it, wherever they stand
        self.line: Line = NO_LINE  # those that stand here
        self.reservers: Line = NO_LINE  # waiters that are first in any line; it reserves for the earliest
        self.on_room: dict[Any, Callable[[], None]] = {}  # waiters that want to hear of a spare slot, once

    def has_room(self) -> bool:
        """Whether it has a slot that anyone may take."""
        return len(self.holders) + (self.reservers.first is not None) < self.limit

    def has_slot_for(self, request: Any) -> bool:
        """Whether a slot is free, and not reserved for an earlier request."""
        return len(self.holders) + self.reservers.has_one_before(request) < self.limit

    def favoured(self) -> Any:
        """The waiter whose reservation keeps others out. That takes effect only at the last free slot."""
        return self.reservers.first if self.limit - len(self.holders) == 1 else None

    def ahead(self, most: int | None = None) -> list[Any]:
        """Its holders, no more than `most` of them, and then the favoured waiter."""
        return [*itertools.islice(self.holders, most), *filter(None, [self.favoured()])]

    def blockers_of(self, request: Any) -> Sequence[Collection[Party]]:
        """As `Party.blockers`, for one of its waiters."""
        return [self.holders] if len(self.holders) >= self.limit else ()

    def delayers_of(self, request: Any) -> Sequence[Collection[Party]]:
        return (
            () if self.has_slot_for(request) else [self.holders if self.favoured() is None else self.ahead()]
        )


class Convoy(Line):
    """Waiters that have all been held up by the same keys. Only the first stands in a line.

    Where it lacks one of these keys, so do the rest. So they change lines as one, and two busy keys cannot
    send thousands of waiters back and forth.
    """

    __slots__ = ("keys",)

    def __init__(self, keys: frozenset[Key]) -> None:
        super().__init__()
        self.keys = keys


class Judge(Protocol):
    """A `Lock`, as others see it. A cycle may pass through several, and whichever finds it has it broken."""

    def grant_out_of_turn(self, request: Any) -> None: ...
    def reconsider(self, request: Any) -> None: ...
    def refuse(self, request: Any, error: Exception) -> None: ...


class Request(Hold):
    """It is `waiting`, and then either `active` while it holds its keys, or refused with an `error`."""

    __slots__ = ("blocks", "convoy", "error", "keys", "lock", "on_decided", "order", "stands_at", "waiting")

    lock: Judge  # once it has waited

    def __init__(self, loop: asyncio.AbstractEventLoop, priority: float = 0) -> None:
        self.loop, self.active, self.waits = loop, False, {}  # as in `Hold`, whose call would cost more
        self.keys: list[Key] = []
        self.order: Order = (1, -priority, 0)
        self.waiting = False
        self.stands_at: Key | None = None  # None also while it follows the first of its convoy
        self.convoy: Convoy | None = None
        self.blocks: tuple[Hold, ...] = ()  # the holds that cannot end while it waits
        self.error: Exception | None = None
        # Called when a wait ends in a grant or an error. Returning False hands granted keys straight back.
        self.on_decided: Callable[[], bool] | None = None

    async def decision(self) -> None:
        """Wait until it is granted, or raise why it was refused. The caller must still release it."""
        if self.waiting:
            decided = self.loop.create_future()
            self.on_decided = partial(_wake, decided)
            await decided
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # its traceback leads back here

    def lacking(self) -> list[Key]:
        return [key for key in self.keys if not key.has_slot_for(self)]

    # What each kind of request may do its own way. The first two are called in the asker's context.

    def is_nested(self) -> bool:
        """Whether the asker holds something already. It then goes first, since others may wait for that."""
        return holds_anything()

    def holds_of_asker(self) -> tuple[Hold, ...]:
        return blocked_holds()

    def on_wait_start(self, lacking: Sequence[Key]) -> None:
        return

    def on_wait_end(self, released_by: Request | None) -> None:
        return

    # In the wait-for graph

    def blockers(self) -> Sequence[Collection[Party]]:
        if not self.waiting:
            return super().blockers()
        return [group for key in self.keys for group in key.blockers_of(self)]

    def delayers(self) -> Sequence[Collection[Party]]:
        if not self.waiting:
            return self.blockers()
        return [group for key in self.keys for group in key.delayers_of(self)]

    def can_jump(self) -> bool:
        """Whether only the order of a line keeps it waiting."""
        return self.waiting and not self.blockers()


def check_new_wait(wait: Party) -> None:
    """Raise if `wait`, which is for no key and has just begun, can never end.

    It may also have closed a cycle that only the order of a line makes. The line's lock then breaks that.
    """
    stuck = find_stuck(wait, delayers)
    for party in stuck:
        if isinstance(party, Request) and party.waiting:
            party.lock.reconsider(party)
    if stuck and (cycle := find_cycle(wait)):
        raise deadlock_error(cycle, wait.remedy)


def _wake(decided: asyncio.Future[None]) -> bool:
    if not decided.cancelled():
        decided.set_result(None)
    return True
