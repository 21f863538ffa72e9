"""Walks over ONNX's protos that come before any import: the order of nodes, and their number."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence

import onnx

from asyncgert.errors import ModelError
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
            total += sum(size(subgraph.node, callers, depth + 1) for subgraph in _subgraphs(node))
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


def in_dependency_order(nodes: Sequence[onnx.NodeProto], defined: Container[str]) -> Iterator[onnx.NodeProto]:
    """Yield each node once all that it reads is `defined`; the caller defines its outputs before the next.

    ONNX demands sorted nodes, but graph editors often break that, and onnxruntime forgives it.
    """
    waiting: dict[str, list[tuple[onnx.NodeProto, list[str]]]] = defaultdict(list)
    for first in nodes:
        queue = deque([(first, list(_reads(first)))])
        while queue:
            node, needs = queue.popleft()
            while needs and needs[-1] in defined:
                needs.pop()
            if needs:
                waiting[needs[-1]].append((node, needs))
            else:
                yield node
                for name in node.output:
                    queue.extend(waiting.pop(name, ()))
    if waiting:
        produced = {name for node in nodes for name in node.output}
        name = min(waiting, key=produced.__contains__)
        node = waiting[name][0][0]
        cause = "is part of a cycle" if name in produced else "nothing defines"
        raise ModelError(
            f"Node {node.name or node.op_type!r} reads {name!r}, which {cause}. Export the model again."
        )


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        local = {value.name for value in graph.input}
        local.update(tensor.name for tensor in graph.initializer)
        local.update(sparse.values.name for sparse in graph.sparse_initializer)
        local.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in _reads(inner) if name not in local)
        yield from (value.name for value in graph.output if value.name not in local)
