"""The consumer, and the scheduler's hot path.

A task per node costs ten times what a small kernel does. So a worker is one task that awaits ready kernels
inline, one after another, and a run gets another worker only when a kernel really suspends. `_drive` gives
each kernel what its own task would have: a private context and a clean cancellation state.
"""

from __future__ import annotations

import asyncio
import math
import types
from collections.abc import Callable, Generator
from contextvars import Context
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any

from asyncgert.graph import MISSING
from asyncgert.hooks import Execution
from asyncgert.ordering.waiting import hide
from asyncgert.scheduler.dispatch import dispatch
from asyncgert.scheduler.subscribers import current_execution

if TYPE_CHECKING:
    from asyncgert.scheduler.attempt import Attempt
    from asyncgert.scheduler.plan import Step
    from asyncgert.scheduler.run import Item, Run

TIME_SLICE = 0.001

# What `_consume` tells `_drive`. Anything else that comes up is a kernel's own business with the event loop.
_STEP_DONE = object()
_NO_MORE_STEPS = object()


class Worker:
    __slots__ = ("attempt", "consumer", "is_suspended", "run", "since", "step", "task")

    def __init__(self, run: Run, first: Item | None = None) -> None:
        self.run = run
        self.step: Step | None = None
        self.attempt: Attempt | None = None  # unless the step is a bare await
        self.since = 0.0  # when it took the step
        self.is_suspended = False  # inside a kernel
        run.workers[self] = None
        coroutine = self._main(first)
        # Started by hand as far as its first pause, since a task that is cancelled before its first step
        # never runs at all. Not made by the loop's task factory, which may be eager.
        coroutine.send(None)
        # Tasks cannot share a context: under nest_asyncio one may run while another is inside a kernel.
        context = run.context if len(run.workers) == 1 else run.context.copy()
        self.task = hide(asyncio.Task(coroutine, loop=run.loop, name="asyncgert worker", context=context))

    def interrupt(self) -> None:
        if self.is_suspended and self.step is not None and not self.step.node.is_guarder:
            self.task.cancel()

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
            run.ready.append(first)
        elif run.chooser is not None:
            run.let_choose(run.chooser)
        # Under a chooser every step is past its deadline, so the hot path needs no test of its own.
        chooser, time_slice = run.chooser, TIME_SLICE if run.chooser is None else -math.inf
        self.consumer = consumer = self._consume()
        send, new_context, cancelling = consumer.send, run.context.copy, self.task.cancelling
        self.since = resumed = perf_counter()
        deadline = 0 if run.is_yielding else resumed + time_slice
        while True:
            context = new_context()
            signal = context.run(send, None)
            while signal is not _STEP_DONE:
                if signal is _NO_MORE_STEPS:
                    next(consumer, None)
                    del self.consumer
                    return
                if type(signal) is Context:  # a thread's kernel goes on in the context that it started in
                    context = signal
                    signal = context.run(send, None)
                    continue
                if run.audience is not None:
                    self._report_blocking(context, perf_counter() - max(resumed, self.since))
                self.is_suspended = True
                run.staff(is_waiting=signal is not None)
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
                deadline = 0 if run.is_yielding else resumed + time_slice
                signal = context.run(resume, value)
                value = None
            now = perf_counter()
            if now > deadline or cancelling():
                self._report_blocking(context, now - max(resumed, self.since))
                if run.is_yielding and not cancelling():
                    del self.consumer
                    return  # the time slice is the run's, and the worker that ended it will go on
                if chooser is None or cancelling() or (run.ready and chooser.should_yield()):
                    run.is_yielding = True
                    yield from self._pause(is_idle=True)
                    run.is_yielding = False
                if chooser is not None:
                    run.let_choose(chooser)
                now = perf_counter()
                deadline = now + time_slice
            self.since = now

    def _report_blocking(self, context: Context, seconds: float) -> None:
        if seconds > TIME_SLICE and self.run.audience is not None:
            execution = context.get(current_execution)
            if execution is not None and execution.run is self.run.info:
                self.run.audience.tell("loop_blocked", execution, seconds)

    def _pause(self, is_idle: bool) -> Generator[None, None, None]:
        """Let the loop turn, and absorb any cancellation that would otherwise hit the next kernel."""
        run = self.run
        run.idle_workers += is_idle
        if run.queued is not None and is_idle:
            run.queued.worker_is_idle()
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
        ready, audience, info, numbers = run.ready, run.audience, run.info, run.numbers
        thread, new, set_current = get_ident(), object.__new__, current_execution.set
        while ready:
            step, activation, cause = item = ready.pop()
            values = activation.values
            self.step = step
            if step.is_plain and not run.is_stopping:
                # `Execution(...)`, `audience.start` and `audience.end` are spelled out, as the calls
                # themselves would be a third of what a trace costs.
                if audience is not None:
                    execution = new(Execution)
                    execution.node = step.facts or step.make_facts()
                    execution.run, execution.cause = info, cause
                    execution.position, execution.attempt, execution.thread = activation.position, 1, thread
                    execution.start, execution.end, execution.outcome = self.since, None, "unfinished"
                    execution.number = cause = next(numbers)
                    set_current(execution)
                    for subscriber, method in audience.starts:
                        try:
                            method(execution)
                        except Exception:
                            audience.disable(subscriber, "execute_start")
                try:
                    gather = step.gather  # or the interpreter would look for a method, which is slower
                    values[step.slot] = yield from step.fn(*gather(values))
                except BaseException as error:
                    if self.is_suspended:  # it is being closed, along with the loop
                        raise
                    if audience is not None:
                        audience.end(execution, error)
                    run.fail(step.node, error, activation.position)
                else:
                    if audience is not None:
                        execution.end, execution.outcome = perf_counter(), "ok"
                        for subscriber, method in audience.ends:
                            try:
                                method(execution, None)
                            except Exception:
                                audience.disable(subscriber, "execute_end")
            elif (ended := (yield from dispatch(self, item))) is not None:
                cause = ended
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
