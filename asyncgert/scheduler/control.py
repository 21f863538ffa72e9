"""Control flow: If, Case, While and Map nodes, which contain subgraphs.

Such a *container* is a generator. It yields each *stage* that it wants run: one phase of one activation of a
subgraph. It takes no worker meanwhile. When the stage ends, it is ready again, and yields the next:

    while_loop:   yield cond, yield body, yield cond, yield body, yield cond, return the state

If guarded values leave its subgraphs, its last output is the list of their activations, whose epilogues a
Release node runs later.
"""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from asyncgert.errors import InputError
from asyncgert.graph import MISSING, Phase
from asyncgert.scheduler.plan import Activation, Item, Stage, Step
from asyncgert.scheduler.run import Run

_TURNS_BEFORE_GIVING_WAY = 1024
Stages = Generator[Stage | None, None, Sequence[Any]]  # None waits for a stage that is under way


def advance(run: Run, item: Item) -> int | None:
    """Start the container's next stage. If it has none, return the cause of its end."""
    step, outer, cause = item
    containers: dict[tuple[Step, Activation], Container] = run.ready.containers
    if (container := containers.get((step, outer))) is None:
        if run.should_skip(step, outer):
            return cause
        container = containers[step, outer] = Container(run, step, outer, cause)
    if container.start_next_stage():
        return None
    del containers[step, outer]
    return container.cause


class Container:
    """One execution of an If, Case, While, Map or Release node."""

    def __init__(self, run: Run, step: Step, outer: Activation, cause: int) -> None:
        self.step = step
        self.outer = outer
        self.cause = cause
        self._run = run
        self._is_ready = False  # on the ready list
        self._has_more = False  # it could start another stage beside the one that it just yielded
        self._ended: list[Activation] = []  # since it was last resumed
        self._unreleased: list[Activation] = []
        self._stages = self._all_stages()

    def start_next_stage(self) -> bool:
        """False if there is none, and so the container has ended."""
        self._is_ready = self._has_more = False
        try:
            stage = next(self._stages)
        except BaseException as error:  # the end of its stages, or from a predicate, an index or the items
            if not isinstance(error, StopIteration):
                self._run.fail(self.step.node, error, self.outer.position)
            return False
        self._ended.clear()
        if self._has_more:
            self._queue(last=False)
        if stage is not None:
            stage[0].on_phase_end = self._stage_ended
            self._run.start_phase(*stage, self.cause)
        return True

    def _stage_ended(self, activation: Activation, cause: int) -> None:
        self._ended.append(activation)
        self.cause = cause
        if not self._is_ready:
            # Now and then it goes last, or a loop that never suspends would starve the run's other nodes.
            self._run.stages_ended += 1
            self._queue(last=self._run.stages_ended % _TURNS_BEFORE_GIVING_WAY == 0)

    def _queue(self, last: bool) -> None:
        self._is_ready = True
        self._run.ready.keep((self.step, self.outer, self.cause), last=last)

    def _all_stages(self) -> Iterator[Stage | None]:
        node, values = self.step.node, self.outer.values
        inputs = self.step.gather(values)
        if node.action == "Release":
            yield from _release(inputs[0])
            return
        if node.releases_later:
            values[node.outputs[-1]] = self._unreleased  # at once, so that it is released however this ends
        if node.action == "While":
            results = yield from self._loop(inputs)
        elif node.action == "Map":
            results = yield from self._map(*inputs[:3])
        else:
            results = yield from self._branch(inputs[0])
        for slot, value in zip(node.outputs, results, strict=False):
            values[slot] = value

    def _branch(self, selector: Any) -> Stages:
        plans = self.step.plans
        index = int(not selector) if self.step.node.action == "If" else operator.index(selector)
        branch = Activation(plans[index if 0 <= index < len(plans) else -1], (), self.outer)
        self._unreleased.append(branch)
        yield branch, Phase.BODY
        return branch.results()

    def _loop(self, inputs: Sequence[Any]) -> Stages:
        cond, body = self.step.plans
        state = inputs[: len(body.frame.parameters)]
        while not self._run.is_stopping:
            test = Activation(cond, state, self.outer)
            yield test, Phase.BODY
            try:
                is_over = not self._run.is_stopping and not test.results()[0]
            finally:
                if Phase.EPILOGUE in cond.phases:
                    yield test, Phase.EPILOGUE
            if is_over:
                return state
            if self._run.is_stopping:
                break

            iteration = Activation(body, state, self.outer)
            yield iteration, Phase.BODY
            state = iteration.results()
            if Phase.EPILOGUE in body.phases:
                if not body.frame.passes_on:
                    yield from _release(self._unreleased)
                self._unreleased.append(iteration)
        return ()

    def _map(self, items: Any, limit: float, returns_tuple: bool) -> Stages:
        [body] = self.step.plans
        entries = self._listed(items)  # each item, until its result takes its place
        started = running = complete = 0
        while True:
            for child in self._ended:
                running -= 1
                results = child.results()
                complete += all(result is not MISSING for result in results)
                entries[child.position[-1]] = tuple(results) if returns_tuple else next(iter(results), None)
                if Phase.EPILOGUE in body.phases:
                    self._unreleased.append(child)
            if started < len(entries) and running < limit and not self._run.is_stopping:
                child = Activation(body, (entries[started],), self.outer)
                child.position += (started,)
                started, running = started + 1, running + 1
                self._has_more = started < len(entries) and running < limit
                yield child, Phase.BODY
            elif running:
                yield None
            else:
                return (entries,) if complete == len(entries) else ()

    def _listed(self, items: Any) -> list[Any]:
        if isinstance(items, str | bytes):
            raise InputError(f"{self.step.node} maps over one string, {items[:40]!r}; put it in a list")
        if not isinstance(items, Iterable) or getattr(items, "ndim", 1) == 0:
            raise InputError(f"{self.step.node} maps over a list or the like, not {type(items).__name__}")
        return list(items)


def _release(unreleased: list[Activation]) -> Iterator[Stage]:
    while unreleased:
        yield unreleased.pop(), Phase.EPILOGUE
