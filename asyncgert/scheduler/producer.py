"""Running the generator of a `g.produce`, and starting the readers of its flow.

A producer is one step, which lasts until its generator has ended. So its keys, its inputs and their guarders
need no rules of their own. Only its readers are special: they do not wait for its end, but until it *opens*
the flow, which it does once it has its keys.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any

from asyncgert.errors import KernelError
from asyncgert.graph.toposort import reachable
from asyncgert.hooks import Production
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.deadline import Deadline, call_within
from asyncgert.scheduler.flow import Flow
from asyncgert.scheduler.plan import Item, Step
from asyncgert.scheduler.ready import TIME_SLICE
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.stepper import perf_counter
from asyncgert.scheduler.threads import Job

_END = object()
_EXPLORED_ITEMS = 64  # between two turns of the loop, where the wall clock must not decide


def join_flows(run: Run, attempt: Attempt) -> None:
    """Give a step's first attempt the flow that it produces, and its readers of others.

    In the frame, a flow's value is a dict of the readers that no kernel has taken yet.
    """
    step, activation, _ = attempt.item
    node, values = step.node, activation.values
    attempt.readers = [values[node.inputs[at]].pop((step, at)) for at in node.flow_inputs]
    if node.flow is not None:
        attempt.flow = Flow(run, run.resources.threads, node, len(step.readers))
        values[step.slot] = dict(zip(step.readers, attempt.flow.readers, strict=True))


def leave_flows(run: Run, attempt: Attempt) -> None:
    """The step has ended, however that was."""
    for reader in attempt.readers:
        reader.leave()
    if attempt.flow is not None:
        if not attempt.flow.is_open:
            start_readers(run, attempt.item, attempt.execution.number)
        attempt.flow.end()


def start_readers(run: Run, item: Item, cause: int) -> bool:
    """Each that waits for nothing else gets a worker. False if there is none like that."""
    step, activation, _ = item
    for reader in step.opens:
        activation.counts[reader.counter] -= 1
    ready = [reader for reader in reversed(step.opens) if not activation.counts[reader.counter]]
    for reader in ready:
        run.ready.start_worker((reader, activation, cause))
    return bool(ready)


def _opens_one_with_keys(producer: Step) -> bool:
    """Also through readers that are producers themselves."""
    opened = reachable([producer], attrgetter("opens"))
    return any(step.node.has_keys for step in opened if step is not producer)


class Producer:
    """One attempt's generator, or the iterable of its fallback."""

    def __init__(self, run: Run, attempt: Attempt) -> None:
        assert attempt.flow is not None
        self.run, self.attempt, self.flow = run, attempt, attempt.flow
        self._items: Any = None
        self._thread: ThreadPoolExecutor | None = None  # unless it runs on the loop
        self._context = contextvars.copy_context()  # for that thread

    async def produce(self, timeout: float | None) -> None:
        run, attempt, flow = self.run, self.attempt, self.flow
        task = asyncio.current_task(run.loop)
        assert task is not None and isinstance(attempt.execution, Production)
        flow.execution, flow.on_unwanted = attempt.execution, partial(self._interrupt, task)
        if attempt.call.node.runs_on != "loop":
            self._thread = run.resources.threads.borrow()
        try:
            if not self._opens_late():
                await self._open()
            await (
                self._pump(None) if timeout is None else call_within(timeout, self._pump, self._is_stopped)
            )
        except asyncio.CancelledError:
            if not attempt.is_closing:
                raise
            task.uncancel()
        finally:
            flow.on_unwanted, attempt.is_closing, attempt.execution.items = None, True, flow.count
            try:
                await self._close()
            finally:
                if self._thread is not None:
                    run.resources.threads.give_back(self._thread)

    def _opens_late(self) -> bool:
        """Between two attempts its keys are free. A reader that took one would never get an item."""
        step = self.attempt.item[0]
        if (policy := step.node.policy) is None:
            return False
        asks_again = (policy.retry and step.node.has_keys) or (policy.fallback and policy.fallback.keys)
        return bool(asks_again) and _opens_one_with_keys(step)

    async def _open(self) -> None:
        if not self.flow.is_open:
            self.flow.is_open = True
            if start_readers(self.run, self.attempt.item, self.attempt.execution.number):
                await asyncio.sleep(0)  # so that they have started, and can hold it back

    def _interrupt(self, task: asyncio.Task[Any]) -> None:
        """Its last reader has left. A run that is stopping has cancelled it already."""
        if not self.run.is_stopping:
            self.attempt.is_closing = True
            task.cancel()

    def _is_stopped(self) -> bool:
        return self.run.is_stopping or self.attempt.is_closing

    async def _pump(self, deadline: Deadline | None) -> None:
        run, flow = self.run, self.flow
        if flow.is_unwanted:
            return
        await self._begin()
        is_async = hasattr(self._items, "__anext__")
        is_explored, next_item = run.chooser is not None, partial(next, self._items, _END)
        turned, time_slice = perf_counter(), math.inf if is_explored else TIME_SLICE
        while not (run.is_stopping or flow.is_unwanted):
            if is_async:
                try:
                    item = await self._items.__anext__()
                except StopAsyncIteration:
                    return
            elif (item := next_item() if self._thread is None else await self._in_thread(next_item)) is _END:
                return
            if deadline is not None:
                deadline.hold()
            must_pause = flow.put(item)
            del item
            if not flow.is_open:
                await self._open()
                must_pause = True  # if a reader is behind, now that they have started
            if must_pause:
                await flow.pause()
                turned = perf_counter()
            elif perf_counter() - turned > time_slice or (is_explored and not flow.count % _EXPLORED_ITEMS):
                await asyncio.sleep(0)  # it may never suspend by itself
                turned = perf_counter()
            if deadline is not None:
                deadline.restart()

    async def _begin(self) -> None:
        call = partial(self.attempt.call.fn, *self.attempt.inputs())
        made = call() if self._thread is None else await self._in_thread(call)
        if inspect.isawaitable(made):
            made = await made
        if hasattr(made, "__aiter__"):
            self._items = aiter(made)
        elif isinstance(made, Iterable):
            self._items = iter(made)
        else:
            raise KernelError(
                f"the fallback of {self.flow.node} stands in for a generator, so it must return an iterable "
                f"such as a list, and not {type(made).__name__}"
            )

    async def _close(self) -> None:
        items, self._items = self._items, None
        if inspect.isasyncgen(items):
            await items.aclose()
        elif inspect.isgenerator(items) and items.gi_frame is not None:
            items.close() if self._thread is None else await self._in_thread(items.close, may_drop=False)

    async def _in_thread(self, fn: Callable[[], Any], may_drop: bool = True) -> Any:
        job = Job(partial(self._call_in_thread, fn))
        try:
            await self.run.resources.threads.run(job, may_drop, self._thread, self.attempt.interrupt_readers)
        except asyncio.CancelledError:
            job.outcome()  # an error of its own is not lost
            raise
        return job.outcome()

    def _call_in_thread(self, fn: Callable[[], Any]) -> Any:
        self.attempt.thread = self.attempt.execution.thread = threading.get_ident()
        try:
            return self._context.run(fn)
        finally:
            self.attempt.thread = None
