"""What a rank and its job tell each other. Ranks are numbered as in the default process group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from asyncgert.device.lowlevel import Call
from asyncgert.frontends.torch.options import Options
from asyncgert.hooks import Replayed
from asyncgert.ordering.edits import Site
from asyncgert.ordering.findings import Finding, Report
from asyncgert.trace.ranks import RankRecords


class CommunicatorId(NamedTuple):
    name: str
    members: tuple[int, ...]
    number: int  # among the groups of these members. Names repeat, and torch's ids may differ between ranks.


class PartId(NamedTuple):
    """One of a rank's operations."""

    communicator: CommunicatorId
    number: int  # counts those of that communicator on that rank


class MeetingId(NamedTuple):
    """A collective or a transfer, as all its ranks know it."""

    communicator: CommunicatorId
    pair: tuple[int, int] | None  # a transfer's sender and receiver
    number: int

    @property
    def ranks(self) -> Sequence[int]:
        return self.pair or self.communicator.members

    def __str__(self) -> str:
        name, _, group = self.communicator
        what = "collective" if self.pair is None else "transfer"
        return f"{what} {self.number} of {name!r} (group {group}, ranks {list(self.ranks)})"


class Joining(NamedTuple):
    """It is about to wait for `size` ranks in `init_process_group`."""

    size: int


class Joined(NamedTuple):
    processes: tuple[int, ...]  # the id of each rank's
    rank: int


class Called(NamedTuple):
    part: PartId
    op_id: int  # on the rank's own device
    calls: Sequence[Call]
    meetings: Sequence[MeetingId]  # one for each call
    site: Site
    replayed: Replayed | None
    stream: str
    follows: Sequence[PartId]  # the latest that it is ordered after, of each other communicator


class NeverComputed(NamedTuple):
    """What a rank posts in shapes-only mode for values that it does not have."""

    made_up: Any  # their bytes, or None for a blank tensor


class Posted(NamedTuple):
    meeting: MeetingId
    values: dict[int, Any]  # the bytes for each other rank


class Waiting(NamedTuple):
    """It says no more until it gets a Reply. Only for "work" would a real rank block too."""

    need: Literal["work", "values", "query"]
    what: str
    site: Site
    parts: Sequence[PartId] = ()
    meeting: MeetingId | None = None  # whose values it needs
    has_other_threads: bool = False  # which use the device, and could make a call meanwhile


class Reply(NamedTuple):
    values: dict[MeetingId, dict[int, Any]]  # all that has come for it, by sender
    is_met: bool  # False if it must go on without what it waited for
    error: BaseException | None = None


class Found(NamedTuple):
    """Sent at once, in case the rank is killed."""

    finding: Finding


class Failure(NamedTuple):
    cause: str  # such as "raised ValueError: ..."
    traceback: str = ""
    error: bytes | None = None  # pickled
    is_echo: bool = False  # it only lost its connection to another rank


class Ended(NamedTuple):
    report: Report
    has_launched: bool
    trace: RankRecords
    failure: Failure | None
    is_cut_short: bool  # by a failure, a finding or another rank
    is_finding: bool


class Stopped(NamedTuple):
    """Where it is, and what it knows so far. It may be killed next."""

    where: str | None  # None outside the program's own code
    unchecked: Sequence[str]
    has_launched: bool
    trace: RankRecords


class Link(Protocol):
    """A rank's end of its connection."""

    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Reply: ...


class OtherRankFailed(BaseException):
    """Ends a rank that waits for one which has failed. Like an exit, it passes `except Exception`."""


@dataclass(frozen=True)
class Ticket:
    """All that a new process needs to become a rank."""

    options: Options
    link: Any
    control: Any  # on which it is asked where it is
    output: tuple[Any, Any]  # for its stdout and stderr
    environment: dict[str, str] = field(default_factory=dict)  # as from torchrun, if the job starts it
    store_socket: Any = None  # on which rank 0 serves the store
