"""What a trace holds, as plain data. Times are in microseconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Clock = Literal["wall", "virtual"]
CLOCKS: dict[str, Clock] = {
    "kernel": "wall",
    "key-wait": "wall",
    "user": "wall",
    "launch": "virtual",
    "copy": "virtual",
    "callback": "virtual",
    "event-wait": "virtual",
}
WAITS = ("key-wait", "event-wait")


@dataclass(frozen=True, slots=True)
class TracedRun:
    """One execution of a graph's Init, main graph or DeInit, by the wall clock."""

    id: int
    graph: str
    part: str
    label: str | None
    start: float
    end: float
    outcome: str
    # The run whose kernel waits for this one. Runs may nest deeper than comparing them could recurse.
    parent: TracedRun | None = field(repr=False, compare=False)

    @property
    def duration(self) -> float:
        return self.end - self.start

    def __str__(self) -> str:
        if self.label is not None:
            return self.label
        return f"{self.graph}{'' if self.part == 'main' else ' ' + self.part} #{self.id}"


@dataclass(slots=True, unsafe_hash=True)
class Span:
    """Work or a wait. An unfinished one ends at the moment when the trace was read."""

    id: int
    name: str
    kind: str
    track: str
    start: float
    end: float
    run: TracedRun | None
    outcome: str  # "ok", "failed", "cancelled" or "unfinished"
    ready: float = field(repr=False)  # when its inputs and keys were there, or when it was enqueued
    details: Mapping[str, Any] = field(repr=False, hash=False)
    position: tuple[int, ...] = field(default=(), repr=False)  # its item in each enclosing map
    attempt: int = field(default=1, repr=False)
    # These chain through the whole trace, so comparing or printing them would recurse.
    after: Span | None = field(default=None, repr=False, compare=False)  # its end let this one start
    blocked_by: Span | None = field(default=None, repr=False, compare=False)  # its end let this wait end

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def clock(self) -> Clock:
        return CLOCKS[self.kind]

    def __str__(self) -> str:
        item = "".join([f"[{index}]" for index in self.position])
        attempt = f" (attempt {self.attempt})" if self.attempt > 1 else ""
        # In a wait's name they go with the node, or they would read as part of the key.
        node, *keys = self.name.partition(" waits for ") if self.kind == "key-wait" else [self.name]
        return "".join([node, item, attempt, *keys])


@dataclass(frozen=True, slots=True)
class Timeline:
    """A trace at one moment. The id of a span is its index."""

    spans: list[Span]  # the wall clock's by start, then the virtual clock's
    runs: list[TracedRun]  # by start, so a parent comes before its nested runs
    memory: list[tuple[str, float, int]]  # a counter's name, the virtual time, and the bytes in use
    findings: list[str]
