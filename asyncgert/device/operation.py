"""One step of a device program, and the queue that it waits in."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from asyncgert.errors import StateError
from asyncgert.source import Location
from asyncgert.waiting.waitfor import Party

if TYPE_CHECKING:
    from asyncgert.device.buffer import Operand
    from asyncgert.device.engine import Engine
    from asyncgert.device.owner import Owner
    from asyncgert.hooks import RunInfo
    from asyncgert.ordering.clocks import CheckedOp, CheckedStream

T = TypeVar("T")
_FEW_LANES = 16

# What an operation does when its turn comes. It returns False if it has parked or restarted its lane instead.
Action = Callable[["Operation"], bool]


class Operation:
    """The device's record of one call. `hooks.DeviceOperation` describes what observers may read."""

    __slots__ = (
        "action",
        "after",
        "code",
        "duration",
        "end",
        "enqueued",
        "id",
        "instruction",
        "kind",
        "label",
        "owner",
        "step",
        "stream",
        "subject",
        "watchers",
    )

    # `Engine.submit` fills these in: an `__init__` would add a call to the hottest path.
    id: int
    kind: str
    stream: Lane
    label: str | None
    subject: Any
    action: Action | None
    duration: float
    after: tuple[Operation, ...]
    owner: Owner
    code: CodeType | tuple[str, int]
    instruction: int
    enqueued: float
    end: float | None
    watchers: dict[Callable[[], object], Lane | None] | None  # each with the lane that it resumes, if any
    step: CheckedOp  # on a checked device

    # A million operations may be queued, so only those of the subclass pay for these.
    reads: tuple[Operand, ...] = ()
    writes: tuple[Operand, ...] = ()
    error: BaseException | None = None

    @property
    def start(self) -> float:
        return self.enqueued if self.end is None else self.end - self.duration

    @property
    def name(self) -> str:
        if self.label is not None:
            return str(self.label)
        if self.kind in ("launch", "callback"):
            return function_name(self.subject, self.kind)
        return self.kind if self.subject is None else f"{self.kind} {self.subject.name}"

    @property
    def run(self) -> RunInfo | None:
        return self.owner.run

    @property
    def site(self) -> tuple[str, int]:
        code = self.code
        if isinstance(code, tuple):
            return code
        # Finding the line costs more than the whole of enqueueing, so it waits until someone asks.
        sites, key = self.stream.engine.sites, (id(code), self.instruction)
        if key not in sites:
            lines = (line for start, end, line in code.co_lines() if start <= self.instruction < end)
            sites[key] = code, (code.co_filename, next(lines, None) or code.co_firstlineno)
        return sites[key][1]

    @property
    def where(self) -> str:
        return str(Location(*self.site))

    def watch(self, finished: Callable[[], object], resumes: Lane | None = None) -> None:
        if self.watchers is None:
            self.watchers = {finished: resumes}
        else:
            self.watchers[finished] = resumes

    def __str__(self) -> str:
        what = self.name if self.name.startswith(self.kind) else f"{self.kind} {self.name!r}"
        return f"{what} ({self.where})"


class Work(Operation):
    """An operation that touches memory or runs a user's function."""

    __slots__ = ("error", "reads", "writes")

    def __init__(self) -> None:
        self.reads = self.writes = ()
        self.error = None


class Lane(Party):
    """The queue behind a Stream.

    While it has operations, it is either in the engine's ready heap or has a `blocker`.
    """

    __slots__ = (
        "awaited",
        "blocker",
        "closed",
        "engine",
        "id",
        "is_blocking",
        "last",
        "name",
        "queue",
        "slots",
        "time",
        "track",
    )

    track: CheckedStream  # on a checked device

    def __init__(self, engine: Engine, id: int, name: str) -> None:
        self.engine = engine
        self.id = id
        self.name = name
        self.queue: deque[Operation] = deque()
        self.last: Operation | None = None
        self.time: float = 0  # when its previous operation ended
        self.blocker: Party | None = None
        self.awaited: list[Operation] | None = None  # the rest of a long `after` of its head, in reverse
        self.is_blocking = False  # the default-stream rule applies to it
        self.slots = 0  # event slots that its unfinished records hold
        self.closed: str | None = None  # why it takes no more work

    @property
    def is_default(self) -> bool:
        return self.id == 0

    def require_open(self) -> None:
        if self.closed:
            raise StateError(f"stream {self.name!r} takes no more work: {self.closed}")

    def resume(self) -> None:
        """What it was blocked on has ended. It carries on along `awaited`, so as not to start over."""
        while self.awaited:
            earlier = self.awaited.pop()
            if earlier.end is None:
                self.blocker = earlier.stream
                earlier.watch(self.resume, self)
                return
        self.blocker = None
        self.engine.begin(self)

    def blockers(self) -> Sequence[Collection[Party]]:
        return () if self.blocker is None else [(self.blocker,)]

    def __str__(self) -> str:
        return f"stream {self.name!r}, at {self.queue[0]}" if self.queue else f"stream {self.name!r}"


def function_name(fn: Any, default: str) -> str:
    try:
        return default if fn is None else str(fn.__name__)
    except Exception:  # a user's `__getattr__` may raise anything
        return default


def unfinished(operations: Iterable[Operation | None], *, to_wait: bool = False) -> list[Operation]:
    pending = []
    for op in filter(None, operations):
        if (timing := op.stream.engine.timing) is not None:
            timing.consulted(op, to_wait)
        if op.end is None:
            pending.append(op)
    return pending


def when_finished(operations: Iterable[Operation | None], then: Callable[[T], object], argument: T) -> None:
    """Call `then(argument)` once `operations` have all ended, which may be now. This moves no clock."""
    _Countdown(operations, then, argument)()


class _Countdown(Generic[T]):
    """One object, where closures would leave the cycle collector several to walk while work is queued."""

    __slots__ = ("_argument", "_operations", "_then")

    def __init__(
        self, operations: Iterable[Operation | None], then: Callable[[T], object], argument: T
    ) -> None:
        self._operations, self._then, self._argument = operations, then, argument

    def __call__(self) -> None:
        if pending := unfinished(self._operations):
            self._operations = tuple(pending[:-1])
            pending[-1].watch(self)
        else:
            self._then(self._argument)


class LaneMap(dict[Lane, T]):
    """Something for each lane that was used. It drops closed lanes that no longer matter.

    A run or a buffer may outlive any number of streams, and a lane does not know which maps have it. So a
    map sweeps itself each time that it has doubled.
    """

    _room = _FEW_LANES

    def put(self, lane: Lane, value: T) -> None:
        if len(self) > self._room:
            for other in [other for other in self if other.engine.may_forget(other)]:
                del self[other]
            self._room = _FEW_LANES + 2 * len(self)
        self[lane] = value


class LaneCount(dict[Lane, int]):
    """How many of something each lane has. Lanes with none are absent."""

    __slots__ = ()

    def add(self, lane: Lane) -> None:
        self[lane] = self.get(lane, 0) + 1

    def remove(self, lane: Lane) -> None:
        if self[lane] == 1:
            del self[lane]
        else:
            self[lane] -= 1
