"""A run's side of the session's device: its queued work, its faults and what it has made there."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any

from asyncgert import kernels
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

_BUILT_IN = os.path.dirname(kernels.__file__) + os.sep


class SharedDevice:
    """The session's device, and what it has to know of the session's runs."""

    def __init__(self, device: Device) -> None:
        if not isinstance(device, Device):
            raise DeviceArgumentError(f"a session's device must be an ag.Device(), not {device!r}")
        self.device = device
        self.controls = DeviceControls(device)
        self.stirred: dict[Run, None] = {}  # the runs that use it and may have ready kernels
        self.controls.hold_clock_while(self._has_ready_kernels)

    def on_key_wait(self, keys: KeyTable, request: Request) -> None:
        """A run that waits for a key keeps its leases meanwhile, which may close a cycle."""
        if (owner := current_owner()) is not None:
            keys.charge(request, owner.holds())
        self.controls.serve_leases()

    def _has_ready_kernels(self) -> bool:
        # The wall clock decides where a worker yields, so the device must not run then.
        while self.stirred and not next(reversed(self.stirred)).ready.idle_workers:
            self.stirred.popitem()
        return bool(self.stirred)


class DeviceWork(Owner):
    """Owns every device call that is made under the run's context. To the run, it is its `QueuedWork`."""

    __slots__ = ("_holds_clock", "_run", "_shared", "_stuck", "_worker")

    def __init__(self, shared: SharedDevice, run: Run, detached: bool, is_expected: bool) -> None:
        super().__init__(shared.controls.state, run.info, None if detached else current_owner())
        self.hold = Hold(run.loop)
        self._shared = shared
        self._run: Run | None = run
        self._worker: WorkerState | None = None
        self._stuck: DeadlockError | None = None
        self._holds_clock = is_expected  # or else from its first call
        run.context.run(owner_context.set, self)
        run.queued = self
        self.worker_is_idle()

    def lanes_at_risk(self) -> Iterable[StreamState]:
        # A kernel's `finally` runs before its run hears of the error.
        is_failing = sys.exception() is not None or (self._run is not None and self._run.is_stopping)
        return self.last if is_failing else ()

    def includes(self, other: Owner) -> bool:
        return other.run is self.run

    def claim(self, op: Operation) -> Owner:
        run = self._run
        if run is not None and op.kind not in ("read", "write"):  # those may come from a thread
            if not self._holds_clock:
                self._holds_clock = True
                self.worker_is_idle()
            if not isinstance(op.code, tuple) and op.code.co_filename.startswith(_BUILT_IN):
                self._blame_node(op, run)
        return self.heir(op.stream.engine)

    def worker_is_idle(self) -> None:
        if self._holds_clock and self._run is not None:
            self._shared.stirred.setdefault(self._run)

    def _blame_node(self, op: Operation, run: Run) -> None:
        """A line inside a built-in kernel tells the user nothing, so give the line that added its node."""
        task = asyncio.current_task(run.loop)
        if self._worker is None or self._worker.task is not task:
            self._worker = next(
                (worker for worker in reversed(run.ready.workers) if worker.task is task), None
            )
        if self._worker is not None and self._worker.step is not None:
            op.code = self._worker.step.node.location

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
                self.engine.faults.raise_first(self, self.latest_fault)
            failed = False
        except BaseException as error:
            _note_fault(self, error)
            raise
        finally:
            self.ended = True
            self._run = self._worker = self._stuck = self.unreported = self.latest_fault = None
            run.queued = None
            self._shared.stirred.pop(run, None)
            self.last.clear()
            if self.run.part == "init":  # its guarders are still to come, so the executor gives back for it
                self._shared.controls.serve_leases()
            elif self.titles or self.loans:
                self.give_back(failed)

    def give_back(self, failed: bool) -> None:
        """Everything comes back, except what a successful run made and someone still refers to."""
        assert self.run is not None
        heir = self.heir(self.engine) if self.run.part == "main" else self.engine.host
        self._shared.controls.take_back(self, None if failed else heir)

    async def isolate(self, making: Awaitable[None], is_recoverable: Callable[[Exception], bool]) -> None:
        assert self._run is not None
        attempt = AttemptWork(self)
        owner_context.set(attempt)
        try:
            await making
        except Exception as error:
            if attempt.heard_of_runs_fault:
                self._run.stop()  # another attempt would find no fault, and go on with wrong bytes
            elif not self._run.is_stopping and is_recoverable(error):
                await _wait_out_work(attempt, attempt.drain, None)
                _note_fault(attempt, error)
                self._shared.controls.take_back(attempt, None)
            raise
        finally:
            attempt.end()

    async def settle(self) -> None:
        owner = current_owner()
        if isinstance(owner, AttemptWork) and self.includes(owner):
            owner.share_work()
        if self.last:
            with suppress(asyncio.CancelledError):  # the run is already stopping
                await self._drain_in(None)

    async def _drain_in(self, context: Context | None) -> None:
        async def drain() -> None:
            self._stuck = await self.drain() or self._stuck

        await _wait_out_work(self, drain, context)


class AttemptWork(Owner):
    """Owns the calls of one attempt at a node with a retry or a fallback, until the run takes them over."""

    __slots__ = ("_whole", "heard_of_runs_fault")

    def __init__(self, whole: DeviceWork) -> None:
        super().__init__(whole.engine, whole.run, whole)
        self.hold = whole.hold
        self.heard_of_runs_fault = False
        self._whole = whole

    def lanes_at_risk(self) -> Iterable[StreamState]:
        return [*self._whole.lanes_at_risk(), *(self.last if sys.exception() is not None else ())]

    def claim(self, op: Operation) -> Owner:
        self._whole.claim(op)
        return self.heir(op.stream.engine)

    def charge(self, fault: Fault) -> None:
        if self.ended:
            self._whole.charge(fault)
        else:
            super().charge(fault)

    def take_fault(self) -> Fault | None:
        if (fault := self._whole.take_fault()) is not None:
            self.heard_of_runs_fault = True
        return fault or super().take_fault()

    def share_work(self) -> None:
        last = self._whole.last
        for lane, op in self.last.items():
            if lane not in last or last[lane].id < op.id:
                last.put(lane, op)

    def end(self) -> None:
        self.ended = True
        self.share_work()
        for title in list(self.titles):
            self._whole.adopt(title)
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
    owner: Owner, drain: Callable[[], Coroutine[Any, Any, object]], context: Context | None
) -> None:
    try:
        if owner.has_work:
            await wait_out(start_hidden(drain(), context))
    finally:
        if owner.last:
            owner.engine.tell_waited(owner, owner.last.values())
