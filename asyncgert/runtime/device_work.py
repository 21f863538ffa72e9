"""A run's side of the session's device: its queued work, its faults and what it has made there."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context

from asyncgert import kernels
from asyncgert.device import Device
from asyncgert.device.operation import Operation
from asyncgert.device.owner import Owner, owner_context
from asyncgert.errors import DeadlockError, DeviceArgumentError
from asyncgert.ordering.waiting import wait_out
from asyncgert.scheduler.failure import add_note, summary
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.worker import Worker

_BUILT_IN = os.path.dirname(kernels.__file__) + os.sep


class SharedDevice:
    """The session's device, and the runs that are using it."""

    def __init__(self, device: Device) -> None:
        if not isinstance(device, Device):
            raise DeviceArgumentError(f"a session's device must be an ag.Device(), not {device!r}")
        self.device = device
        self.runs: dict[Run, None] = {}
        device._engine.driver.host_is_busy = self._has_ready_kernels

    def _has_ready_kernels(self) -> bool:
        # The wall clock decides where a worker yields, so the device must not run then.
        return any(run.idle_workers for run in self.runs)


class DeviceWork(Owner):
    """Owns every device call that is made under the run's context."""

    __slots__ = ("_run", "_shared", "_stuck", "_worker")

    def __init__(self, shared: SharedDevice, run: Run, detached: bool, is_expected: bool) -> None:
        super().__init__(shared.device._engine, run.info, None if detached else owner_context.get())
        self._shared = shared
        self._run: Run | None = run
        self._worker: Worker | None = None
        self._stuck: DeadlockError | None = None
        run.context.run(owner_context.set, self)
        run.settle = self._settle_inside_run
        if is_expected:
            shared.runs[run] = None

    @property
    def is_stopping(self) -> bool:
        return self._run is not None and self._run.is_stopping

    def claim(self, op: Operation) -> Owner:
        run = self._run
        if run is not None and op.kind not in ("read", "write"):  # those may come from a thread
            self._shared.runs[run] = None
            if not isinstance(op.code, tuple) and op.code.co_filename.startswith(_BUILT_IN):
                self._blame_node(op, run)
        return self.heir(op.stream.engine)

    def _blame_node(self, op: Operation, run: Run) -> None:
        """A line inside a built-in kernel tells the user nothing, so give the line that added its node."""
        task = asyncio.current_task()
        if self._worker is None or self._worker.task is not task:
            self._worker = next((worker for worker in reversed(run.workers) if worker.task is task), None)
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
                    await self._settle(run.context.copy())
            if self._stuck is not None:
                raise self._stuck
            if self.last:
                self.engine.faults.raise_first(self, self.latest_fault)
            failed = False
        except BaseException as error:
            if self.unreported is not None:
                add_note(error, f"its device work also failed: {summary(self.unreported.error())}")
            raise
        finally:
            self.ended = True
            self._run = self._worker = self._stuck = self.unreported = self.latest_fault = run.settle = None
            self._shared.runs.pop(run, None)
            self.last.clear()
            if self.run.part == "init":  # its guarders are still to come, so the executor gives back for it
                self._shared.device._lender.serve()
            elif self.titles:
                self.give_back(failed)

    def give_back(self, failed: bool) -> None:
        """Everything comes back, except what a successful run made and someone still refers to."""
        lender = self._shared.device._lender
        for lease in list(lender.by_owner.get(self, ())):
            lender.take_back(lease)
        assert self.run is not None
        heir = self.heir(self.engine) if self.run.part == "main" else self.engine.host
        for title in list(self.titles):
            if failed or title.is_abandoned:
                title.end(f"{self} made it and then failed; make lasting ones in `g.init()`")
            else:
                del self.titles[title]
                heir.adopt(title)

    async def _settle_inside_run(self) -> None:
        if self.last:
            with suppress(asyncio.CancelledError):  # the run is already stopping
                await self._settle(None)

    async def _settle(self, context: Context | None) -> None:
        async def drain() -> None:
            self._stuck = await self.drain() or self._stuck

        try:
            if self.has_work:
                await wait_out(asyncio.get_running_loop().create_task(drain(), context=context))
        finally:
            self.engine.tell_waited(self, self.last.values())
