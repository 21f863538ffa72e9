"""How each operator of a model runs when the model is lowered for the device.

The host should never wait for the device if it can help it, so an operator takes the first `Route` that fits:

    w2 = Transpose(w)       CONSTANT   all that it reads is known at load
    n  = Shape(h)           SHAPE      needs only a spec, which the host has before the launch runs
    m  = Mul(n, 2)          SHAPE      arithmetic on shapes stays with them
    v  = Reshape(h, m)      VIEW       the same bytes
    y  = MatMul(v, w2)      LAUNCH     it has a shape rule, and reads numbers
    z  = NonZero(y)         FALLBACK   its shape depends on the values

One walk in the model's order decides this, and learns on the way what is known of each value.
"""

from __future__ import annotations

import enum
from collections.abc import Collection

import numpy as np

from asyncgert import ops
from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.compute_types import TensorType
from asyncgert.lowering import attributes
from asyncgert.lowering.control import is_control_flow
from asyncgert.ops.registry import device_rule
from asyncgert.ops.rule import DeviceOperator

SMALL = 64  # elements, in a constant of shape arithmetic

# Their results are no larger than their operands, so they are cheap enough for the event loop.
ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Sqrt", "Floor", "Ceil", "Cast", "Identity"}
    | {"Equal", "Less", "Greater", "Not", "And", "Or", "Where"}
    | {"Gather", "Slice", "Concat", "Split", "Reshape", "Squeeze", "Unsqueeze"}
)
_STRING = 8  # ONNX's code


class Route(enum.Enum):
    CONSTANT = enum.auto()  # on the host, and hoisted to Init
    SHAPE = enum.auto()  # arithmetic on shapes, on the host's loop
    VIEW = enum.auto()  # the same bytes under another shape
    LAUNCH = enum.auto()
    FALLBACK = enum.auto()  # the body in a host thread, between a download and an upload
    CONTROL = enum.auto()


class Bodies:
    """Where the operators' bodies and device rules come from. These are the registered ones, on NumPy."""

    def bind(self, node: Operator) -> tuple[ops.OpSpec, ops.Body]:
        return attributes.bind(node)

    def on_device(self, node: Operator, spec: ops.OpSpec, body: ops.Body) -> DeviceOperator | None:
        rule = device_rule(spec)
        return DeviceOperator(node.name, spec, body, rule) if rule else None

    def bind_cheap(self, node: Operator, bound: tuple[ops.OpSpec, ops.Body]) -> tuple[ops.OpSpec, ops.Body]:
        """What to use in place of `bound` for a view, or for arithmetic on shapes."""
        return bound


