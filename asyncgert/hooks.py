"""What listeners implement, and what they are told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol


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
