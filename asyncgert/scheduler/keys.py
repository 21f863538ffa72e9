"""Critical-section keys: counted locks that are taken several at once.

A waiting claim stands in line at each of its keys, and all lines share one order. At the front it reserves a
free slot, so later claims cannot starve it, and it is granted once it has a slot of every key.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import attrgetter

from asyncgert.errors import DeadlockError
from asyncgert.hooks import Execution, NodeInfo
from asyncgert.ordering.holding import Holder, blocked_holders, holds_anything
from asyncgert.ordering.waitfor import Party, deadlock_error, delayers, find_cycle, find_stuck
from asyncgert.scheduler.subscribers import Audience

Order = tuple[int, float, int]  # (0 under held keys and else 1, -priority, arrival)
_by_order = attrgetter("order")


class Key:
    __slots__ = ("holders", "limit", "line", "name", "on_room", "reservers", "waiters")

    def __init__(self, name: str, limit: int) -> None:
        self.name = name
        self.limit = limit
        self.holders: dict[Claim, None] = {}
        self.waiters: dict[Claim, None] = {}
        self.reservers: dict[Claim, None] = {}  # the waiters that have a slot set aside
        self.line: list[tuple[Order, Claim]] = []  # a heap of the other waiters, and of some that have left
        self.on_room: dict[Claim, Callable[[], None]] = {}  # waiters that want to hear of a spare slot, once

    @property
    def has_room(self) -> bool:
        return len(self.holders) + len(self.reservers) < self.limit

    def reserve(self, claim: Claim) -> None:
        if not self.has_room:
            last = max(self.reservers, key=_by_order)
            del self.reservers[last]
            heapq.heappush(self.line, (last.order, last))
        self.reservers[claim] = None

    def reserve_for_next(self) -> Claim | None:
        while self.line and self.has_room:
            _, claim = heapq.heappop(self.line)
            if claim in self.waiters and claim not in self.reservers:
                self.reserve(claim)
                return claim
        return None

    def forget(self, claim: Claim) -> None:
        del self.waiters[claim]
        self.reservers.pop(claim, None)
        self.on_room.pop(claim, None)
        if len(self.line) > 2 * len(self.waiters):
            self.line = [entry for entry in self.line if entry[1] in self.waiters]
            heapq.heapify(self.line)


class Claim(Holder):
    """A request for keys. It is `waiting`, then `active` while it holds them, unless it gets an `error`."""

    __slots__ = (
        "audience",
        "blocks",
        "error",
        "execution",
        "keys",
        "names",
        "on_decided",
        "order",
        "owner",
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
        self.blocks: tuple[Holder, ...] = ()
        self.error: DeadlockError | None = None
        # Called when a wait ends in a grant or an error. Returning False hands granted keys straight back.
        self.on_decided: Callable[[], bool] | None = None

    @property
    def is_cleanup(self) -> bool:
        return getattr(self.owner, "is_guarder", False)

    def blockers(self) -> Iterable[Collection[Party]]:
        if self.waiting:
            return [key.holders for key in self.keys if len(key.holders) >= key.limit]
        return super().blockers()

    def delayers(self) -> Iterable[Collection[Party]]:
        if self.waiting:
            unreserved = [key for key in self.keys if self not in key.reservers and not key.has_room]
            return [[*key.holders, *key.reservers] for key in unreserved]
        return self.blockers()

    def jump(self) -> bool:
        if not self.waiting or self.blockers():
            return False
        self.table._settle(self.table._grant_out_of_turn(self, None), None)
        return True

    def __str__(self) -> str:
        return f"{self.owner} {'wants' if self.waiting else 'holds'} {', '.join(map(repr, self.names))}"


class KeyTable:
    def __init__(self, limits: Mapping[str, int], on_wait: Callable[[Claim], object] | None = None) -> None:
        self._limits = limits
        self._on_wait = on_wait  # called in the context of the request
        self._arrivals = itertools.count(1)
        self._holders_waiting = 0  # waiting claims that keep some holder from finishing
        self.keys: dict[str, Key] = {}  # only those in use

    def request(self, claim: Claim) -> None:
        """Grant `claim`, refuse it or leave it waiting. A claim that asks again keeps its place."""
        claim.on_decided = None
        claim.keys, has_room = [], True
        for name in claim.names:
            key = self.keys.get(name)
            has_room = has_room and (key is None or key.has_room)
            claim.keys.append(key or self._add_key(name))
        if has_room:
            self._hold(claim)
            return

        claim.waiting, claim.table = True, self
        _, rank, arrival = claim.order
        claim.order = (0 if holds_anything() else 1, rank, arrival or next(self._arrivals))
        if claim.audience is not None:
            full = [key for key in claim.keys if not key.has_room]
            ahead = {other: None for key in full for other in (*key.holders, *key.reservers)}
            claim.audience.tell("key_wait_start", claim, list(ahead))
        self.charge(claim, blocked_holders())
        for key in claim.keys:
            key.waiters[claim] = None
            if key.has_room or any(claim.order < other.order for other in key.reservers):
                key.reserve(claim)
            else:
                heapq.heappush(key.line, (claim.order, claim))
        self._settle(self._advance(claim, None), None)
        self._refuse_deadlock(claim)
        if claim.waiting and self._on_wait is not None:
            self._on_wait(claim)

    def charge(self, claim: Claim, holders: tuple[Holder, ...]) -> None:
        """Note that `holders` cannot finish while `claim` waits."""
        self._holders_waiting += bool(holders) and not claim.blocks
        claim.blocks += holders
        for holder in holders:
            holder.waits[claim] = None

    def release(self, claim: Claim) -> None:
        """Give up the keys, or the place in line."""
        claim.on_decided = None
        self._settle(self._drop(claim), claim)

    def _add_key(self, name: str) -> Key:
        self.keys[name] = Key(name, self._limits.get(name, 1))
        return self.keys[name]

    def _hold(self, claim: Claim) -> None:
        claim.active = True
        for key in claim.keys:
            key.holders[claim] = None

    def _stop_waiting(self, claim: Claim, released_by: Claim | None) -> None:
        claim.waiting = False
        for key in claim.keys:
            key.forget(claim)
        for holder in claim.blocks:
            del holder.waits[claim]
        self._holders_waiting -= bool(claim.blocks)
        claim.blocks = ()
        if claim.audience is not None:
            claim.audience.tell("key_wait_end", claim, released_by)

    def _drop(self, claim: Claim) -> list[Key]:
        if claim.waiting:
            self._stop_waiting(claim, None)
        elif claim.active:
            claim.active = False
            for key in claim.keys:
                del key.holders[claim]
        changed, claim.keys = claim.keys, []
        return changed

    def _settle(self, changed: list[Key], released_by: Claim | None) -> None:
        while changed:
            key = changed[-1]
            if key.line and (claim := key.reserve_for_next()) is not None:
                changed += self._advance(claim, released_by)
            elif key.on_room and key.has_room:
                key.on_room.pop(next(iter(key.on_room)))()
            elif not changed.pop().holders and not key.waiters:
                self.keys.pop(key.name, None)

    def _advance(self, claim: Claim, released_by: Claim | None) -> list[Key]:
        """Follow up a waiter's new reservations. Returns the keys that came free again."""
        if all(claim in key.reservers for key in claim.keys):
            return self._grant(claim, released_by)
        freed: list[Key] = []
        # Reservations alone can close a cycle, when a holder waits behind someone who waits for it.
        # That is no deadlock, since the slots are free: let one claim of the cycle jump the line.
        while self._may_be_in_cycle(claim) and (stuck := find_stuck(claim, delayers)):
            able = [party for party in stuck if isinstance(party, Claim) and party.waiting]
            jumper = min((party for party in able if not party.blockers()), key=_by_order, default=None)
            if jumper is None:
                break
            freed += self._grant_out_of_turn(jumper, released_by)
        return freed

    def _may_be_in_cycle(self, claim: Claim) -> bool:
        """False if nobody waits for it. That spares a search, which may be as long as another line."""
        if not claim.waiting or not self._holders_waiting:
            return False
        if any(claim in key.reservers and len(key.waiters) > len(key.reservers) for key in claim.keys):
            return True
        return any(
            not isinstance(holder, Claim) or any(key.waiters for key in holder.keys)
            for holder in claim.blocks
        )

    def _grant_out_of_turn(self, claim: Claim, released_by: Claim | None) -> list[Key]:
        for key in claim.keys:
            if claim not in key.reservers:
                key.reserve(claim)
        return self._grant(claim, released_by)

    def _grant(self, claim: Claim, released_by: Claim | None) -> list[Key]:
        self._hold(claim)
        self._stop_waiting(claim, released_by)
        return [] if _notify(claim) else self._drop(claim)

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
            changed = self._drop(victim)
            _notify(victim)
            self._settle(changed, victim)


def _notify(claim: Claim) -> bool:
    on_decided, claim.on_decided = claim.on_decided, None
    return on_decided is None or on_decided()
