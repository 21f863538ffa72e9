"""What listeners implement, and what they are told."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from numpy.typing import NDArray

Method = TypeVar("Method", bound=Callable[..., None])
Outcome = Literal["unfinished", "ok", "failed", "cancelled"]
Part = Literal["init", "main", "deinit", "batch", "cache"]


def outcome_of(error: BaseException | None) -> Outcome:
    return "ok" if error is None else "cancelled" if isinstance(error, asyncio.CancelledError) else "failed"


@dataclass(slots=True, eq=False, weakref_slot=True)  # not frozen, which would make it four times as slow
class RunInfo:
    """One execution of a graph's Init, main graph or DeInit, or of a call that several runs share."""

    number: int
    """Counts up within a session."""
    graph: str
    """The graph's name."""
    part: Part
    """Which part of the graph runs: "init", "main" or "deinit". A shared call has "batch" or "cache"."""
    label: str | None
    """The `label` that the run was given."""
    parent: Execution | None = None
    """The kernel that waits for it, if subscribers hear of that one's run."""
    members: int = 0
    """The size of a batch, and otherwise 0."""


class NodeInfo(Protocol):
    """A node, as listeners see it. Its `str` says where it was added."""

    @property
    def name(self) -> str:
        """Unique within its graph."""

    @property
    def type(self) -> str:
        """Its kernel's name."""

    @property
    def compute_node(self) -> str | None:
        """The operator that it belongs to."""

    @property
    def keys(self) -> tuple[str, ...]:
        """Those that were known when the graph was built."""

    @property
    def runs_on(self) -> str:
        """One of "loop", "thread", "compute" or "pool"."""

    @property
    def location(self) -> tuple[str, int]:
        """The file and line that added it."""


@dataclass(slots=True, eq=False)
class Execution:
    """One call of one kernel. The scheduler fills it in as it goes, and it holds no values."""

    run: RunInfo
    """The run that it is part of."""
    node: NodeInfo
    """The node whose kernel is called."""
    number: int
    """Counts up from 1 within the run."""
    cause: int
    """The number of the execution whose end made this one ready; 0 for the start of the run."""
    position: tuple[int, ...] = ()
    """Its item in each enclosing map."""
    attempt: int = 1
    """Counts from 1. A fallback counts as one more."""
    start: float = 0.0
    """By `time.perf_counter`; 0 until it has its keys and its thread."""
    thread: int = 0
    """Where it runs, as `threading.get_ident` gives it."""
    end: float | None = None
    """By `time.perf_counter`; None until then."""
    outcome: Outcome = "unfinished"
    """One of "unfinished", "ok", "failed" or "cancelled"."""


@dataclass(slots=True, eq=False)
class Production(Execution):
    """The execution of a generator of `g.produce`."""

    items: int = 0
    """How many it has yielded. This is final at its end."""


@dataclass(slots=True, eq=False)
class Wait:
    """A node's wait for a batch, a cache or a flow. It is filled in like an Execution."""

    kind: Literal["batch", "cache", "flow", "readers"]
    """What it waits for. A generator that is paused waits for its "readers"."""
    execution: Execution
    """The node's. One with a batch or a cache never starts, as the shared run calls its kernel."""
    start: float
    """By `time.perf_counter`."""
    detail: str = ""
    """For a cache "hit", "miss" or "joined". For a flow, the name of its node."""
    shared: RunInfo | None = None
    """The run of the batch or of the cache's call, once that has begun."""
    began: float | None = None
    """When that run began, or when the node joined it."""
    end: float | None = None
    """None until the wait is over."""
    outcome: Outcome = "unfinished"
    """One of "unfinished", "ok", "failed" or "cancelled"."""


@dataclass(slots=True, eq=False)
class UserSpan:
    """One `with ag.span(name):` inside a kernel. It is filled in like an Execution."""

    name: str
    """As given to `ag.span`."""
    execution: Execution
    """The kernel around it."""
    start: float
    """By `time.perf_counter`."""
    end: float | None = None
    """None until the block is left."""
    outcome: Outcome = "unfinished"
    """One of "unfinished", "ok", "failed" or "cancelled"."""


def describe_node(name: str, compute_node: str | None, where: object) -> str:
    operator = "" if compute_node in (None, name) else f" of {compute_node!r}"
    return f"node {name!r}{operator} (added at {where})"


def describe_section(where: object) -> str:
    return f"the critical section at {where}"


