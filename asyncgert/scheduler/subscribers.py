"""Telling subscribers, without letting one of them break a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from asyncgert.hooks import Execution, Subscriber, outcome_of
from asyncgert.scheduler.failure import logger

# Set only in runs that have an audience, so it may belong to an enclosing run.
current_execution: ContextVar[Execution | None] = ContextVar("asyncgert.execution", default=None)

EVENTS = [name for name in vars(Subscriber) if not name.startswith("_")]


class Audience:
    def __init__(self, subscribers: Iterable[Subscriber], base: Audience | None = None) -> None:
        self._base = base
        self._extensions: WeakValueDictionary[tuple[Subscriber, ...], Audience] = WeakValueDictionary()
        self._listen(tuple(subscribers))

    def extended(self, others: tuple[Subscriber, ...]) -> Audience:
        """This audience and some more, for certain runs. Whoever is disabled in one is disabled in all."""
        audience = self._extensions.get(others)
        if audience is None:
            new = [other for other in others if all(other is not each for each in self.subscribers)]
            audience = self._extensions[others] = Audience([*self.subscribers, *new], self)
        return audience

    def _listen(self, subscribers: tuple[Subscriber, ...]) -> None:
        self.subscribers = subscribers
        self._listeners = {
            event: [(each, method) for each in subscribers if (method := _override(each, event)) is not None]
            for event in EVENTS
        }
        self.starts, self.ends = self._listeners["execute_start"], self._listeners["execute_end"]
        wanted = [getattr(method, "most_ahead", None) for _, method in self._listeners["key_wait_start"]]
        self.most_ahead = None if None in wanted else max(filter(None, wanted), default=0)

    def tell(self, event: str, *args: Any) -> None:
        for subscriber, method in self._listeners[event]:
            try:
                method(*args)
            except Exception:
                self.disable(subscriber, event)

    def start(self, execution: Execution) -> None:
        """Call this in the kernel's context."""
        current_execution.set(execution)
        self.tell("execute_start", execution)

    def end(self, execution: Execution, error: BaseException | None) -> None:
        execution.end, execution.outcome = perf_counter(), outcome_of(error)
        self.tell("execute_end", execution, error)

    def disable(self, subscriber: Subscriber, event: str) -> None:
        logger.exception("The subscriber %r failed in %s and is disabled", subscriber, event)
        base = self._base or self
        for audience in base, *base._extensions.values():
            audience._listen(tuple(other for other in audience.subscribers if other is not subscriber))


def _override(subscriber: Subscriber, event: str) -> Callable[..., None] | None:
    method = getattr(subscriber, event, None)
    return None if getattr(method, "__func__", None) is getattr(Subscriber, event) else method
