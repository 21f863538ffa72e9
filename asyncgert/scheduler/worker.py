"""The worker, which is the scheduler's hot path.

A task for each node costs ten times what a small kernel does. So a worker is one task that awaits ready
kernels inline, one after another, and a run gets another worker only when a kernel really suspends.

Each kernel must still get what a task of its own would give it: a private context, and no cancellation that
was meant for another. So the work is split between two generators:

    _consume   takes a step, awaits its kernel, makes its successors ready, and yields _STEP_DONE
    _drive     resumes `_consume` inside a fresh copy of the context for each step

When a kernel awaits a future, that future comes up through `_consume`, and `_drive` passes it on to the event
loop as any task would. Once a millisecond, `_drive` also lets the loop turn between two steps.

Following an order that was worked out at load would be faster than the ready list, but only until a kernel
suspends. It would be a second scheduler for traces and the explorer to agree with, so there is none.
"""

from __future__ import annotations

import asyncio
import math
import types
from collections.abc import Callable, Generator
from contextvars import Context
from threading import get_ident
from time import perf_counter
from typing import Any

from asyncgert import source
from asyncgert.graph import MISSING
from asyncgert.hooks import Execution
from asyncgert.scheduler.dispatch import dispatch
from asyncgert.scheduler.plan import Item
from asyncgert.scheduler.ready import TIME_SLICE, WorkerState
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.subscribers import current_execution
from asyncgert.waiting.outlast import hide

# What `_consume` tells `_drive`. Anything else that comes up is a kernel's own business with the event loop.
_STEP_DONE = object()
_NO_MORE_STEPS = object()


