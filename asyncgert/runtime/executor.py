"""A loaded graph."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar, Unpack

from asyncgert.arguments import checked_count
from asyncgert.errors import ArgumentError, DeadlockError, StateError
from asyncgert.graph import ExecuteGraph, Node, Phase
from asyncgert.listeners import logger
from asyncgert.runtime import binding
from asyncgert.runtime.each import Feeds, Results
from asyncgert.runtime.runner import Runner, RunOptions, check_options
from asyncgert.runtime.state import SessionState
from asyncgert.runtime.streaming import Outputs, flow_outputs, with_emitters
from asyncgert.scheduler.failure import add_note, summary
from asyncgert.scheduler.plan import OUTPUT, Activation, Plan
from asyncgert.scheduler.threads import Job
from asyncgert.waiting import holding
from asyncgert.waiting.outlast import wait_out

_MOST_NODES_PLANNED_ON_LOOP = 200  # about a millisecond's worth

T = TypeVar("T")


class _Loaded(NamedTuple):
    init: Activation  # it has run, and keeps its values for the other two
    main: Plan
    deinit: Plan


async def load(
    state: SessionState, graph: ExecuteGraph, arguments: list[Any], max_concurrency: int | None
) -> Executor:
    """Plan the graph, and run its Init with these arguments."""
    runner = Runner(state, graph.name, max_concurrency, ("session", "device") in graph.load_inputs)
    planning = partial(_plan, graph, has_pool=state.resources.pool is not None)
    init_plan, main_plan, deinit_plan = await _planned(state, graph, planning)

    state.admit()
    init = Activation(init_plan, arguments)
    try:
        await runner.run_if_any("init", [(init, Phase.BODY)])
    except BaseException as error:
        try:
            await runner.run_if_any("deinit", [(init, Phase.EPILOGUE)])
        except Exception as further:
            add_note(error, f"releasing what Init had made also failed: {summary(further, with_notes=True)}")
        finally:
            runner.end_init_work(failed=True)
        raise
    executor = Executor(graph, runner, _Loaded(init, main_plan, deinit_plan))
    state.unloads[executor] = executor.unload
    return executor


class Executor:
    """Made by `Session.load`. Any number of its runs may overlap."""

    def __init__(self, graph: ExecuteGraph, runner: Runner, loaded: _Loaded) -> None:
        self.graph = graph
        """The graph that it runs."""
        self._runner = runner
        self._loaded: _Loaded | None = loaded  # until DeInit begins
        self._accepts_runs = True
        self._inputs, self._flows = binding.Inputs(graph), flow_outputs(graph)
        self._streaming_plan: Plan | None = None
        self._unloading: asyncio.Task[None] | None = None

    async def run(
        self,
        feeds: Mapping[str, Any] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> dict[str, Any]:
        """Run the graph once and return its outputs.

        The first exception of a kernel cancels the others and is raised as it is. However the run ends, its
        kernels have stopped, its keys are free and its guarders have run by then; cancelling again does not
        shorten that.
        """
        init, plan, _ = self._admit()
        main = Activation(plan, self._inputs.arguments(feeds, out), init)
        await self._runner.execute(self._runner.begin("main", options), main.stages())
        results = main.named_results(self.graph.outputs)
        for name in self._flows:
            results[name] = list(results[name][OUTPUT].items)
        if out:
            binding.deliver(self.graph, results, out)
        return results

    @asynccontextmanager
    async def stream(
        self, feeds: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncIterator[AsyncIterator[tuple[str, Any]]]:
        """Start a run, and give an iterator of `(name, value)` for each output as soon as it is ready.

        A flow gives one for each of its items. The iterator ends with the run, and raises its error.
        Leaving the block before that cancels the run.
        """
        self._admit()
        arguments = self._inputs.arguments(feeds, None)
        if self._streaming_plan is None:
            self._streaming_plan = await _planned(
                self._runner.state, self.graph, lambda: Plan(with_emitters(self.graph))
            )
        outputs = Outputs(has_flows=bool(self._flows))
        main = Activation(self._streaming_plan, [*arguments, outputs], self._admit().init)
        scope = outputs.background.context.run(self._runner.begin, "main", options)
        assert scope.run is not None
        async with outputs.of(scope.run, self._runner.execute(scope, main.stages())):
            yield outputs

    def each(
        self,
        source: Iterable[Feeds] | AsyncIterable[Feeds],
        limit: int = 64,
        return_exceptions: bool = False,
        **options: Unpack[RunOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[tuple[Feeds, Any]]]:
        """Start a run for each feeds dict of `source`, and give an iterator of `(feeds, outputs)`.

        They come as the runs end, and the source is read at most `limit` ahead. A run's error is raised, or
        with `return_exceptions` stands in for its outputs. Leaving the block cancels the runs under way.
        """
        check_options(options)

        def admit() -> None:
            self._admit()
            self._runner.state.refuse_if_draining(bool(options.get("detached")))

        limit, run = checked_count(limit, "limit", ArgumentError), partial(self.run, **options)
        return Results(self.graph.name, source, admit, run, limit, return_exceptions)

    def _admit(self) -> _Loaded:
        self._runner.state.admit()
        if self._loaded is None or not (self._accepts_runs or self._runner.is_inside_a_run()):
            raise StateError(f"graph {self.graph.name!r} is unloaded; load it again")
        return self._loaded

    async def unload(self) -> None:
        """Refuse new runs, wait for those under way, then run DeInit and Init's guarders, once.

        Cancelling ends the wait for runs, but not a DeInit that has begun.
        """
        if self._loaded is None and not self._is_unloading():
            return
        self._runner.state.require_open()
        if self._runner.is_inside_a_run():
            raise DeadlockError(
                f"unloading {self.graph.name!r} would wait for this very run; unload it from outside"
            )
        self._accepts_runs = False
        while self._runner.runs and not self._is_unloading():
            await self._runner.next_end()
        if self._unloading is not None and self._is_unloading():
            await wait_out(self._unloading)
        elif self._loaded is not None:
            self._unloading = task = holding.start_for_current_task(self._run_deinit(self._loaded))
            try:
                await wait_out(task)
            except asyncio.CancelledError:
                if not task.cancelled() and (error := task.exception()) is not None:
                    logger.error("Unloading %r failed after a cancellation", self.graph.name, exc_info=error)
                raise
            task.result()

    def _is_unloading(self) -> bool:
        # A task that is cancelled before its first step is done, and has not run its `finally`.
        return self._unloading is not None and not self._unloading.done()

    async def _run_deinit(self, loaded: _Loaded) -> None:
        self._loaded = None
        try:
            deinit = Activation(loaded.deinit, (), loaded.init)
            await self._runner.run_if_any("deinit", [(deinit, Phase.BODY), (loaded.init, Phase.EPILOGUE)])
        finally:
            self._unloading = None
            self._runner.end_init_work(failed=False)
            del self._runner.state.unloads[self]

    def __repr__(self) -> str:
        return f"<Executor of {self.graph.name!r}{'' if self._accepts_runs else ', unloaded'}>"


def _all_nodes(graph: ExecuteGraph) -> Iterator[Node]:
    return chain(graph.init.walk(), graph.main.walk(), graph.deinit.walk())


async def _planned(state: SessionState, graph: ExecuteGraph, plan: Callable[[], T]) -> T:
    """A large graph is planned on a thread, so that the loop goes on serving."""
    if all(count < _MOST_NODES_PLANNED_ON_LOOP for count, _ in enumerate(_all_nodes(graph))):
        return plan()
    job = Job(plan)
    await state.require_open().threads.run(job)
    return job.outcome()  # type: ignore[no-any-return]


def _plan(graph: ExecuteGraph, has_pool: bool) -> list[Plan]:
    if not has_pool:
        binding.refuse_pool_nodes(_all_nodes(graph))
    return [Plan(frame) for frame in (graph.init, graph.main, graph.deinit)]
