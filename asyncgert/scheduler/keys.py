"""A session's keys: the counted lock, with a key for each name that is in use."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from asyncgert.hooks import Execution, NodeInfo
from asyncgert.scheduler.subscribers import Subscribers
from asyncgert.waiting.key import Key, Request
from asyncgert.waiting.lock import Lock
from asyncgert.waiting.waitfor import deadlock_error, find_cycle, find_stuck

_REMEDY = (
    "Take the keys together, release one first, or pass detached=True "
    "to a run or critical section that its starter does not wait for."
)


class NamedRequest(Request):
    """A node's or a critical section's request. Subscribers see it as a `hooks.KeyRequest`."""

    __slots__ = ("execution", "names", "owner", "subscribers")

    def __init__(
        self,
        names: tuple[str, ...],
        owner: NodeInfo | str,
        execution: Execution | None = None,
        subscribers: Subscribers | None = None,
        priority: float = 0,
        loop: asyncio.AbstractEventLoop | None = None,  # finding it costs a system call before Python 3.12
    ) -> None:
        super().__init__(loop or asyncio.get_running_loop(), priority)
        self.names = names
        self.owner = owner
        self.execution = execution
        self.subscribers = subscribers

    @property
    def is_cleanup(self) -> bool:
        return getattr(self.owner, "is_guarder", False)

    def on_wait_start(self, lacking: Sequence[Key[NamedRequest]]) -> None:
        if (subscribers := self.subscribers) is not None:
            ahead = {other: None for key in lacking for other in key.ahead(subscribers.most_ahead)}
            subscribers.tell("key_wait_start", self, list(ahead))

    def on_wait_end(self, released_by: Request | None) -> None:
        if self.subscribers is not None:
            self.subscribers.tell("key_wait_end", self, released_by)

    def __str__(self) -> str:
        return f"{self.owner} {'wants' if self.waiting else 'holds'} {', '.join(map(repr, self.names))}"


class KeyTable(Lock[NamedRequest]):
    def __init__(
        self, limits: Mapping[str, int], on_wait: Callable[[KeyTable, Request], object] | None = None
    ) -> None:
        super().__init__()
        self._limits = limits
        self._on_wait = on_wait  # called in the context of the request
        self.keys: dict[str, Key[NamedRequest]] = {}  # only those in use

    def ask(self, request: NamedRequest) -> None:
        """`Lock.request`, for the keys that it names. If its wait would never end, it is refused."""
        request.on_decided = None
        request.keys = [self.keys.get(name) or self._add_key(name) for name in request.names]
        self.request(request)
        if request.waiting:
            self._refuse_deadlock(request)
            if request.waiting and self._on_wait is not None:
                self._on_wait(self, request)

    def _add_key(self, name: str) -> Key[NamedRequest]:
        self.keys[name] = Key(name, self._limits.get(name, 1))
        return self.keys[name]

    def _on_idle(self, key: Key[NamedRequest]) -> None:
        self.keys.pop(key.name, None)

    def _refuse_deadlock(self, request: NamedRequest) -> None:
        # Only a holder's new wait can close a cycle. One that it merely waits behind is broken by others.
        while self._may_be_in_cycle(request) and not find_stuck(request).keys().isdisjoint(request.blocks):
            cycle = find_cycle(request)
            waiters = [
                party for party in (request, *cycle) if isinstance(party, NamedRequest) and party.waiting
            ]
            victim = min(waiters, key=attrgetter("is_cleanup"))  # a guarder only if there is nobody else
            victim.lock.refuse(victim, deadlock_error(cycle, _REMEDY))
