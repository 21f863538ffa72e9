"""What a trace holds, as plain data. Times are in microseconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Clock = Literal["wall", "virtual"]
CLOCKS: dict[str, Clock] = {
    "kernel": "wall",
    "key-wait": "wall",
    "batch-wait": "wall",
    "shared": "wall",
    "flow-wait": "wall",
    "user": "wall",
    "step": "wall",
    "launch": "virtual",
    "copy": "virtual",
    "callback": "virtual",
    "collective": "virtual",
    "replay": "virtual",
    "event-wait": "virtual",
    "collective-wait": "virtual",
}
WAITS = ("key-wait", "batch-wait", "shared", "flow-wait", "event-wait", "collective-wait")
OVERLAYS = ("user", "replay", "step")  # their time is other spans', so they are on no path and are no work
SHARED_PARTS = ("batch", "cache")  # of the runs that make one call for several others


@dataclass(frozen=True, slots=True)
class TracedRun:
    """One execution of a graph's Init, main graph or DeInit, by the wall clock."""

    id: int
    """Counts up from 1 within the trace."""
    graph: str
    """The graph's name."""
    part: str
    """What ran: a graph's "init", "main" or "deinit", or a "batch" or "cache" call that runs share."""
    label: str | None
    """The `label` that the run was given, as text."""
    start: float
    """In microseconds since the trace's first event."""
    end: float
    """Likewise. An unfinished run ends at the moment when the trace was read."""
    outcome: str
    """One of "ok", "failed", "cancelled" and "unfinished"."""
    # Runs may nest deeply, so comparing or printing this would recurse.
    parent: TracedRun | None = field(repr=False, compare=False)
    """The run whose kernel waits for this one."""
    details: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Why it failed, as in a span's details: `error`, `raised_at` and `message`."""

    @property
    def duration(self) -> float:
        """In microseconds."""
        return self.end - self.start

    def __str__(self) -> str:
        if self.label is not None:
            return self.label
        return f"{self.graph}{'' if self.part == 'main' else ' ' + self.part} #{self.id}"


@dataclass(slots=True, unsafe_hash=True)
class Span:
    """Work or a wait. An unfinished one ends at the moment when the trace was read."""

    id: int
    """Its index in `trace.spans`."""
    name: str
    """The node, operation or `ag.span` that it shows. `str(span)` adds the position and the attempt."""
    kind: str
    """Such as "kernel", "key-wait", "launch", "collective" or "replay". The guide to tracing lists them."""
    track: str
    """Where it is drawn: the event loop, a thread or a stream, for example."""
    start: float
    """In microseconds of its `clock`."""
    end: float
    """In microseconds of its `clock`."""
    run: TracedRun | None
    """The run that it belongs to, if any."""
    outcome: str
    """One of "ok", "failed", "cancelled" and "unfinished"."""
    ready: float = field(repr=False)
    """When a kernel had its inputs and keys, or when device work was enqueued."""
    details: Mapping[str, Any] = field(repr=False, hash=False)
    """Further facts, such as `source` and `keys`. The guide to tracing lists them."""
    position: tuple[int, ...] = field(default=(), repr=False)
    """Its item in each enclosing map."""
    attempt: int = field(default=1, repr=False)
    """Counts up from 1 with each retry, and with a fallback."""
    # These two chain through the whole trace, so comparing or printing them would recurse.
    after: Span | None = field(default=None, repr=False, compare=False)
    """The span whose end let this one start."""
    blocked_by: Span | None = field(default=None, repr=False, compare=False)
    """For a wait, the span whose end let it end."""
    device: str | None = field(default=None, repr=False)
    """The group of tracks that it is in, such as "device", "device:1" or "rank 3". None on the host."""

    @property
    def duration(self) -> float:
        """In microseconds."""
        return self.end - self.start

    @property
    def clock(self) -> Clock:
        """Which clock its times are on: "wall" for the host, "virtual" for a device."""
        return CLOCKS[self.kind]

    def __str__(self) -> str:
        item = "".join([f"[{index}]" for index in self.position])
        attempt = f" (attempt {self.attempt})" if self.attempt > 1 else ""
        # "fetch[3] waits for db", since "fetch waits for db[3]" would seem to name another key.
        node, *keys = self.name.partition(" waits for ") if self.kind in WAITS else [self.name]
        return "".join([node, item, attempt, *keys])


@dataclass(slots=True)
class SpanTable:
    """Spans by column. The id of a span is its row, and links are ids.

    Analysis works on this, since an object for each of a million spans would have the cycle collector walk
    the whole heap several times.
    """

    name: list[str] = field(default_factory=list)
    kind: list[str] = field(default_factory=list)
    track: list[str] = field(default_factory=list)
    start: list[float] = field(default_factory=list)
    end: list[float] = field(default_factory=list)
    run: list[TracedRun | None] = field(default_factory=list)
    outcome: list[str] = field(default_factory=list)
    ready: list[float] = field(default_factory=list)
    details: list[Mapping[str, Any]] = field(default_factory=list)
    position: list[tuple[int, ...]] = field(default_factory=list)
    attempt: list[int] = field(default_factory=list)
    after: list[int | None] = field(default_factory=list)
    blocked_by: list[int | None] = field(default_factory=list)
    device: list[str] = field(default_factory=list)  # empty on the host

    def __len__(self) -> int:
        return len(self.name)

    def add(
        self,
        name: str,
        kind: str,
        track: str,
        start: float,
        end: float,
        run: TracedRun | None,
        outcome: str,
        ready: float,
        details: Mapping[str, Any],
        position: tuple[int, ...] = (),
        attempt: int = 1,
        device: str = "",
    ) -> int:
        """Add a span without links, and return its id."""
        self.name.append(name)
        self.kind.append(kind)
        self.track.append(track)
        self.start.append(start)
        self.end.append(end)
        self.run.append(run)
        self.outcome.append(outcome)
        self.ready.append(ready)
        self.details.append(details)
        self.position.append(position)
        self.attempt.append(attempt)
        self.after.append(None)
        self.blocked_by.append(None)
        self.device.append(device)
        return len(self.name) - 1

    def duration(self, id: int) -> float:
        return self.end[id] - self.start[id]

    def unlinked(self, id: int) -> Span:
        return Span(
            *(id, self.name[id], self.kind[id], self.track[id], self.start[id], self.end[id], self.run[id]),
            *(self.outcome[id], self.ready[id], self.details[id], self.position[id], self.attempt[id]),
            *(None, None, self.device[id] or None),
        )

    def linked(self) -> list[Span]:
        spans = list(map(self.unlinked, range(len(self))))
        for span, after, blocked_by in zip(spans, self.after, self.blocked_by, strict=True):
            span.after = None if after is None else spans[after]
            span.blocked_by = None if blocked_by is None else spans[blocked_by]
        return spans


class MemorySample(NamedTuple):
    counter: str
    time: float
    in_use: int  # bytes
    device: str


@dataclass(frozen=True, slots=True)
class Recording:
    """All that a trace holds at one moment. It is what gets saved, loaded and analysed."""

    spans: SpanTable  # the wall clock's by start, then the virtual clock's
    runs: list[TracedRun]  # by start, so a parent comes before its nested runs
    memory: list[MemorySample]
    findings: list[str]
