"""The order of a graph's nodes."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence

import onnx

from asyncgert.errors import ModelError


def in_dependency_order(nodes: Sequence[onnx.NodeProto], defined: Container[str]) -> Iterator[onnx.NodeProto]:
    """Yield each node once all that it reads is `defined`; the caller defines its outputs before the next.

    ONNX demands sorted nodes, but graph editors often break that, and onnxruntime forgives it.
    """
    # Under a name, the nodes that wait for it, each with all that it still needs.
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
        name = min(waiting, key=produced.__contains__)  # an undefined name, if there is one
        node = waiting[name][0][0]
        cause = "is part of a cycle" if name in produced else "nothing defines"
        raise ModelError(
            f"Node {node.name or node.op_type!r} reads {name!r}, which {cause}. Export the model again."
        )


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        local = {value.name for value in graph.input}
        local.update(tensor.name for tensor in graph.initializer)
        local.update(sparse.values.name for sparse in graph.sparse_initializer)
        local.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in _reads(inner) if name not in local)
        yield from (value.name for value in graph.output if value.name not in local)