class SectionOwner(str):
    """A critical section's description, which also has its `location` as data."""

    location: tuple[str, int]


class KeyRequest(Protocol):
    """A node's or a critical section's request for keys."""

    @property
    def names(self) -> tuple[str, ...]:
        """The keys that it asks for."""

    @property
    def owner(self) -> NodeInfo | str:
        """The node, or where the critical section is."""

    @property
    def execution(self) -> Execution | None:
        """The node's. For a critical section, that of the kernel around it, if subscribers hear of it."""

    @property
    def paced_by(self) -> tuple[str, ...]:
        """Those of its keys at which it had to wait only for the rate."""

    @property
    def active(self) -> bool:
        """Whether it holds its keys now."""

    @property
    def error(self) -> Exception | None:
        """Why it was refused."""


def needs_ahead(most: int) -> Callable[[Method], Method]:
    """Marks a `key_wait_start` that needs only so many holders of each key. A key may have thousands."""

    def mark(method: Method) -> Method:
        vars(method)["most_ahead"] = most
        return method

    return mark


def errors_only(method: Method) -> Method:
    """Marks an `execute_end` that is not called for kernels that succeed, and so costs those nothing."""
    vars(method)["errors_only"] = True
    return method


class Subscriber(Protocol):
    """Hears of every run of a session. Subclass it and override what you need.

    Events come from the loop and from kernels' threads, so be quick and thread-safe. Every start gets its
    end, with the exception if there was one. A subscriber that raises is logged and disabled.
    """

    def model_start(self, run: RunInfo) -> None:
        """Called in the context that the run's kernels will copy."""
        return

    def model_end(self, run: RunInfo, error: BaseException | None) -> None:
        """The run has ended, and so have its guarders and its device work."""
        return

    def execute_start(self, execution: Execution) -> None:
        """Called in the kernel's own context."""
        return

    def execute_end(self, execution: Execution, error: BaseException | None) -> None:
        """A kernel has returned, or raised `error`."""
        return

    def key_wait_start(self, request: KeyRequest, ahead: Sequence[KeyRequest]) -> None:
        """`ahead` are those that hold or have reserved the keys that it lacks."""
        return

    def key_wait_end(self, request: KeyRequest, released_by: KeyRequest | None) -> None:
        """`released_by` made way for it. None if it gave up or was refused."""
        return

    def wait_start(self, wait: Wait) -> None:
        """A node has come to its batch or its cache, or a kernel has begun to wait on a flow."""
        return

    def wait_end(self, wait: Wait, error: BaseException | None) -> None:
        """That wait is over."""
        return

    def span_start(self, span: UserSpan) -> None:
        """A kernel has entered `with ag.span(name):`."""
        return

    def span_end(self, span: UserSpan, error: BaseException | None) -> None:
        """The kernel has left that block."""
        return

    def loop_blocked(self, execution: Execution, seconds: float) -> None:
        """A kernel kept the event loop for over a millisecond. This may come after its end."""
        return


class Chooser(Protocol):
    """Decides what the scheduler otherwise leaves to chance. A loop offers one as `asyncgert_chooser`."""

    def pick_node(self, count: int) -> int:
        """Which of `count` ready nodes goes next. Without a chooser it would be number 0."""

    def should_yield(self) -> bool:
        """Whether a worker lets the loop turn before its next node."""

    def steps_by_hand(self, task: asyncio.Task[Any], generator: object) -> None:
        """`task` waits wherever `generator` does, though that is not in its chain of awaits."""

    def stand_in(self, pool: Executor) -> Executor:
        """What runs `pool`'s work instead. The loop's own `run_in_executor` covers the session's threads."""

    def device_bound(self, device: Any) -> None:
        """A device was made or entered on this loop."""


class DeviceStream(Protocol):
    """A stream, as observers see it. The host itself has the id -1."""

    @property
    def id(self) -> int:
        """Counts up from 0, which is the default stream."""

    @property
    def name(self) -> str:
        """As it was given, or one that the device made up. On a peer it ends in `:` and that one's index."""

    @property
    def device_index(self) -> int:
        """The `index` of its device."""


@dataclass(frozen=True, slots=True)
class Replayed:
    """Where an operation of a replay comes from. The operation's own `site` is the line that was captured."""

    graph: str
    """The graph's name."""
    id: int
    """That of the replay's first operation, whose kind is `"replay"`."""
    site: tuple[str, int]
    """The file and line of the call of `replay`."""
    stream: str
    """The name of the stream that replays the graph."""
    captured_on: str
    """The name of the stream on which the operation was captured."""
    captured_id: int
    """The `id` of the call that was captured."""


