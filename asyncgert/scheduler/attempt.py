"""One attempt at a step that is more than a bare await. A retry or a fallback is a new attempt.

    (a retry) paused --> ready --> running
                         |   ^
                         v   |
                  for keys, or for thread

In every state but "running" it is parked: it has no worker, and its run's `Parking` keeps it.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Literal

from asyncgert.hooks import Execution
from asyncgert.scheduler.keys import NamedRequest
from asyncgert.scheduler.plan import Call, Item

State = Literal["paused", "ready", "for keys", "for thread", "running"]  # "ready" waits only for a worker


@dataclass(slots=True, eq=False)
class Attempt:
    item: Item
    call: Call  # the step's kernel, the fallback, or a later kernel of the same thread hop
    execution: Execution
    state: State = "ready"
    request: NamedRequest | None = None  # for its keys
    timer: asyncio.TimerHandle | None = None  # while it is paused
    turned_away_at: str | None = None  # the key that it handed back for want of a worker; see `parking.py`
    note: str | None = None  # for its error, if other attempts came before
    thread: int | None = None  # the one that is running the call, if it is not the loop's
