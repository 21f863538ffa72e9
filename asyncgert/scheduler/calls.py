# cython: annotation_typing=True
"""Calling an attempt's kernels: on the loop, on a thread or on the pool."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Generator
from functools import partial
from threading import get_ident
from typing import Any

from numpy import ndarray

from asyncgert import remote
from asyncgert.graph import MISSING, Kernel
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.deadline import Deadline, call_within
from asyncgert.scheduler.plan import Activation, Call, Step
from asyncgert.scheduler.producer import Producer
from asyncgert.scheduler.recovery import is_recoverable
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.stepper import perf_counter
from asyncgert.scheduler.threads import Job, without_stop_iteration
from asyncgert.waiting.outlast import wait_out

_Returned = tuple[contextvars.Context, Awaitable[Any]]  # an awaitable, and the context of its kernel


def report_start(run: Run, attempt: Attempt) -> None:
    execution = attempt.execution
    execution.start, execution.thread = perf_counter(), get_ident()
    if run.subscribers is not None:
        run.subscribers.start(execution)


def report_end(run: Run, attempt: Attempt, error: Any) -> None:
    if run.subscribers is not None and attempt.execution.start and attempt.execution.end is None:
        run.subscribers.end(attempt.execution, error)


def make_calls(run: Run, attempt: Attempt) -> Any:
    """A coroutine that stores the results in the frame, or raises what the attempt's `call` raised."""
    making = Calls(run, attempt).make()
    if run.queued is not None and attempt.call.node.policy:
        return run.queued.isolate(making, partial(is_recoverable, run, attempt))
    return making


class Calls:
    """The calls of one attempt: one kernel's, or those of all that share a thread hop (see `fusion.py`)."""

    __slots__ = ("_rest", "_values", "attempt", "run")

    def __init__(self, run: Run, attempt: Attempt) -> None:
        step: Step
        activation: Activation
        step, activation, _ = attempt.item
        self.run = run
        self.attempt = attempt
        self._values = activation.values
        self._rest = iter(step.rest) if step.rest else None

    async def make(self) -> None:
        call: Call = self.attempt.call
        try:
            if self.attempt.flow is not None:
                report_start(self.run, self.attempt)
                await Producer(self.run, self.attempt).produce(call.timeout)
            elif call.timeout is None:
                await self._call(None)
            else:
                await call_within(call.timeout, self._call, self._is_stopped)
        except BaseException as error:
            report_end(self.run, self.attempt, error)
            raise
        report_end(self.run, self.attempt, None)

    def _is_stopped(self) -> bool:
        return self.run.is_stopping and not self.attempt.call.node.is_guarder

    async def _call(self, deadline: Deadline | None) -> None:
        call, values = self.attempt.call, self._values
        if call.node.runs_on == "loop":
            report_start(self.run, self.attempt)
            call.store(values, await call.fn(*self.attempt.inputs()))
        elif call.node.runs_on == "pool":
            report_start(self.run, self.attempt)
            await self._call_on_pool(deadline)
        else:
            await self._call_on_threads()

    async def _call_on_pool(self, deadline: Deadline | None) -> None:
        call, pool = self.attempt.call, self.run.resources.pool
        assert pool is not None and isinstance(call.node.action, Kernel)
        if self.run.chooser is not None:
            pool = self.run.chooser.stand_in(pool)
        args, kwargs = self.attempt.arguments()
        bound = partial(call.node.action.fn, *args, **kwargs)
        submitted = remote.submit(pool, f"the kernel of {call.node}", bound)
        future = asyncio.wrap_future(submitted)
        may_drop = remote.can_call_off(pool) and not call.node.is_guarder
        # A pool does not tell when a call starts, and cannot stop it. So the call is judged at its end,
        # by the time that the worker measured. The explorer's clock is not the worker's.
        if self.run.chooser is not None:
            deadline = None
        try:
            if deadline is not None:
                deadline.note(id(future), "queued")
            await wait_out(future, submitted.cancel if may_drop else None)
            if deadline is not None:
                has_time = deadline.spend(remote.outcome_of(future).seconds)
                deadline.note(id(future), "ended")
                if not has_time:
                    await self.run.loop.create_future()  # until the timeout cancels it
        except asyncio.CancelledError:
            if inspect.isawaitable(late := _unpacked(future)):
                await _abandon(late)
            else:
                call.store(self._values, late)  # it still has to be released
            raise
        result = _unpacked(future)
        call.store(self._values, await result if inspect.isawaitable(result) else result)

    async def _call_on_threads(self) -> None:
        """One hop for all the calls, which comes back to the loop only to await what one of them returns."""
        base = contextvars.copy_context()
        while True:
            job = Job(partial(self._call_in_thread, base))  # compiled, a lambda would keep all the locals
            try:
                await (
                    self._hop_to_read(job)
                    if self.attempt.readers
                    else self.run.parking.hop(self.attempt, job)
                )
            except asyncio.CancelledError:
                if (returned := job.outcome()) is not None:
                    await _abandon(returned[1])
                raise
            if (returned := job.outcome()) is None:
                return
            await _SwitchTo(returned[0])
            self.attempt.call.store(self._values, await returned[1])
            del returned
            if not self._next_call():
                return

    async def _hop_to_read(self, job: Job) -> None:
        threads = self.run.resources.threads
        borrowed = threads.borrow()
        try:
            await threads.run(job, True, borrowed, self.attempt.interrupt_readers)
        finally:
            threads.give_back(borrowed)

    def _call_in_thread(self, base: contextvars.Context) -> _Returned | None:
        self.attempt.thread = get_ident()
        try:
            while not self.run.is_stopping or self.attempt.call.node.is_guarder:
                call, context = self.attempt.call, base.copy()
                context.run(report_start, self.run, self.attempt)
                result = context.run(call.fn, *self.attempt.inputs())
                if type(result) is not ndarray and inspect.isawaitable(result):  # the first test is quicker
                    return context, result
                call.store(self._values, result)
                del result
                if not self._next_call():
                    break
            return None
        finally:
            self.attempt.thread = None

    def _next_call(self) -> bool:
        """End the present call, and move on to the next of the hop. False if there is none."""
        for slot in self.attempt.call.drops:
            self._values[slot] = MISSING
        if not self.attempt.call.node.policy:  # with one, `make` reports the end, which may yet be a timeout
            report_end(self.run, self.attempt, None)
        if self._rest is None or (call := next(self._rest, None)) is None:
            return False
        before, self.attempt.call = self.attempt.execution, call
        if self.run.subscribers is not None:  # without any, the calls of a hop share one execution
            self.attempt.execution = self.run.new_execution(call, before.number, before.position)
        return True


def _unpacked(future: asyncio.Future[remote.Parcel]) -> Any:
    try:
        return remote.unpack(future)
    except StopIteration as error:
        raise without_stop_iteration(error) from error


class _SwitchTo:
    def __init__(self, context: contextvars.Context) -> None:
        self._context = context

    def __await__(self) -> Generator[Any, None, None]:
        yield self._context  # to the worker, which resumes us inside it


async def _abandon(awaitable: Awaitable[Any]) -> None:
    """Dispose of what a kernel returned after it was cancelled, without starting it."""
    if asyncio.isfuture(awaitable):
        awaitable.cancel()
        await wait_out(awaitable)
        return
    steps = awaitable if inspect.isgenerator(awaitable) else awaitable.__await__()
    if hasattr(steps, "close"):
        steps.close()
