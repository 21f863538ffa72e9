"""One attempt at a step that is more than a bare await. A retry or a fallback is a new attempt.

    (a retry) paused --> ready --> running
                         |   ^
                         v   |
         for keys, for thread, for batch or for cache

In every state but "running" it is parked: it has no worker, and its run's `Parking` keeps it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from asyncgert.hooks import Execution
from asyncgert.scheduler.flow import Flow, Reader
from asyncgert.scheduler.plan import Call, Item
from asyncgert.scheduler.request import NamedRequest

# "ready" waits only for a worker.
State = Literal["paused", "ready", "for keys", "for thread", "for batch", "for cache", "running"]


class Membership(Protocol):
    """An attempt's part in an execution that it shares with others. See `sharing.py`."""

    def cancel(self) -> bool:
        """False if it cannot leave, as its values are in use."""

    def deliver(self) -> None:
        """Store its result, or raise its error."""


class Attempt:
    __slots__ = (
        "call",
        "execution",
        "flow",
        "is_closing",
        "is_judged",
        "item",
        "member",
        "note",
        "pause",
        "readers",
        "request",
        "state",
        "thread",
        "timer",
        "turned_away_at",
    )

    def __init__(self, item: Item, call: Call, execution: Execution) -> None:
        self.item = item
        self.call = call  # the step's kernel, the fallback, or a later kernel of the same thread hop
        self.execution = execution
        self.state: State = "ready"
        self.request: NamedRequest | None = None  # for its keys
        self.timer: asyncio.TimerHandle | None = None  # while it is paused
        self.turned_away_at: str | None = None  # the key that it handed back; see `parking.py`
        self.note: str | None = None  # for its error, if other attempts came before
        self.thread: int | None = None  # the one that is running the call, if it is not the loop's
        self.is_judged = False  # its `Retry` has been asked about its error, which happens only once
        self.pause: float | None = None  # the answer: the seconds until the next attempt, if there is one
        self.member: Membership | None = None
        self.flow: Flow | None = None  # that it produces
        self.readers: Sequence[Reader] = ()  # one for each of its inputs that is a flow
        self.is_closing = False  # its generator has been told to end, and is not cancelled again

    def inputs(self) -> Sequence[Any]:
        """What its kernel is called with."""
        inputs = self.call.gather(self.item[1].values)
        if self.readers:
            inputs = list(inputs)
            for position, reader in zip(self.call.node.flow_inputs, self.readers, strict=True):
                inputs[position] = reader
        return inputs

    def arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """The `args` and `kwargs` that those stand for."""
        template = self.call.node.template
        return (self.inputs(), {}) if template is None else template.fill(self.inputs())

    def interrupt_readers(self) -> None:
        for reader in self.readers:
            reader.interrupt()
