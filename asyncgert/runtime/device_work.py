"""A run's side of the session's device: its queued work, its faults and what it has made there.

A kernel that launches returns at once, so a run's kernels end before its device work does. `DeviceWork` is
the owner of all that the run's context does on the device, and finishes the run in three steps: it waits for
that work, raises its first fault, and takes back what the run made.

A node with a retry or a fallback needs the same on a smaller scale, so each of its attempts gets an
`AttemptWork`. If the attempt fails, its work is waited for and its buffers come back before the next one
starts. Otherwise the run takes them over.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from asyncgert import source
from asyncgert.device import Device
from asyncgert.device.lowlevel import (
    DeviceControls,
    Fault,
    Operation,
    Owner,
    StreamState,
    current_owner,
    owner_context,
)
from asyncgert.errors import DeadlockError, DeviceArgumentError
from asyncgert.scheduler.failure import add_note, summary
from asyncgert.scheduler.keys import KeyTable
from asyncgert.scheduler.ready import WorkerState
from asyncgert.scheduler.run import Run
from asyncgert.waiting.holding import Hold
from asyncgert.waiting.key import Request
from asyncgert.waiting.outlast import start_hidden, wait_out


class SharedDevice:
    """The session's device, and what it has to know of the session's runs."""

    def __init__(self, device: Device) -> None:
        if not isinstance(device, Device):
            raise DeviceArgumentError(f"a session's device must be an ag.Device(), not {device!r}")
        self.device = device
        self.controls = DeviceControls(device)
        self.maybe_ready: dict[Run, None] = {}  # the runs that use it and may have ready kernels
        self.controls.hold_clock_while(self._has_ready_kernels)

    def on_key_wait(self, keys: KeyTable, request: Request) -> None:
        """A run that waits for a key keeps its leases meanwhile, which may close a cycle."""
        if (owner := current_owner()) is not None:
            keys.charge(request, owner.holds())
        self.controls.serve_leases()

    def _has_ready_kernels(self) -> bool:
        # The wall clock decides where a worker yields, so the device must not run then.
        while self.maybe_ready and not next(reversed(self.maybe_ready)).ready.idle_workers:
            self.maybe_ready.popitem()
        return bool(self.maybe_ready)


class DeviceWork(Owner):
    """Owns every device call that is made under the run's context. To the run, it is its `QueuedWork`."""

    __slots__ = ("_controls", "_holds_clock", "_is_given_up", "_run", "_shared", "_stuck", "_worker")

    def __init__(self, shared: SharedDevice, run: Run, detached: bool, is_expected: bool) -> None:
        super().__init__(shared.controls.host, run.info, None if detached else current_owner())
        self.hold = Hold(run.loop)
        self._shared, self._controls = shared, shared.controls
        self._run: Run | None = run
        self._worker: WorkerState | None = None
        self._stuck: DeadlockError | None = None
        self._is_given_up = False
        self._holds_clock = is_expected  # or else from its first call
        run.context.run(owner_context.set, self)
        run.queued = self
        self.worker_is_idle()

    @property
    def is_stopping(self) -> bool:
        return self._is_given_up or (self._run is not None and self._run.is_stopping)

    def give_up(self) -> None:
        """It is cancelled while it waits for its work."""
        self._is_given_up = True
        self._controls.reconsider_waits()

    def streams_at_risk(self) -> Iterable[StreamState]:
        # A kernel's `finally` runs before its run hears of the error.
        return self.last if sys.exception() is not None or self.is_stopping else ()

    def includes(self, other: Owner) -> bool:
        return other.run is self.run

    def owner_of(self, op: Operation, host: Owner) -> Owner:
        run = self._run
        if run is not None and op.kind not in ("read", "write"):  # those may come from a thread
            if not self._holds_clock:
                self._holds_clock = True
                self.worker_is_idle()
            if source.is_ours(op.site[0]):
                self._blame_node(op, run)
        return self.nearest_live(host)

    def worker_is_idle(self) -> None:
        if self._holds_clock and self._run is not None:
            self._shared.maybe_ready.setdefault(self._run)

    def _blame_node(self, op: Operation, run: Run) -> None:
        """A built-in kernel has no line of the user's above it, so give the line that added its node."""
        task = asyncio.current_task(run.loop)
        if self._worker is None or self._worker.task is not task:
            self._worker = next(
                (worker for worker in reversed(run.ready.workers) if worker.task is task), None
            )
        if self._worker is not None and self._worker.step is not None:
            op.site = self._worker.step.node.location

    async def around(self, execution: Awaitable[None]) -> None:
        """Await the run's kernels, then its device work, and raise its fault."""
        assert self._run is not None and self.run is not None
        run, failed = self._run, True
        try:
            try:
                await execution
            finally:
                if self.last:
                    await self._drain_in(run.context.copy())
            if self._stuck is not None:
                raise self._stuck
            if self.last:
                self._controls.raise_fault(self)
            failed = False
        except BaseException as error:
            _note_fault(self, error)
            raise
        finally:
            self.ended = True
            self._run = self._worker = self._stuck = self.unreported = self.latest_fault = None
            run.queued = None
            self._shared.maybe_ready.pop(run, None)
            self.last.clear()
            if self.run.part == "init":  # its guarders are still to come, so the executor gives back for it
                self._controls.serve_leases()
            elif self.resources or self.loans:
                self.give_back(failed)

    def give_back(self, failed: bool) -> None:
        """Everything comes back, except what a successful run made and someone still refers to."""
        assert self.run is not None
        successor = self.nearest_live(self.host) if self.run.part == "main" else self.host
        self._controls.take_back(self, None if failed else successor)

    async def isolate(self, making: Awaitable[None], is_recoverable: Callable[[Exception], bool]) -> None:
        """Await one attempt at a node, under an owner of its own."""
        assert self._run is not None
        attempt = AttemptWork(self)
        owner_context.set(attempt)
        try:
            await making
        except Exception as error:
            if attempt.heard_of_runs_fault:
                self._run.stop()  # another attempt would find no fault, and go on with wrong bytes
            elif not self._run.is_stopping and is_recoverable(error):
                await _wait_out_work(self._controls, attempt, partial(self._controls.drain, attempt), None)
                _note_fault(attempt, error)
                self._controls.take_back(attempt, None)
            raise
        finally:
            self._controls.share_work(attempt, self)
            attempt.end()

    async def settle(self) -> None:
        """Wait for the work of a run that is stopping, so that its keys and guarders can let go safely."""
        owner = current_owner()
        if isinstance(owner, AttemptWork) and self.includes(owner):
            self._controls.share_work(owner, self)
        if self.last:
            with suppress(asyncio.CancelledError):  # the run is already stopping
                await self._drain_in(None)

    async def _drain_in(self, context: Context | None) -> None:
        async def drain() -> None:
            self._stuck = await self._controls.drain(self) or self._stuck

        await _wait_out_work(self._controls, self, drain, context, self.give_up)


