"""How large and how deep a model may be."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx

from asyncgert.errors import ModelError
from asyncgert.files import GiB, SizeLimit
from asyncgert.frontends.onnx.external import array_size, is_external
from asyncgert.frontends.onnx.order import subgraphs
from asyncgert.graph.compute import MAX_NESTING

MAX_NODES = 1_000_000
WEIGHTS = SizeLimit(
    "external and sparse tensors together", 256 * GiB, ModelError, "Use a smaller or quantized model."
)

FunctionKey = tuple[str, str, str]


def callee(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def too_many_nodes() -> ModelError:
    return ModelError(
        f"The model has more than {MAX_NODES:,} nodes once its functions are inlined. Split it."
    )


def too_deep() -> ModelError:
    return ModelError(f"The model nests subgraphs and functions more than {MAX_NESTING} deep. Flatten it.")


def check_size(graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    """Refuse recursion and runaway expansion, in time linear in the file."""
    sizes: dict[FunctionKey, int] = {}

    def size(nodes: Sequence[onnx.NodeProto], callers: tuple[FunctionKey, ...], depth: int) -> int:
        if depth > MAX_NESTING:
            raise too_deep()
        total = len(nodes)
        for node in nodes:
            total += sum(size(subgraph.node, callers, depth + 1) for subgraph in subgraphs(node))
            if (key := callee(node)) in callers:
                cycle = " -> ".join(name for _, name, _ in (*callers[callers.index(key) :], key))
                raise ModelError(f"A local function calls itself ({cycle}), which ONNX forbids. Use a Loop.")
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, (*callers, key), depth + 1)
            total += sizes.get(key, 0)
            if total > MAX_NODES:
                raise too_many_nodes()
        return total

    size(graph.node, (), 0)


def check_weights(proto: onnx.ModelProto) -> None:
    """Refuse, before any is read, tensors that take far more memory than the model's own file."""
    size = _graph_weights(proto.graph) + sum(_node_weights(function.node) for function in proto.functions)
    what = f"The model's data of {size / GiB:,.1f} GiB"
    WEIGHTS.check(what, size)
    # Tensor by tensor, the system would grant it all and later kill the process. In one piece it refuses
    # what it cannot have, and asking costs nothing, as the pages are never touched.
    with WEIGHTS.reporting_memory(what):
        np.empty(size, np.uint8)


def _graph_weights(graph: onnx.GraphProto) -> int:
    return _weights(graph.initializer, graph.sparse_initializer) + _node_weights(graph.node)


def _node_weights(nodes: Iterable[onnx.NodeProto]) -> int:
    return sum(
        _graph_weights(each.g) if each.HasField("g") else _weights([each.t], [each.sparse_tensor])
        for node in nodes
        for each in node.attribute
    )


def _weights(dense: Iterable[onnx.TensorProto], sparse: Iterable[onnx.SparseTensorProto]) -> int:
    external = sum(array_size(each.data_type, each.dims) for each in dense if is_external(each))
    return external + sum(array_size(each.values.data_type, each.dims) for each in sparse)
