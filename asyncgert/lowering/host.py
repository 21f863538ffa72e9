"""Lowering for the host: one kernel for each operator."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TypeVar

from asyncgert import ops
from asyncgert.errors import ModelError
from asyncgert.graph.builder import GraphBuilder, LoweringBuilder
from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.draft import ValueHolder
from asyncgert.graph.kernel import Kernel, RunsOn
from asyncgert.kernels.pure import PureKernel
from asyncgert.lowering import attributes
from asyncgert.lowering.boundary import add_feed, add_output_copy, add_variable
from asyncgert.lowering.control import CONTROL_FLOW, is_control_flow

T = TypeVar("T")


class HostLowering:
    def __init__(self, model: ComputeGraph) -> None:
        self.g = LoweringBuilder(model.name, location=model.location)
        self._model = model
        self._holders: dict[Value | None, ValueHolder] = {None: self.g.const(None)}

    def outputs(self) -> dict[str, ValueHolder]:
        g, model = self.g, self._model
        for name, value in model.variables.items():
            spec, storage = add_variable(g, name, "host")
            self._holders[value] = g.call("ViewVariable", spec, storage)
        results = self.subgraph(model, [add_feed(g, value) for value in model.inputs.values()])
        outputs = zip(model.outputs.values(), results, strict=True)
        return {output.name: self._add_output(output.name, output.value, x) for output, x in outputs}

    def subgraph(self, graph: ComputeGraph, inputs: Sequence[ValueHolder]) -> tuple[ValueHolder, ...]:
        self._holders.update(zip(graph.inputs.values(), inputs, strict=True))
        self._holders.update((value, self.g.const(value.data)) for value in graph.constants)
        self._add_operators(graph)
        return tuple(computed(self._holders, output.value) for output in graph.outputs.values())

    def _add_operators(self, graph: ComputeGraph) -> None:
        for node in graph.nodes:
            self._add_operator(node)

    def _add_operator(self, node: Operator) -> None:
        arguments = [computed(self._holders, value) for value in node.inputs]
        with self.g.compute_node(node.name, node.location):
            if is_control_flow(node):
                results = CONTROL_FLOW[node.type].lower(self, node, arguments)
            else:
                results = call_body(self.g, node, *attributes.bind(node), arguments, "compute")
        self._holders.update(zip(node.outputs, results, strict=True))

    def _add_output(self, name: str, value: Value, result: ValueHolder) -> ValueHolder:
        return add_output_copy(self.g, name, result)


def computed(known: Mapping[Value | None, T], value: Value | None) -> T:
    """`known[value]`. It may be missing, as a subgraph can read a value that comes after its container."""
    if value is not None and value not in known:
        raise ModelError(f"A subgraph reads {value.name!r} before it is computed. Add its producer first.")
    return known[value]


def call_body(
    g: GraphBuilder,
    node: Operator,
    spec: ops.OpSpec,
    body: ops.Body,
    inputs: Sequence[ValueHolder],
    runs_on: RunsOn,
) -> Sequence[ValueHolder]:
    kind = Kernel if ops.is_random(spec) else PureKernel
    kernel = kind(body, type=node.type, runs_on=runs_on, placement="host", expects={"inputs": "host"})
    # Nothing is hoisted out of a subgraph, which may never run. A Constant is valid wherever it is.
    with g.init() if (node.domain, node.type) == ("", "Constant") else nullcontext():
        return g.call(kernel, *inputs, name=node.name, outputs=0).append_outputs(spec.outputs)
