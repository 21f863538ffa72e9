"""What listeners implement, and what they are told."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class RunInfo:
    """One execution of a graph's Init, main graph or DeInit."""

    number: int  # counts up within a session
    graph: str
    part: Literal["init", "main", "deinit"]
    label: str | None


class NodeInfo(Protocol):
    """A node, as listeners see it. Its `str` says where it was added."""

    @property
    def name(self) -> str: ...
    @property
    def type(self) -> str: ...
    @property
    def compute_node(self) -> str | None: ...
    @property
    def keys(self) -> tuple[str, ...]: ...
    @property
    def runs_on(self) -> str: ...


class Subscriber(Protocol):
    """Hears of every run of a session. Subclass it and override what you need.

    A kernel's events come on the thread that runs it, so be quick and thread-safe. Every start gets its end,
    with the exception if there was one. A subscriber that raises is logged and disabled.
    """

    def model_start(self, run: RunInfo) -> None:
        return None

    def execute_start(self, run: RunInfo, node: NodeInfo) -> None:
        return None

    def execute_end(self, run: RunInfo, node: NodeInfo, error: BaseException | None) -> None:
        return None

    def model_end(self, run: RunInfo, error: BaseException | None) -> None:
        return None


class DeviceStream(Protocol):
    """A stream, as observers see it. The host itself has the id -1."""

    @property
    def id(self) -> int: ...
    @property
    def name(self) -> str: ...


class DeviceAllocation(Protocol):
    """One `alloc` or `alloc_host`. Live device allocations never overlap in `address`; reused ones do."""

    @property
    def id(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def pinned(self) -> bool: ...
    @property
    def pool(self) -> DeviceStream: ...


class DeviceRegion(Protocol):
    """A buffer, or a view of one."""

    @property
    def allocation(self) -> DeviceAllocation: ...
    def byte_ranges(self) -> Sequence[tuple[int, int]]: ...


class DeviceOperation(Protocol):
    """One device call, with an identity of its own. docs/device.md lists the kinds.

    The device clears `subject`, `reads`, `writes` and `after` once it has reported the end, so take what you
    need of those during the call.
    """

    @property
    def id(self) -> int: ...
    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def stream(self) -> DeviceStream: ...
    @property
    def run(self) -> RunInfo | None: ...
    @property
    def site(self) -> tuple[str, int]:
        """The file and line of the user's call, or of the node if a built-in kernel made it."""

    @property
    def subject(self) -> Any:
        """The event, notify, stream, allocation or function that it concerns."""

    @property
    def reads(self) -> Sequence[DeviceRegion | NDArray[Any]]: ...
    @property
    def writes(self) -> Sequence[DeviceRegion | NDArray[Any]]: ...
    @property
    def after(self) -> Sequence[DeviceOperation]:
        """What it follows besides its stream. A wait's record comes first; a notify's only at the end."""

    @property
    def enqueued(self) -> float: ...
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float | None: ...
    @property
    def error(self) -> BaseException | None: ...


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