class AttemptWork(Owner):
    """Owns the calls of one attempt at a node with a retry or a fallback, until the run takes them over."""

    __slots__ = ("_whole", "heard_of_runs_fault")

    def __init__(self, whole: DeviceWork) -> None:
        super().__init__(whole.host, whole.run, whole)
        self.hold = whole.hold
        self.heard_of_runs_fault = False
        self._whole = whole

    @property
    def is_stopping(self) -> bool:
        return True  # its work is waited for only if it has failed

    def streams_at_risk(self) -> Iterable[StreamState]:
        return [*self._whole.streams_at_risk(), *(self.last if sys.exception() is not None else ())]

    def owner_of(self, op: Operation, host: Owner) -> Owner:
        self._whole.owner_of(op, host)
        return self.nearest_live(host)

    def charge(self, fault: Fault) -> None:
        if self.ended:
            self._whole.charge(fault)
        else:
            super().charge(fault)

    def take_fault(self) -> Fault | None:
        if (fault := self._whole.take_fault()) is not None:
            self.heard_of_runs_fault = True
        return fault or super().take_fault()

    def end(self) -> None:
        """Hand all that it has to the run."""
        self.ended = True
        for resource in list(self.resources):
            self._whole.adopt(resource)
        for loan in list(self.loans):
            loan.pass_to(self._whole)
        if self.unreported is not None:
            self._whole.charge(self.unreported)
        self.last.clear()
        self.unreported = self.latest_fault = None

    def __str__(self) -> str:
        return f"an attempt in {self._whole}"


def _note_fault(owner: Owner, error: BaseException) -> None:
    fault, owner.unreported = owner.unreported, None
    if fault is not None:
        add_note(error, f"its device work also failed: {summary(fault.error())}")


async def _wait_out_work(
    controls: DeviceControls,
    owner: Owner,
    drain: Callable[[], Coroutine[Any, Any, object]],
    context: Context | None,
    on_cancel: Callable[[], object] | None = None,
) -> None:
    """Even through a cancellation. Observers hear of it as of a synchronise."""
    try:
        if controls.has_work(owner):
            await wait_out(start_hidden(drain(), context), on_cancel)
    finally:
        if owner.last:
            controls.tell_waited(owner)
