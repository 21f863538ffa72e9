# cython: annotation_typing=True
"""The worker, which is the scheduler's hot path.

A task for each node costs ten times what a small kernel does. So a worker is one task that awaits ready
kernels inline, one after another, and a run gets another worker only when a kernel really suspends.

Each kernel must still get what a task of its own would give it: a private context, and no cancellation that
was meant for another. So the worker steps each kernel by hand, inside a fresh copy of the run's context. When
a kernel awaits a future, that future comes up to the worker, which passes it on to the event loop as any task
would. Once a millisecond, the worker also lets the loop turn between two steps.

Following an order that was worked out at load would be faster than the ready list, but only until a kernel
suspends. It would be a second scheduler for traces and the explorer to agree with, so there is none.

The loop is one long function, since interpreted each further call would add a tenth to a step's cost.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Generator
from contextvars import Context
from threading import get_ident
from typing import TYPE_CHECKING, Any

from asyncgert.graph import MISSING
from asyncgert.hooks import Execution
from asyncgert.scheduler.dispatch import dispatch
from asyncgert.scheduler.plan import Activation, Item, Step
from asyncgert.scheduler.ready import TIME_SLICE, WorkerState
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.stepper import DONE, Stepper, perf_counter, run_in
from asyncgert.scheduler.subscribers import current_execution
from asyncgert.scheduler.tasks import start_task

if TYPE_CHECKING:
    import cython  # a `.pxd` cannot type the locals of a generator, so annotations do

_new = object.__new__


class Worker(WorkerState):
    __slots__ = ("_first", "run")

    def __init__(self, run: Run, first: Item | None) -> None:
        WorkerState.__init__(self)
        self.run, self._first = run, first
        run.ready.workers[self] = None
        # Tasks cannot share a context: under nest_asyncio one may run while another is inside a kernel.
        self.task = start_task(
            self, run.loop, run.context if len(run.ready.workers) == 1 else run.context.copy()
        )

    def __await__(self) -> Generator[Any, None, None]:
        run: Run = self.run
        step: Step
        successor: Step
        activation: Activation
        values: list[Any]
        counts: list[int]
        slot: cython.Py_ssize_t
        left: cython.Py_ssize_t
        now: float
        try:
            self._begin_pause(is_idle := self._first is None)
            try:
                yield
            except asyncio.CancelledError as error:
                self._absorb(error)
            self._end_pause(is_idle)
            if self._first is not None:
                run.ready.keep(self._first)
                self._first = None
            elif run.chooser is not None:
                run.ready.let_choose(run.chooser)

            ready: list[Item] = run.ready.items
            stepper: Stepper = self._new_stepper()
            subscribers, chooser, missing, done = run.subscribers, run.chooser, MISSING, DONE
            # Under a chooser every step uses up the time slice, so the hot path needs no test of its own.
            time_slice: float = TIME_SLICE if chooser is None else -math.inf
            send, new_context, cancelling = stepper.send, run.context.copy, self.task.cancelling
            resumed: float = perf_counter()
            slice_end: float = 0 if run.is_yielding else resumed + time_slice
            self.since, may_be_spare = resumed, False
            while ready and not (may_be_spare and run.ready.is_overstaffed()):
                step, activation, cause = item = ready.pop()
                self.step, values, context = step, activation.values, new_context()
                is_plain = step.is_plain and not run.is_stopping
                may_be_spare = not is_plain  # a flow may have made too many workers
                try:
                    if not is_plain:
                        signal = run_in(context, send, dispatch(run, self, item))
                    else:
                        if subscribers is not None:
                            execution = context.run(self._announce, step, activation, cause)
                            cause = execution.number
                        fn = step.fn  # or the interpreter would look for a method, which is slower
                        if step.arity == 1:
                            signal = run_in(context, send, fn(values[step.first]))
                        elif step.arity == 2:
                            signal = run_in(context, send, fn(values[step.first], values[step.second]))
                        else:
                            signal = run_in(context, send, fn(*step.gather(values)))
                    while signal is not done:
                        if (
                            type(signal) is Context
                        ):  # a thread's kernel goes on in the context that it began in
                            context = signal
                            signal = run_in(context, send, None)
                            continue
                        if subscribers is not None:
                            self._report_blocking(context, perf_counter() - max(resumed, self.since))
                        self.is_suspended = True
                        if ready:
                            run.ready.worker_suspends(signal is not None)
                        resume, thrown = send, None
                        try:
                            yield signal
                        except GeneratorExit:  # it is being closed, along with the loop
                            raise
                        except BaseException as error:
                            resume, thrown = stepper.throw, error
                        self.is_suspended = False
                        resumed = perf_counter()
                        slice_end = 0 if run.is_yielding else resumed + time_slice
                        signal = run_in(context, resume, thrown)
                        thrown = None
                except BaseException as error:
                    thrown = None  # its traceback holds this frame
                    if self.is_suspended or not is_plain:
                        raise
                    if subscribers is not None:
                        context.run(subscribers.end, execution, error)
                    run.fail(step.node, error, activation.position)
                    stepper = self._new_stepper()
                    send = stepper.send
                else:
                    if is_plain:
                        values[step.slot], stepper.result = stepper.result, None
                        if subscribers is not None:
                            execution.end, execution.outcome = perf_counter(), "ok"
                            for subscriber, method in subscribers.ends:  # `tell`, without its call
                                try:
                                    context.run(method, execution, None)
                                except Exception:
                                    subscribers.disable(subscriber, "execute_end")
                    else:
                        cause = stepper.result

                if cause is not None:  # or else it is parked
                    if step.frees:  # a test is quicker than an empty loop
                        for slot in step.frees:
                            values[slot] = missing
                    if step.shares:
                        counts = activation.counts
                        for slot in step.shares:
                            counts[slot] = left = counts[slot] - 1
                            if not left:
                                values[slot] = missing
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

                now = perf_counter()
                if now > slice_end or cancelling():
                    self._report_blocking(context, now - max(resumed, self.since))
                    if run.is_yielding and not cancelling():
                        break  # the time slice is the run's, and the worker that ended it will go on
                    if chooser is None or cancelling() or (ready and chooser.should_yield()):
                        run.is_yielding = True
                        self._begin_pause(True)
                        try:
                            yield
                        except asyncio.CancelledError as error:
                            self._absorb(error)
                        self._end_pause(True)
                        run.is_yielding = False
                    if chooser is not None:
                        run.ready.let_choose(chooser)
                    now = perf_counter()
                    slice_end = now + time_slice
                self.since = now
            stepper.close()
        except GeneratorExit:
            raise
        except BaseException as error:  # such as a KeyboardInterrupt between two kernels
            run.abandon(error)
        self.stepper = None
        run.retire(self)

    def _new_stepper(self) -> Any:
        self.stepper = Stepper()
        if self.run.chooser is not None:
            self.run.chooser.steps_by_hand(self.task, self.stepper)
        return self.stepper

    def _announce(self, step: Step, activation: Activation, cause: Any) -> Any:
        """`Execution(...)` and `subscribers.start`, spelled out: the calls would add a third to a trace."""
        run, execution = self.run, _new(Execution)
        execution.node = step.facts or step.make_facts()
        execution.run, execution.number, execution.cause = run.info, next(run.numbers), cause
        execution.position, execution.attempt, execution.thread = activation.position, 1, get_ident()
        execution.start, execution.end, execution.outcome = self.since, None, "unfinished"
        current_execution.set(execution)
        subscribers: Any = run.subscribers
        for subscriber, method in subscribers.starts:
            try:
                method(execution)
            except Exception:
                subscribers.disable(subscriber, "execute_start")
        return execution

    def _report_blocking(self, context: Any, seconds: float) -> None:
        if seconds > TIME_SLICE and self.run.subscribers is not None:
            execution = context.get(current_execution)
            if execution is not None and execution.run is self.run.info:
                self.run.subscribers.tell("loop_blocked", execution, seconds)

    # A pause lets the loop turn, and absorbs any cancellation that would otherwise hit the next kernel.

    def _begin_pause(self, is_idle: Any) -> None:
        if is_idle:
            self.run.ready.idle_workers += 1
            if self.run.queued is not None:
                self.run.queued.worker_is_idle()

    def _absorb(self, cancelled: BaseException) -> None:
        if not self.run.is_stopping:
            self.run.fail(self.step.node if self.step else None, cancelled)

    def _end_pause(self, is_idle: Any) -> None:
        if is_idle:
            self.run.ready.idle_workers -= 1
        while self.task.cancelling():
            self.task.uncancel()
