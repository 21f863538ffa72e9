"""Control flow. A container yields each phase of a subgraph that it wants run, and takes no worker meanwhile.

If guarded values leave its subgraphs, its last output is the list of their activations, whose epilogues a
Release node runs later.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from asyncgert.errors import InputError
from asyncgert.graph import MISSING, Phase
from asyncgert.scheduler.plan import Activation, Step

Stage = tuple[Activation, Phase]
Stages = Generator[Stage | None, None, Sequence[Any]]  # None waits for a stage that is under way


class Container:
    """One execution of an If, Case, While, Map or Release node."""

    def __init__(self, step: Step, outer: Activation, cause: int, is_stopping: Callable[[], bool]) -> None:
        self.step = step
        self.outer = outer
        self.cause = cause
        self.is_ready = False  # on the ready list
        self.has_more = False  # it could start another stage beside the one that it just yielded
        self.ended: list[Activation] = []  # since it was last resumed
        self._is_stopping = is_stopping
        self._unreleased: list[Activation] = []
        self.stages = self._run()

    def _run(self) -> Iterator[Stage | None]:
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
        while not self._is_stopping():
            test = Activation(cond, state, self.outer)
            yield test, Phase.BODY
            try:
                is_over = not self._is_stopping() and not test.results()[0]
            finally:
                if cond.sizes[Phase.EPILOGUE]:
                    yield test, Phase.EPILOGUE
            if is_over:
                return state
            if self._is_stopping():
                break

            iteration = Activation(body, state, self.outer)
            yield iteration, Phase.BODY
            state = iteration.results()
            if body.sizes[Phase.EPILOGUE]:
                if not body.frame.passes_on:
                    yield from _release(self._unreleased)
                self._unreleased.append(iteration)
        return ()

    def _map(self, items: Any, limit: float, returns_tuple: bool) -> Stages:
        [body] = self.step.plans
        entries = self._listed(items)  # each item, until its result takes its place
        started = running = complete = 0
        while True:
            for child in self.ended:
                running -= 1
                results = child.results()
                complete += all(result is not MISSING for result in results)
                entries[child.position[-1]] = tuple(results) if returns_tuple else next(iter(results), None)
                if body.sizes[Phase.EPILOGUE]:
                    self._unreleased.append(child)
            if started < len(entries) and running < limit and not self._is_stopping():
                child = Activation(body, (entries[started],), self.outer)
                child.position += (started,)
                started, running = started + 1, running + 1
                self.has_more = started < len(entries) and running < limit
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
