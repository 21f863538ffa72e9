"""Translating a ModelProto into a ComputeGraph.

ONNX joins nodes by names, and a ComputeGraph by `Value` objects, so the importer carries a `_NameScope` that
maps one to the other. A subgraph's scope extends the one around it. A local function is inlined at each call,
in a fresh scope that holds only its arguments and the call's attributes, and its nodes are named `call/node`.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto

from asyncgert.errors import ModelError
from asyncgert.frontends.onnx import limits
from asyncgert.frontends.onnx.attributes import declared_types, read_attribute
from asyncgert.frontends.onnx.order import in_dependency_order
from asyncgert.frontends.onnx.tensors import read_sparse_tensor, read_tensor, read_type
from asyncgert.graph.compute import DEFAULT_OPSET, MAX_NESTING, ComputeGraph, Value
from asyncgert.lowering.attributes import UNNAMED_OUTPUTS
from asyncgert.lowering.control import CONTROL_FLOW
from asyncgert.ops.spec import OLDEST_OPSET, Array
from asyncgert.source import Location

_NEWEST_OPSETS = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}


@dataclass(frozen=True)
class _NameScope:
    """What names mean inside one graph, or inside one call of a function."""

    graph: ComputeGraph  # where its nodes go
    depth: int  # of subgraphs and calls together
    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, tuple[AttributeProto, _NameScope]] = field(default_factory=dict)  # the call's
    prefix: str = ""  # of its nodes' names

    def value(self, name: str) -> Value | None:
        return self.values[name] if name else None

    def result(self, name: str, owner: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise ModelError(f"Nothing defines the output {name!r} of {owner!r}. Export the model again.")
        return value

    def bound(self, node: onnx.NodeProto) -> dict[str, tuple[AttributeProto, _NameScope]]:
        """A node's attributes, each with the scope that it was written in.

        Inside a function, an attribute may refer to one of the call. If the call has none, it is dropped.
        """
        return {
            attribute.name: self.attributes[reference] if reference else (attribute, self)
            for attribute in node.attribute
            if not (reference := attribute.ref_attr_name) or reference in self.attributes
        }


def import_model(proto: onnx.ModelProto, path: Path | None, location: Location) -> ComputeGraph:
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    limits.check_size(proto.graph, functions)
    limits.check_weights(proto)
    opsets = _opsets(proto.opset_import)
    model = ComputeGraph(proto.graph.name or "model", opset=opsets.get("", DEFAULT_OPSET), location=location)
    # Before IR 4 every initializer had to be an input too. Since then, that makes it a default.
    overridable = proto.ir_version >= 4
    _Importer(functions, path).graph(proto.graph, _NameScope(model, 0, ChainMap(), opsets), overridable)
    return model


class _Importer:
    def __init__(self, functions: Mapping[limits.FunctionKey, onnx.FunctionProto], path: Path | None) -> None:
        self._functions = functions
        self._path = path
        self._count = 0
        self._tensors: dict[int, tuple[object, Array]] = {}  # by id; holding the proto keeps that from reuse

    def graph(self, proto: onnx.GraphProto, scope: _NameScope, overridable: bool = False) -> None:
        graph = scope.graph
        _check_text(proto.name, *(info.name for info in (*proto.input, *proto.output)))
        weights = {tensor.name: self._tensor(tensor) for tensor in proto.initializer}
        weights |= {s.values.name: self._tensor(s) for s in proto.sparse_initializer}
        for info in proto.input:
            if overridable or info.name not in weights:
                if not scope.depth:  # users size a run's inputs by these names
                    _check_text(*(dim.dim_param for dim in info.type.tensor_type.shape.dim))
                default = weights.pop(info.name, None)
                scope.values[info.name] = graph.input(info.name, read_type(info.type), default=default)
        scope.values.update((name, graph.constant(array, name)) for name, array in weights.items())
        self._nodes(proto.node, scope)
        for index, info in enumerate(proto.output):
            # A subgraph's outputs go by position, so one value may be several of them.
            name = f"{index}:{info.name}" if scope.depth else info.name
            if name not in graph.outputs:
                graph.output(name, scope.result(info.name, graph.name), read_type(info.type))

    def _nodes(self, nodes: Sequence[onnx.NodeProto], scope: _NameScope) -> None:
        # `check_size` cannot see graphs that reach a function as its attributes.
        self._count += len(nodes)
        if self._count > limits.MAX_NODES:
            raise limits.too_many_nodes()
        if scope.depth > MAX_NESTING:
            raise limits.too_deep()
        for node in in_dependency_order(nodes, scope.values):
            _check_text(node.name, node.op_type, node.domain, *(a.name for a in node.attribute))
            name = scope.graph.unused_name(scope.prefix + (node.name or node.op_type))
            add = self._call if limits.callee(node) in self._functions else self._operator
            for output, value in zip(node.output, add(node, name, scope), strict=False):
                if output in scope.values.maps[0]:
                    raise ModelError(
                        f"Node {name!r} defines {output!r} a second time. Export the model again."
                    )
                if output:
                    scope.values[output] = value

    def _operator(self, node: onnx.NodeProto, name: str, scope: _NameScope) -> Sequence[Value | None]:
        graph, domain = scope.graph, _domain(node.domain)
        _require_known(domain, scope.opsets.get(domain, 1))
        opset = _effective_opset(node.op_type, domain, scope.opsets.get(domain))
        declared = declared_types(node.op_type, opset or (1 if domain else graph.opset), domain)
        attrs: dict[str, Any] = {}
        for key, (attribute, origin) in scope.bound(node).items():
            is_graph = attribute.HasField("g") and attribute.type == declared.get(key) == AttributeProto.GRAPH
            if is_graph and node.op_type in CONTROL_FLOW:
                attrs[key] = graph.subgraph(attribute.g.name or key)
                inner = replace(origin, graph=attrs[key], depth=scope.depth + 1, prefix=scope.prefix)
                self.graph(attribute.g, replace(inner, values=origin.values.new_child()))
            else:
                what = f"The attribute {key!r} of node {name!r}"
                attrs[key] = read_attribute(attribute, declared.get(key), what, self._tensor)
        # Trailing outputs without a name are not wanted, except where their number decides the meaning.
        outputs = max((index + 1 for index, output in enumerate(node.output) if output), default=1)
        unnamed = [index for index, output in enumerate(node.output[: outputs - 1]) if not output]
        if unnamed and node.op_type not in {"Split", *CONTROL_FLOW}:
            attrs[UNNAMED_OUTPUTS] = unnamed
        results = graph.op(
            node.op_type,
            *map(scope.value, node.input),
            name=graph.unused_name(name),  # a node of its subgraphs may have taken it
            attrs=attrs,
            outputs=len(node.output) if node.op_type in {"Split", *CONTROL_FLOW} else outputs,
            domain=domain,
            opset=opset,
            location=graph.location,
        )
        return results if isinstance(results, tuple) else (results,)

    def _call(self, node: onnx.NodeProto, name: str, scope: _NameScope) -> Sequence[Value | None]:
        function = self._functions[limits.callee(node)]
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise ModelError(f"Node {name!r} has more inputs or outputs than the function {function.name!r}.")
        values: dict[str, Value | None] = dict.fromkeys(function.input)
        values.update(zip(function.input, map(scope.value, node.input), strict=False))
        defaults = {attribute.name: (attribute, scope) for attribute in function.attribute_proto}
        opsets = {**scope.opsets, **_opsets(function.opset_import)}
        attributes = defaults | scope.bound(node)
        inner = _NameScope(scope.graph, scope.depth + 1, ChainMap(values), opsets, attributes, f"{name}/")
        self._nodes(function.node, inner)
        return [inner.result(output, function.name) for output in function.output[: len(node.output)]]

    def _tensor(self, proto: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        """Read a tensor once, however often its function is inlined."""
        if id(proto) not in self._tensors:
            read = read_sparse_tensor if isinstance(proto, onnx.SparseTensorProto) else read_tensor
            self._tensors[id(proto)] = proto, read(proto, self._path)
        return self._tensors[id(proto)][1]


def _check_text(*names: str | bytes) -> None:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(
                f"The model is corrupt: the name {name!r} is not UTF-8 text. Download or export it again."
            )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    _require_known("", opsets.get("", 1))
    return opsets


def _require_known(domain: str, opset: int) -> None:
    """A later opset may have changed what an operator means."""
    what = f"opset {opset}" + (f" of {domain}" if domain else "")
    if not 0 <= opset < 2**31:
        raise ModelError(f"The model is corrupt: it uses {what}. Download or export it again.")
    if opset > (newest := _NEWEST_OPSETS.get(domain, opset)):
        raise ModelError(
            f"The model uses {what}, and the installed onnx knows up to {newest}. "
            "Upgrade onnx, or export the model with an older opset."
        )


@functools.lru_cache(maxsize=1024)
def _effective_opset(type: str, domain: str, opset: int | None) -> int | None:
    """Raise an opset older than we support to the oldest that we do, if the operator is the same in both."""
    if domain or opset is None or opset >= OLDEST_OPSET or not onnx.defs.has(type, OLDEST_OPSET):
        return opset
    return OLDEST_OPSET if onnx.defs.get_schema(type, OLDEST_OPSET).since_version <= opset else opset
