"""A key with a rate: besides its slots it has a bucket of units, which fills as time passes.

To the lock, a request that lacks units simply lacks a slot, and stands in line. Nobody's release will make
room for it, so the key says when to look again, and the lock sets a timer.

Units go to the line in its order. The one hard case is an earlier request that also wants this key, but is
first in another key's line. If it is due at a known time, a later request may take what will have come back
by then:

    tenant (1 a second, empty)   line: a(tenant, llm)     a is due in 1 s
    llm    (100 a second)        others take its units until 10 ms before that

If it waits for a holder, it may be due at any moment, so its units are kept. But a full bucket gains nothing
more, and one slow tenant would idle the key. So later requests may always take from a full one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence

from asyncgert.scheduler.limits import Entry
from asyncgert.scheduler.request import NamedKey, NamedRequest
from asyncgert.waiting.key import Key
from asyncgert.waiting.waitfor import Party


class RatedKey(NamedKey):
    __slots__ = ("_level", "_level_at", "burst", "loop", "rate", "timer", "timer_at")

    def __init__(self, name: str, entry: Entry, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(name, entry)
        assert entry.limit.rate is not None
        self.rate, self.burst, self.loop = float(entry.limit.rate), float(entry.limit.burst), loop
        self._level, self._level_at = self.burst, loop.time()
        self.timer: asyncio.TimerHandle | None = None
        self.timer_at = 0.0

    def has_room(self) -> bool:
        return False  # that depends on the cost

    def has_slot_for(self, request: NamedRequest) -> bool:
        is_next = Key.has_slot_for(self, request) and not self.line.has_one_before(request)
        return is_next and self._may_take(request, self.loop.time())

    def delayers_of(self, request: NamedRequest) -> Sequence[Collection[Party]]:
        """Units come by themselves, so a wait for those is in no cycle."""
        return () if Key.has_slot_for(self, request) else super().delayers_of(request)

    def take(self, units: float) -> None:
        now = self.loop.time()
        level = min(self.burst, self._level + (now - self._level_at) * self.rate)
        self._level, self._level_at = min(self.burst, level - units), now

    def time_of(self, units: float) -> float:
        """When it has so many. Times are compared, and not levels, so that rounding cannot fail a timer."""
        return self._level_at + (units - self._level) / self.rate

    def next_look(self) -> float | None:
        """When time alone may let the first in line go on, or let an idle key be forgotten."""
        if (first := self.line.first) is None or not Key.has_slot_for(self, first):
            return None if self.holders or self.waiters else self.time_of(self.burst)
        now, units = self.loop.time(), first.units_at(self.name)
        if self.time_of(units) > now or self._may_take(first, now):
            return self.time_of(units)
        assert self.reservers.first is not None
        kept = self.reservers.first.units_at(self.name)
        with_both = self.time_of(min(self.burst, units + kept))
        return with_both if with_both > now else now + max(kept, units) / self.rate

    def _may_take(self, request: NamedRequest, now: float) -> bool:
        units, earlier = request.units_at(self.name), self.reservers.first
        if self.time_of(units) > now:
            return False
        if earlier is None or not self.reservers.has_one_before(request) or not units:
            return True
        others = [key for key in earlier.keys if isinstance(key, RatedKey) and key is not self]
        due = max([now, *[key.time_of(earlier.units_at(key.name)) for key in others]])
        both = units + earlier.units_at(self.name)
        if max(self.time_of(both), now + (both - self.burst) / self.rate) <= due:
            return True
        return self.time_of(self.burst) <= now and not all(Key.has_slot_for(k, earlier) for k in earlier.keys)
