"""Telling a session's subscribers or a device's observers, without letting one of them break the work."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Generic, TypeVar

logger = logging.getLogger("asyncgert")
T = TypeVar("T")


@cache  # each new device and each traced run asks
def events_of(protocol: type) -> tuple[str, ...]:
    return tuple(name for kind in protocol.__mro__ for name in vars(kind) if not name.startswith("_"))


class Listeners(Generic[T]):
    """Each is told only of the events whose methods it overrides. One that raises is logged and dropped."""

    def __init__(self, protocol: type, members: Iterable[T] = (), what: str | None = None) -> None:
        self._protocol = protocol
        self._what = what or protocol.__name__.lower()  # a member, in the log
        self.replace(members)

    def replace(self, members: Iterable[T]) -> None:
        self.members = tuple(members)
        self.methods: dict[str, list[tuple[T, Callable[..., None]]]] = {}
        for event in events_of(self._protocol):
            default = getattr(self._protocol, event)
            methods = [(member, getattr(member, event, None)) for member in self.members]
            self.methods[event] = [
                (member, method)
                for member, method in methods
                if method is not None and getattr(method, "__func__", None) is not default
            ]

    def tell(self, event: str, *args: Any) -> None:
        for member, method in self.methods[event]:
            try:
                method(*args)
            except Exception:
                self.disable(member, event)

    def disable(self, member: T, event: str) -> None:
        """Call this while handling what `member` raised."""
        logger.exception("The %s %r failed in %s and is disabled", self._what, member, event)
        self.remove(member)

    def remove(self, member: T) -> None:
        self.replace(other for other in self.members if other is not member)
