"""The order that collectives give, and the order in which they must be called.

A rank's part in a collective is two ops: its start, which reads its input, and its end, which also writes its
output. An end follows the starts of the ranks whose data it needs, and nothing else of theirs:

    rank 0:  write x, start, end, read y        in an all-reduce both ends follow both starts, so each rank's
    rank 1:  write y, start, end, read x        write is before the other's read. No end follows another end.

Where all ranks need all the data, one more op follows every start, and each end follows only that. So a
collective costs as much for each rank, however many there are.

Any call of a collective may block its host until the other ranks have made theirs. So if one rank calls A and
then B, and another B and then A, the program can hang, even if A and B are on streams of their own.
`CallOrder` plays that worst case through: each device has a queue of calls, and a collective passes only when
it is at the front of all its queues.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import cast

from asyncgert.ordering import wording
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.findings import Finding
from asyncgert.waiting.waitfor import Party, find_cycle


class CheckedMeeting(Party):
    """The calls that make one collective, or a send and its receive."""

    def __init__(self, name: str, size: int, queues: dict[int, deque[CheckedMeeting]]) -> None:
        self.name = name
        self.starts: dict[int, CheckedOp] = {}  # by place
        self.all_started: CheckedOp | None = None
        self.has_passed = False
        self.cycle: Finding | None = None  # that it is a part of
        self._size, self._queues = size, queues

    @property
    def is_called_by_all(self) -> bool:
        return len(self.starts) == self._size

    def ahead(self) -> dict[CheckedMeeting, int]:
        """The others at the front of its queues, each with one device on which it is."""
        devices = (start.stream.device for start in self.starts.values())
        return {front: device for device in devices if (front := self._queues[device][0]) is not self}

    def call_of(self, device: int) -> CheckedOp:
        return next(start for start in self.starts.values() if start.stream.device == device)

    def blockers(self) -> Sequence[Collection[Party]]:
        return [(front,) for front in self.ahead()] if self.is_called_by_all else ()


class CallOrder:
    def __init__(self, report: Callable[[Finding], None]) -> None:
        self._queues: defaultdict[int, deque[CheckedMeeting]] = defaultdict(deque)
        self._report = report

    def new_meeting(self, name: str, size: int) -> CheckedMeeting:
        return CheckedMeeting(name, size, self._queues)

    def called(self, meeting: CheckedMeeting, device: int) -> None:
        """For a collective. Sends and receives are left out, since pipelines order them freely."""
        if not meeting.has_passed:
            self._queues[device].append(meeting)
            self._advance([meeting])

    def dropped(self, meeting: CheckedMeeting) -> None:
        """Its missing calls may never come. One that has them all keeps its place, whenever it failed."""
        if not meeting.is_called_by_all:
            self._advance(self._pass(meeting))

    def _advance(self, unseen: list[CheckedMeeting]) -> None:
        while unseen:
            meeting = unseen.pop()
            if meeting.has_passed or not meeting.is_called_by_all:
                continue
            if not meeting.ahead():
                unseen += self._pass(meeting)
            elif cycle := cast("list[CheckedMeeting]", find_cycle(meeting)):
                self._report_cycle(cycle)
                unseen += meeting, *self._pass(cycle[0])  # so that later cycles are found too

    def _pass(self, meeting: CheckedMeeting) -> list[CheckedMeeting]:
        """Returns those that are now at the front of its queues."""
        meeting.has_passed = True
        queues = [self._queues[start.stream.device] for start in meeting.starts.values()]
        for queue in queues:
            while queue and queue[0].has_passed:
                queue.popleft()
        return [queue[0] for queue in queues if queue]

    def _report_cycle(self, cycle: list[CheckedMeeting]) -> None:
        pairs = []
        for later, earlier in zip(cycle, cycle[1:] + cycle[:1], strict=True):
            device = later.ahead()[earlier]
            pairs.append([(meeting.name, meeting.call_of(device)) for meeting in (earlier, later)])
        finding = wording.call_cycle(sorted(pairs, key=lambda pair: pair[0][1].stream.device))
        for meeting in cycle:
            meeting.cycle = finding
        self._report(finding)
