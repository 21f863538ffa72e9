"""A request for a session's keys, and one of those keys. `keys.py` has the lock that they meet in."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from asyncgert.arguments import is_amount
from asyncgert.errors import InputError
from asyncgert.graph.costs import covers
from asyncgert.hooks import Execution, NodeInfo
from asyncgert.scheduler.limits import Entry
from asyncgert.scheduler.subscribers import Subscribers
from asyncgert.waiting.key import Key, Request


class Essential(Protocol):
    """A run whose Init, DeInit or guarder the code is part of. Until it is over, no queue is too full."""

    @property
    def is_over(self) -> bool: ...


essential: ContextVar[Essential | None] = ContextVar("asyncgert.essential", default=None)


def is_essential() -> bool:
    return (run := essential.get()) is not None and not run.is_over


def check_cost(owner: object, name: str, units: object) -> None:
    if not is_amount(units):
        raise InputError(f"{owner} has a cost of {units!r} at {name!r}; it must be zero or more")


class NamedRequest(Request):
    """A node's, a batch's or a critical section's request. Subscribers see it as a `hooks.KeyRequest`."""

    __slots__ = ("costs", "counted_at", "execution", "names", "owner", "paced_by", "subscribers", "weight")

    def __init__(
        self,
        names: tuple[str, ...],
        owner: NodeInfo | str,
        execution: Execution | None = None,
        subscribers: Subscribers | None = None,
        priority: float = 0,
        loop: asyncio.AbstractEventLoop | None = None,  # finding it costs a system call before Python 3.12
    ) -> None:
        Request.__init__(self, loop or asyncio.get_running_loop(), priority)
        self.names = names
        self.owner = owner
        self.execution = execution
        self.subscribers = subscribers
        self.costs: dict[str, float] | None = None  # by key
        self.weight = 1  # how many it counts for in a queue: a batch's members
        self.counted_at: NamedKey | None = None  # the key that holds it up
        self.paced_by: tuple[str, ...] = ()  # the keys whose units it lacked

    @property
    def is_cleanup(self) -> bool:
        return getattr(self.owner, "is_guarder", False)

    def set_costs(self, cost: Iterable[tuple[str, Any]]) -> None:
        """Each is for a key or a pattern. As among limits, the key's own name wins, then the longest."""
        self.costs = {}
        for name, units in sorted(cost, key=lambda each: (each[0] in self.names, len(each[0]))):
            check_cost(self.owner, name, units)
            self.costs |= {key: float(units) for key in self.names if covers(name, key)}

    def units_at(self, name: str) -> float:
        costs: Mapping[str, float] = self.costs or {}
        return costs.get(name, 1)

    def on_wait_start(self, lacking: Sequence[Key]) -> None:
        if (subscribers := self.subscribers) is not None:
            full = [key for key in lacking if not Key.has_slot_for(key, self)]
            self.paced_by = tuple([key.name for key in lacking if key not in full])
            ahead = {other: None for key in full for other in key.ahead(subscribers.most_ahead)}
            subscribers.tell("key_wait_start", self, list(ahead))

    def on_wait_end(self, released_by: Request | None) -> None:
        if self.subscribers is not None:
            self.subscribers.tell("key_wait_end", self, released_by)

    def __str__(self) -> str:
        return f"{self.owner} {'wants' if self.waiting else 'holds'} {', '.join(map(repr, self.names))}"


class NamedKey(Key):
    __slots__ = ("entry", "held_up")

    def __init__(self, name: str, entry: Entry) -> None:
        Key.__init__(self, name, entry.slots)
        self.entry = entry
        self.held_up = 0  # the weight of the waiters that count at this key
