"""The consumer, and the scheduler's hot path.

A task per node costs ten times what a small kernel does. So a worker is one task that awaits ready kernels
inline, one after another, and a run gets another worker only when a kernel really suspends. `_drive` gives
each kernel what its own task would have: a private context and a clean cancellation state.
"""

from __future__ import annotations

import asyncio
import types
from collections.abc import Callable, Generator
from contextvars import Context
from time import perf_counter
from typing import TYPE_CHECKING, Any

from asyncgert.graph import MISSING
from asyncgert.scheduler.dispatch import dispatch

if TYPE_CHECKING:
    from asyncgert.scheduler.plan import Step
    from asyncgert.scheduler.run import Item, Run

TIME_SLICE = 0.001

# What `_consume` tells `_drive`. Anything else that comes up is a kernel's own business with the event loop.
_STEP_DONE = object()
_NO_MORE_STEPS = object()


class Worker:
    __slots__ = ("is_suspended", "run", "step", "task")

    def __init__(self, run: Run, first: Item | None = None) -> None:
        self.run = run
        self.step: Step | None = None
        self.is_suspended = False  # inside a kernel
        run.workers[self] = None
        coroutine = self._main(first)
        # Started by hand as far as its first pause, since a task that is cancelled before its first step
        # never runs at all. Not made by the loop's task factory, which may be eager.
        coroutine.send(None)
        self.task = asyncio.Task(
            coroutine, loop=run.loop, name="asyncgert worker", context=run.context.copy()
        )

    def interrupt(self) -> None:
        if self.is_suspended and self.step is not None and not self.step.node.is_guarder:
            self.task.cancel()

    async def _main(self, first: Item | None) -> None:
        await self._drive(first)

    @types.coroutine
    def _drive(self, first: Item | None) -> Generator[Any, None, None]:
        run = self.run
        yield from self._pause(is_idle=first is None)
        if first is not None:
            run.ready.append(first)
        consumer = self._consume()
        send, new_context, cancelling = consumer.send, run.context.copy, self.task.cancelling
        deadline = perf_counter() + TIME_SLICE
        while True:
            context = new_context()
            signal = context.run(send, None)
            while signal is not _STEP_DONE:
                if signal is _NO_MORE_STEPS:
                    next(consumer, None)
                    run.retire(self)
                    return
                if type(signal) is Context:  # a thread's kernel goes on in the context that it started in
                    context = signal
                    signal = context.run(send, None)
                    continue
                self.is_suspended = True
                run.staff()
                resume: Callable[[Any], Any] = send
                value: BaseException | None = None
                try:
                    yield signal
                except GeneratorExit:
                    raise
                except BaseException as error:
                    resume, value = consumer.throw, error
                self.is_suspended = False
                deadline = perf_counter() + TIME_SLICE
                signal = context.run(resume, value)
                value = None
            if perf_counter() > deadline or cancelling():
                yield from self._pause(is_idle=True)
                deadline = perf_counter() + TIME_SLICE

    def _pause(self, is_idle: bool) -> Generator[None, None, None]:
        """Let the loop turn, and absorb any cancellation that would otherwise hit the next kernel."""
        run = self.run
        run.idle_workers += is_idle
        try:
            yield
        except asyncio.CancelledError as error:
            if not run.is_stopping:
                run.fail(self.step.node if self.step else None, error)
        run.idle_workers -= is_idle
        while self.task.cancelling():
            self.task.uncancel()

    @types.coroutine
    def _consume(self) -> Generator[Any, None, None]:
        run = self.run
        ready, audience = run.ready, run.audience
        while ready:
            step, activation = item = ready.pop()
            values = activation.values
            self.step = step
            if step.is_plain and audience is None and not run.is_stopping:
                try:
                    values[step.slot] = yield from step.fn(*step.gather(values))
                except GeneratorExit:
                    raise
                except BaseException as error:
                    run.fail(step.node, error)
            elif not (yield from dispatch(run, item)):
                yield _STEP_DONE
                continue

            for slot in step.frees:
                values[slot] = MISSING
            if step.shares:
                readers = activation.readers
                for slot in step.shares:
                    readers[slot] = left = readers[slot] - 1
                    if not left:
                        values[slot] = MISSING
            if step.joins:
                pending = activation.pending
                for successor in step.joins:
                    pending[successor.index] = left = pending[successor.index] - 1
                    if not left:
                        ready.append((successor, activation))
            for successor in step.unlocks:
                ready.append((successor, activation))
            activation.remaining -= 1
            if not activation.remaining:
                run.phase_ended(activation.resume)
            yield _STEP_DONE
        yield _NO_MORE_STEPS
