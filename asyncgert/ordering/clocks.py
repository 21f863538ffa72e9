"""Vector clocks that stay cheap however many streams come and go.

An op's clock says, for each other stream, the latest op there that happens before it. Kept as a plain
table, each wait would copy an entry for every stream. Three things avoid that:

- What the host has seen end is before everything that it enqueues later. That is kept once, as each
  stream's `settled`, and clocks forget it.
- A clock is a tree that is never changed: books of pages of streams. A new clock copies one path of the
  old one, and shares the rest.
- A clock has an `origin`: one op that comes after all that the clock holds. Whoever has seen that op
  has nothing to learn from the clock. So most waits take one of two clocks whole, and compare no entries.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from asyncgert.ordering.edits import Site

if TYPE_CHECKING:
    from asyncgert.ordering.bits import Bit
    from asyncgert.ordering.checker import Access

Page = dict["CheckedStream", int]
Book = dict[int, Page]
Clock = dict[int, Book]
Origin = tuple["CheckedStream", int]  # an op's stream and index. The op itself would keep history alive.
# `record` and `wait` are an event's, and do nothing but pass order on. The last three act on a Bit.
Role = Literal["work", "record", "wait", "set", "pass", "clear"]

_PAGE_SIZE = 32  # streams, and as many pages make a book
_EMPTY: dict[Any, Any] = {}


class CheckedStream:
    """A stream, or the host: its ops happen in the order of their indices."""

    __slots__ = (
        "awaited",
        "book",
        "clock",
        "closed",
        "empty_wait",
        "is_host",
        "last",
        "name",
        "origin",
        "page",
        "settled",
        "since",
    )

    def __init__(self, number: int, name: str) -> None:
        self.name = name
        self.is_host = number == 0
        self.page = number // _PAGE_SIZE
        self.book = self.page // _PAGE_SIZE
        self.last: CheckedOp | None = None
        self.clock: Clock = {}  # these three are those of its latest placed op
        self.origin: Origin = self, 0
        self.since = 0
        self.settled = 0  # its ops up to this index are before every op that is yet to be placed
        self.awaited = 0  # the index of its latest op that the host itself has waited for
        self.closed = False
        self.empty_wait: CheckedOp | None = None  # its latest wait, if that had no record

    def forget_past(self) -> None:
        """For a stream that is closed and settled. Clocks may still name it, and it would keep older ones."""
        self.last = self.empty_wait = None
        self.clock, self.origin = {}, (self, 0)


class CheckedOp:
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
        "origin",
        "role",
        "since",
        "site",
        "stream",
    )

    clock: Clock  # what is before it on other streams; until it is placed, only what the host knew
    origin: Origin  # of its clock
    since: int  # the index of its stream's latest op, up to itself, that did work or brought new order
    bit: Bit

    def __init__(self, stream: CheckedStream, name: str, site: Site, op_id: int) -> None:
        self.stream = stream
        self.name = name
        self.site = site
        self.op_id = op_id
        self.index = sys.maxsize  # in the host's order, once it is enqueued
        self.role: Role = "work"
        self.accesses: list[Access] = []  # until it is placed
        self.after: Sequence[CheckedOp] = ()
        self.missing = 0  # how many things it needs before it can be placed
        self.followers: list[CheckedOp] | None = None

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

    def knows(self, stream: CheckedStream, index: int) -> bool:
        """As `follows`, for the op at that place."""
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
        if earlier.knows(*self.origin):
            clock = {} if _is_settled(earlier.origin) else earlier.clock
            self.origin = earlier.stream, earlier.index
        else:
            clock = self.clock if self.knows(*earlier.origin) else join(self.clock, earlier.clock)
            self.origin = self.stream, self.index
        self.clock = advance(clock, earlier)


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
        for page_number, page in () if book is old_book else book.items():
            for stream, index in () if page is old_book.get(page_number) else page.items():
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
