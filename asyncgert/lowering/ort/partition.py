"""Dividing a graph's operators into as few stretches as can be.

An operator that must stay outside, such as a user's own, cuts each path through it in two. A node's *stage*
is the greatest number of cuts on any path to it, and the nodes of one stage make a stretch:

    x -> a -> OWN -> c -> d        stage 0: a, b
    x -> b ---------------^        stage 1: c, d
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

from asyncgert.graph.compute import Operator, Value


def partition(
    nodes: Sequence[Operator], may_join: Callable[[Operator], bool], constants: Container[Value]
) -> Iterator[list[Operator] | Operator]:
    """Yield the stretches, and the operators outside them, in an order in which they can run."""
    joining = set(filter(may_join, nodes))
    stages: dict[Operator, int] = {}  # an outsider comes after the stretch of its stage
    ready_at: dict[Value, int] = {}  # the first stage whose stretch can read it
    made_at: dict[Value, int] = {}
    fixed: set[Value] = set()  # computed from constants alone
    reads = {node: node.reads for node in nodes}
    for node in nodes:
        if node in joining:
            stage = max((ready_at.get(value, 0) for value in reads[node]), default=0)
            if all(value in fixed or value in constants for value in reads[node]):
                fixed.update(node.outputs)
        else:
            stage = max((made_at.get(value, -1) for value in reads[node]), default=-1)
        stages[node] = stage
        made_at.update(dict.fromkeys(node.outputs, stage))
        ready_at.update(dict.fromkeys(node.outputs, stage + (node not in joining)))

    # What depends on constants alone goes with its first reader, where onnxruntime folds it into a weight.
    first_read: dict[Value, int] = {}
    for node in reversed(nodes):
        if node.outputs[0] in fixed:
            stages[node] = min((first_read[x] for x in node.outputs if x in first_read), default=0)
        for value in reads[node]:
            first_read[value] = min(stages[node], first_read.get(value, stages[node]))

    by_stage = defaultdict(list)
    for node in nodes:
        by_stage[stages[node]].append(node)
    for _, members in sorted(by_stage.items()):
        if stretch := [node for node in members if node in joining]:
            yield stretch
        yield from (node for node in members if node not in joining)
