"""Streams and events on loan, so that many runs can share a device's limits.

A run that took its streams one by one could get half of them, and wait for ever for another run that has the
other half. So a lease is granted whole, or waits with nothing. That is the job of the lock in `waiting/`,
here with a single key, the `Stock`, whose slots are the device's two quotas:

    4 streams:  the default one, 2 lent to run 1, 1 free   <- waiting: run 2 (wants 3), run 3 (wants 1)

Run 3 waits behind run 2, although one stream is free, or a large lease could starve. A `Lease` is the user's
handle, and a `Loan` is its request to the lock.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from asyncgert.arguments import checked_count
from asyncgert.device.core.operation import Operation
from asyncgert.device.events import Event
from asyncgert.device.owners.owner import Owner
from asyncgert.device.owners.quota import Quota
from asyncgert.device.state import DeviceState
from asyncgert.device.stream import Stream
from asyncgert.errors import DeviceArgumentError, StateError
from asyncgert.waiting.holding import Hold, blocked_holds, enter
from asyncgert.waiting.key import Key, Request
from asyncgert.waiting.lock import Lock
from asyncgert.waiting.waitfor import Party, deadlock_error, delayers, find_cycle, reachable

_REMEDY = (
    "Lease all that a run needs in one call, and before it takes keys. "
    "A run keeps a lease until it ends, unless it uses `with`."
)


class Lease:
    """`streams` and `events`, the holder's alone until `release`, the end of a `with`, or of its run."""

    def __init__(self, loan: Loan) -> None:
        self.streams = loan.streams
        """The new streams, as a tuple."""
        self.events = loan.events
        """The new events, each with a slot of its own."""
        self._loan = loan

    def release(self) -> None:
        """Close the streams and events. Their queued work still runs."""
        loan = self._loan
        if not loan.lender.device.closed:
            loan.lender.device.admit()
            loan.lender.release(loan)

    def __enter__(self) -> Self:
        loan = self._loan
        loan.lender.device.admit()
        loan.is_entered = True
        enter(loan, this_task_only=loan.owner.run is None)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Lease of {len(self.streams)} streams and {len(self.events)} events>"


class Loan(Request):
    """A lease in the wait-for graph: a request at first, and then what was granted.

    Inside `with` it waits for whatever that block does; otherwise, for its whole run.
    """

    def __init__(self, lender: Lender, needs: dict[Quota, int], call: Operation) -> None:
        super().__init__(asyncio.get_running_loop())
        self.lender = lender
        self.needs = needs
        self.call = call
        self.owner: Owner = call.owner
        self.is_delivered = False  # until then, nobody knows whether a `with` will follow
        self.is_entered = False
        self.streams: tuple[Stream, ...] = ()
        self.events: tuple[Event, ...] = ()
        self.numbers: list[int] = []  # in its streams' names

    def shortages(self) -> list[Quota]:
        return [quota for quota, count in self.needs.items() if count > quota.free]

    def pass_to(self, owner: Owner) -> None:
        self.owner.loans.pop(self, None)
        self.owner = owner
        owner.loans[self] = None

    def is_nested(self) -> bool:
        return any(hold.keeps_others_out for hold in blocked_holds()) or any(
            owner.run and owner.loans for owner in self.owner.lineage()
        )

    def holds_of_asker(self) -> tuple[Hold, ...]:
        return blocked_holds() + self.owner.holds()

    def blockers(self) -> Sequence[Collection[Party]]:
        if self.waiting or self.is_entered or not self.is_delivered or self.owner.hold is None:
            return super().blockers()
        return self.owner.hold.blockers()

    def can_jump(self) -> bool:
        return self.waiting and not self.shortages()

    @property
    def what(self) -> str:
        return "a lease of " + " and ".join(f"{count} {quota.plural}" for quota, count in self.needs.items())

    def __str__(self) -> str:
        return f"{self.owner} {'wants' if self.waiting else 'holds'} {self.what} ({self.call.where})"


class Stock(Key):
    """The lock's one key: all that the device has left to lend. A loan needs several slots, of two kinds.

    What comes back is kept for the first in line until it has enough, so a large lease never starves.
    """

    def has_room(self) -> bool:
        return False  # that depends on how much is asked for

    def has_slot_for(self, loan: Loan) -> bool:
        may_pass = not loan.waiting and loan.is_nested()
        return not loan.shortages() and (may_pass or not self.line.has_one_before(loan))

    def favoured(self) -> Any:
        return self.line.first

    def returning(self, quota: Quota) -> Iterator[Loan]:
        """The loans that will give back some of `quota`. An Init that has ended keeps its own."""
        return (loan for loan in self.holders if loan.needs[quota] and not loan.owner.ended)

    def blockers_of(self, loan: Loan) -> Sequence[Collection[Party]]:
        return [loans for quota in loan.shortages() if (loans := list(self.returning(quota)))]

    def delayers_of(self, loan: Loan) -> Sequence[Collection[Party]]:
        first = self.line.first
        return self.blockers_of(loan) if first is None or first is loan else [(first,)]


