"""How the ranks' calls find each other, and run together.

No call names its partners. The nth collective of one rank goes with the nth of each other, and the nth send
from one rank to another goes with the nth receive. Those calls make a *meeting*, in which each has a *seat*.
A rank's operation is its *part*: it has one seat, or several if it is a batch of sends and receives.

    rank 0:  launch (5 us), all_reduce      arrives at 5, copies its input, and parks
    rank 1:  launch (9 us), all_reduce      arrives at 9, and is the last

At 9 the meeting is *met*, and both parts go on. Each writes its own result when it ends. Hardware may let a
rank through sooner, as when a small send fits in a buffer. Here everyone waits for everyone, so a program
that could hang on some hardware hangs in every run.

A meeting *fails* if its calls disagree, if one is dropped, or if a fault has halted one of its devices. Then
nobody waits for it, and all get a fault.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from asyncgert.device.collectives.calls import Call, disagreement, uneven_pair
from asyncgert.device.core.driver import FUNCTION_COST
from asyncgert.device.core.operation import Joint, Operation
from asyncgert.device.faults import tainted_by
from asyncgert.device.memory.buffer import Array, Buffer, load, store
from asyncgert.device.owners.owner import Fault, Owner
from asyncgert.device.state import DeviceState
from asyncgert.hooks import CollectivePart, Replayed, RunInfo
from asyncgert.ordering.findings import Finding, quote, replay_sites
from asyncgert.waiting.waitfor import Party

_MOST_LISTED = 16  # ranks, in one message
_MOST_LATECOMERS = 256


class Group:
    """The devices' side of a `Communicator`."""

    def __init__(self, devices: Sequence[DeviceState], name: str, owner: Owner) -> None:
        self.ranks = {device: rank for rank, device in enumerate(devices)}
        self.devices = tuple(devices)
        self.name = name
        self.owner = owner  # of the call that made it
        self.engine = devices[0].engine
        self.id = next(self.engine.stream_ids)  # the checker gives it a stream
        self.engine.has_groups = True
        self.numbers: Sequence[int] = range(len(devices))  # what messages call each rank
        self.last: list[Operation | None] = [None] * len(devices)  # each rank's latest part
        self._series: dict[tuple[int, int] | None, _Series] = {}

    def take_seat(self, seat: Seat) -> Meeting:
        call, rank = seat.call, seat.rank
        pair, place = None, rank
        if call.is_transfer:
            assert call.peer is not None
            pair, place = ((rank, call.peer), 0) if call.kind == "send" else ((call.peer, rank), 1)
        if pair not in self._series:
            self._series[pair] = _Series(self, pair)
        return self._series[pair].join(seat, place)


class _Series:
    """The meetings of a group's collectives, or of the transfers from one of its ranks to another."""

    def __init__(self, group: Group, pair: tuple[int, int] | None) -> None:
        self._group, self._is_transfer = group, pair is not None
        self._ranks = pair or range(len(group.ranks))
        self._counts = [0] * len(self._ranks)  # of each place's calls so far
        self._open: dict[int, Meeting] = {}  # those that lack a call, by number
        self._first_open = 1
        # The runs that came to a meeting after it had failed, until the ranks are in step again.
        self._latecomers: deque[tuple[Meeting, RunInfo | None]] = deque(maxlen=_MOST_LATECOMERS)

    def join(self, seat: Seat, place: int) -> Meeting:
        seat.place = place
        meeting = self._failed_for(seat) or self._next_for(seat)
        meeting.seats[place] = seat
        return meeting

    def _failed_for(self, seat: Seat) -> Meeting | None:
        """A latecomer that goes on to call for a dropped rank drives both, and must fail for both.

        Otherwise that call would be left over in its turn, and fail the next run, and so on for ever.
        """
        for meeting, run in self._latecomers:
            other = meeting.seats[seat.place]
            was_dropped = meeting.number < self._first_open if other is None else other.op.run is not run
            if seat.op.run is run and was_dropped:
                return meeting
        return None

    def _next_for(self, seat: Seat) -> Meeting:
        place = seat.place
        # A run that is cancelled between two ranks' calls must not leave the ranks out of step for good. So
        # once the program has moved on, the calls that were never made count as dropped too.
        while (stale := self._open.get(self._first_open)) and stale.is_left_behind_by(seat):
            self._counts = [max(count, stale.number) for count in self._counts]
            self._close_first()
        number = self._counts[place] = self._counts[place] + 1
        if number not in self._open:
            self._open[number] = Meeting(self._group, self._ranks, number, self._is_transfer)
            self._open[number].fail_if_halted()
        meeting = self._open[number]
        meeting.uncalled -= 1
        if not meeting.uncalled:
            self._close_first()
        if meeting.fault is None:
            if not meeting.uncalled:  # the ranks are in step again
                self._latecomers.clear()
        elif any(other.op.run is not seat.op.run for other in meeting.taken):
            self._latecomers.append((meeting, seat.op.run))
        return meeting

    def _close_first(self) -> None:
        del self._open[self._first_open]
        self._first_open += 1