class Worker(WorkerState):
    __slots__ = ("run",)

    def __init__(self, run: Run, first: Item | None) -> None:
        super().__init__()
        self.run = run
        run.ready.workers[self] = None
        coroutine = self._main(first)
        # Started by hand as far as its first pause, since a task that is cancelled before its first step
        # never runs at all. Not made by the loop's task factory, which may be eager.
        coroutine.send(None)
        # Tasks cannot share a context: under nest_asyncio one may run while another is inside a kernel.
        context = run.context if len(run.ready.workers) == 1 else run.context.copy()
        self.task = hide(asyncio.Task(coroutine, loop=run.loop, name="asyncgert worker", context=context))

    async def _main(self, first: Item | None) -> None:
        try:
            await self._drive(first)
        except GeneratorExit:
            raise
        except BaseException as error:  # such as a KeyboardInterrupt between two kernels
            self.run.abandon(error)
        self.run.retire(self)

    @types.coroutine
    def _drive(self, first: Item | None) -> Generator[Any, None, None]:
        run = self.run
        yield from self._pause(is_idle=first is None)
        if first is not None:
            run.ready.keep(first)
        elif run.chooser is not None:
            run.ready.let_choose(run.chooser)
        # Under a chooser every step uses up the time slice, so the hot path needs no test of its own.
        chooser, time_slice = run.chooser, TIME_SLICE if run.chooser is None else -math.inf
        self.consumer = consumer = self._consume()
        if chooser is not None:
            chooser.steps_by_hand(self.task, consumer)
        send, new_context, cancelling = consumer.send, run.context.copy, self.task.cancelling
        self.since = resumed = perf_counter()
        slice_end = 0 if run.is_yielding else resumed + time_slice
        while True:
            context = new_context()
            signal = context.run(send, None)
            while signal is not _STEP_DONE:
                if signal is _NO_MORE_STEPS:
                    next(consumer, None)
                    self.consumer = None
                    return
                if type(signal) is Context:  # a thread's kernel goes on in the context that it started in
                    context = signal
                    signal = context.run(send, None)
                    continue
                if run.subscribers is not None:
                    self._report_blocking(context, perf_counter() - max(resumed, self.since))
                self.is_suspended = True
                if run.ready.items:
                    run.ready.worker_suspends(on_future=signal is not None)
                resume: Callable[[Any], Any] = send
                value: BaseException | None = None
                try:
                    yield signal
                except GeneratorExit:
                    raise
                except BaseException as error:
                    resume, value = consumer.throw, error
                self.is_suspended = False
                resumed = perf_counter()
                slice_end = 0 if run.is_yielding else resumed + time_slice
                signal = context.run(resume, value)
                value = None
            now = perf_counter()
            if now > slice_end or cancelling():
                self._report_blocking(context, now - max(resumed, self.since))
                if run.is_yielding and not cancelling():
                    self.consumer = None
                    return  # the time slice is the run's, and the worker that ended it will go on
                if chooser is None or cancelling() or (run.ready.items and chooser.should_yield()):
                    run.is_yielding = True
                    yield from self._pause(is_idle=True)
                    run.is_yielding = False
                if chooser is not None:
                    run.ready.let_choose(chooser)
                now = perf_counter()
                slice_end = now + time_slice
            self.since = now

    def _report_blocking(self, context: Context, seconds: float) -> None:
        if seconds > TIME_SLICE and self.run.subscribers is not None:
            execution = context.get(current_execution)
            if execution is not None and execution.run is self.run.info:
                self.run.subscribers.tell("loop_blocked", execution, seconds)

    def _pause(self, is_idle: bool) -> Generator[None, None, None]:
        """Let the loop turn, and absorb any cancellation that would otherwise hit the next kernel."""
        run = self.run
        run.ready.idle_workers += is_idle
        if run.queued is not None and is_idle:
            run.queued.worker_is_idle()
        try:
            yield
        except asyncio.CancelledError as error:
            if not run.is_stopping:
                run.fail(self.step.node if self.step else None, error)
        run.ready.idle_workers -= is_idle
        while self.task.cancelling():
            self.task.uncancel()

    @source.boundary
    @types.coroutine
    def _consume(self) -> Generator[Any, None, None]:
        run = self.run
        ready, subscribers, info, numbers = run.ready.items, run.subscribers, run.info, run.numbers
        thread, new, set_current = get_ident(), object.__new__, current_execution.set
        may_be_spare = False
        while ready and not (may_be_spare and run.ready.is_overstaffed):
            may_be_spare = False
            step, activation, cause = item = ready.pop()
            values = activation.values
            self.step = step
            if step.is_plain and not run.is_stopping:
                # `Execution(...)`, `subscribers.start` and `subscribers.end` are spelled out, as the calls
                # themselves would be a third of what a trace costs.
                if subscribers is not None:
                    execution = new(Execution)
                    execution.node = step.facts or step.make_facts()
                    execution.run, execution.cause = info, cause
                    execution.position, execution.attempt, execution.thread = activation.position, 1, thread
                    execution.start, execution.end, execution.outcome = self.since, None, "unfinished"
                    execution.number = cause = next(numbers)
                    set_current(execution)
                    for subscriber, method in subscribers.starts:
                        try:
                            method(execution)
                        except Exception:
                            subscribers.disable(subscriber, "execute_start")
                try:
                    gather = step.gather  # or the interpreter would look for a method, which is slower
                    values[step.slot] = yield from step.fn(*gather(values))
                except BaseException as error:
                    if self.is_suspended:  # it is being closed, along with the loop
                        raise
                    if subscribers is not None:
                        subscribers.end(execution, error)
                    run.fail(step.node, error, activation.position)
                else:
                    if subscribers is not None:
                        execution.end, execution.outcome = perf_counter(), "ok"
                        for subscriber, method in subscribers.ends:
                            try:
                                method(execution, None)
                            except Exception:
                                subscribers.disable(subscriber, "execute_end")
            elif (ended := (yield from dispatch(run, self, item))) is not None:
                cause, may_be_spare = ended, True
            else:
                yield _STEP_DONE
                continue

            if step.frees:  # a test is quicker than an empty loop
                for slot in step.frees:
                    values[slot] = MISSING
            if step.shares:
                counts = activation.counts
                for slot in step.shares:
                    counts[slot] = left = counts[slot] - 1
                    if not left:
                        values[slot] = MISSING
            if step.joins:
                counts = activation.counts
                for successor in step.joins:
                    counts[successor.counter] = left = counts[successor.counter] - 1
                    if not left:
                        ready.append((successor, activation, cause))
            if step.unlocks:
                for successor in step.unlocks:
                    ready.append((successor, activation, cause))
            elif not step.joins:
                activation.remaining -= 1
                if not activation.remaining:
                    run.phase_ended(activation, cause)
            yield _STEP_DONE
        yield _NO_MORE_STEPS
