"""A session's keys: the counted lock, with a key for each name that is in use.

To the lock's rules it adds rates, and the count of whom each key holds up, for `max_waiting` and `stats`.

A waiter counts at one key only. If several hold it up, that is the narrowest: a thousand requests that queue
for their own tenant's key must not fill the queue of a key that all tenants share.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextvars import Context
from operator import attrgetter
from typing import Any

from asyncgert.errors import ArgumentError, OverloadedError
from asyncgert.scheduler.limits import Limits
from asyncgert.scheduler.rates import RatedKey
from asyncgert.scheduler.request import NamedKey, NamedRequest, is_essential
from asyncgert.waiting.key import Key, Request
from asyncgert.waiting.lock import Lock
from asyncgert.waiting.waitfor import deadlock_error, find_cycle, find_stuck

_REMEDY = (
    "Take the keys together, release one first, or pass detached=True "
    "to a run or critical section that its starter does not wait for."
)


class KeyTable(Lock):
    def __init__(self, limits: Limits, on_wait: Callable[[KeyTable, Request], object] | None = None) -> None:
        super().__init__()
        self.limits = limits
        self._on_wait = on_wait  # called in the context of the request
        self.keys: dict[str, NamedKey] = {}  # only those in use, or whose buckets are not full
        # Making a key costs more than taking it, so those that `limits` names are made once.
        self._lasting = {
            name: NamedKey(name, entry) for name, entry in limits.entries.items() if entry.limit.rate is None
        }

    def ask(self, request: NamedRequest, may_overload: bool = True) -> None:
        """`Lock.request`, for the keys that it names.

        It is refused if its wait would never end or, with `may_overload`, if its queue is full.
        """
        if request.costs is not None:
            self._check_costs(request)
        is_new, request.on_decided = not request.order[2], None
        request.keys = []
        for name in request.names:
            request.keys.append(self.keys.get(name) or self._add_key(name, request.loop))
        self.request(request)
        if not request.waiting:
            return
        if may_overload and is_new and self.is_over_the_limit(request) and not is_essential():
            self.refuse(request, self.overloaded(request, request.owner))
            return
        if request.blocks:
            self._refuse_deadlock(request)
        if request.waiting and self._on_wait is not None:
            self._on_wait(self, request)

    def close(self) -> None:
        for key in list(self.keys.values()):
            if isinstance(key, RatedKey) and key.timer is not None and not (key.holders or key.waiters):
                key.timer.cancel()
                del self.keys[key.name]

    def _add_key(self, name: str, loop: asyncio.AbstractEventLoop) -> NamedKey:
        if (key := self._lasting.get(name)) is None:
            entry = self.limits.entry_for(name)
            key = NamedKey(name, entry) if entry.limit.rate is None else RatedKey(name, entry, loop)
        self.keys[name] = key
        return key

    def _take_slots(self, request: NamedRequest) -> None:
        request.active = True
        key: Any
        for key in request.keys:
            key.holders[request] = None
            key.entry.granted += 1
            if type(key) is RatedKey:
                key.take(request.units_at(key.name))

    def _take_back(self, request: NamedRequest) -> None:
        key: Any
        for key in request.keys:
            key.entry.granted -= 1
            key.entry.released -= 1
            if type(key) is RatedKey:
                key.take(-request.units_at(key.name))
        self._drop(request)

    def _drop(self, request: NamedRequest) -> None:
        key: Any
        for key in request.keys if request.active else ():
            key.entry.released += 1
        Lock._drop(self, request)

    def _on_settled(self, key: Key) -> None:
        is_idle = not (key.holders or key.waiters)
        if type(key) is RatedKey:
            when = key.next_look()
            is_idle = is_idle and key.time_of(key.burst) <= key.loop.time()
            self._set_timer(key, None if is_idle else when)
        if is_idle and self.keys.get(key.name) is key:
            del self.keys[key.name]

    def _refuse_deadlock(self, request: NamedRequest) -> None:
        # Only a holder's new wait can close a cycle. One that it merely waits behind is broken by others.
        while self._may_be_in_cycle(request) and not find_stuck(request).keys().isdisjoint(request.blocks):
            cycle = find_cycle(request)
            waiters = [
                party for party in (request, *cycle) if isinstance(party, NamedRequest) and party.waiting
            ]
            victim = min(waiters, key=attrgetter("is_cleanup"))  # a guarder only if there is nobody else
            victim.lock.refuse(victim, deadlock_error(cycle, _REMEDY))

    # Rates

    def _check_costs(self, request: NamedRequest) -> None:
        for name in request.names:
            limit, units = self.limits.entry_for(name).limit, request.units_at(name)
            if limit.rate is not None and units > limit.burst:
                raise ArgumentError(
                    f"{request.owner} costs {units:g} units of {name!r}, whose bucket holds only "
                    f"{limit.burst:g}; raise that key's burst, or lower the cost"
                )

    def _set_timer(self, key: RatedKey, when: float | None) -> None:
        if key.timer is not None and (when is None or when < key.timer_at):
            key.timer.cancel()
            key.timer = None
        if key.timer is None and when is not None:  # one that comes early is simply set again
            key.timer, key.timer_at = key.loop.call_at(when, self._look_again, key, context=Context()), when

    def _look_again(self, key: RatedKey) -> None:
        key.timer = None
        self._changed.append(key)
        self._settle(None)

    def _jump(self, request: NamedRequest, released_by: Request | None) -> None:
        """Nobody may overdraw a bucket. One that lacks units goes to the very front, and waits for them."""
        now = request.loop.time()
        for key in request.keys:
            if isinstance(key, RatedKey) and key.time_of(request.units_at(key.name)) > now:
                self._leave_line_and_convoy(request)
                request.order = -next(self._arrivals), *request.order[1:]
                self._stand(request, key)
                self._changed += request.keys
                return
        Lock._jump(self, request, released_by)

    # Who is held up where

    def is_over_the_limit(self, request: NamedRequest) -> bool:
        key = request.counted_at
        return key is not None and (most := key.entry.limit.max_waiting) is not None and key.held_up > most

    def overloaded(self, request: NamedRequest, who: object) -> OverloadedError:
        """Count one refusal of a request that `is_over_the_limit`, and make its error."""
        key = request.counted_at
        assert key is not None
        key.entry.refused += 1
        return OverloadedError(
            f"{who} would have to wait for {key.name!r}, whose queue is full at "
            f"max_waiting={key.entry.limit.max_waiting}; try again later, or raise that limit",
            key.name,
        )

    def reweigh(self, request: NamedRequest, weight: int) -> None:
        key = request.counted_at
        self._count_at(None, request)
        request.weight = weight
        self._count_at(key, request)

    def _count_at(self, key: Any, request: NamedRequest) -> None:
        if (before := request.counted_at) is not key:
            request.counted_at, weight, now = key, request.weight, request.loop.time()
            if before is not None:
                before.held_up -= weight
                before.entry.add_waiting(-weight, now)
            if key is not None:
                key.held_up += weight
                key.entry.add_waiting(weight, now)

    def _start_waiting(self, request: NamedRequest, lacking: list[Key]) -> None:
        self._count_at(lacking[0] if len(lacking) == 1 else min(lacking, key=self._width), request)
        Lock._start_waiting(self, request, lacking)

    def _stop_waiting(self, request: NamedRequest, released_by: Request | None) -> None:
        Lock._stop_waiting(self, request, released_by)
        self._count_at(None, request)

    def _on_moved(self, request: NamedRequest) -> None:
        held_up_by = request.convoy.keys if request.convoy else request.keys
        self._count_at(request.stands_at or min(held_up_by, key=self._width), request)

    def _width(self, key: Any) -> tuple[bool, float, float, str]:
        """A key of a family such as "tenant:7", or one without an entry, is narrower than any shared one."""
        is_shared, most = ":" not in key.name and key.name in self.limits.entries, key.entry.limit.max_waiting
        return is_shared, key.limit, math.inf if most is None else most, key.name
