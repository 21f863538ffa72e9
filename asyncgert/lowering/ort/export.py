"""Writing a ComputeGraph's operators back as ONNX, which is the only form that onnxruntime reads."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from asyncgert import ops
from asyncgert.errors import ModelError
from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.compute_types import OptionalType, SequenceType, TensorType, ValueType
from asyncgert.lowering import attributes
from asyncgert.lowering.ort import catalog
from asyncgert.ops import reference
from asyncgert.ops.spec import Array

# onnxruntime reads the ranks of a Loop's trip number and condition from their declarations.
_LOOP_INPUTS = TensorType(np.dtype(np.int64), ()), TensorType(np.dtype(bool), ())


class Step(NamedTuple):
    """One operator as ONNX. It keeps nothing of the model, which may be edited later."""

    proto: onnx.NodeProto
    reads: Sequence[str]  # its inputs, what its subgraphs capture, and their constants
    spec: ops.OpSpec
    has_subgraphs: bool
    is_older_version: bool

    @property
    def has_numpy_body(self) -> bool:
        spec = self.spec
        return not self.has_subgraphs and ops.is_supported(spec.type, spec.opset, spec.domain)


class Exporter:
    """Names the values of one model. Constants, also those of subgraphs, are set aside as `weights`."""

    def __init__(self, constants: Mapping[Value, Array], used: Container[Value]) -> None:
        self.weights: dict[str, Array] = {}
        self._constants, self._used = constants, used
        self._names: dict[Value, str] = {}
        self._taken = {""}

    def name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._unused(value.name)
            if value in self._constants:
                self.weights[self._names[value]] = np.asarray(self._constants[value], order="C")
        return self._names[value]

    def step(self, node: Operator) -> Step:
        reads: list[str] = []
        proto, spec = self._node(node, reads), attributes.spec_of(node)
        return Step(proto, reads, spec, bool(node.subgraphs), catalog.runs_older_version(node))

    def _unused(self, name: str) -> str:
        while name in self._taken:
            name = f"{name}_{len(self._taken)}"
        self._taken.add(name)
        return name

    def _node(self, node: Operator, reads: list[str]) -> onnx.NodeProto:
        spec, schema = attributes.spec_of(node), catalog.schema(node.type, node.opset, node.domain)
        # Naming an optional output asks for it, and some kernels cannot give all that they declare.
        left_out = (node.outputs[at] for at in node.attrs.get(attributes.UNNAMED_OUTPUTS, ()))
        unnamed = {value for value in left_out if value not in self._used}
        inputs = ["" if value is None else self.name(value) for value in node.inputs]
        outputs = ["" if value in unnamed else self.name(value) for value in node.outputs]
        reads += filter(None, inputs)
        proto = helper.make_node(node.type, inputs, outputs, node.name, domain=node.domain)
        attrs = {
            name: self._subgraph(value, node.type, reads) if isinstance(value, ComputeGraph) else value
            for name, value in spec.attrs.items()
            if value is not None  # which NumPy's bodies take for the default
        }
        try:
            # onnxruntime judges its own operators, some of which take attributes that they do not declare.
            if onnx.defs.has(node.type, node.opset, node.domain):
                reference.check_spec(spec, schema)
            proto.attribute.extend(_attribute(name, value, schema) for name, value in attrs.items())
        except ModelError as error:
            raise attributes.about(node, error) from error.__cause__
        return proto

    def _subgraph(self, graph: ComputeGraph, container: str, reads: list[str]) -> onnx.GraphProto:
        types = [value.type for value in graph.inputs.values()]
        for at, usual in enumerate(_LOOP_INPUTS[: len(types)] if container == "Loop" else ()):
            if getattr(types[at], "shape", None) is None:
                types[at] = usual
        inputs = list(map(declare, map(self.name, graph.inputs.values()), types))
        computing = [node for node in graph.nodes if node.outputs[0] not in self._constants]
        nodes = [self._node(node, reads) for node in computing]
        unclaimed, outputs = {value for node in computing for value in node.outputs}, []
        for output in graph.outputs.values():
            name = self.name(output.value)
            if output.value not in unclaimed:  # each output needs a node of the subgraph to itself
                reads.append(name)
                nodes.append(helper.make_node("Identity", [name], [name := self._unused(name)]))
            unclaimed.discard(output.value)
            outputs.append(declare(name, output.type))
        return helper.make_graph(nodes, graph.name or "subgraph", inputs, outputs)


def _attribute(name: str, value: Any, schema: Any) -> onnx.AttributeProto:
    if name in schema.attributes:
        return reference.make_attribute(name, value, schema)
    try:
        return helper.make_attribute(name, value)
    except (TypeError, ValueError):
        raise ModelError(f"{schema.name} has no attribute {name!r}.") from None


def declare(name: str, declared: ValueType | onnx.TypeProto) -> onnx.ValueInfoProto:
    """Without a type, onnxruntime infers it."""
    return onnx.ValueInfoProto(name=name, type=_type(declared))


def _type(declared: ValueType | onnx.TypeProto) -> onnx.TypeProto | None:
    match declared:
        case TensorType(dtype, shape):
            dims = shape and [dim if isinstance(dim, str | None) else int(dim) for dim in shape]
            return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), dims)
        case SequenceType(element):
            return (inner := _type(element)) and helper.make_sequence_type_proto(inner)
        case OptionalType(element):
            return (inner := _type(element)) and helper.make_optional_type_proto(inner)
    return declared
