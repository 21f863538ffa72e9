"""Every step that is more than a bare await: keys, threads, pools, guarders, containers and subscribers."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import types
from collections.abc import Awaitable, Generator
from typing import TYPE_CHECKING, Any

from asyncgert.graph import MISSING, Kernel
from asyncgert.ordering.holding import hold
from asyncgert.ordering.waiting import wait_out
from asyncgert.scheduler.plan import Call, Step
from asyncgert.scheduler.threads import Job, submit

if TYPE_CHECKING:
    from asyncgert.scheduler.run import Item, Run


async def dispatch(run: Run, item: Item) -> bool:
    """Run or skip the step. False if it is parked, and will come back to the ready list."""
    step, activation = item
    node = step.node
    if not isinstance(node.action, Kernel):
        return run.advance_container(item)
    if run.is_stopping and run.settle is not None and node.is_guarder and not run.should_skip(*item):
        await run.settle()  # the nodes that would have waited for the resource's users were skipped
    claim = None
    if node.keys and (claim := run.take_keys(item)) is None:
        return False
    try:
        if run.should_skip(step, activation):
            return True
        if claim is not None:
            if claim.error is not None:
                run.fail(node, claim.error)
                return True
            hold(claim)
        if node.runs_on in ("loop", "pool"):
            await _call_from_loop(run, step, activation.values)
        elif not run.start_hop(item):
            return False
        else:
            try:
                await _Hop(run, step, activation.values).finish()
            finally:
                run.end_hop()
        if claim is not None and run.is_stopping and run.settle is not None:
            await run.settle()  # keys cover the work of a kernel that was cut short, as they do its thread
        return True
    finally:
        if claim is not None:
            claim.error = None
            run.resources.keys.release(claim)


async def _call_from_loop(run: Run, call: Call, values: list[Any]) -> None:
    run.tell("execute_start", call.node)
    try:
        if call.node.runs_on == "loop":
            call.store(values, await call.fn(*call.gather(values)))
        else:
            await _call_on_pool(run, call, values)
    except GeneratorExit:
        raise
    except BaseException as error:
        run.tell("execute_end", call.node, error)
        run.fail(call.node, error)
    else:
        run.tell("execute_end", call.node, None)


async def _call_on_pool(run: Run, call: Call, values: list[Any]) -> None:
    node, pool = call.node, run.resources.pool
    assert pool is not None and isinstance(node.action, Kernel)
    inputs = call.gather(values)
    args, kwargs = (inputs, {}) if node.template is None else node.template.fill(inputs)
    future, drop = submit(pool, node.action, args, kwargs)
    try:
        await wait_out(future, drop)
    except asyncio.CancelledError:
        if future.cancelled():
            raise
    try:
        call.store(values, future.result())
    finally:
        del future  # it holds the exception, whose traceback holds this frame


class _Hop:
    """A step's kernels, in order on a thread. It comes back to the loop only to await what one returns."""

    def __init__(self, run: Run, step: Step, values: list[Any]) -> None:
        self._run = run
        self._values = values
        self._base = contextvars.copy_context()
        self._calls = iter((step, *step.rest))
        self._last = step.rest[-1] if step.rest else step
        self._call: Call = step
        self._is_open = False  # between the current call's start and end

    async def finish(self) -> None:
        try:
            while (waiting := await self._visit_thread()) is not None:
                context, awaitable = waiting
                await _switch_to(context)
                self._end(await awaitable)
                if self._call is self._last:
                    break
        except GeneratorExit:
            raise
        except BaseException as error:
            if self._is_open:
                self._run.tell("execute_end", self._call.node, error)
            self._run.fail(self._call.node, error)

    async def _visit_thread(self) -> tuple[contextvars.Context, Awaitable[Any]] | None:
        job = Job(self._call_in_thread)
        try:
            await self._run.resources.threads.run(job)
        except asyncio.CancelledError:
            if (waiting := job.outcome()) is not None:
                await _abandon(waiting[1])
            raise
        return job.outcome()  # type: ignore[no-any-return]

    def _call_in_thread(self) -> tuple[contextvars.Context, Awaitable[Any]] | None:
        run = self._run
        for call in self._calls:
            if run.is_stopping and not call.node.is_guarder:
                break
            self._call, self._is_open = call, True
            context = self._base.copy()
            if run.audience is not None:
                context.run(run.tell, "execute_start", call.node)
            result = context.run(call.fn, *call.gather(self._values))
            if inspect.isawaitable(result):
                return context, result
            context.run(self._end, result)
            del result
        return None

    def _end(self, result: Any) -> None:
        self._call.store(self._values, result)
        for slot in self._call.drops:
            self._values[slot] = MISSING
        self._is_open = False
        self._run.tell("execute_end", self._call.node, None)


@types.coroutine
def _switch_to(context: contextvars.Context) -> Generator[Any, None, None]:
    yield context  # to the worker's driver, which resumes us inside it


async def _abandon(awaitable: Awaitable[Any]) -> None:
    """Dispose of what a kernel returned after its run had stopped, without starting it."""
    if asyncio.isfuture(awaitable):
        awaitable.cancel()
        await wait_out(awaitable)
    elif close := getattr(
        awaitable if inspect.isgenerator(awaitable) else awaitable.__await__(), "close", None
    ):
        close()
