"""Whose work it is. A run owns what is enqueued and made under its context, and the host owns the rest.

Many runs share a device, and each must wait for its own work, hear of its own faults and give back its own
buffers. No call names its run. Instead the runtime puts an `Owner` in a context variable, which reaches the
run's kernels and their tasks, and every call looks there. Owners nest:

    the host  <-  run 1  <-  an attempt at one of its nodes
                        <-  run 2, which a kernel of run 1 awaits

A task may outlive its run. What it does then goes to the nearest owner that has not ended.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from asyncgert.device.core.engine import StreamMap
from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.errors import DeadlockError, DeviceError, Error
from asyncgert.hooks import RunInfo
from asyncgert.source import Location
from asyncgert.waiting.holding import Hold

owner_context: ContextVar[Owner | None] = ContextVar("asyncgert.device_owner", default=None)
current_owner = owner_context.get


@dataclass(eq=False)
class Fault:
    """A failure of queued work, as it is charged to an owner."""

    message: str
    cause: BaseException | None
    owner: Owner
    finding: Any = None
    was_raised: bool = False  # by a synchronise. A collective's is charged on every rank.

    def error(self) -> Error:
        """A new exception each time, as every run that raises one adds its own notes."""
        if isinstance(self.cause, DeadlockError):
            deadlock = DeadlockError(str(self.cause), self.cause.cycle)
            deadlock.finding = self.cause.finding
            return deadlock
        error = DeviceError(self.message)
        error.__cause__, error.finding = self.cause, self.finding
        return error


class Owner:
    """`host` says which peers it is on: it is the outermost owner of any of them, or None for the first's."""

    __slots__ = (
        *("ended", "hold", "host", "last", "latest_fault", "loans", "parent", "resources", "run"),
        *("number", "owners_made", "unreported"),
    )

    def __init__(self, host: Owner | None, run: RunInfo | None = None, parent: Owner | None = None) -> None:
        self.host: Owner = self if host is None else host.host
        self.owners_made = 0  # counted by `host` alone
        self.number = self.host.owners_made = self.host.owners_made + 1
        self.run = run
        self.parent = parent  # the owner that waits for this one
        self.ended = False
        self.last: StreamMap[Operation] = StreamMap()  # its latest operation on each stream
        self.resources: dict[Resource, None] = {}
        self.loans: dict[Any, None] = {}  # its leases, as `lease.Loan`s
        self.hold: Hold | None = None  # has the keys and leases that its run is waiting for
        self.unreported: Fault | None = None
        self.latest_fault: Fault | None = None

    def owner_of(self, op: Operation, host: Owner) -> Owner:
        """Asked of every call under this one's context, on the device of `host`. It may change `op.site`."""
        return self.nearest_live(host)

    def nearest_live(self, host: Owner) -> Owner:
        """This one, or else the innermost around it, that has not ended and is on the peers of `host`."""
        first = host.host
        if self.host is first and not self.ended:
            return self
        return next((owner for owner in self.lineage() if owner.host is first and not owner.ended), host)

    def lineage(self) -> Iterator[Owner]:
        owner: Owner | None = self
        while owner is not None:
            yield owner
            owner = owner.parent

    def includes(self, other: Owner) -> bool:
        """Whether the work of `other` is dropped with this one's."""
        return other is self

    @property
    def is_stopping(self) -> bool:
        """Whether it has failed or been cancelled, so that nobody needs the results of its work."""
        return False

    def streams_at_risk(self) -> Iterable[StreamState]:
        """Where it has queued work, if an error may have made it skip the waits that make a free safe."""
        return ()

    def holds(self) -> tuple[Hold, ...]:
        """Those of the runs that cannot end while code under this owner waits."""
        return tuple({owner.hold: None for owner in self.lineage() if owner.hold and not owner.ended})

    def adopt(self, resource: Resource) -> None:
        resource.owner.resources.pop(resource, None)
        resource.owner = self
        if self.run is not None:  # the host never gives anything back, so it needs no list
            self.resources[resource] = None

    def charge(self, fault: Fault) -> None:
        self.latest_fault = fault
        self.unreported = self.unreported or fault

    def take_fault(self) -> Fault | None:
        """The fault that its next synchronise raises."""
        fault, self.unreported = self.unreported, None
        return fault

    def __str__(self) -> str:
        return "the host" if self.run is None else f"run {self.run.number} of {self.run.graph!r}"


class Resource:
    """A stream, event, notify or allocation, as something that its owner has to give back.

    It does not keep the user's `handle` alive, so a run's end can tell which ones nobody refers to any more.
    """

    __slots__ = ("_give_back", "_handle", "_maker", "_site", "ended", "name", "owner", "state")

    def __init__(
        self, handle: Any, call: Operation, give_back: Callable[[Resource], object] | None, state: Any = None
    ) -> None:
        self.name: str = handle.name
        self.owner: Owner = call.owner
        self.state = state  # the device's side of it, for `give_back`
        self.ended: str | None = None  # why
        self._maker, self._site = self.owner, call.site
        self._handle: weakref.ref[object] | None = weakref.ref(handle)
        self._give_back = give_back
        if give_back is not None:
            self.owner.adopt(self)

    @property
    def is_abandoned(self) -> bool:
        """Nobody can use it again, nor give it back."""
        return self._handle is None or self._handle() is None

    def end(self, why: str) -> None:
        if self.ended is None:
            self.ended = why
            self.owner.resources.pop(self, None)
            if self._give_back is not None:
                self._give_back(self)
            # Queued work may keep the handle, and so this, for a long time.
            self._handle = self._give_back = self.state = None

    def __str__(self) -> str:
        by = "" if self._maker.run is None else f" by {self._maker}"
        return f"made at {Location(*self._site)}{by}"
