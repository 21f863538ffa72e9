"""Control flow. A container is a generator that yields each phase of a subgraph that it wants run.

It is resumed when that phase has finished, so it takes no worker meanwhile. If guarded values leave its
subgraphs, its last output is the list of their activations, whose epilogues a Release node runs later.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from asyncgert.graph import Phase
from asyncgert.scheduler.plan import Activation, Step

Stages = Iterator[tuple[Activation, Phase]]


def start(step: Step, outer: Activation, is_stopping: Callable[[], bool]) -> Stages:
    inputs = step.gather(outer.values)
    if step.node.action == "Release":
        yield from _release(inputs[0])
        return

    outputs = step.node.outputs
    unreleased: list[Activation] = []
    if len(outputs) > len(step.plans[-1].frame.results):
        outer.values[outputs[-1]] = unreleased  # at once, so that it is released however this ends
    if step.node.action == "While":
        results = yield from _loop(step, outer, unreleased, is_stopping)
    else:
        branch = Activation(step.plans[_choose(step, inputs[0])], (), outer)
        unreleased.append(branch)
        yield branch, Phase.BODY
        results = branch.results()
    for slot, value in zip(outputs, results, strict=False):
        outer.values[slot] = value


def _choose(step: Step, selector: Any) -> int:
    if step.node.action == "If":
        return 0 if selector else 1
    index = operator.index(selector)
    return index if 0 <= index < len(step.plans) else -1


def _loop(
    step: Step, outer: Activation, unreleased: list[Activation], is_stopping: Callable[[], bool]
) -> Any:
    cond, body = step.plans
    state = step.gather(outer.values)[: len(body.frame.parameters)]
    has_epilogue = body.sizes[Phase.EPILOGUE] > 0
    while True:
        test = Activation(cond, state, outer)
        yield test, Phase.BODY
        try:
            proceed = not is_stopping() and bool(test.results()[0])
        finally:
            if cond.sizes[Phase.EPILOGUE]:
                yield test, Phase.EPILOGUE
        if not proceed or is_stopping():
            return () if is_stopping() else state

        iteration = Activation(body, state, outer)
        yield iteration, Phase.BODY
        state = iteration.results()
        if has_epilogue:
            if not body.frame.passes_on:
                yield from _release(unreleased)
            unreleased.append(iteration)


def _release(unreleased: list[Activation]) -> Stages:
    while unreleased:
        yield unreleased.pop(), Phase.EPILOGUE
