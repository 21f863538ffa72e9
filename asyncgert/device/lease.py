"""Streams and events on loan, so that many runs can share a device's limits."""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, Self

from asyncgert.device.events import Event
from asyncgert.device.operation import Operation
from asyncgert.device.owner import Owner
from asyncgert.device.quota import Quota
from asyncgert.device.stream import Stream
from asyncgert.device.waits import list_deadlock, reachable
from asyncgert.errors import DeviceArgumentError, StateError
from asyncgert.ordering.holding import Holder, blocked_holders, blocking, hold
from asyncgert.ordering.waitfor import Party, deadlock_error, delayers, find_cycle, find_stuck

if TYPE_CHECKING:
    from asyncgert.device.device import Device

_REMEDY = (
    "Lease all that a run needs in one call, and before it takes keys. "
    "A run keeps a lease until it ends, unless it uses `with`."
)


class Lease:
    """`streams` and `events`, the holder's alone until `release`, the end of a `with`, or of its run."""

    def __init__(self, loan: Loan) -> None:
        self.streams = loan.streams
        self.events = loan.events
        self._loan = loan

    def release(self) -> None:
        """Close the streams and events. Their queued work still runs."""
        loan = self._loan
        if not loan.owner.engine.closed:
            loan.owner.engine.admit()
            loan.lender.take_back(loan)

    def __enter__(self) -> Self:
        loan = self._loan
        loan.owner.engine.admit()
        loan.active = loan in loan.lender.loans
        hold(loan, this_task_only=loan.owner.run is None)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Lease of {len(self.streams)} streams and {len(self.events)} events>"


class Loan(Holder):
    """A lease in the wait-for graph: a request at first, and then what was granted.

    Inside `with` it is `active`, and waits for whatever that block does; otherwise, for its whole run.
    """

    def __init__(self, lender: Lender, needs: dict[Quota, int], call: Operation) -> None:
        super().__init__(asyncio.get_running_loop())
        self.lender = lender
        self.needs = needs
        self.call = call
        self.owner = call.owner
        self.granted: asyncio.Future[None] = self.loop.create_future()
        self.is_delivered = False  # until then, nobody knows whether a `with` will follow
        self.streams: tuple[Stream, ...] = ()
        self.events: tuple[Event, ...] = ()
        self.numbers: list[int] = []  # in its streams' names

    @property
    def is_waiting(self) -> bool:
        return not self.granted.done()

    def shortages(self) -> list[Quota]:
        return [quota for quota, count in self.needs.items() if count > quota.free]

    def pass_to(self, owner: Owner) -> None:
        self.owner.loans.pop(self, None)
        self.owner = owner
        owner.loans[self] = None

    def blockers(self) -> Iterable[Collection[Party]]:
        if self.is_waiting:
            return [loans for quota in self.shortages() if (loans := list(self.lender.returning(quota)))]
        if self.active or not self.is_delivered or self.owner.holder is None:
            return super().blockers()
        return self.owner.holder.blockers()

    def delayers(self) -> Iterable[Collection[Party]]:
        first = self.lender.first_in_line() if self.is_waiting else None
        return self.blockers() if first is None or first is self else [(first,)]

    def jump(self) -> bool:
        if not self.is_waiting or self.shortages():
            return False
        self.lender.grant(self)
        return True

    @property
    def what(self) -> str:
        return "a lease of " + " and ".join(f"{count} {quota.plural}" for quota, count in self.needs.items())

    def __str__(self) -> str:
        return f"{self.owner} {'wants' if self.is_waiting else 'holds'} {self.what} ({self.call.where})"


