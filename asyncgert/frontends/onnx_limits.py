"""How large and how deep a model may be once its functions are inlined."""

from collections.abc import Mapping, Sequence

import onnx

from asyncgert.errors import ModelError
from asyncgert.frontends.onnx_order import subgraphs
from asyncgert.graph.compute import MAX_NESTING

MAX_NODES = 1_000_000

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
