"""A session's `limits`: what each key allows, and how much it has been used."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import EllipsisType

from asyncgert.arguments import checked_count, is_amount
from asyncgert.errors import ArgumentError
from asyncgert.graph import checked_keys


@dataclass(frozen=True, slots=True, init=False)
class Limit:
    """A value of `limits`: how many may hold a key, how often it is granted, and how many wait."""

    holders: int | None
    """How many may hold it at once; None for any number. The default is 1, or None if there is a `rate`."""
    rate: float | None
    """The units that its bucket gains each second. A request takes one unit, or its `cost`."""
    burst: float
    """The most units that the bucket holds. It starts full."""
    max_waiting: int | None
    """When this key holds up so many, one more that would have to wait gets an `OverloadedError`."""

    def __init__(
        self,
        holders: int | EllipsisType | None = ...,
        *,
        rate: float | None = None,
        burst: float = 1,
        max_waiting: int | None = None,
    ) -> None:
        if isinstance(holders, EllipsisType):
            holders = 1 if rate is None else None
        elif holders is not None:
            holders = checked_count(holders, "a Limit's holders", ArgumentError)
        if rate is not None and not (is_amount(rate) and rate > 0):
            raise ArgumentError(f"a Limit's rate must be a positive number of units a second, not {rate!r}")
        if not (is_amount(burst) and burst >= 1):
            raise ArgumentError(f"a Limit's burst must be 1 or more units, not {burst!r}")
        if rate is None and burst != 1:
            raise ArgumentError(f"a burst of {burst} means nothing without a rate; add rate=..., or drop it")
        if max_waiting is not None:
            max_waiting = checked_count(max_waiting, "a Limit's max_waiting", ArgumentError, least=0)
        for name, value in {
            "holders": holders,
            "rate": rate,
            "burst": burst,
            "max_waiting": max_waiting,
        }.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class KeyStats:
    """The use of one entry of `limits`. That of a pattern is the sum over its keys."""

    held: int
    """How many hold it now."""
    waiting: int
    """How many it holds up now, as `max_waiting` counts them."""
    granted: int
    """How often it has been granted."""
    refused: int
    """How many have got an `OverloadedError` from it."""
    waited: float
    """The seconds for which it has held others up, in all, by the loop's clock."""


class Entry:
    """One entry of `limits`, with running totals, so that reading them costs the same under any load."""

    __slots__ = ("granted", "limit", "refused", "released", "since", "slots", "waited", "waiting")

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.slots = math.inf if limit.holders is None else limit.holders
        self.granted = self.released = self.refused = self.waiting = 0
        self.waited = self.since = 0.0

    def add_waiting(self, count: int, now: float) -> None:
        self.waited += self.waiting * (now - self.since)
        self.waiting, self.since = self.waiting + count, now

    def stats(self, now: float) -> KeyStats:
        waited = self.waited + self.waiting * (now - self.since)
        return KeyStats(self.granted - self.released, self.waiting, self.granted, self.refused, waited)


class Limits:
    def __init__(self, given: Mapping[str, int | Limit]) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentError(f"limits must be a dict such as {{'db': 4}}, not {given!r}")
        self.entries = {name: Entry(_as_limit(name, given[name])) for name in checked_keys(given)}
        self._patterns = {name[:-1]: entry for name, entry in self.entries.items() if name.endswith(":*")}
        self._default = Entry(Limit())

    def entry_for(self, key: str) -> Entry:
        """Its own, or else that of its longest prefix."""
        if (entry := self.entries.get(key)) is not None:
            return entry
        end = len(key) if self._patterns else 0
        while (end := key.rfind(":", 0, end)) >= 0:
            if (entry := self._patterns.get(key[: end + 1])) is not None:
                return entry
        return self._default


def _as_limit(name: str, given: int | Limit) -> Limit:
    if isinstance(given, Limit):
        return given
    return Limit(checked_count(given, f"limits[{name!r}]", ArgumentError))
