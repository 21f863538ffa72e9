"""A captured graph, and its replay.

A replay submits the captured commands again. Those of the first branch go on the replaying stream itself.
Each other branch gets a hidden stream, so that only the captured waits order it:

    stream:           replay, launch, record,        launch, wait, end_replay
    stream branch 1:                  wait, launch, record

So the engine, the checker and the trace see ordinary operations, each marked with the replay that it is in.
"""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from typing import Self

from asyncgert.device.capture import Capture, GraphPool, MemoryStep, Step
from asyncgert.device.core.driver import running_loop
from asyncgert.device.core.operation import Command, Operation, StreamState
from asyncgert.device.events import Marker
from asyncgert.device.launch import inject_failure
from asyncgert.device.owners.owner import Resource
from asyncgert.device.state import DeviceState
from asyncgert.errors import CaptureError, DeviceArgumentError, StateError
from asyncgert.hooks import Replayed
from asyncgert.source import users_line

# The stream whose `with stream.capture():` block the caller is in.
_capturing: ContextVar[StreamState | None] = ContextVar("asyncgert.capturing", default=None)


def default_pool(device: DeviceState, default: StreamState) -> StreamState:
    """The stream whose pool serves an allocation that names none."""
    stream = _capturing.get() if device.engine.captures else None
    return stream if stream is not None and stream.branch and stream.device is device else default


class CapturedGraph:
    """Work that `with stream.capture()` has recorded, for `stream.replay`."""

    def __init__(self, origin: StreamState, name: str | None, pool: GraphPool | None) -> None:
        engine = origin.device.engine
        if not (pool is None or (isinstance(pool, GraphPool) and pool.engine is engine)):
            raise DeviceArgumentError(f"`pool` must be the `.pool` of a graph of this device, not {pool!r}")
        self.name = engine.new_name("graph") if name is None else name
        """What errors, findings and traces call it."""
        self.pool = pool or GraphPool(engine, f"the pool of {self.name}")
        """Where the memory that was allocated during its capture comes from."""
        self._origin = origin
        self._device: DeviceState = origin.device
        self._capture: Capture | None = None
        self._steps: list[Step | MemoryStep] = []
        self._last: Operation | None = None  # the end of its latest replay

    def __enter__(self) -> Self:
        if self._capture is not None:
            raise StateError(f"{self!r} has been captured already; call `stream.capture()` for another")
        self._device.admit(self._origin)
        call = self._device.host_call("create")
        self._capture = Capture(self._origin, self.name, call.site, self.pool)
        self.pool.graphs += 1
        self._resource = Resource(self, call, partial(_leave_pool, self._device), self.pool)
        self._outer = _capturing.get()
        _capturing.set(self._origin)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._capture is not None
        _capturing.set(self._outer)
        try:
            self._capture.end(self._device.host_call("create").site, error)
        finally:
            # Events and allocations go on naming the capture, and must not keep the graph's buffers alive.
            steps, self._capture.steps = self._capture.steps, []
            if self._capture.failure is None:
                self._steps = steps
            else:
                self._resource.end("its capture failed")

    def close(self) -> None:
        """Refuse further replays. Its pool's memory comes back with the last graph that shares it."""
        if self._capture is not None and not self._device.closed:
            self._device.admit()
            if self._capture.is_active:
                raise StateError(f"{self!r} is still being captured; close it after its `with` block")
            self._resource.end("it was closed")
            self._steps = []

    def replay_on(self, stream: StreamState) -> None:
        capture, device = self._checked_capture(stream), self._device
        begin = self._mark(stream, "replay", users_line())
        streams = [stream, *(device.branch_stream(stream, branch) for branch in capture.branches[1:])]
        where = partial(Replayed, self.name, begin.id, begin.site, stream.name)
        records: dict[int | None, Operation] = {}
        for position, step in enumerate(self._steps):
            if isinstance(step, MemoryStep):
                device.engine.observers.tell("memory_was_replayed", *step)
                continue
            on = streams[step.branch]
            replayed = where(capture.branches[step.branch].stream.name, step.id)
            command = step.command._replace(
                prepare=partial(_prepare, step.command, replayed, records.get(step.after))
            )
            op = on.device.submit(on, *command, is_admitted=True)
            if op.kind == "record":
                records[position] = op
        self._last = self._mark(stream, "end_replay", begin.site)

    def _mark(self, stream: StreamState, kind: str, site: tuple[str, int]) -> Operation:
        # The operation must not refer to the graph, or a run's end would take that for still in use.
        prepare = partial(_follow, self._last) if kind == "replay" else None
        label = f"replay {self.name}"
        return self._device.submit(stream, kind, site, self.pool, prepare, label=label, is_admitted=True)

    def _checked_capture(self, stream: StreamState) -> Capture:
        capture = self._capture
        if capture is None or (capture.is_active and stream.branch is None):
            raise CaptureError(f"{self!r} has not been captured yet; replay it after its `with` block")
        capture.require_unspoiled()
        if self._resource.ended:
            raise StateError(f"{self!r} can no longer be replayed: {self._resource.ended}")
        if stream.device is not self._device:
            raise DeviceArgumentError(
                f"{self!r} was captured on another device; replay it on a stream of that"
            )
        for command in (step.command for step in self._steps if isinstance(step, Step)):
            if command.kind == "callback" and running_loop() is None:
                raise StateError(
                    f"{self!r} has a callback, which runs on the event loop; replay it from a coroutine"
                )
            if isinstance(marker := command.subject, Marker) and marker.resource.ended:
                raise StateError(f"{self!r} needs {marker!r}, which is gone: {marker.resource.ended}")
        return capture

    def __repr__(self) -> str:
        return f"<CapturedGraph {self.name!r}>"


def _follow(last_replay: Operation | None, op: Operation) -> None:
    if last_replay is not None and last_replay.stream is not op.stream:
        op.after = (last_replay,)


def _prepare(command: Command, replayed: Replayed, record: Operation | None, op: Operation) -> None:
    op.site, op.replayed = command.site, replayed
    op.prepare = command.prepare  # so that an operation that has ended keeps no operand alive
    if record is not None:
        op.after = (record,)
    if command.kind == "launch" and op.stream.device.launch_failures:
        inject_failure(op)
    elif command.prepare is not None:
        command.prepare(op)


def _leave_pool(device: DeviceState, graph: Resource) -> None:
    pool: GraphPool = graph.state
    pool.graphs -= 1
    if not pool.graphs:
        device.engine.observers.tell("pool_was_released", pool)
        for peer in device.peers:
            peer.on_pool_released(pool)
