"""Which calls of a program make one collective or transfer. It shares no code with the device."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from tests.ordering.programs import ELEMENTS, device_of


@dataclass(eq=False)
class Meeting:
    size: int
    is_transfer: bool
    seats: dict = field(default_factory=dict)  # a call and its request: by rank, or by "send" and "recv"
    terms: set = field(default_factory=set)  # of each call: all that they must agree on

    @property
    def calls(self):
        return [call for call, _ in self.seats.values()]

    @property
    def is_complete(self):
        return len(self.seats) == self.size

    @property
    def is_mismatched(self):
        return len(self.terms) > 1


class Meetings:
    def __init__(self, program):
        self.of = {}  # by call and the number of its request
        self.rank = {}
        counts, found, replayed = Counter(), {}, set(program.copies.values())
        for call in program.calls:
            for number, request in enumerate(call.requests):
                members = program.groups[call.target]
                self.rank[call] = rank = members.index(device_of(call.stream))
                pair = {"send": (rank, request.peer), "recv": (request.peer, rank)}.get(request.kind)
                seat = request.kind if pair else rank
                counts[call.target, pair, seat] += 1
                key = call.target, pair, counts[call.target, pair, seat]
                if key not in found:
                    found[key] = Meeting(2 if pair else len(members), bool(pair))
                self.of[call, number] = meeting = found[key]
                meeting.seats[seat] = call, number
                buffer, view = request.src or request.dst
                what = None if pair else request[:3]
                meeting.terms.add((what, len(ELEMENTS[view]), buffer == "integers", call in replayed))
        self.all = list(found.values())

    def sources(self, call, number):
        """The seats whose data reaches this one, in rank order."""
        meeting, (kind, peer, *_) = self.of[call, number], call.requests[number]
        if not meeting.is_complete or meeting.is_mismatched or kind == "send":
            return []
        if kind == "recv":
            return [meeting.seats["send"]]
        if kind == "broadcast":
            return [meeting.seats[peer]]
        if kind == "reduce" and self.rank[call] != peer:
            return []
        return [meeting.seats[rank] for rank in range(meeting.size)]

    def have_a_cycle(self):
        """Whether no one order of all collectives agrees with the order of each device's calls."""
        by_device, sorter = {}, TopologicalSorter()
        for (call, _), meeting in self.of.items():
            if not meeting.is_transfer:
                by_device.setdefault(device_of(call.stream), []).append(meeting)
        for meetings in by_device.values():
            for earlier, later in itertools.pairwise(meetings):
                sorter.add(later, earlier)
        try:
            sorter.prepare()
        except CycleError:
            return True
        return False
