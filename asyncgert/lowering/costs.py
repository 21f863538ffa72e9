"""How long each operator is likely to take on the device, before any real shape is known."""

from contextlib import suppress
from typing import Any

import numpy as np

from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.compute_types import TensorType
from asyncgert.kernels.tiling import estimate
from asyncgert.lowering.routing import ARITHMETIC, SMALL, Route, Routing
from asyncgert.ops.rule import TensorSpec

_FREE_BATCH, _FREE_SIZE = 1, 64
_UNKNOWN = TensorSpec((_FREE_SIZE,), np.dtype(np.float32))
_UNKNOWN_COST = 5.0


def estimate_costs(model: ComputeGraph, routing: Routing) -> dict[Operator, float]:
    """Virtual microseconds for each operator that takes a stream, by running the shape rules on a guess."""
    guesses: dict[Value | None, Any] = {None: None}
    for value in (*model.inputs.values(), *model.variables.values(), *model.constants):
        guesses[value] = _guess(value)
    costs = {}
    for node in model.nodes:
        route, op = routing.routes[node], routing.on_device.get(node)
        inputs = [guesses[value] for value in node.inputs]
        # What cannot be worked out is taken to be like its first input.
        first = next((x for x in inputs if hasattr(x, "shape")), _UNKNOWN)
        results: Any = [TensorSpec(first.shape, first.dtype)] * len(node.outputs)
        cost = _UNKNOWN_COST
        with suppress(Exception):  # a guess may not fit the model, which is for a run to say
            if route is Route.SHAPE or (route is Route.CONSTANT and _is_cheap(node, inputs)):
                computed = routing.bound[node][1](*inputs)
                results = computed if len(node.outputs) > 1 else [computed]
            elif op is not None:
                results = op.infer(inputs)
                cost = estimate(op, inputs, results)
        guesses.update(zip(node.outputs, results, strict=True))
        if route in (Route.LAUNCH, Route.CONTROL):
            costs[node] = cost
    return costs


def _guess(value: Value) -> Any:
    if value.data is not None:
        return value.data
    if not isinstance(value.type, TensorType) or value.type.shape is None:
        return _UNKNOWN
    shape = [
        (_FREE_SIZE if axis else _FREE_BATCH) if isinstance(dim, str | None) else dim
        for axis, dim in enumerate(value.type.shape)
    ]
    return TensorSpec(tuple(shape), value.type.dtype)


def _is_cheap(node: Operator, inputs: list[Any]) -> bool:
    are_small = all(x is None or (isinstance(x, np.ndarray) and x.size <= SMALL) for x in inputs)
    return node.type in ("Constant", "Shape") or (node.type in ARITHMETIC and are_small)
