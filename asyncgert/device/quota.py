"""Counted resources: streams, notifies and event slots."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

from asyncgert.device.operation import Action, Lane, Operation
from asyncgert.device.title import Named, Title
from asyncgert.errors import ExhaustedError
from asyncgert.waiting.waitfor import Party

_LISTED = 8


def list_holders(holders: Sequence[str]) -> str:
    more = f"\n  and {len(holders) - _LISTED} more" if len(holders) > _LISTED else ""
    return "".join(f"\n  {holder}" for holder in holders[:_LISTED]) + more


class Quota:
    """A limit, and what counts against it."""

    def __init__(self, plural: str, limit: int | None) -> None:
        self.plural = plural
        self.limit = math.inf if limit is None else limit
        self.holders: dict[Title, None] = {}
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

    def release(self, title: Title) -> None:
        del self.holders[title]
        self.on_release()

    def exhausted(self, problem: str) -> ExhaustedError:
        return ExhaustedError(
            f"{problem}: the device's limit is {self.limit} {self.plural}, held by:"
            f"{list_holders(self._held_by())}\nclose or reuse some, or raise `max_{self.plural}`"
        )

    def _held_by(self) -> list[str]:
        return [f"{title.name!r}, {title}" for title in self.holders]


class EventSlots(Quota, Party):
    """Flags and leased events hold a slot for life. Any other event holds one for each unfinished record.

    Records that find none get theirs in the order of enqueueing, which cannot by itself make a cycle.
    """

    def __init__(self, limit: int | None, lanes: Iterable[Lane]) -> None:
        super().__init__("events", limit)
        self._lanes = lanes
        self._in_flight = 0
        self._give_back = self._end_record  # bound once, and not for every record
        self._slotless: deque[Operation] = deque()

    @property
    def in_use(self) -> int:
        return self._in_flight + len(self.holders)

    @property
    def is_short(self) -> bool:
        """Whether a record is in line for a slot."""
        return bool(self._slotless)

    def release(self, title: Title) -> None:
        super().release(title)
        self._grant()

    def take_for(self, record: Operation, lane: Lane, event: Named) -> Action:
        """Give `record` a slot, or a place in the line for one. Returns its action."""
        if self._in_flight + len(self.holders) < self.limit:
            self._in_flight += 1
            lane.slots += 1
            return self._give_back
        if self.free < 1:
            raise self.exhausted(f"nothing can free a slot to record {event.name!r}")
        self._slotless.append(record)
        return _park

    def _end_record(self, record: Operation) -> bool:
        self._in_flight -= 1
        record.stream.slots -= 1
        if self._slotless:
            self._grant()
        return True

    def _grant(self) -> None:
        while self._slotless and self.in_use < self.limit:
            record = self._slotless.popleft()
            lane = record.stream
            if lane.blocker is self and lane.queue[0] is record:
                lane.engine.unpark(lane, lane.engine.now)
            record.action = self.take_for(record, lane, record.subject)

    def blockers(self) -> Sequence[Collection[Party]]:
        lanes = [lane for lane in self._lanes if lane.slots]
        return [lanes] if lanes else ()

    def _held_by(self) -> list[str]:
        lanes = [lane for lane in self._lanes if lane.slots]
        return [
            f"{lane.slots} unfinished records on stream {lane.name!r}" for lane in lanes
        ] + super()._held_by()

    def __str__(self) -> str:
        return f"a free event slot: the limit is {self.limit}, held by " + "; ".join(
            self._held_by()[:_LISTED]
        )


def _park(record: Operation) -> bool:
    engine = record.stream.engine
    engine.park(record.stream, engine.event_slots)
    return False