class Routing:
    """The route of every operator, also of those in subgraphs, and what is known of the values."""

    def __init__(self, model: ComputeGraph, with_events: Collection[Operator], bodies: Bodies) -> None:
        self.routes: dict[Operator, Route] = {}
        self.bound: dict[Operator, tuple[ops.OpSpec, ops.Body]] = {}  # all but the containers
        self.on_device: dict[Operator, DeviceOperator] = {}  # those that have a device rule
        self.numeric: set[Value] = set()  # known to be tensors of numbers
        self.constant: set[Value] = set()  # known at load
        self.literal: set[Value] = set()  # constants that need no computing
        self._opaque: set[Value] = set()  # known not to be tensors of numbers
        self._from_shapes: set[Value] = set()  # computed on the host, from shapes and constants alone
        self._small: set[Value] = set()  # those of them that surely have few elements
        self._model, self._with_events, self._bodies = model, with_events, bodies
        self._outputs = {output.value for output in model.outputs.values()}
        for node in model.walk():
            if not is_control_flow(node):
                spec, body = self.bound[node] = bodies.bind(node)
                if op := bodies.on_device(node, spec, body):
                    self.on_device[node] = op
        self._decides_a_shape = self._shape_deciders()
        for value in model.variables.values():
            (self.numeric if value.type is None or _holds_numbers(value) else self._opaque).add(value)
        self._route_all(model)

    def _shape_deciders(self) -> set[Value | None]:
        """The values that shape rules read, and those that they are computed from."""
        deciders: set[Value | None] = set()
        for node in reversed(self.bound):
            if not reads_only_shape(node) and not deciders.isdisjoint(node.outputs):
                deciders.update(node.inputs)
            elif op := self.on_device.get(node):
                deciders.update(x for index, x in enumerate(node.inputs) if index in op.rule.value_inputs)
        return deciders

    def _route_all(self, graph: ComputeGraph) -> None:
        for value in (*graph.inputs.values(), *graph.constants):
            if value.type is not None:
                (self.numeric if _holds_numbers(value) else self._opaque).add(value)
        for value in graph.constants:
            self._add_literal(value, np.size(value.data))  # type: ignore[arg-type]
        for node in graph.nodes:
            route = self.routes[node] = Route.CONTROL if is_control_flow(node) else self._route(node)
            if route is Route.VIEW or (route is Route.SHAPE and node.type in ARITHMETIC):
                self.bound[node] = self._bodies.bind_cheap(node, self.bound[node])
            for subgraph in node.subgraphs:
                self._route_all(subgraph)
            if _makes_other_than_numbers(node):
                self._opaque.update(node.outputs)
            elif route in (Route.VIEW, Route.LAUNCH) or self._keeps_to_numbers(node):
                self.numeric.update(node.outputs)

    def _keeps_to_numbers(self, node: Operator) -> bool:
        returned = [output.value for subgraph in node.subgraphs for output in subgraph.outputs.values()]
        sources = filter(None, [*node.inputs, *returned])
        return reads_only_shape(node) or (not node.domain and self.numeric.issuperset(sources))

    def _add_literal(self, value: Value, size: int) -> None:
        for known in self.literal, self.constant, self._from_shapes:
            known.add(value)
        if size <= SMALL:
            self._small.add(value)

    def _route(self, node: Operator) -> Route:
        reads, op = node.reads, self.on_device.get(node)
        if (node.domain, node.type) == ("", "Constant"):
            self._add_literal(node.outputs[0], sum(map(np.size, self.bound[node][0].attrs.values())))
            return Route.CONSTANT
        has_events = node in self._with_events  # which only a launch can use
        if not has_events and (route := self._route_on_the_host(node, reads)):
            return route
        if op is None or _makes_other_than_numbers(node) or not self._opaque.isdisjoint(reads):
            return Route.FALLBACK
        if op.rule.takes_any_type and not self.numeric.issuperset(reads):
            return Route.FALLBACK
        # An output needs a launch of its own to write into the caller's array.
        is_view = op.rule.is_view and len(node.outputs) == 1 and node.outputs[0] not in self._outputs
        return Route.VIEW if is_view and not has_events else Route.LAUNCH

    def _route_on_the_host(self, node: Operator, reads: list[Value]) -> Route | None:
        """CONSTANT or SHAPE, if the node needs nothing from the device and is not worth a launch."""
        by_shape = reads_only_shape(node)
        if ops.is_random(self.bound[node][0]) or not (by_shape or self._from_shapes.issuperset(reads)):
            return None
        is_small = by_shape or (not node.domain and node.type in ARITHMETIC and self._small.issuperset(reads))
        # A shape rule would have to download a result that was launched, so even a large one is made here.
        decides_a_shape = not node.domain and not self._decides_a_shape.isdisjoint(node.outputs)
        is_constant = node.outputs[0].graph is self._model and self.constant.issuperset(reads)
        if not (is_constant or is_small or decides_a_shape):
            return None
        self._from_shapes.update(node.outputs)
        self._small.update(node.outputs if is_small else ())
        self.constant.update(node.outputs if is_constant else ())
        return Route.CONSTANT if is_constant else Route.SHAPE


def reads_only_shape(node: Operator) -> bool:
    return not node.domain and node.type in ("Shape", "Size")


def _holds_numbers(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype.kind not in "OS"


def _makes_other_than_numbers(node: Operator) -> bool:
    if node.domain:
        return False
    if node.type in ("Constant", "ConstantOfShape"):
        values = (value for name, value in node.attrs.items() if "value" in name and name[0] != "_")
        return any(np.asarray(value).dtype.kind in "OUS" for value in values)
    if node.type == "Cast":
        return bool(node.attrs.get("to") == _STRING)
    return node.type in ("Optional", "SequenceConstruct", "SequenceEmpty", "SequenceMap", "SplitToSequence")