class Lender:
    """Grants each request whole, in order of arrival. As at a key, those who hold something go first."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._streams, self._events = device._streams, device._engine.event_slots
        self._streams.on_release = self._events.on_release = self.serve
        self.loans: dict[Loan, None] = {}
        self._nested: deque[Loan] = deque()
        self._queue: deque[Loan] = deque()
        self._spare_numbers: list[int] = []  # reused, so that a trace has no more tracks than were needed
        self._new_numbers = itertools.count()
        self._pauses = 0

    async def lend(self, streams: int, events: int, call: Operation) -> Lease:
        needs = {self._streams: streams, self._events: events}
        for quota, count in needs.items():
            if not isinstance(count, Integral) or count < 0:
                raise DeviceArgumentError(
                    f"cannot lease {count!r} {quota.plural}; give an integer, 0 or more"
                )
        loan = Loan(self, needs, call)
        is_nested = blocked_holders() or any(owner.run and owner.loans for owner in call.owner.lineage())
        holders = call.owner.holders()
        for holder in holders:
            holder.waits[loan] = None
        try:
            with blocking(loan):
                if not (is_nested and loan.jump()):
                    (self._nested if is_nested else self._queue).append(loan)
                    self.serve()
                await loan.granted
        except asyncio.CancelledError:
            if loan.granted.cancelled() or loan.granted.exception() is None:
                self.take_back(loan)
            raise
        finally:
            for holder in holders:
                del holder.waits[loan]
        loan.is_delivered = True
        if self._nested or self._queue:
            loan.loop.call_soon(self.serve)  # by then it has been entered, if it is going to be
        return Lease(loan)

    def take_back(self, loan: Loan) -> None:
        with self.paused():
            if loan in self.loans:
                del self.loans[loan], loan.owner.loans[loan]
                loan.active = False
                for number in loan.numbers:
                    heapq.heappush(self._spare_numbers, number)
                items: tuple[Stream | Event, ...] = (*loan.streams, *loan.events)
                for item in items:
                    item._title.end("its lease is over")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Serve only after the block. What is half returned looks like a shortage that nothing can end."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.serve()

    def returning(self, quota: Quota) -> Iterator[Loan]:
        """The loans that will give back some of `quota`. An Init that has ended keeps its own."""
        return (loan for loan in self.loans if loan.needs[quota] and not loan.owner.ended)

    def serve(self) -> None:
        """Grant what can be granted, and refuse what never can."""
        while not self._pauses and (first := self.first_in_line()):
            if not (first.jump() or self._refuse_impossible(first) or self._break_cycle(first)):
                return

    def first_in_line(self) -> Loan | None:
        for line in self._nested, self._queue:
            while line and not line[0].is_waiting:
                line.popleft()
            if line:
                return line[0]
        return None

    def close(self) -> None:
        for loan in (*self._nested, *self._queue):
            if loan.is_waiting:
                loan.granted.set_exception(StateError("the device was closed while a lease was awaited"))

    def grant(self, loan: Loan) -> None:
        device, call = self._device, loan.call
        call.owner = call.owner.heir(device._engine)
        loan.pass_to(call.owner)
        loan.numbers = [self._next_number() for _ in range(loan.needs[self._streams])]
        loan.streams = tuple(device._add_stream(f"leased{number}", call) for number in loan.numbers)
        loan.events = tuple(
            Event(device._engine, f"leased event {index}", "default", self._events, call)
            for index in range(loan.needs[self._events])
        )
        self.loans[loan] = None
        loan.granted.set_result(None)

    def _refuse_impossible(self, first: Loan) -> bool:
        for quota in first.shortages():
            returned = itertools.accumulate(loan.needs[quota] for loan in self.returning(quota))
            if not any(quota.free + count >= first.needs[quota] for count in returned):
                first.granted.set_exception(quota.exhausted(f"{first.what} can never be granted"))
                return True
        return False

    def _break_cycle(self, first: Loan) -> bool:
        # A short cut past the full search: nearly always, the oldest loan needs no other in order to end.
        if not any(all(map(_needs_a_lease, self.returning(quota))) for quota in first.shortages()):
            return False
        # A cycle that only the order of a line makes is no deadlock: let someone in it jump.
        if any(party.jump() for party in find_stuck(first, delayers)):
            return True
        cycle = find_cycle(first)
        requests = [party for party in cycle if isinstance(party, Loan) and party.is_waiting]
        if requests:
            error = deadlock_error(cycle, _REMEDY)
            list_deadlock(self._device._engine, error, cycle)
            max(requests, key=lambda loan: loan.call.id).granted.set_exception(error)
        return bool(requests)

    def _next_number(self) -> int:
        return heapq.heappop(self._spare_numbers) if self._spare_numbers else next(self._new_numbers)


def _needs_a_lease(loan: Loan) -> bool:
    return any(isinstance(party, Loan) and party.is_waiting for party in reachable([loan], delayers))
