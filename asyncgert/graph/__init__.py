"""Graphs as data: the builder, the frozen ExecuteGraph, and the ComputeGraph of a model."""

from asyncgert.graph.builder import GraphBuilder
from asyncgert.graph.draft import ValueHolder
from asyncgert.graph.execute_graph import ExecuteGraph
from asyncgert.graph.frame import MISSING, Frame, Node, Phase
from asyncgert.graph.kernel import LAUNCH, USE_MEMORY, Kernel, checked_keys
from asyncgert.graph.retry import Retry
from asyncgert.graph.sharing import Batch, Cache

__all__ = [
    "LAUNCH",
    "MISSING",
    "USE_MEMORY",
    "Batch",
    "Cache",
    "ExecuteGraph",
    "Frame",
    "GraphBuilder",
    "Kernel",
    "Node",
    "Phase",
    "Retry",
    "ValueHolder",
    "checked_keys",
]