class Lender(Lock):
    """Grants each lease whole, in order of arrival. As at any key, those who hold something go first."""

    def __init__(self, device: DeviceState) -> None:
        super().__init__()
        self.device = device
        self._streams, self._events = device.stream_quota, device.event_slots
        self._streams.on_release = self._events.on_release = self.serve
        self._stock = Stock("leases", 0)
        self._spare_numbers: list[int] = []  # reused, so that a trace has no more tracks than were needed
        self._new_numbers = itertools.count()
        self._pauses = 0

    async def lend(self, streams: int, events: int, call: Operation) -> Lease:
        needs = {
            quota: checked_count(count, f"a lease's number of {quota.plural}", DeviceArgumentError, least=0)
            for quota, count in [(self._streams, streams), (self._events, events)]
        }
        loan = Loan(self, needs, call)
        loan.keys = [self._stock]
        self.request(loan)
        self.serve()
        try:
            await loan.decision()
        except asyncio.CancelledError:
            self.release(loan)
            raise
        loan.is_delivered = True
        if self._stock.waiters:
            loan.loop.call_soon(self.serve)  # by then it has been entered, if it is going to be
        return Lease(loan)

    def serve(self) -> None:
        """Look at the line again: something came back, or a holder has begun to wait."""
        if self._stock.waiters and not self._pauses:
            self._changed.append(self._stock)
            self._settle(None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Serve only after the block. What is half returned looks like a shortage that nothing can end."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.serve()

    def close(self) -> None:
        with self.paused():
            for loan in sorted(self._stock.waiters, key=lambda loan: loan.order):
                self.refuse(loan, StateError("the device was closed while a lease was awaited"))

    def _settle(self, released_by: Request | None) -> None:
        if not self._pauses:
            super()._settle(released_by)
        else:
            self._changed.clear()

    def _take_slots(self, loan: Loan) -> None:
        super()._take_slots(loan)
        device, call = self.device, loan.call
        call.owner = call.owner.nearest_live(device.host)
        loan.pass_to(call.owner)
        loan.numbers = [self._next_number() for _ in range(loan.needs[self._streams])]
        loan.streams = tuple(Stream(device, f"leased{number}", call) for number in loan.numbers)
        loan.events = tuple(
            Event(device, f"leased event {index}", "default", self._events, call)
            for index in range(loan.needs[self._events])
        )

    def _drop(self, loan: Loan) -> None:
        was_granted = loan.active
        super()._drop(loan)
        if was_granted:
            del loan.owner.loans[loan]
            for number in loan.numbers:
                heapq.heappush(self._spare_numbers, number)
            items: tuple[Stream | Event, ...] = (*loan.streams, *loan.events)
            with self.paused():
                for item in items:
                    item.resource.end("its lease is over")

    def _may_be_in_cycle(self, first: Loan) -> bool:
        # A short cut past the full search: nearly always, the oldest loan needs no other in order to end.
        return any(all(map(_needs_a_lease, self._stock.returning(quota))) for quota in first.shortages())

    def _examine(self, loan: Loan, released_by: Request | None) -> None:
        """Refuse the first in line if it asks for too much, or else break the cycle that it waits behind."""
        if loan is not self._stock.line.first:
            return
        for quota in loan.shortages():
            returned = itertools.accumulate(other.needs[quota] for other in self._stock.returning(quota))
            if not any(quota.free + count >= loan.needs[quota] for count in returned):
                self.refuse(loan, quota.exhausted(f"{loan.what} can never be granted"))
                return
        super()._examine(loan, released_by)
        cycle = find_cycle(loan) if loan.waiting and self._may_be_in_cycle(loan) else []
        if waiters := [party for party in cycle if isinstance(party, Loan) and party.waiting]:
            error = deadlock_error(cycle, _REMEDY)
            self.device.engine.observers.tell("deadlock_was_found", error, cycle)
            victim = max(waiters, key=lambda waiter: waiter.call.id)
            victim.lock.refuse(victim, error)

    def _next_number(self) -> int:
        return heapq.heappop(self._spare_numbers) if self._spare_numbers else next(self._new_numbers)


def _needs_a_lease(loan: Loan) -> bool:
    return any(isinstance(party, Loan) and party.waiting for party in reachable([loan], delayers))
