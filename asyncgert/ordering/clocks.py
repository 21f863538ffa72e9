"""Vector clocks that stay small however many streams come and go.

Whatever the host has seen end is before everything that it enqueues later. That is kept once, as each
track's `settled`, and clocks forget it. The rest is kept in pages of several tracks, which clocks share.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from asyncgert.ordering.edits import Site

if TYPE_CHECKING:
    from asyncgert.ordering.checker import Access, Bit

Page = dict["Track", int]
Clock = dict[int, Page]  # never changed once made
# `record` and `wait` are an event's, and do nothing but pass order on. `set` and `clear` are a Bit's.
Role = Literal["work", "record", "wait", "set", "clear"]

_PAGE_SIZE = 64
_NO_PAGE: Page = {}


class Track:
    """A stream, or the host: its steps happen in the order of their indices."""

    __slots__ = ("clock", "closed", "empty_wait", "is_host", "last", "name", "page", "settled", "since")

    def __init__(self, number: int, name: str) -> None:
        self.name = name
        self.is_host = number == 0
        self.page = number // _PAGE_SIZE
        self.last: Step | None = None
        self.clock: Clock = {}  # these two are those of its latest placed step
        self.since = 0
        self.settled = 0  # its steps up to this index are before every step that is yet to be placed
        self.closed = False
        self.empty_wait: Step | None = None  # its latest wait, if that had no record


class Step:
    """One operation. It is placed once all that happens before it is known."""

    __slots__ = (
        "accesses",
        "after",
        "bit",
        "clock",
        "followers",
        "index",
        "missing",
        "name",
        "op_id",
        "role",
        "since",
        "site",
        "track",
    )

    clock: Clock  # what is before it on other tracks; until it is placed, only what the host knew
    since: int  # the index of its track's latest step, up to itself, that did work or brought new order
    bit: Bit

    def __init__(self, track: Track, name: str, site: Site, op_id: int) -> None:
        self.track = track
        self.name = name
        self.site = site
        self.op_id = op_id
        self.index = sys.maxsize  # in the host's order, once it is enqueued
        self.role: Role = "work"
        self.accesses: list[Access] = []  # until it is placed
        self.after: Sequence[Step] = ()
        self.missing = 0  # how many things it needs before it can be placed
        self.followers: list[Step] | None = None

    @property
    def is_settled(self) -> bool:
        return self.index <= self.track.settled

    def follows(self, earlier: Step) -> bool:
        """Whether `earlier` is this step, or happens before it."""
        track, index = earlier.track, earlier.index
        if track is self.track:
            return index <= self.index
        return index <= track.settled or index <= self.clock.get(track.page, _NO_PAGE).get(track, 0)

    def clock_with_itself(self) -> Clock:
        return join(self.clock, {self.track.page: {self.track: self.index}})


def has_seen(clock: Clock, track: Track, index: int) -> bool:
    return index <= track.settled or index <= clock.get(track.page, _NO_PAGE).get(track, 0)


def join(mine: Clock, theirs: Clock) -> Clock:
    if not mine or not theirs:
        return mine or theirs
    joined = mine | theirs
    for number, own in mine.items():
        page = joined[number]
        if page is not own:
            ahead = {track: i for track, i in own.items() if i > track.settled and i > page.get(track, 0)}
            if ahead:
                joined[number] = page | ahead
    if len(joined) > len(mine):
        return {number: page for number, page in joined.items() if _is_unsettled(page)}
    return joined


def settle(clock: Clock) -> None:
    for page in clock.values():
        for track, index in page.items():
            if index > track.settled:
                track.settled = index


def _is_unsettled(page: Page) -> bool:
    for track, index in page.items():  # noqa: SIM110  (a generator would triple the cost of a wide join)
        if index > track.settled:
            return True
    return False
