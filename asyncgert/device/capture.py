"""Recording commands in place of running them, and the calls that hardware refuses meanwhile.

A capture starts on one stream. Another stream joins it by waiting for an event that was recorded in it, and
the first stream must wait for all that one's work before the end. Each stream that takes part is a *branch*:

    a (branch 0):  launch, record e,          launch, wait_stream(b)
    b (branch 1):            wait e, launch

The result is a list of steps in the host's order. Each is a command and its branch, and a wait also names the
step of its record. Work on a stream that never joins runs at once, as ever.

A refused call spoils the capture, as on hardware: all further calls in it raise too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from asyncgert.device.core.engine import Engine
from asyncgert.device.core.operation import Command, Operation, StreamHandle, StreamState
from asyncgert.errors import CaptureError
from asyncgert.ordering.findings import Finding, quote

Site = tuple[str, int]
_AFTER_THE_END = "move it to before the capture, or to after its end"


class GraphPool:
    """The memory of one graph, or of several that share it. Pass it as a later capture's `pool`."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine = engine
        self.name = name
        """What findings call it."""
        self.graphs = 0  # that are open

    def __repr__(self) -> str:
        return f"<GraphPool {self.name!r}>"


class Step(NamedTuple):
    command: Command
    branch: int
    id: int  # of the call that was captured
    after: int | None = None  # for a wait: the position of its record


class MemoryStep(NamedTuple):
    """An allocation or a free of the pool's memory. A replay moves no block, but the checker hears of it."""

    kind: str
    allocation: Any


@dataclass(slots=True, eq=False)
class Branch:
    capture: Capture
    stream: StreamState
    number: int
    seen: dict[int, int] = field(default_factory=dict)  # for each branch, the id of the work that it follows
    last_work: Operation | None = None
    last_record: Point | None = None


class Point(NamedTuple):
    """A record in a capture."""

    capture: Capture
    position: int
    seen: dict[int, int]
    site: Site


class Capture:
    def __init__(self, origin: StreamState, name: str, site: Site, pool: GraphPool) -> None:
        self.name, self.site, self.pool = name, site, pool
        self.engine: Engine = origin.device.engine
        self.id = self.engine.count
        self.steps: list[Step | MemoryStep] = []
        self.branches: list[Branch] = []
        self.failure: str | None = None
        self._finding: Finding | None = None  # for that failure
        self.at_end: list[Callable[[], object]] = []
        if origin.branch is not None:
            origin.branch.capture.refuse(site, "capture", "a capture begins inside another", _AFTER_THE_END)
        if origin.is_default:
            fix = "capture on another stream, and replay on this one"
            self.refuse(site, "capture", "the default stream cannot be captured", fix)
        self.engine.captures[self] = None
        self._join(origin)

    @property
    def is_active(self) -> bool:
        return self in self.engine.captures

    def end(self, site: Site, error: BaseException | None) -> None:
        """`error` is what ended the block, if anything. Otherwise this raises if the capture has failed."""
        del self.engine.captures[self]
        works = [branch.last_work for branch in self.branches]
        for branch in self.branches:
            branch.stream.branch = branch.last_work = branch.last_record = None
        while self.at_end:
            self.at_end.pop()()
        if error is not None:
            self.failure = self.failure or f"its block raised {type(error).__name__}"
            return
        self.require_unspoiled()
        origin = self.branches[0]
        for branch, work in zip(self.branches, works, strict=True):
            if work is not None and origin.seen.get(branch.number, 0) < work.id:
                name, first = branch.stream.name, origin.stream.name
                problem = f"stream {name!r} took part in a capture, and has not been joined at its end"
                fix = f"let stream {first!r} wait for stream {name!r} before the capture ends"
                self.refuse(site, "the capture's end", problem, fix, work)

    def require_unspoiled(self) -> None:
        if self.failure is not None:
            error = CaptureError(
                f"the capture of {self.name!r} has failed, as {self.failure}; capture it anew"
            )
            error.finding = self._finding
            raise error

    def refuse(
        self, site: Site, name: str, problem: str, fix: str, work: Operation | None = None
    ) -> NoReturn:
        """The call `name` at `site` is illegal. `work` is a captured operation that it concerns."""
        lines = [problem, f"{name} is at", f"  {quote(site)}"]
        if work is not None:
            lines += f"{work.name!r} was captured at", f"  {quote(work.site)}"
        lines += f"the capture of {self.name!r} began at", f"  {quote(self.site)}"
        ops, sites = ((name,), (site,)) if work is None else ((work.name, name), (work.site, site))
        finding = Finding("illegal-capture", ops, fix, message="\n".join(lines), sites=sites)
        error = CaptureError("\n  ".join([*lines, fix]))
        if self.failure is None or not self.is_active:  # what follows the first refusal is only its echo
            self.engine.observers.tell("bug_was_found", finding)
        if self.failure is None and (self.is_active or work is not None):
            self.failure, self._finding = problem, finding
        error.finding = self._finding if self.is_active else finding
        raise error

    def add(self, op: Operation, point: Point | None) -> None:
        """Record `op`. `point` is the record that it waits for, if that is in a capture."""
        self.require_unspoiled()
        branch: Branch = op.stream.branch or self._join(op.stream)
        op.id = self.engine.count = self.engine.count + 1
        command, position = op.command, len(self.steps)
        if _is_plain_order(op):  # a replay pairs these itself, and leaves the event alone
            command = command._replace(subject=None, prepare=None, label=op.name)
            if op.kind == "record":
                branch.last_record = Point(self, position, dict(branch.seen), op.site)
                if not isinstance(op.subject, StreamHandle):
                    op.subject.captured, op.subject.latest_record = branch.last_record, None
            elif point is not None:
                branch.seen |= {each: id for each, id in point.seen.items() if id > branch.seen.get(each, 0)}
        else:
            branch.seen[branch.number], branch.last_work = op.id, op
        self.steps.append(Step(command, branch.number, op.id, point and point.position))

    def _join(self, stream: StreamState) -> Branch:
        stream.branch = branch = Branch(self, stream, len(self.branches))
        self.branches.append(branch)
        return branch


