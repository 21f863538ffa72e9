"""Taking an event wait out of a lowered graph, to show that the checker finds the race."""

from dataclasses import replace

from asyncgert.graph.execute_graph import ExecuteGraph
from asyncgert.graph.frame import Node
from asyncgert.graph.kernel import as_kernel


def waits(graph: ExecuteGraph) -> list[Node]:
    return [node for node in graph.nodes if node.type == "WaitEvents"]


def without(graph: ExecuteGraph, wait: Node) -> ExecuteGraph:
    """The host keeps its order, and only the stream no longer waits."""
    idle = replace(wait, type="NoOp", action=as_kernel("NoOp"))
    return replace(
        graph, main=replace(graph.main, nodes=tuple(idle if n is wait else n for n in graph.nodes))
    )
