"""What a call asks for, one execution of that, and the queue in which it waits.

`stream.record(event)` asks for the same thing whenever it is called: that is a `Command`. Which slot the
record takes, which waits follow it and when it ends differ from one execution to the next: that is an
`Operation`. `DeviceState.submit` makes an operation from a command, and nothing else does, so a captured
graph can submit a command again:

    command = op.command                # "launch `add` on x and y, for 5 microseconds"
    device.submit(stream, *command)     # a second operation, with its own id, times and error

Whatever belongs to one execution is therefore set up by the command's `prepare`, and not by the public
method.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from asyncgert.hooks import Replayed, RunInfo
from asyncgert.source import Location
from asyncgert.waiting.waitfor import Party

# What an operation does at its turn. It returns False if it has parked or restarted its stream instead.
Action = Callable[["Operation"], bool]
# Sets up one execution as it is enqueued. It sets anew the `after` and `action` that vary between them.
Prepare = Callable[["Operation"], None]


class Command(NamedTuple):
    """The arguments of `DeviceState.submit`, already checked. They are passed loose, to save an object."""

    kind: str
    site: tuple[str, int]
    subject: Any
    prepare: Prepare | None
    action: Action | None
    label: str | None
    duration: float
    reads: tuple[Any, ...]
    writes: tuple[Any, ...]


class Operation:
    """One execution of a command, or one thing that the host did. Observers see a `hooks.DeviceOperation`.

    `DeviceState.submit` fills it in: an `__init__` would add a call to the hottest path.
    """

    __slots__ = (
        *Command._fields,
        *("__weakref__", "after", "end", "enqueued", "error", "id", "owner", "replayed", "stream"),
        *("checked", "watchers"),
    )

    # Copied from the command. When it has ended, it lets go of the subject and the operands.
    kind: str
    site: tuple[str, int]
    subject: Any
    prepare: Prepare | None
    action: Action | None
    label: str | None
    duration: float
    reads: tuple[Any, ...]
    writes: tuple[Any, ...]

    id: int  # counts up in the host's order
    stream: StreamState
    owner: Any  # an `Owner`, which the core only carries
    after: tuple[Operation, ...]  # what it follows, besides the rest of its stream
    enqueued: float
    end: float | None
    error: BaseException | None
    replayed: Replayed | None
    watchers: dict[Watcher, None] | None
    checked: Any  # the checker's counterpart of it, which the core only carries

    @property
    def command(self) -> Command:
        """What it was asked to do. Take this as observers are told that it was submitted."""
        return Command._make(getattr(self, field) for field in Command._fields)

    @property
    def start(self) -> float:
        return self.enqueued if self.end is None else self.end - self.duration

    @property
    def name(self) -> str:
        return self.find_name()

    def find_name(self) -> str:
        if self.label is not None:
            return self.label if type(self.label) is str else str(self.label)
        if self.kind in ("launch", "callback"):
            return function_name(self.subject, self.kind)
        return self.kind if self.subject is None else f"{self.kind} {self.subject.name}"

    @property
    def run(self) -> RunInfo | None:
        run: RunInfo | None = self.owner.run
        return run

    @property
    def where(self) -> str:
        return str(Location(*self.site))

    def watch(self, watcher: Watcher) -> None:
        if self.watchers is None:
            self.watchers = {watcher: None}
        else:
            self.watchers[watcher] = None

    def __copy__(self) -> Operation:
        """For an observer that keeps one. `copy` cannot find the fields of a compiled class by itself."""
        twin = Operation()
        for field in Operation.__slots__:
            if field != "__weakref__":
                setattr(twin, field, getattr(self, field))
        return twin

    def __str__(self) -> str:
        says_its_kind = self.name.startswith(self.kind) or self.kind == "collective"
        what = self.name if says_its_kind else f"{self.kind} {self.name!r}"
        return f"{what} ({self.where})"


class StreamState(Party):
    """The device's side of a `Stream`. It outlives that handle for as long as it has work.

    While it has operations, either its head is in the engine's `ready`, or it has a `blocker`.
    """

    __slots__ = (
        *("__weakref__", "blocker", "branch", "closed", "device", "event_slots", "id", "is_blocking"),
        *("checked", "is_default", "last", "name", "queue", "time", "unvisited"),
    )

    def __init__(self, device: Any, id: int, name: str) -> None:
        self.device = device  # a `DeviceState`, which the core only carries
        self.id = id  # unique under one engine
        self.name = name
        self.queue: deque[Operation] = deque()
        self.last: Operation | None = None  # the latest to be enqueued, ended or not
        self.time: float = 0  # when its previous operation ended
        self.blocker: Party | None = None
        self.unvisited: list[Operation] | None = None  # the rest of its head's long `after`, in reverse
        self.is_default = False
        self.is_blocking = False  # the default-stream rule applies to it
        self.event_slots = 0  # that its unfinished records hold
        self.closed: str | None = None  # why it takes no more work
        self.branch: Any = None  # its part in a capture, while one records its commands
        self.checked: Any = None  # the checker's counterpart of it

    @property
    def device_index(self) -> int:
        index: int = self.device.index
        return index

    def blockers(self) -> Sequence[Collection[Party]]:
        return () if self.blocker is None else [(self.blocker,)]

    def __str__(self) -> str:
        return f"stream {self.name!r}, at {self.queue[0]}" if self.queue else f"stream {self.name!r}"


class Joint(Party):
    """The subject of an operation that cannot end without those of other devices, as in a collective."""

    group: Any

    @property
    def lacks_a_call(self) -> bool:
        """Whether one of those has yet to be enqueued."""
        raise NotImplementedError

    @property
    def met(self) -> list[Operation]:
        """Those whose start its end follows, itself included. Empty until it has started."""
        raise NotImplementedError

    def notice_halt(self) -> None:
        """A fault has ended all work on some device, which it must not wait for."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Its operation has been dropped, so the others must not wait for it."""
        raise NotImplementedError


# When an operation ends, a stream that watches it goes on, and any other watcher is called with it.
Watcher = StreamState | Callable[[Operation], object]


class StreamHandle:
    """What the modules below `Stream` know of one."""

    state: StreamState


class SignalHandle:
    """What the core knows of an event or a notify."""

    signal: Any  # a `Signal`, or None


class StreamCount(dict[StreamState, int]):
    """How many of something each stream has. Streams with none are absent."""

    __slots__ = ()

    def add(self, stream: StreamState) -> None:
        self[stream] = self.get(stream, 0) + 1

    def remove(self, stream: StreamState) -> None:
        if self[stream] == 1:
            del self[stream]
        else:
            self[stream] -= 1


def function_name(fn: Any, default: str) -> str:
    try:
        return default if fn is None else str(fn.__name__)
    except Exception:  # a user's `__getattr__` may raise anything
        return default