def divert(op: Operation) -> bool:
    """While some capture is active: record `op` if it belongs to one, or raise if it is illegal."""
    stream = op.stream
    if stream.is_default:
        _refuse_default_stream(op.site, op.name, stream)
    capture: Capture | None = stream.branch and stream.branch.capture
    point = None
    if op.kind == "wait" and _is_plain_order(op):
        point = _awaited_point(op, capture)
        capture = capture or (point.capture if point is not None else None)
    if capture is None:
        return False
    if stream.is_default:
        fix = "do this work on a stream that takes part in the capture, or outside the capture"
        capture.refuse(op.site, op.name, f"stream {stream.name!r} cannot join a capture", fix)
    if op.kind in ("stall", "replay"):
        capture.refuse(op.site, op.name, f"a {op.kind} cannot be captured", _AFTER_THE_END)
    capture.add(op, point)
    return True


def refuse_host_wait(call: str, site: Site, device: Any, subject: Any) -> None:
    """Raise if the host may not synchronise with, or query, a stream, an event or (for None) the device."""
    if subject is None:
        branches = [branch for capture in device.engine.captures for branch in capture.branches]
        capture = next((branch.capture for branch in branches if branch.stream.device is device), None)
        problem = "the host waits for the device during a capture"
    elif isinstance(subject, StreamHandle):
        if subject.state.is_default:
            _refuse_default_stream(site, call, subject.state)
        capture = subject.state.branch and subject.state.branch.capture
        problem = f"the host asks for the work of stream {subject.state.name!r}, which is being captured"
    else:
        capture = subject.captured and subject.captured.capture
        problem = f"the host asks about event {subject.name!r}, whose latest record was only captured"
    if capture is not None:
        capture.refuse(site, call, problem, f"captured work does not run, so {_AFTER_THE_END}")


def _is_plain_order(op: Operation) -> bool:
    """A record or a wait that pairs as it is enqueued. Signals and external events pair in each replay."""
    if op.kind not in ("record", "wait") or op.subject is None:  # a replay's, which it pairs itself
        return False
    return isinstance(op.subject, StreamHandle) or op.subject.kind in ("default", "strict")


def _awaited_point(wait: Operation, capture: Capture | None) -> Point | None:
    """The record that `wait` follows, if that is in an active capture. `capture` is the wait's own."""
    other = wait.subject
    is_stream = isinstance(other, StreamHandle)
    point: Point | None = (
        other.state.branch and other.state.branch.last_record if is_stream else other.captured
    )
    is_recorded = is_stream or other.latest_record is not None
    if capture is None:
        return point if point is not None and point.capture.is_active else None
    if point is not None and point.capture is not capture:
        problem = f"a captured stream waits for work that was captured in {point.capture.name!r}"
        capture.refuse(wait.site, wait.name, problem, "order the two graphs' replays instead")
    if point is None and is_recorded:
        fix = "wait before the capture begins and before each replay, or use an external event"
        capture.refuse(wait.site, wait.name, "a captured stream waits for work outside the capture", fix)
    return point


def _refuse_default_stream(site: Site, name: str, default: StreamState) -> None:
    device = default.device
    for capture in device.engine.captures:
        for stream in (branch.stream for branch in capture.branches if branch.stream.device is device):
            if stream.is_blocking or device.profile.vendor == "ascend":
                why = "which is a blocking one" if stream.is_blocking else "which Ascend forbids"
                problem = f"the default stream is used during the capture of stream {stream.name!r}, {why}"
                capture.refuse(site, name, problem, f"use another stream, or {_AFTER_THE_END}")
