"""Streams and events on loan, so that many runs can share a device's limits."""

from __future__ import annotations

import asyncio
import heapq
from collections import deque
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Self

from asyncgert.device.events import Event
from asyncgert.device.operation import Operation
from asyncgert.device.owner import Owner
from asyncgert.device.stream import Stream
from asyncgert.errors import DeviceArgumentError, ExhaustedError, StateError

if TYPE_CHECKING:
    from asyncgert.device.device import Device


class Lease:
    """`streams` and `events`, the holder's alone until `release`, the end of a `with`, or of its run."""

    def __init__(
        self, lender: Lender, owner: Owner, streams: tuple[Stream, ...], events: tuple[Event, ...]
    ) -> None:
        self.streams = streams
        self.events = events
        self._lender = lender
        self._owner = owner

    def release(self) -> None:
        """Close the streams and events. Their queued work still runs."""
        if not self._owner.engine.closed:
            self._owner.engine.admit()
            self._lender.take_back(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Lease of {len(self.streams)} streams and {len(self.events)} events>"


@dataclass(frozen=True, eq=False)
class _Request:
    streams: int
    events: int
    call: Operation
    granted: asyncio.Future[Lease]


class Lender:
    """Grants each request whole, in order of arrival. A request that no release could meet fails."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._streams, self._events = device._streams, device._engine.event_slots
        self._streams.on_release = self._events.on_release = self.serve
        self.by_owner: dict[Owner, dict[Lease, list[int]]] = {}  # each with its streams' numbers
        self._queue: deque[_Request] = deque()
        self._nested: list[
            _Request
        ] = []  # of runs that hold a lease already, which others may be waiting for
        self._spare_numbers: list[int] = []  # reused, so that a trace has no more tracks than were needed
        self._numbers = 0
        self._taking_back = False

    async def lend(self, streams: int, events: int, call: Operation) -> Lease:
        for count, what in (streams, "streams"), (events, "events"):
            if not isinstance(count, Integral) or count < 0:
                raise DeviceArgumentError(f"cannot lease {count!r} {what}; give an integer, 0 or more")
        request = _Request(streams, events, call, asyncio.get_running_loop().create_future())
        is_nested = any(owner.run and owner in self.by_owner for owner in call.owner.lineage())
        (self._nested if is_nested else self._queue).append(request)
        self.serve()
        try:
            return await request.granted
        except asyncio.CancelledError:
            if not request.granted.cancelled() and request.granted.exception() is None:
                self.take_back(request.granted.result())
            self.serve()
            raise

    def take_back(self, lease: Lease) -> None:
        leases = self.by_owner.get(lease._owner, {})
        if lease not in leases:
            return
        for number in leases.pop(lease):
            heapq.heappush(self._spare_numbers, number)
        if not leases:
            del self.by_owner[lease._owner]
        self._taking_back = True  # half returned, it would look like a shortage that nothing can end
        items: tuple[Stream | Event, ...] = (*lease.streams, *lease.events)
        for item in items:
            item._title.end("its lease is over")
        self._taking_back = False
        self.serve()

    def serve(self) -> None:
        if self._taking_back:
            return
        self._nested = [request for request in self._nested if not self._grant(request)]
        while self._nested and self._refuse(self._nested[-1]):
            self._nested.pop()
        while (
            self._queue and not self._nested and (self._grant(self._queue[0]) or self._refuse(self._queue[0]))
        ):
            self._queue.popleft()

    def close(self) -> None:
        for request in (*self._nested, *self._queue):
            if not request.granted.done():
                request.granted.set_exception(StateError("the device was closed while a lease was awaited"))

    def _grant(self, request: _Request) -> bool:
        if request.granted.done():
            return True
        if request.streams > self._streams.free or request.events > self._events.free:
            return False
        device, call = self._device, request.call
        numbers = [self._next_number() for _ in range(request.streams)]
        streams = tuple(device._add_stream(f"leased{number}", call) for number in numbers)
        events = tuple(
            Event(device._engine, f"leased event {index}", "default", self._events, call)
            for index in range(request.events)
        )
        lease = Lease(self, call.owner, streams, events)
        self.by_owner.setdefault(call.owner, {})[lease] = numbers
        request.granted.set_result(lease)
        return True

    def _refuse(self, request: _Request) -> bool:
        waiting = {owner for nested in self._nested for owner in nested.call.owner.lineage()}
        streams, events = request.streams - self._streams.free, request.events - self._events.free
        for owner, leases in self.by_owner.items():
            if not owner.ended and owner not in waiting:  # an Init that has ended keeps its leases
                streams -= sum(len(lease.streams) for lease in leases)
                events -= sum(len(lease.events) for lease in leases)
                if streams <= 0 and events <= 0:
                    return False
        problem = f"a lease of {request.streams} streams and {request.events} events can never be granted"
        error: ExhaustedError = (self._streams if streams > 0 else self._events).exhausted(problem)
        request.granted.set_exception(error)
        return True

    def _next_number(self) -> int:
        if self._spare_numbers:
            return heapq.heappop(self._spare_numbers)
        self._numbers += 1
        return self._numbers - 1
