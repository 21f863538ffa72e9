"""If, Loop, Scan and SequenceMap, as `cond` and `while_loop`.

The three loops all become one `while_loop`, whose state is the number of the trip, the carried values, and a
growing list for each output that is collected. `loop_kernels.py` has the small kernels that keep that state.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from asyncgert.errors import ModelError
from asyncgert.graph.builder import GraphBuilder, LoweringBuilder
from asyncgert.graph.compute import ComputeGraph, Operator
from asyncgert.graph.draft import ValueHolder
from asyncgert.lowering import attributes
from asyncgert.lowering import loop_kernels as kernels

Holders = Sequence[ValueHolder]


class Lowering(Protocol):
    """What control flow needs from a placement."""

    g: LoweringBuilder

    def subgraph(self, graph: ComputeGraph, inputs: Holders) -> tuple[ValueHolder, ...]: ...


def _lower_if(lowering: Lowering, node: Operator, inputs: Holders) -> Holders:
    _require(node, len(inputs) == 1 and None not in node.inputs, "needs one input, the condition")
    then, otherwise = (_body(node, name, 0, len(node.outputs)) for name in ("then_branch", "else_branch"))
    return lowering.g.cond(
        inputs[0],
        lambda: lowering.subgraph(then, ()),
        lambda: lowering.subgraph(otherwise, ()),
        name=node.name,
    )


def _lower_loop(lowering: Lowering, node: Operator, inputs: Holders) -> Holders:
    g = lowering.g
    _require(node, len(inputs) >= 2, "needs a trip count and a condition, each of which may be None")
    limit, condition, *initial = inputs
    _require(node, len(node.outputs) >= len(initial), "needs an output for each carried value")
    body = _body(node, "body", 2 + len(initial), 1 + len(node.outputs))
    final, collected = _repeat(
        g,
        node,
        lambda trip, state: g.call(kernels.loop_continues, trip, limit, state[0]),
        lambda trip, state: lowering.subgraph(body, (trip, *state)),
        [g.call(kernels.first_condition, condition), *initial],
        len(node.outputs) - len(initial),
    )
    types = [output.type for output in body.outputs.values()][len(final) :]
    return [*final[1:], *(g.call(kernels.stack, *scan) for scan in zip(collected, types, strict=True))]


def _lower_scan(lowering: Lowering, node: Operator, inputs: Holders) -> Holders:
    g = lowering.g
    count = attributes.read(node, "num_scan_inputs", attributes.COUNT, 0)
    carried = len(inputs) - count
    _require(node, count > 0 and 0 <= carried <= len(node.outputs), "has a missing or wrong num_scan_inputs")
    body = _body(node, "body", len(inputs), len(node.outputs))
    types = [output.type for output in body.outputs.values()][carried:]

    def layouts(side: str, length: int) -> list[tuple[int, int]]:
        axes, directions = (
            attributes.read(node, f"scan_{side}_{name}", attributes.INTEGERS, [0] * length)
            for name in ("axes", "directions")
        )
        _require(
            node, len(axes) == len(directions) == length, f"needs {length} scan {side} axes and directions"
        )
        return list(zip(axes, directions, strict=True))

    series = [
        g.call(kernels.scan_order, scanned, *layout)
        for scanned, layout in zip(inputs[carried:], layouts("input", count), strict=True)
    ]
    final, collected = _for_each(lowering, node, body, series, inputs[:carried])
    scans = zip(collected, types, layouts("output", len(types)), strict=True)
    return [*final, *(g.call(kernels.stack, items, type, *layout) for items, type, layout in scans)]


def _lower_sequence_map(lowering: Lowering, node: Operator, inputs: Holders) -> Holders:
    g = lowering.g
    _require(node, len(inputs) > 0, "needs a sequence to map")
    body = _body(node, "body", len(inputs), len(node.outputs))
    series = [g.call(kernels.as_sequence, value, inputs[0]) for value in inputs]
    _, collected = _for_each(lowering, node, body, series, [])
    return [g.call(kernels.to_list, items) for items in collected]


def _for_each(
    lowering: Lowering, node: Operator, body: ComputeGraph, series: Holders, initial: Holders
) -> tuple[Holders, Holders]:
    """Make a trip for each position of `series`, whose items the body gets after the carried values."""
    g = lowering.g
    length = g.call(kernels.common_length, *series)

    def continues(trip: ValueHolder, state: Holders) -> ValueHolder:
        return g.call(kernels.loop_continues, trip, length, True)

    def step(trip: ValueHolder, state: Holders) -> Holders:
        return lowering.subgraph(body, [*state, *(g.call(kernels.item, items, trip) for items in series)])

    return _repeat(g, node, continues, step, initial, len(body.outputs) - len(initial))


def _repeat(
    g: GraphBuilder,
    node: Operator,
    continues: Callable[[ValueHolder, Holders], ValueHolder],
    step: Callable[[ValueHolder, Holders], Holders],
    initial: Holders,
    collect: int,
) -> tuple[Holders, Holders]:
    """Count trips and carry a state. `step` returns the next state, then `collect` values to keep."""
    carried = len(initial)

    def body(trip: ValueHolder, *state: ValueHolder) -> Holders:
        new = step(trip, state[:carried])
        kept = [g.call(kernels.append, *pair) for pair in zip(state[carried:], new[carried:], strict=True)]
        return (g.call(kernels.next_trip, trip), *new[:carried], *kept)

    start: list[Any] = [kernels.FIRST_TRIP, *initial, *[None] * collect]
    _, *final = g.while_loop(
        lambda trip, *state: continues(trip, state[:carried]), body, start, name=node.name
    )
    return final[:carried], final[carried:]


def _body(node: Operator, attribute: str, inputs: int, outputs: int) -> ComputeGraph:
    graph = node.attrs.get(attribute)
    if not isinstance(graph, ComputeGraph):
        raise ModelError(f"Node {node.name!r}: {node.type} needs a subgraph as its attribute {attribute!r}.")
    _require(
        node,
        (len(graph.inputs), len(graph.outputs)) == (inputs, outputs),
        f"needs {inputs} inputs and {outputs} outputs in its {attribute}, "
        f"which has {len(graph.inputs)} and {len(graph.outputs)}",
    )
    return graph


def _require(node: Operator, holds: bool, problem: str) -> None:
    if not holds:
        raise ModelError(f"Node {node.name!r}: this {node.type} {problem}.")


class _ControlRule(NamedTuple):
    lower: Callable[[Lowering, Operator, Holders], Holders]
    since: int  # the oldest opset in which it has this meaning


CONTROL_FLOW = {
    "If": _ControlRule(_lower_if, 1),
    "Loop": _ControlRule(_lower_loop, 1),
    # Scan-8, with its batch axis and sequence lengths, is another operator.
    "Scan": _ControlRule(_lower_scan, 9),
    "SequenceMap": _ControlRule(_lower_sequence_map, 17),
}


def is_control_flow(node: Operator) -> bool:
    return not node.domain and node.type in CONTROL_FLOW
