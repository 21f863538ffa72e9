"""Lowering for the host: one kernel for each operator."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from asyncgert import ops
from asyncgert.errors import ModelError
from asyncgert.graph.builder import GraphBuilder
from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.compute_types import OptionalType
from asyncgert.graph.draft import Holder
from asyncgert.graph.execute_graph import ExecuteGraph
from asyncgert.graph.kernel import Kernel
from asyncgert.lowering.boundary import copy_output, feed_converter
from asyncgert.lowering.control import CONTROL_FLOW

_COPY_OUTPUT = Kernel(copy_output, type="CopyOutput", runs_on="compute")


class HostLowering:
    def __init__(self, name: str) -> None:
        self.g = GraphBuilder(name)
        self._holders: dict[Value | None, Holder] = {None: self.g.const(None)}
        self._known_at_load: set[Value | None] = {None}

    def build(self, model: ComputeGraph) -> ExecuteGraph:
        results = self._graph(model, [self._feed(value) for value in model.inputs.values()], fold=True)
        outputs = {}
        for name, result in zip(model.outputs, results, strict=True):
            with self.g.compute_node(name):
                outputs[name] = self.g.call(_COPY_OUTPUT, result)
        return self.g.build(outputs)

    def subgraph(self, graph: ComputeGraph, inputs: Sequence[Holder]) -> tuple[Holder, ...]:
        # A branch or loop body may never run, and its operators may be invalid when it does not.
        return self._graph(graph, inputs, fold=False)

    def _feed(self, value: Value) -> Holder:
        convert = feed_converter(value.name, value.type)
        if value.data is not None or isinstance(value.type, OptionalType):
            return self.g.feed(value.name, value.data, convert=convert)
        return self.g.feed(value.name, convert=convert)

    def _graph(self, graph: ComputeGraph, inputs: Sequence[Holder], fold: bool) -> tuple[Holder, ...]:
        self._holders.update(zip(graph.inputs.values(), inputs, strict=True))
        self._holders.update((value, self.g.const(value.data)) for value in graph.constants)
        self._known_at_load.update(graph.constants)
        for node in graph.nodes:
            arguments = [self._holder(value) for value in node.inputs]
            with self.g.compute_node(node.name):
                if not node.domain and node.type in CONTROL_FLOW:
                    results = CONTROL_FLOW[node.type].lower(self, node, arguments)
                else:
                    results = self._operator(node, arguments, fold)
            self._holders.update(zip(node.outputs, results, strict=True))
        return tuple(self._holder(output.value) for output in graph.outputs.values())

    def _holder(self, value: Value | None) -> Holder:
        if value is not None and value not in self._holders:
            raise ModelError(
                f"A subgraph reads {value.name!r} before it is computed. Add its producer first."
            )
        return self._holders[value]

    def _operator(self, node: Operator, arguments: list[Holder], fold: bool) -> Sequence[Holder]:
        spec = ops.OpSpec(
            node.type,
            node.opset,
            {name: _snapshot(value) for name, value in node.attrs.items() if not name.startswith("_")},
            tuple(value is not None for value in node.inputs),
            len(node.outputs),
            node.domain,
        )
        try:
            body = ops.bind(spec)
        except ModelError as error:
            raise ModelError(f"Node {node.name!r}: {error}") from error.__cause__
        fold = fold and self._known_at_load.issuperset(node.inputs) and not ops.is_random(spec)
        if fold:
            self._known_at_load.update(node.outputs)
        with self.g.init() if fold or (node.domain, node.type) == ("", "Constant") else nullcontext():
            kernel = Kernel(body, type=node.type, runs_on="compute")
            results = self.g.call(kernel, *arguments, name=node.name, outputs=spec.outputs)
        return results if isinstance(results, tuple) else (results,)


def _snapshot(attribute: Any) -> Any:
    """Detach an attribute from the model, which may be edited later. Weights are read-only already."""
    if isinstance(attribute, np.ndarray):
        return attribute.copy() if attribute.flags.writeable else attribute
    return list(attribute) if isinstance(attribute, list | tuple) else attribute
