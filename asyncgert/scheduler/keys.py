"""A lock over several counted keys at once.

A claim names its keys, and gets a slot of each or of none. That rules out the usual deadlock of two tasks
that take the same locks in opposite orders.

A claim that must wait stands in line at one key that has no slot for it. When it is first there and a slot
comes free, it is granted, or else moves to the line of another key that it lacks.

That alone would starve a claim for two keys that are never free at the same moment. So each key reserves its
last free slot for the earliest of its waiters that is first in some line:

    tenant (2 slots, both held)   line: a(tenant, llm), b(tenant, llm), c(tenant, llm)
    llm    (8 slots, 2 held)      one slot is reserved for a; anyone may take the other five

Invariants, between calls:

- No key has more holders than its limit, or reserves more than one slot.
- Every waiter lacks a slot of some key. A reservation counts only against claims that come later.
- The earliest waiter of all is first in its line, so each of its keys reserves for it, and nobody starves.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import attrgetter

from asyncgert.errors import DeadlockError
from asyncgert.hooks import Execution, NodeInfo
from asyncgert.ordering.holding import Holder, blocked_holders, holds_anything
from asyncgert.ordering.waitfor import Party, deadlock_error, delayers, find_cycle, find_stuck
from asyncgert.scheduler.line import Line, Order
from asyncgert.scheduler.subscribers import Audience

_NOBODY: Line[Claim] = Line()  # stays empty; most keys never have a waiter, and need no lines of their own


class Key:
    __slots__ = ("holders", "limit", "line", "name", "on_room", "reservers", "waiters")

    def __init__(self, name: str, limit: int) -> None:
        self.name = name
        self.limit = limit
        self.holders: dict[Claim, None] = {}
        self.waiters: dict[Claim, None] = {}  # all that want it, wherever they stand
        self.line = _NOBODY  # those that stand here
        self.reservers = _NOBODY  # those that are first in some line; the earliest has the reservation
        self.on_room: dict[Claim, Callable[[], None]] = {}  # waiters that want to hear of a spare slot, once

    @property
    def is_full(self) -> bool:
        return len(self.holders) >= self.limit

    @property
    def reserver(self) -> Claim | None:
        """The waiter that its only free slot is reserved for."""
        return self.reservers.first if self.limit - len(self.holders) == 1 else None

    @property
    def has_room(self) -> bool:
        """Whether it has a slot that anyone may take."""
        return len(self.holders) + (self.reservers.first is not None) < self.limit

    def has_slot_for(self, claim: Claim) -> bool:
        return len(self.holders) + self.reservers.has_one_before(claim) < self.limit

    def ahead(self, most: int | None = None) -> list[Claim]:
        """Those who have its slots, with no more than `most` of the holders."""
        return [*itertools.islice(self.holders, most), *filter(None, [self.reserver])]


class Convoy(Line["Claim"]):
    """Waiters that have all been held up by the same keys. Only the first stands in a line.

    Where it lacks one of these keys, so do the rest. So they change lines as one, and two busy keys cannot
    send thousands of waiters back and forth.
    """

    __slots__ = ("keys",)

    def __init__(self, keys: frozenset[Key]) -> None:
        super().__init__()
        self.keys = keys


class Claim(Holder):
    """A request for keys. It is `waiting`, then `active` while it holds them, unless it gets an `error`."""

    __slots__ = (
        "audience",
        "blocks",
        "convoy",
        "error",
        "execution",
        "keys",
        "names",
        "on_decided",
        "order",
        "owner",
        "stands_at",
        "table",
        "waiting",
    )

    table: KeyTable  # once it has waited

    def __init__(
        self,
        names: tuple[str, ...],
        owner: NodeInfo | str,
        execution: Execution | None = None,
        audience: Audience | None = None,
        priority: float = 0,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        super().__init__(loop or asyncio.get_running_loop())  # which costs a system call before Python 3.12
        self.names = names
        self.owner = owner
        self.execution = execution
        self.audience = audience
        self.keys: list[Key] = []
        self.order: Order = (1, -priority, 0)
        self.waiting = False
        self.stands_at: Key | None = None  # None also while it follows the first of its convoy
        self.convoy: Convoy | None = None
        self.blocks: tuple[Holder, ...] = ()
        self.error: DeadlockError | None = None
        # Called when a wait ends in a grant or an error. Returning False hands granted keys straight back.
        self.on_decided: Callable[[], bool] | None = None

    @property
    def is_cleanup(self) -> bool:
        return getattr(self.owner, "is_guarder", False)

    def lacking(self) -> list[Key]:
        return [key for key in self.keys if not key.has_slot_for(self)]

    def blockers(self) -> Iterable[Collection[Party]]:
        return [key.holders for key in self.keys if key.is_full] if self.waiting else super().blockers()

    def delayers(self) -> Iterable[Collection[Party]]:
        return [key.ahead() for key in self.lacking()] if self.waiting else self.blockers()

    def jump(self) -> bool:
        if not self.waiting or self.blockers():
            return False
        self.table.grant_out_of_turn(self)
        return True

    def __str__(self) -> str:
        return f"{self.owner} {'wants' if self.waiting else 'holds'} {', '.join(map(repr, self.names))}"


class KeyTable:
    def __init__(self, limits: Mapping[str, int], on_wait: Callable[[Claim], object] | None = None) -> None:
        self._limits = limits
        self._on_wait = on_wait  # called in the context of the request
        self._arrivals = itertools.count(1)
        self._holders_waiting = 0  # waiting claims that keep some holder from finishing
        self._convoys: dict[frozenset[Key], Convoy] = {}
        self._changed: deque[Key] = deque()  # keys for `_settle` to look at, the last one first
        self._suspects: dict[Claim, None] = {}  # waiters that may have come into a cycle of reservations
        self._stalled: dict[Key, dict[Claim, None]] = {}  # suspects to look at again when that key changes
        self.keys: dict[str, Key] = {}  # only those in use

    def request(self, claim: Claim) -> None:
        """Grant `claim`, refuse it or leave it waiting. A claim that asks again keeps its place."""
        claim.on_decided = None
        claim.keys, has_room = [], True
        for name in claim.names:
            key = self.keys.get(name)
            has_room = has_room and (key is None or key.has_room)
            claim.keys.append(key or self._add_key(name))
        if not has_room:
            _, rank, arrival = claim.order
            claim.order = (0 if holds_anything() else 1, rank, arrival or next(self._arrivals))
            if lacking := claim.lacking():
                self._start_waiting(claim, lacking)
                return
        self._hold(claim)

    def charge(self, claim: Claim, holders: tuple[Holder, ...]) -> None:
        """Note that `holders` cannot finish while `claim` waits."""
        self._holders_waiting += bool(holders) and not claim.blocks
        claim.blocks += holders
        for holder in holders:
            holder.waits[claim] = None

    def release(self, claim: Claim) -> None:
        """Give up the keys, or the place in line."""
        claim.on_decided = None
        self._drop(claim)
        self._settle(claim)

    def grant_out_of_turn(self, claim: Claim) -> None:
        """Give a waiter free slots that are reserved for others."""
        self._grant(claim, None)
        self._settle(None)

    # Holding and waiting

    def _add_key(self, name: str) -> Key:
        self.keys[name] = Key(name, self._limits.get(name, 1))
        return self.keys[name]

    def _hold(self, claim: Claim) -> None:
        claim.active = True
        for key in claim.keys:
            key.holders[claim] = None

    def _start_waiting(self, claim: Claim, lacking: list[Key]) -> None:
        claim.waiting, claim.table = True, self
        if (audience := claim.audience) is not None:
            ahead = {other: None for key in lacking for other in key.ahead(audience.most_ahead)}
            audience.tell("key_wait_start", claim, list(ahead))
        for key in claim.keys:
            key.waiters[claim] = None
            if key.line is _NOBODY:
                key.line, key.reservers = Line(), Line()
        self.charge(claim, blocked_holders())
        self._stand(claim, _where_to_stand(claim, lacking))
        self._suspects[claim] = None
        self._settle(None)
        self._refuse_deadlock(claim)
        if claim.waiting and self._on_wait is not None:
            self._on_wait(claim)

    def _stop_waiting(self, claim: Claim, released_by: Claim | None) -> None:
        claim.waiting = False
        self._leave_line_and_convoy(claim)
        for key in claim.keys:
            del key.waiters[claim]
            key.on_room.pop(claim, None)
        for holder in claim.blocks:
            del holder.waits[claim]
        self._holders_waiting -= bool(claim.blocks)
        claim.blocks = ()
        if claim.audience is not None:
            claim.audience.tell("key_wait_end", claim, released_by)

    def _grant(self, claim: Claim, released_by: Claim | None) -> None:
        self._hold(claim)
        self._stop_waiting(claim, released_by)
        if not _notify(claim):
            self._drop(claim)

    def _drop(self, claim: Claim) -> None:
        if claim.waiting:
            self._stop_waiting(claim, None)
        elif claim.active:
            claim.active = False
            for key in claim.keys:
                del key.holders[claim]
        self._changed += claim.keys
        claim.keys = []

    def _settle(self, released_by: Claim | None) -> None:
        """Restore the invariants: serve the line of each key that has changed, until none has."""
        changed = self._changed
        while changed or self._suspects:
            if not changed:
                self._break_reservation_cycle(self._suspects.popitem()[0], released_by)
                continue
            key = changed[-1]
            if (first := key.line.first) is not None and key.has_slot_for(first):
                self._serve(first, released_by)
            elif key.on_room and key.has_room:
                key.on_room.pop(next(iter(key.on_room)))()
            else:
                changed.pop()
                if self._stalled:
                    self._suspects |= self._stalled.pop(key, {})
                if not (key.holders or key.waiters):
                    self.keys.pop(key.name, None)
                elif self._holders_waiting and (reserver := key.reserver) is not None:
                    self._suspects[reserver] = None

    def _serve(self, claim: Claim, released_by: Claim | None) -> None:
        """The key at which `claim` is first in line has a slot for it."""
        if len(claim.keys) > 1:
            if lacking := claim.lacking():
                return self._move(claim, _where_to_stand(claim, lacking))
            if unserved := [key for key in claim.keys if key.line.has_one_before(claim)]:
                return self._changed.extend(unserved)  # earlier waiters have the first pick
        return self._grant(claim, released_by)

    # Lines

    def _stand(self, claim: Claim, key: Key) -> None:
        was_first, claim.stands_at = key.line.first, key
        key.line.add(claim)
        self._pass_reservations(was_first, key.line.first)

    def _leave_line(self, claim: Claim) -> Key | None:
        key, claim.stands_at = claim.stands_at, None
        if key is not None:
            was_first = key.line.first
            key.line.remove(claim)
            self._pass_reservations(was_first, key.line.first)
        return key

    def _pass_reservations(self, was_first: Claim | None, is_first: Claim | None) -> None:
        """A claim for one key needs none: it is granted as soon as that key has a slot for it."""
        if was_first is is_first:
            return
        for claim, change in (was_first, Line.remove), (is_first, Line.add):
            if claim is not None and len(claim.keys) > 1:
                for key in claim.keys:
                    change(key.reservers, claim)
                self._changed.extendleft(claim.keys)

    def _move(self, claim: Claim, key: Key) -> None:
        """Take `claim` to the line of `key`, in the convoy of those that the same keys have held up."""
        assert claim.stands_at is not None
        held_up_by = claim.convoy.keys if claim.convoy else frozenset([claim.stands_at])
        if key in held_up_by:
            self._leave_line(claim)
            self._stand(claim, key)
            return
        self._leave_line_and_convoy(claim)
        held_up_by |= {key}
        claim.convoy = convoy = self._convoys.setdefault(held_up_by, Convoy(held_up_by))
        if not convoy.has_one_before(claim):
            if convoy.first is not None:
                self._leave_line(convoy.first)
            self._stand(claim, key)
        convoy.add(claim)

    def _leave_line_and_convoy(self, claim: Claim) -> None:
        key, convoy, claim.convoy = self._leave_line(claim), claim.convoy, None
        if convoy is not None:
            convoy.remove(claim)
            if convoy.first is None:
                del self._convoys[convoy.keys]
            elif key is not None:
                self._stand(convoy.first, key)

    # Cycles

    def _may_be_in_cycle(self, claim: Claim) -> bool:
        """False if nobody waits for it. That spares a search, which may be as long as another line."""
        if not claim.waiting or not self._holders_waiting:
            return False
        if any(key.reserver is claim and len(key.waiters) > 1 for key in claim.keys):
            return True
        return any(
            not isinstance(holder, Claim) or any(key.waiters for key in holder.keys)
            for holder in claim.blocks
        )

    def _break_reservation_cycle(self, claim: Claim, released_by: Claim | None) -> None:
        """A holder may wait for a slot that is reserved for someone who waits for that holder.

        That is no deadlock, since the slot is free: one claim of the cycle jumps the line.
        """
        stuck = find_stuck(claim, delayers) if self._may_be_in_cycle(claim) else {}
        waiters = [party for party in stuck if isinstance(party, Claim) and party.waiting]
        if able := [waiter for waiter in waiters if not waiter.blockers()]:
            self._grant(min(able, key=attrgetter("order")), released_by)
            self._suspects[claim] = None
            return
        for key in (key for waiter in waiters for key in waiter.keys if key.is_full):  # none can jump yet
            self._stalled.setdefault(key, {})[claim] = None

    def _refuse_deadlock(self, claim: Claim) -> None:
        # Only a holder's new wait can close a cycle. One that it merely waits behind is broken by others.
        while self._may_be_in_cycle(claim) and not find_stuck(claim).keys().isdisjoint(claim.blocks):
            cycle = find_cycle(claim)
            waiting = [party for party in (claim, *cycle) if isinstance(party, Claim) and party.waiting]
            victim = min(waiting, key=attrgetter("is_cleanup"))
            victim.error = deadlock_error(
                cycle,
                "Take the keys together, release one first, or pass detached=True "
                "to a run or critical section that its starter does not wait for.",
            )
            self._drop(victim)
            _notify(victim)
            self._settle(victim)


def _where_to_stand(claim: Claim, lacking: list[Key]) -> Key:
    """Behind someone, if it can. As the first of a line it would reserve slots that it cannot use soon."""
    for key in lacking:
        if key.line.has_one_before(claim):
            return key
    return lacking[0]


def _notify(claim: Claim) -> bool:
    on_decided, claim.on_decided = claim.on_decided, None
    return on_decided is None or on_decided()