@dataclass(slots=True, eq=False, weakref_slot=True)
class Seat:
    call: Call
    op: Operation
    rank: int
    place: int = 0  # in its meeting: the rank, or 0 for a send and 1 for a receive
    has_arrived: bool = False
    data: Array | None = None  # its source, as it was on arrival


@dataclass(slots=True, eq=False, weakref_slot=True)
class Meeting:
    group: Group
    ranks: Sequence[int]  # at each place
    number: int
    is_transfer: bool
    seats: list[Seat | None] = field(init=False)
    uncalled: int = field(init=False)
    absent: int = field(init=False)  # how many have not arrived
    began: float = 0  # when the latest arrived
    last_to_arrive: Operation | None = None
    fault: Fault | None = None
    taint: Fault | None = None  # that left some rank's source wrong
    _combined: Any = None
    _last_owner: int = 0  # the number of the newest owner when it failed

    def __post_init__(self) -> None:
        self.uncalled = self.absent = len(self.ranks)
        self.seats = [None] * self.absent

    @property
    def taken(self) -> list[Seat]:
        return [seat for seat in self.seats if seat is not None]

    @property
    def is_awaited(self) -> bool:
        return self.absent > 0 and self.fault is None

    def is_left_behind_by(self, seat: Seat) -> bool:
        """Whether it has failed, and `seat` is no latecomer to it: its rank has been, or its run is newer."""
        return self.fault is not None and (
            self.seats[seat.place] is not None or seat.op.owner.number > self._last_owner
        )

    def arrive(self, seat: Seat, time: float) -> None:
        seat.has_arrived = True
        if (src := seat.call.src) is not None:
            seat.data = (load(src) if isinstance(src, Buffer) else src).flatten()
            if self.group.engine.any_tainted:
                self.taint = self.taint or tainted_by([src])
        if time >= self.began:
            self.began, self.last_to_arrive = time, seat.op
        self.absent -= 1
        if not self.absent and self.fault is None:
            for each in self.taken:
                each.op.subject.may_go_on(self.began)

    def deliver(self, seat: Seat) -> None:
        call, dst = seat.call, seat.call.dst
        if self.fault is None and dst is not None and call.combine is not None:
            if self._combined is None:
                self._combined = call.combine([each.data for each in self.taken])
            array = load(dst) if isinstance(dst, Buffer) else dst
            array[...] = self._combined[call.share].reshape(array.shape)
            if isinstance(dst, Buffer):
                store(dst, array)

    def mismatch(self) -> Finding | None:
        """How the calls so far disagree, if they do."""
        seats = self.taken
        calls = [seat.call for seat in seats]
        difference = disagreement(calls) or (None if self.uncalled else uneven_pair(calls))
        if difference is None and len({seat.op.replayed is None for seat in seats}) > 1:
            difference = "whether they were captured"
        if difference is None:
            return None
        lines = [f"the ranks' calls of {self} differ in {difference}"]
        # Among many ranks, the odd one out must not be the one that is left off.
        firsts = {str(seat.call): seat for seat in reversed(seats)}.values()
        for seat in [each for each in seats if each.place < _MOST_LISTED or each in firsts]:
            lines += f"rank {self.group.numbers[seat.rank]} calls {seat.call}", f"  {quote(seat.op.site)}"
            if seat.op.replayed is not None:
                lines.append(f"  in the replay at {quote(seat.op.replayed.site)}")
        ops = [seat.op for seat in seats]
        return Finding(
            "collective-mismatch",
            ops=tuple(call.kind for call in calls),
            fix="make every rank call the same collectives in the same order, with equal sizes and dtypes",
            message="\n".join(lines),
            sites=(*(op.site for op in ops), *replay_sites(ops)),
            op_ids=tuple(op.id for op in ops),
        )

    def fail(self, fault: Fault, dropped: Operation | None = None) -> None:
        if self.is_awaited:
            self.fault, self._last_owner = fault, fault.owner.host.owners_made
            for seat in self.taken:
                if seat.op.end is None and seat.op is not dropped:
                    seat.op.subject.fail(fault, is_news=dropped is None or seat.op.owner is not dropped.owner)
                    seat.op.subject.may_go_on(self.group.engine.now)

    def fail_if_halted(self) -> None:
        """A device whose fault has ended all its work will never arrive, so nobody need wait for its call."""
        for rank in self.ranks:
            if (fatal := self.group.devices[rank].faults.fatal) is not None:
                message = f"{self} cannot end, as the device of rank {rank} has failed:\n{fatal.message}"
                self.fail(Fault(message, fatal.cause, fatal.owner))

    def yet_to_call(self) -> list[int]:
        return [rank for rank, seat in zip(self.ranks, self.seats, strict=True) if seat is None]

    def missing(self) -> str:
        """Who has yet to arrive, in words."""
        numbers = self.group.numbers
        uncalled = [str(numbers[rank]) for rank in self.yet_to_call()]
        queued = [seat for seat in self.taken if not seat.has_arrived][:_MOST_LISTED]
        texts = [
            f"rank {numbers[seat.rank]}, whose {seat.call.kind} is queued ({seat.op.where})"
            for seat in queued
        ]
        if len(uncalled) == 1:
            texts.append(f"rank {uncalled[0]}, which has not called it")
        elif uncalled:
            texts.append(f"ranks {', '.join(uncalled)}, which have not called it")
        return " and ".join(texts)

    def __str__(self) -> str:
        if not self.is_transfer:
            return f"collective {self.number} of {self.group.name!r}"
        sender, receiver = (self.group.numbers[rank] for rank in self.ranks)
        return f"transfer {self.number} from rank {sender} to rank {receiver} of {self.group.name!r}"


