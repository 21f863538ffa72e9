"""Passes, which edit the builder's draft before it is frozen.

A pass is a function that takes an `Editor`, and returns whether it changed anything.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from asyncgert.errors import GraphError
from asyncgert.graph.builder import LoweringBuilder
from asyncgert.graph.draft import ValueHolder
from asyncgert.graph.execute_graph import ExecuteGraph
from asyncgert.lowering.passes.editor import Editor
from asyncgert.lowering.passes.hoist import hoist_constants
from asyncgert.lowering.passes.outputs import trust_out_tensor, zero_copy

__all__ = ["PassDump", "hoist_constants", "run", "trust_out_tensor", "zero_copy"]

_MOST_ROUNDS = 11


class PassDump(NamedTuple):
    """The graph after one pass, as `lower` gives it to `dump`."""

    name: str
    """The pass, or "lowering" for the graph before any pass."""
    round: int
    """Passes repeat in rounds, from 1, until none changes the graph."""
    changed: bool
    """Whether this pass changed the graph."""
    graph: ExecuteGraph
    """The graph as the pass left it."""
    replaced: Mapping[str, str]
    """Each output that has been pruned so far, and the one that took its place, both as "node:index"."""


def run(
    g: LoweringBuilder,
    outputs: Mapping[str, ValueHolder],
    passes: Sequence[Callable[[Editor], bool]],
    dump: Callable[[PassDump], object] | None = None,
) -> ExecuteGraph:
    """Repeat the passes until none changes the graph. Building it after each change validates it."""
    editor = Editor(g.main_frame)
    graph = None
    if dump is not None:
        dump(PassDump("lowering", 0, True, graph := g.build(outputs), {}))
    for round in range(1, _MOST_ROUNDS + 1):
        changing = []
        for apply in passes:
            if changed := apply(editor):
                changing.append(apply.__name__)
                editor.commit()
                try:
                    graph = g.build(outputs)
                except GraphError as error:
                    raise GraphError(f"the pass {apply.__name__} left an invalid graph: {error}") from error
            if dump is not None and graph is not None:
                dump(PassDump(apply.__name__, round, changed, graph, dict(editor.replaced)))
        if not changing:
            return graph or g.build(outputs)
    raise GraphError(f"the passes {changing} still change the graph after {_MOST_ROUNDS} rounds")
