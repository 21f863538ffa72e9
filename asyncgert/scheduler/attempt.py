"""One attempt at a step that is more than a bare await. A retry or a fallback is a new attempt.

    (a retry) PAUSED --> READY --> RUNNING
                         |   ^
                         v   |
                  FOR_KEYS or FOR_THREAD

In every state but RUNNING it is parked: it has no worker, and its run's `Parking` keeps it.
"""

from __future__ import annotations

import asyncio
import enum

from asyncgert.hooks import Execution
from asyncgert.scheduler.keys import NamedRequest
from asyncgert.scheduler.plan import Call, Item


class State(enum.Enum):
    PAUSED = enum.auto()
    READY = enum.auto()  # it waits only for a worker
    FOR_KEYS = enum.auto()
    FOR_THREAD = enum.auto()
    RUNNING = enum.auto()


class Attempt:
    __slots__ = ("call", "execution", "item", "note", "request", "state", "thread", "timer", "turned_away_at")

    timer: asyncio.TimerHandle  # while it is PAUSED

    def __init__(self, item: Item, call: Call, execution: Execution) -> None:
        self.item = item
        self.call = call  # the step's kernel, the fallback, or a later kernel of the same thread hop
        self.execution = execution
        self.state = State.READY
        self.request: NamedRequest | None = None  # for its keys
        self.turned_away_at: str | None = None  # the key in whose name it waits for a worker
        self.note: str | None = None  # for its error, if other attempts came before
        self.thread: int | None = None  # the one that is running the call, if it is not the loop's