@dataclass(frozen=True)
class CollectivePart:
    """One rank's part in a collective or in transfers, and how far it has got.

    If the other ranks are in other processes, the part is a launch whose subject is one of these, with the
    first three fields.
    """

    communicator: str
    """The communicator's name."""
    rank: int
    """Within that communicator."""
    meetings: tuple[str, ...]
    """A name for the collective, or for each transfer of a batch. Only the parts that meet it share one."""
    arrived: float | None = None
    """When its stream reached it."""
    began: float | None = None
    """When it stopped waiting for the other ranks."""
    last_rank: int | None = None
    """The rank that arrived last, once all have."""
    last_id: int | None = None
    """The `id` of that rank's operation."""
    absent: tuple[int, ...] = ()
    """The ranks that have not arrived."""
    was_dropped: bool = False
    """Whether its run was given up, or its device was closed or failed."""


class Collective(Protocol):
    """The subject of an operation of the kind `"collective"`."""

    @property
    def progress(self) -> CollectivePart:
        """As it stands now. Any thread may ask."""


class DeviceAllocation(Protocol):
    """One `alloc` or `alloc_host`. Live device allocations never overlap in `address`; reused ones do."""

    @property
    def id(self) -> int:
        """Counts up from 1."""

    @property
    def name(self) -> str:
        """As it was given, or one that the device made up."""

    @property
    def nbytes(self) -> int:
        """Its size, before rounding."""

    @property
    def address(self) -> int:
        """Where it starts in device memory. 0 if it is pinned or empty."""

    @property
    def pinned(self) -> bool:
        """Whether it is host memory."""

    @property
    def pool(self) -> DeviceStream:
        """The stream whose pool it came from, or the host if it is pinned."""


class DeviceRegion(Protocol):
    """A buffer, or a view of one."""

    @property
    def allocation(self) -> DeviceAllocation:
        """The memory that it is a part of."""

    def byte_ranges(self) -> Sequence[tuple[int, int]]:
        """The bytes of that allocation which it names, as sorted, separate `(start, stop)` pairs."""


class DeviceOperation(Protocol):
    """One device call, with an identity of its own. docs/device.md lists the kinds.

    The device clears `subject`, `reads`, `writes` and `after` once it has reported the end, so take what you
    need of those during the call.
    """

    @property
    def id(self) -> int:
        """Counts up in the order of the host's calls."""

    @property
    def kind(self) -> str:
        """Such as `"launch"`, `"record"` or `"free"`."""

    @property
    def name(self) -> str:
        """As it was given, or else made from its function or its subject."""

    @property
    def stream(self) -> DeviceStream:
        """The stream that it is queued on, or the host."""

    @property
    def run(self) -> RunInfo | None:
        """The run that made the call, if one did."""

    @property
    def site(self) -> tuple[str, int]:
        """The file and line of the user's call, or of the node if a built-in kernel made it."""

    @property
    def subject(self) -> Any:
        """The event, notify, stream, allocation, function or collective that it concerns."""

    @property
    def reads(self) -> Sequence[DeviceRegion | NDArray[Any]]:
        """The buffers and arrays that it reads."""

    @property
    def writes(self) -> Sequence[DeviceRegion | NDArray[Any]]:
        """The buffers and arrays that it writes."""

    @property
    def after(self) -> Sequence[DeviceOperation]:
        """What it follows besides its stream. A wait's record comes first; a notify's only at the end."""

    @property
    def enqueued(self) -> float:
        """The virtual time of the call, in microseconds."""

    @property
    def start(self) -> float:
        """When it began. This is final only once it has ended."""

    @property
    def end(self) -> float | None:
        """When it ended, or None while it is queued."""

    @property
    def error(self) -> BaseException | None:
        """What its function raised, if it failed."""

    @property
    def replayed(self) -> Replayed | None:
        """Its place in a replay, if it is part of one."""


class Observer(Protocol):
    """Sees every operation of a device, on its event loop. Subclass it and override what you need.

    It must not call the device. An observer that raises is logged and disabled.
    """

    def submitted(self, op: DeviceOperation) -> None:
        """In the host's order: work was enqueued, the host acted, or a synchronise or true query ended."""
        return

    def finished(self, op: DeviceOperation) -> None:
        """In the order of execution: enqueued work has ended, and its `start` and `end` are final."""
        return
