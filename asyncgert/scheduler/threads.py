"""A session's threads. Work that has started on one is never abandoned.

anyio's thread helper would not do: it returns early under asyncio's own cancellation, shares its threads with
the web framework, and is hidden from the explorer, which sees `loop.run_in_executor`.

A kernel that is part of a flow may wait on it for long, and a generator may use objects that belong to one
thread, such as a SQLite cursor. So such a kernel borrows a thread beside the pool's. To keep the session's
limit, every job needs one of `size` permits while it works, and hands that back while it waits on a flow.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from asyncgert import source
from asyncgert.scheduler.deadline import Deadline, JobState, enclosing_deadlines
from asyncgert.waiting.outlast import wait_out


class Job:
    """Calls `fn` unless it is called off first, and keeps the outcome.

    The outcome does not travel in the future, which refuses StopIteration and would form a reference cycle
    with an exception's traceback.
    """

    def __init__(self, fn: Callable[[], Any]) -> None:
        self._fn = fn
        self._untaken = threading.Lock()
        self.on_start: Callable[[], object] | None = None  # called in the thread
        self.result: Any = None
        self.error: BaseException | None = None

    @source.boundary
    def __call__(self) -> None:
        if self.take():
            try:
                if self.on_start is not None:
                    self.on_start()
                self.result = self._fn()
            except BaseException as error:
                self.error = error

    def take(self) -> bool:
        """True for whoever comes first: the thread that runs the job, or the loop that calls it off."""
        return self._untaken.acquire(blocking=False)

    def outcome(self) -> Any:
        try:
            if self.error is not None:
                raise without_stop_iteration(self.error)
            return self.result
        finally:
            self.result = self.error = None


def without_stop_iteration(error: BaseException) -> BaseException:
    """StopIteration cannot pass through a future or a coroutine. Python replaces it likewise."""
    if isinstance(error, StopIteration):
        replacement = RuntimeError("the function raised StopIteration; raise ag.EndOfSequence to end a run")
        replacement.__cause__ = error
        return replacement
    return error


class Threads:
    def __init__(self, size: int) -> None:
        self.size = size
        self._pool = ThreadPoolExecutor(size, thread_name_prefix="asyncgert")
        self._permits = threading.Semaphore(size)
        self._working: set[int] = set()  # the threads that have one
        self._spares: list[ThreadPoolExecutor] = []  # to lend, with one thread each
        self._unfinished: set[asyncio.Future[None]] = set()

    async def run(
        self,
        job: Job,
        may_drop: bool = True,
        borrowed: ThreadPoolExecutor | None = None,
        on_cancel: Callable[[], object] | None = None,
    ) -> None:
        """Cancelling drops a job that is still queued, and waits for one that has started."""

        def cancel() -> None:
            if may_drop and job.take():
                future.cancel()
            elif on_cancel is not None:
                on_cancel()

        loop = asyncio.get_running_loop()
        is_queued = len(self._unfinished) >= self.size
        if deadlines := enclosing_deadlines(loop):
            _tell(deadlines, id(job), "queued" if is_queued else "running")
            if is_queued:
                job.on_start = partial(loop.call_soon_threadsafe, _tell, deadlines, id(job), "running")
        future = loop.run_in_executor(borrowed or self._pool, self._work, job)
        self._unfinished.add(future)
        try:
            await wait_out(future, cancel)
        finally:
            self._unfinished.discard(future)
            _tell(deadlines, id(job), "ended")

    def _work(self, job: Job) -> None:
        with self._permits:
            self._working.add(thread := threading.get_ident())
            job()
            self._working.remove(thread)

    @contextmanager
    def resting(self) -> Iterator[None]:
        """In a thread that is about to wait on a flow: let another job work meanwhile."""
        if has_permit := threading.get_ident() in self._working:
            self._permits.release()
        try:
            yield
        finally:
            if has_permit:
                self._permits.acquire()

    def borrow(self) -> ThreadPoolExecutor:
        return self._spares.pop() if self._spares else ThreadPoolExecutor(1, "asyncgert flow")

    def give_back(self, borrowed: ThreadPoolExecutor) -> None:
        if len(self._spares) < self.size:
            self._spares.append(borrowed)
        else:
            borrowed.shutdown(wait=False)

    async def close(self) -> None:
        while running := [future for future in self._unfinished if not future.done()]:
            await asyncio.wait(running)
        for pool in self._pool, *self._spares:
            pool.shutdown()


def _tell(deadlines: list[Deadline], job_id: int, state: JobState) -> None:
    for deadline in deadlines:
        deadline.note(job_id, state)
