"""Counted resources: streams, notifies and event slots."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

from asyncgert.device.core.engine import Engine
from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.device.owners.owner import Resource
from asyncgert.errors import ExhaustedError
from asyncgert.waiting.waitfor import Party

_LISTED = 8


def list_holders(holders: Sequence[str]) -> str:
    more = f"\n  and {len(holders) - _LISTED} more" if len(holders) > _LISTED else ""
    return "".join(f"\n  {holder}" for holder in holders[:_LISTED]) + more


class Quota(Party):
    """A limit, and what counts against it."""

    def __init__(self, plural: str, limit: int | None) -> None:
        self.plural = plural
        self.limit = math.inf if limit is None else limit
        self.holders: dict[Resource, None] = {}
        self.on_release: Callable[[], object] = lambda: None

    @property
    def free(self) -> float:
        """What is not held for life."""
        return self.limit - len(self.holders)

    @property
    def in_use(self) -> int:
        return len(self.holders)

    def require(self, name: str) -> None:
        if self.in_use >= self.limit:
            raise self.exhausted(f"there is no room for {name!r}")

    def release(self, resource: Resource) -> None:
        del self.holders[resource]
        self.on_release()

    def exhausted(self, problem: str) -> ExhaustedError:
        return ExhaustedError(
            f"{problem}: the device's limit is {self.limit} {self.plural}, held by:"
            f"{list_holders(self._held_by())}\nclose or reuse some, or raise `max_{self.plural}`"
        )

    def _held_by(self) -> list[str]:
        return [f"{resource.name!r}, {resource}" for resource in self.holders]


class EventSlots(Quota):
    """Flags and leased events hold a slot for life. Any other event holds one for each unfinished record.

    Records that find none get theirs in the order of enqueueing, which cannot by itself make a cycle.
    """

    def __init__(self, limit: int | None, engine: Engine, streams: Iterable[StreamState]) -> None:
        super().__init__("events", limit)
        self._engine = engine
        self._streams = streams
        self._in_flight = 0
        self._give_back = self._end_record  # bound once, and not for every record
        self._slotless: deque[Operation] = deque()

    @property
    def in_use(self) -> int:
        return self._in_flight + len(self.holders)

    def release(self, resource: Resource) -> None:
        super().release(resource)
        self._grant()

    def take_for(self, record: Operation) -> None:
        """Give `record` a slot, or a place in the line for one."""
        if self._in_flight + len(self.holders) < self.limit:
            self._in_flight += 1
            record.stream.event_slots += 1
            record.action = self._give_back
        elif self.free < 1:
            raise self.exhausted(f"nothing can free a slot to record {record.subject.name!r}")
        else:
            self._slotless.append(record)
            self._engine.slotless += 1
            record.action = self._park

    def _park(self, record: Operation) -> bool:
        self._engine.park(record.stream, self)
        return False

    def _end_record(self, record: Operation) -> bool:
        self._in_flight -= 1
        record.stream.event_slots -= 1
        if self._slotless:
            self._grant()
        return True

    def _grant(self) -> None:
        """Give free slots to the records in line. One that has parked its stream starts again now."""
        while self._slotless and self.in_use < self.limit:
            record = self._slotless.popleft()
            self._engine.slotless -= 1
            stream = record.stream
            if stream.blocker is self and stream.queue[0] is record:
                self._engine.unpark(stream, self._engine.now)
            self.take_for(record)

    def blockers(self) -> Sequence[Collection[Party]]:
        streams = [stream for stream in self._streams if stream.event_slots]
        return [streams] if streams else ()

    def _held_by(self) -> list[str]:
        streams = [stream for stream in self._streams if stream.event_slots]
        return [
            f"{stream.event_slots} unfinished records on stream {stream.name!r}" for stream in streams
        ] + super()._held_by()

    def __str__(self) -> str:
        return f"a free event slot: the limit is {self.limit}, held by " + "; ".join(
            self._held_by()[:_LISTED]
        )
