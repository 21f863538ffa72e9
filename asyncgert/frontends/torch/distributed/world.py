"""This rank among the others: it launches the rank's collectives, and tells the judge of them.

On the rank's own device a collective is a launch that waits for no other rank, which is enough to find its
races. Whether it can end is the judge's to say (`ranks/judge.py`). So before the host waits for some work, it
asks the checker which collectives that work follows, and waits at the judge for those.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from asyncgert.device import Stream
from asyncgert.device.lowlevel import Call, Operation
from asyncgert.frontends.torch.distributed.exchanges import Exchange, Reduction
from asyncgert.frontends.torch.distributed.values import Deliveries, Delivery, packed
from asyncgert.frontends.torch.private import no_function_mode
from asyncgert.frontends.torch.ranks.judge import LoneLink
from asyncgert.frontends.torch.ranks.messages import (
    Called,
    CommunicatorId,
    Link,
    MeetingId,
    PartId,
    Posted,
    Waiting,
)
from asyncgert.frontends.torch.shadows import Address, Shadow
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.hooks import CollectivePart
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import split_device

_MOST_AHEAD = 1024  # a rank's unfinished operations on one communicator stay under twice this


@dataclass(eq=False)
class _Communicator:
    id: CommunicatorId
    last: Operation | None = None
    parts: int = 0  # so far
    unsettled: deque[CheckedOp] = field(default_factory=deque)  # the latest of those
    meetings: Counter[tuple[str, int | None]] = field(default_factory=Counter)  # so far, of each series


@dataclass(frozen=True)
class _Part:
    """What one launch stands for."""

    communicator: _Communicator
    calls: Sequence[Call]
    meetings: Sequence[MeetingId] = ()  # once it is enqueued, and not only captured


class World:
    def __init__(self, simulation: Simulation, link: Link | None) -> None:
        self.rank = 0
        self.groups: Counter[tuple[int, ...]] = Counter()  # how many it has made, by their members
        self.waiting: Waiting | None = None
        self.lone = LoneLink() if link is None else None
        self.link: Link = link or self.lone  # type: ignore[assignment]
        self._simulation = simulation
        self._communicators: dict[CommunicatorId, _Communicator] = {}
        self._untold: deque[tuple[Operation, _Part]] = deque()  # enqueued, with values yet to be sent
        self._deliveries = Deliveries(simulation, self._wait_for_values)

    def launch(self, id: CommunicatorId, stream: Stream, exchanges: Sequence[Exchange]) -> None:
        """One operation, which is one collective or any number of transfers. Call it in `with simulation`."""
        simulation, calls = self._simulation, [exchange.call for exchange in exchanges]
        simulation.other_ranks = self
        sends, receives = [each.sends for each in exchanges], [each.receives for each in exchanges]
        read, written = _distinct(sends), _distinct(receives)
        reads, writes = (
            [shadow.region(tensor) for tensor in tensors if (shadow := simulation.shadows.of(tensor))]
            for tensors in (read, written)
        )
        profile = simulation.device.profile
        duration = (
            profile.launch_overhead + sum(each.nbytes for each in written or read) / profile.link_bandwidth
        )
        part = _Part(self._communicators.setdefault(id, _Communicator(id)), calls)
        name = calls[0].kind if len(calls) == 1 else "batch_isend_irecv"
        simulation.controls.declare_launch(
            simulation.enqueue_on(stream), name, reads, writes, duration, part, self._prepare
        )
        simulation.has_launched = True
        exchange = partial(self._exchange, [each.reduction for each in exchanges])
        if recording := simulation.recordings.get(simulation.controls.capture_of(stream)):
            recording.add(exchange, (sends, receives), {})
        else:
            exchange(sends, receives)
            simulation.catch_up_if_behind()

    def await_values(self, where: Address | Shadow) -> None:
        with self._simulation:
            self._deliveries.await_values(where)

    def await_work(self, op: CheckedOp, what: str) -> None:
        if parts := self._followed_by(op):
            self._wait(Waiting("work", what, self._simulation.site, parts))

    def has_ended(self, op: CheckedOp) -> bool:
        """Other ranks get as far as they can first, so that the answer does not depend on their speed."""
        parts = self._followed_by(op)
        return not parts or self._wait(Waiting("query", "a query to come true", self._simulation.site, parts))

    def finish(self) -> None:
        """A collective that is left over at the program's end must be able to end too."""
        parts = [PartId(id, each.parts) for id, each in self._communicators.items() if each.unsettled]
        if parts:
            with self._simulation:
                self._wait(Waiting("work", "its collectives, at the end of the program", ("", 0), parts))

    def _prepare(self, op: Operation) -> None:
        """On a rank, one communicator's operations run in the order of the calls, whatever their streams."""
        part: _Part = op.subject
        communicator = part.communicator
        previous, communicator.last = communicator.last, op
        op.after = () if previous is None or previous.stream is op.stream else (previous,)
        id, meetings = communicator.id, [self._meeting(communicator, call) for call in part.calls]
        op.subject = CollectivePart(id.name, id.members.index(self.rank), tuple(map(str, meetings)))
        self._untold.append((op, _Part(communicator, part.calls, meetings)))

    def _meeting(self, communicator: _Communicator, call: Call) -> MeetingId:
        series = (call.kind, call.peer) if call.is_transfer else ("collective", None)
        communicator.meetings[series] += 1
        pair = None
        if series[1] is not None:
            peer = communicator.id.members[series[1]]
            pair = (self.rank, peer) if call.kind == "send" else (peer, self.rank)
        return MeetingId(communicator.id, pair, communicator.meetings[series])

    def _exchange(
        self,
        reductions: Sequence[Reduction | None],
        sends: Sequence[Mapping[int, Tensor]],
        receives: Sequence[Mapping[int, Tensor]],
    ) -> None:
        """Tell of the oldest operation that is enqueued and untold, and send its values."""
        simulation, (op, part) = self._simulation, self._untold.popleft()
        communicator, checked = part.communicator, simulation.controls.checked_op(op)
        follows = [each for each in self._followed_by(checked) if each.communicator != communicator.id]
        communicator.parts += 1
        communicator.unsettled.append(checked)
        part_id, stream = PartId(communicator.id, communicator.parts), split_device(op.stream.name)[0]
        self.link.send(
            Called(part_id, op.id, part.calls, part.meetings, op.site, op.replayed, stream, follows)
        )
        for tensor in _distinct([*sends, *receives]):
            simulation.await_values(tensor)

        members, deliveries = communicator.id.members, []
        own: dict[MeetingId, dict[int, Any]] = {}
        for meeting, call, sent, received, reduction in zip(
            part.meetings, part.calls, sends, receives, reductions, strict=True
        ):
            values = {members[rank]: each for rank, each in packed(simulation, sent, reduction).items()}
            if self.rank in values:
                own.setdefault(meeting, {})[self.rank] = values.pop(self.rank)
            if received:
                with no_function_mode():
                    addresses = {id(each): simulation.shadows.address_of(each) for each in received.values()}
                targets = {members[rank]: addresses[id(each)] or each for rank, each in received.items()}
                deliveries.append(
                    Delivery(meeting, call.kind, targets, reduction, own.setdefault(meeting, {}))
                )
            if len(set(meeting.ranks)) > 1:
                self.link.send(Posted(meeting, values))
        for delivery in deliveries:
            self._deliveries.expect(delivery)
            if delivery.targets.keys() <= delivery.own.keys():
                self._deliveries.arrive(delivery.meeting, {})
        for delivery in deliveries:
            if not delivery.addresses:
                self._deliveries.complete(delivery)
        if communicator.parts % _MOST_AHEAD == 0:
            self._let_others_catch_up(communicator)

    def _let_others_catch_up(self, communicator: _Communicator) -> None:
        """Values would pile up if a rank never waited. A real one's queue of launches fills too."""
        number = communicator.parts - _MOST_AHEAD
        parts = [PartId(communicator.id, number)]
        if self._wait(Waiting("query", "room for more collectives", self._simulation.site, parts)):
            while len(communicator.unsettled) > _MOST_AHEAD:
                communicator.unsettled.popleft()

    def _followed_by(self, op: CheckedOp) -> list[PartId]:
        """Of each communicator, the latest operation that `op` follows and the host has not waited for."""
        parts = []
        for id, communicator in self._communicators.items():
            unsettled = communicator.unsettled
            while unsettled and unsettled[0].is_settled:
                unsettled.popleft()
            if followed := bisect_left(unsettled, True, key=lambda part: not op.follows(part)):
                parts.append(PartId(id, communicator.parts - len(unsettled) + followed))
        return parts

    def _wait_for_values(self, delivery: Delivery) -> None:
        if len(set(delivery.meeting.ranks)) > 1:  # otherwise it is a receive from itself that nothing sends
            what = f"the values of its {delivery.kind} on {delivery.meeting.communicator.name!r}"
            self._wait(Waiting("values", what, self._simulation.site, meeting=delivery.meeting))

    def _wait(self, waiting: Waiting) -> bool:
        others = self._simulation.working_threads - {threading.current_thread()}
        self.waiting = waiting._replace(has_other_threads=any(thread.is_alive() for thread in others))
        self.link.send(self.waiting)
        reply, self.waiting = self.link.recv(), None
        for meeting, values in reply.values.items():
            self._deliveries.arrive(meeting, values)
        if reply.error is not None:
            raise reply.error
        return reply.is_met


def _distinct(tensors: Sequence[Mapping[int, Tensor]]) -> list[Tensor]:
    return list({id(tensor): tensor for each in tensors for tensor in each.values()}.values())
