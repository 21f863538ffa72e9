"""Makes a start and an end of each rank's part in a collective. `ordering/collectives.py` says why."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from asyncgert.device.checking.counterparts import ById, Counterparts
from asyncgert.device.collectives.meeting import Group, Meeting, Part
from asyncgert.device.core.operation import Operation
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.clocks import CheckedOp, CheckedStream, Interval
from asyncgert.ordering.collectives import CheckedMeeting
from asyncgert.ordering.findings import Finding


class CollectiveChecking:
    def __init__(self, checker: Checker, counterparts: Counterparts) -> None:
        self._checker, self._counterparts = checker, counterparts
        self._meetings: ById[CheckedMeeting] = ById()
        self._streams: ById[CheckedStream] = ById()  # for each group, where its `all_started` ops go

    def called(self, op: Operation, after: Sequence[CheckedOp]) -> None:
        """Later work waits for the end, so that is the counterpart of `op`."""
        checker, counterparts = self._checker, self._counterparts
        part: Part = op.subject
        checker.saw_collectives = True
        start, end = counterparts.new_op(op), counterparts.new_op(op)
        op.checked = end
        counterparts.touch(start, op.reads, ())
        end.interval = Interval(start, [*start.accesses])  # before the start is judged, which clears them
        checker.order.enqueue(start, after, held=False)
        counterparts.touch(end, op.reads, op.writes)
        if len(part.seats) > 1:
            checker.judge_batch(end)
        checker.order.enqueue(end, (), held=True)
        for meeting, seat in part.seats:
            checked = self._meeting(meeting)
            checked.starts[seat.place] = start
            if not meeting.is_transfer:
                checker.call_order.called(checked, op.stream.device_index)
            all_need_all = seat.call.sources(seat.rank, len(meeting.ranks)) is None
            if all_need_all and not (meeting.uncalled or meeting.fault):
                checked.all_started = CheckedOp(
                    self._stream(part.group), op.name, op.site, op.id, role="record"
                )
                checker.order.enqueue(checked.all_started, [*checked.starts.values()], held=False)

    def starts_needed(self, part: Part) -> list[CheckedOp]:
        """What the end of `part` follows on other ranks. A meeting that has failed gives no order."""
        needed: list[CheckedOp | None] = []
        for meeting, seat in part.seats:
            if meeting.fault is None:
                checked, places = self._meeting(meeting), seat.call.sources(seat.rank, len(meeting.ranks))
                needed += [checked.all_started] if places is None else map(checked.starts.get, places)
            else:  # nor may later calls queue behind it, as some rank may never call it
                self._checker.call_order.dropped(self._meeting(meeting))
        return [*filter(None, needed)]

    def dropped(self, part: Part) -> None:
        for meeting, _ in part.seats:
            self._checker.call_order.dropped(self._meeting(meeting))

    def judge_stuck(self, parts: Iterable[Part]) -> Finding | None:
        """For those in a deadlock. Returns the cycle in the order of the calls, if that is the cause."""
        meetings = [meeting for part in parts for meeting, _ in part.seats if meeting.is_awaited]
        for mismatch in filter(None, map(Meeting.mismatch, meetings)):  # which may be why a rank never came
            self._checker.report(mismatch)
        return next(filter(None, (self._meeting(meeting).cycle for meeting in meetings)), None)

    def _meeting(self, meeting: Meeting) -> CheckedMeeting:
        return self._meetings.get(id(meeting)) or self._meetings.put(
            meeting, self._checker.call_order.new_meeting(str(meeting), len(meeting.ranks))
        )

    def _stream(self, group: Group) -> CheckedStream:
        return self._streams.get(id(group)) or self._streams.put(
            group, CheckedStream(group.id + 1, group.name)
        )
