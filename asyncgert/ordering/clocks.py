"""Streams and ops as the checker sees them, and the vector clocks that say which op happens before which.

Ops are numbered in the order in which the host enqueues them; that is their `index`. A stream runs its own
ops in order, so one number says how much of it is over. An op's *clock* has that number for each other
stream, and so covers everything that happens before the op:

    index   op             clock
    1       a: write x     {}
    2       a: record e    {}
    3       b: wait e      {a: 2}          a wait takes in the record, and the record's own clock
    4       b: record f    {a: 2}
    5       c: wait f      {a: 2, b: 4}
    6       c: read x      {a: 2, b: 4}    it follows the write, since 1 <= 2

That is all that `follows` needs. The rest is for speed, since a server may use thousands of streams, and with
plain tables each wait would copy an entry for every one:

- An op that the host has seen end is *settled*: it is before all that is enqueued from then on. That is kept
  once, as a number on its stream, and clocks forget it. So does the rest of the checker.
- A clock is a tree that is never changed: books of pages of streams. A new clock copies one path of the old
  one, and shares the rest.
- A clock has an `origin`: one op that is, or comes after, each op that the clock holds. Whoever has seen that
  op has nothing to learn from the clock. So most waits take one of two clocks whole, and compare no entries.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from asyncgert.hooks import Replayed
from asyncgert.ordering.edits import Site

Page = dict["CheckedStream", int]
Book = dict[int, Page]
Clock = dict[int, Book]
Origin = tuple["CheckedStream", int]  # an op's stream and index. The op itself would keep history alive.
# `work` may touch memory. An event's `record` and `wait` only pass order on. The other three act on the bit
# of a flag or a notify: a record sets it, a flag's wait passes it, and a reset or a notify's wait clears it.
Role = Literal["work", "record", "wait", "set", "pass", "clear"]

_PAGE_SIZE = 32  # streams, and as many pages make a book
_NOT_ENQUEUED = sys.maxsize
_EMPTY: dict[Any, Any] = {}


class CheckedStream:
    """A stream, or the host, which has the number 0. Its ops happen in the order of their indices."""

    __slots__ = (
        *("awaited", "book", "clock", "closed", "device", "empty_wait", "last", "last_effect", "name"),
        *("number", "origin", "page", "settled"),
    )

    def __init__(self, number: int, name: str, device: int = 0) -> None:
        self.number = number
        self.name = name
        self.device = device
        self.last: CheckedOp | None = None  # the latest to be enqueued
        self.settled = 0  # its ops up to this index are before every op that is yet to be placed
        self.awaited = 0  # the index of its latest op that the host itself has waited for
        self.closed = False
        self.empty_wait: CheckedOp | None = None  # its latest wait, if that had no record
        # These three are those of its latest placed op.
        self.clock: Clock = _EMPTY
        self.origin: Origin = self, 0
        self.last_effect = 0
        self.page, self.book = number // _PAGE_SIZE, number // _PAGE_SIZE**2  # where clocks keep its entry

    @property
    def is_host(self) -> bool:
        return self.number == 0

    def forget_past(self) -> None:
        """For a stream that is closed and settled. Clocks may still name it, and it would keep older ones."""
        self.last = self.empty_wait = None
        self.clock, self.origin = {}, (self, 0)


class CheckedOp:
    """One operation. It is *placed*, or given its clock, once all that happens before it is known."""

    __slots__ = (
        *("accesses", "after", "bit", "clock", "followers", "index", "interval", "last_effect", "missing"),
        *("name", "op_id", "origin", "replayed", "replayed_pool", "role", "site", "stream"),
    )

    def __init__(
        self,
        stream: CheckedStream,
        name: str,
        site: Site,
        op_id: int,
        replayed: Replayed | None = None,
        role: Role = "work",
    ) -> None:
        self.stream = stream
        self.name = name
        self.site = site
        self.op_id = op_id
        self.replayed = replayed
        self.index = _NOT_ENQUEUED  # in the host's order
        self.role = role
        # Only the modules that judge an op look into these: what `Checker.touch` adds, and a `bits.Bit`.
        self.accesses: Any = ()  # a list while it has any, so that the cycle collector has fewer to walk
        self.bit: Any = None
        self.replayed_pool: Any = None  # that of its replay's graph, if it uses some of that pool's memory
        self.interval: Interval | None = None  # of which it is the end
        # Until it is placed:
        self.after: Sequence[CheckedOp] = ()  # what it waits for, besides the previous op of its stream
        self.missing = 0  # how many unplaced ops it follows directly, plus one while it is held
        self.followers: list[CheckedOp] | None = None  # the ops that count it as missing
        # Once it is placed. Before that, `clock` has only what the host knew when it enqueued the op.
        self.clock: Clock = _EMPTY
        self.origin: Origin = stream.origin
        self.last_effect = (
            0  # the index of its stream's latest op, up to itself, that worked or brought order
        )

    @property
    def is_settled(self) -> bool:
        return self.index <= self.stream.settled

    def follows(self, earlier: CheckedOp) -> bool:
        """Whether `earlier` is this op, or happens before it.

        Ask as this op is placed. Later the answer is also yes for whatever has been settled meanwhile.
        """
        stream, index = earlier.stream, earlier.index
        if stream is self.stream:
            return index <= self.index
        return index <= stream.settled or has_seen(self.clock, stream, index)

    def knows(self, origin: Origin) -> bool:
        """As `follows`, for an op that is given by its stream and index."""
        stream, index = origin
        return index <= self.index if stream is self.stream else has_seen(self.clock, stream, index)

    def is_reached_after(self, earlier: CheckedOp) -> bool:
        """For a held op at the head of its stream: whether it follows `earlier`, whatever releases it."""
        return (
            self.follows(earlier)
            or has_seen(self.stream.clock, earlier.stream, earlier.index)
            or any(other.follows(earlier) for other in self.after)
        )

    def learn_from(self, earlier: CheckedOp) -> None:
        """Come after `earlier`, and after all that it comes after."""
        if earlier.knows(self.origin):  # it has seen all that this op has, so its clock will do
            clock = _EMPTY if _is_settled(earlier.origin) else earlier.clock
            self.origin = earlier.stream, earlier.index
        else:
            clock = self.clock if self.knows(earlier.origin) else join(self.clock, earlier.clock)
            self.origin = self.stream, self.index
        self.clock = advance(clock, earlier)


class Interval(NamedTuple):
    """A collective or a replay lasts from one op to another, and these accesses last as long."""

    start: CheckedOp
    accesses: list[Any]


def has_seen(clock: Clock, stream: CheckedStream, index: int) -> bool:
    if index <= stream.settled:
        return True
    page: Page = clock.get(stream.book, _EMPTY).get(stream.page, _EMPTY)
    return index <= page.get(stream, 0)


def advance(clock: Clock, op: CheckedOp) -> Clock:
    """`clock` with an op that it has not seen. Where the tree gains a branch, it sheds the settled ones."""
    stream = op.stream
    book = clock.get(stream.book)
    if book is None:
        book, clock = {}, _unsettled_books(clock)
    page = book.get(stream.page)
    if page is None:
        page, book = {}, _unsettled_pages(book)
    return {**clock, stream.book: {**book, stream.page: {**page, stream: op.index}}}


def join(mine: Clock, theirs: Clock) -> Clock:
    """The later entry of the two for each stream. Branches that they share are not looked into."""
    if not mine or not theirs or mine is theirs:
        return mine or theirs
    joined = mine | theirs
    for number in mine.keys() & theirs.keys():
        if mine[number] is not theirs[number]:
            joined[number] = _join_books(mine[number], theirs[number])
    return _unsettled_books(joined) if len(joined) > len(mine) else joined


def _join_books(mine: Book, theirs: Book) -> Book:
    joined = mine | theirs
    for number, own in mine.items():
        page = joined[number]
        if page is not own:
            ahead = {stream: i for stream, i in own.items() if i > stream.settled and i > page.get(stream, 0)}
            if ahead:
                joined[number] = page | ahead
    return _unsettled_pages(joined) if len(joined) > len(mine) else joined


def settle(clock: Clock, already_settled: Clock) -> None:
    """Settle all that `clock` has seen. The branches that it shares with `already_settled` are skipped."""
    for book_number, book in clock.items():
        old_book = already_settled.get(book_number, _EMPTY)
        if book is old_book:
            continue
        for page_number, page in book.items():
            if page is not old_book.get(page_number):
                for stream, index in page.items():
                    if index > stream.settled:
                        stream.settled = index


def _is_settled(origin: Origin) -> bool:
    return origin[1] <= origin[0].settled


def _unsettled_books(clock: Clock) -> Clock:
    return {number: book for number, book in clock.items() if any(map(_is_unsettled, book.values()))}


def _unsettled_pages(book: Book) -> Book:
    return {number: page for number, page in book.items() if _is_unsettled(page)}


def _is_unsettled(page: Page) -> bool:
    for stream, index in page.items():  # noqa: SIM110  (a generator would triple the cost of a wide join)
        if index > stream.settled:
            return True
    return False
