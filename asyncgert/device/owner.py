"""Whose work it is. A run owns what is enqueued and made under its context; the host owns the rest."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from asyncgert.device.operation import Lane, LaneMap, Operation, unfinished
from asyncgert.device.signal import Signal
from asyncgert.device.waits import HostWait
from asyncgert.errors import DeadlockError

if TYPE_CHECKING:
    from asyncgert.device.engine import Engine
    from asyncgert.device.faults import Fault
    from asyncgert.device.lease import Loan
    from asyncgert.device.title import Title
    from asyncgert.hooks import RunInfo
    from asyncgert.waiting.holding import Hold

owner_context: ContextVar[Owner | None] = ContextVar("asyncgert.device_owner", default=None)
current_owner = owner_context.get


class Owner:
    __slots__ = (
        "ended",
        "engine",
        "hold",
        "last",
        "latest_fault",
        "loans",
        "parent",
        "run",
        "titles",
        "unreported",
    )

    def __init__(self, engine: Engine, run: RunInfo | None, parent: Owner | None = None) -> None:
        self.engine = engine
        self.run = run
        self.parent = parent  # the owner that waits for this one
        self.ended = False
        self.last: LaneMap[Operation] = LaneMap()
        self.titles: dict[Title, None] = {}
        self.loans: dict[Loan, None] = {}
        self.hold: Hold | None = None  # has the keys and leases that its run is waiting for
        self.unreported: Fault | None = None
        self.latest_fault: Fault | None = None

    def lanes_at_risk(self) -> Iterable[Lane]:
        """Where it has queued work, if an error may have made it skip the waits that make a free safe."""
        return ()

    def holds(self) -> tuple[Hold, ...]:
        """Those of the runs that cannot end while code under this owner waits."""
        return tuple({owner.hold: None for owner in self.lineage() if owner.hold and not owner.ended})

    def includes(self, other: Owner) -> bool:
        return other is self

    def lineage(self) -> Iterator[Owner]:
        owner: Owner | None = self
        while owner is not None:
            yield owner
            owner = owner.parent

    def claim(self, op: Operation) -> Owner:
        """The owner of a call that is made under this one's context."""
        return self.heir(op.stream.engine)

    def heir(self, engine: Engine) -> Owner:
        if self.engine is engine and not self.ended:
            return self
        return next(
            (owner for owner in self.lineage() if owner.engine is engine and not owner.ended), engine.host
        )

    def adopt(self, title: Title) -> None:
        title.owner.titles.pop(title, None)
        title.owner = self
        if self.run is not None:
            self.titles[title] = None

    def charge(self, fault: Fault) -> None:
        self.latest_fault = fault
        self.unreported = self.unreported or fault

    def take_fault(self) -> Fault | None:
        """The fault that its next synchronise raises."""
        fault, self.unreported = self.unreported, None
        return fault

    @property
    def has_work(self) -> bool:
        return bool(unfinished(self.last.values()))

    async def drain(self) -> DeadlockError | None:
        """Let its work end. What cannot end is dropped, and the reason is returned."""
        try:
            while self.has_work:
                await HostWait(
                    self.engine, self.last.values(), f"the work of {self}", hopeless=self._gives_up
                ).wait()
        except DeadlockError as error:
            self.last.clear()
            if callbacks := self.engine.drop(lambda op: self.includes(op.owner)):
                await asyncio.wait(callbacks)
            return error
        return None

    def _gives_up(self, lane: Lane) -> bool:
        blocker = lane.blocker
        is_own_signal = isinstance(blocker, Signal) and self.includes(blocker.owner) and not blocker.recording
        return is_own_signal or lane.queue[0].id in self.engine.driver.reported

    def __str__(self) -> str:
        return "the host" if self.run is None else f"run {self.run.number} of {self.run.graph!r}"