@dataclass(frozen=True, slots=True)
class Request:
    """The subject of a rank's command. Each execution puts a `Part` in its place."""

    group: Group
    rank: int
    calls: Sequence[Call]
    replayed: Replayed | None = None  # for a call that stands in for one of a replay elsewhere


def prepare_part(op: Operation) -> None:
    request: Request = op.subject
    group, rank = request.group, request.rank
    # On a rank, one communicator's operations run in the order of the calls, whatever their streams.
    previous, group.last[rank] = group.last[rank], op
    op.after = () if previous is None or previous.stream is op.stream else (previous,)
    op.replayed = op.replayed or request.replayed
    op.subject = part = Part(op, request)
    op.action, op.duration = part.arrive, 0
    for call in request.calls:
        seat = Seat(call, op, rank)
        meeting = group.take_seat(seat)
        part.seats.append((meeting, seat))
        if meeting.fault is not None:
            part.fail(meeting.fault, is_news=True)
            continue
        part.awaited += 1
        if not meeting.uncalled and (finding := meeting.mismatch()):
            group.engine.observers.tell("bug_was_found", finding)
            meeting.fail(
                Fault(f"{finding.message}\n{finding.fix}".replace("\n", "\n  "), None, op.owner, finding)
            )


class Part(Joint):
    """One execution of a rank's collective, send, receive or batch."""

    remedy = (
        "Let every rank make the same calls in the same order, and put a send and a receive "
        "that must overlap in one batch."
    )

    def __init__(self, op: Operation, request: Request) -> None:
        self.group, self.rank = request.group, request.rank
        self.seats: list[tuple[Meeting, Seat]] = []
        self.awaited = 0  # how many of its meetings have neither met nor failed
        self._op = op
        self._duration = op.duration  # once all have arrived
        self._arrived = self._began = 0.0

    @property
    def lacks_a_call(self) -> bool:
        return any(meeting.uncalled and meeting.is_awaited for meeting, _ in self.seats)

    @property
    def met(self) -> list[Operation]:
        arrived = (meeting for meeting, seat in self.seats if seat.has_arrived)
        return [seat.op for meeting in arrived for seat in meeting.taken]

    @property
    def progress(self) -> CollectivePart:
        meetings = [meeting for meeting, _ in self.seats]
        has_arrived = all(seat.has_arrived for _, seat in self.seats)
        absent = {
            rank
            for meeting in meetings
            if meeting.absent and not (meeting.fault and meeting.fault.finding)  # a mismatch awaits nobody
            for rank, seat in zip(meeting.ranks, meeting.seats, strict=True)
            if seat is None or not seat.has_arrived
        }
        are_met = not any(meeting.absent or meeting.fault for meeting in meetings)
        last = max(meetings, key=lambda meeting: meeting.began).last_to_arrive if are_met else None
        was_dropped = self.awaited < 0
        is_waiting = bool(absent) if was_dropped else any(meeting.is_awaited for meeting in meetings)
        return CollectivePart(
            str(self.group.name),
            self.rank,
            tuple([f"{meeting} #{self.group.id}" for meeting in meetings]),  # names need not be unique
            arrived=self._arrived if has_arrived else None,
            began=self._began if has_arrived and not is_waiting else None,
            last_rank=None if last is None else self.group.ranks[last.stream.device],
            last_id=None if last is None else last.id,
            absent=tuple(sorted(absent)),
            was_dropped=was_dropped,
        )

    def arrive(self, op: Operation) -> bool:
        self._arrived = self._began = max(
            op.enqueued, op.stream.time, *[other.end or 0 for other in op.after]
        )
        self.group.engine.park(op.stream, self)
        self.awaited += 1  # so that it goes on only below, however many of its meetings it completes
        for meeting, seat in self.seats:
            meeting.arrive(seat, self._arrived)
            if not meeting.is_awaited:
                self._began = max(self._began, meeting.began)
        self.may_go_on(self._arrived)
        return False

    def may_go_on(self, time: float) -> None:
        """One of its meetings has met or failed."""
        self.awaited -= 1
        self._began = max(self._began, time)
        stream = self._op.stream
        if not self.awaited and stream.blocker is self:
            self.group.engine.restart(stream, self._finish, self._began - self._arrived + self._duration)

    def fail(self, fault: Fault, is_news: bool) -> None:
        device: DeviceState = self._op.stream.device
        self._op.error = fault.error()
        if is_news and not device.closed:
            device.faults.charge(self._op.owner, fault)

    def notice_halt(self) -> None:
        for meeting, _ in self.seats:
            meeting.fail_if_halted()

    def abandon(self) -> None:
        op = self._op
        for meeting, _ in self.seats:
            message = f"{meeting} cannot end: rank {self.rank}'s {op} was dropped with its run"
            meeting.fail(Fault(message, None, op.owner), dropped=op)
        if op.stream.blocker is self:
            self.group.engine.unpark(op.stream)
        self.awaited = -1  # nothing restarts it again

    def _finish(self, op: Operation) -> bool:
        device: DeviceState = op.stream.device
        device.engine.budget -= FUNCTION_COST
        for meeting, seat in self.seats:
            try:
                meeting.deliver(seat)
            except BaseException as error:  # such as an array that has been made read-only since the call
                return device.faults.caught(op, error)
            if seat.call.dst is not None and meeting.fault is not None:
                device.faults.taint([seat.call.dst], replace(meeting.fault, owner=op.owner))
            elif seat.call.dst is not None and device.engine.any_tainted:
                device.faults.pass_taint_on(op, meeting.taint, [seat.call.dst])
        return True

    def blockers(self) -> Sequence[Collection[Party]]:
        awaited = [meeting for meeting, _ in self.seats if meeting.is_awaited]
        streams = [seat.op.stream for meeting in awaited for seat in meeting.taken if not seat.has_arrived]
        # A call that has not been made may still come from any task, unless its device has just one caller.
        uncalled = (rank for meeting in awaited if meeting.uncalled for rank in meeting.yet_to_call())
        callers = filter(None, (self.group.devices[rank].caller for rank in uncalled))
        return [(party,) for party in (*streams, *callers)]

    def __str__(self) -> str:
        waits = [
            f"{seat.call} in {meeting}, which waits for {meeting.missing()}"
            for meeting, seat in self.seats
            if meeting.is_awaited
        ]
        return f"rank {self.group.numbers[self.rank]}'s {'; and its '.join(waits)}"
