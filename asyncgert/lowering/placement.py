"""Where each operator of a model runs when it is lowered for the device."""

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

SHAPE_READERS = ("Shape", "Size")
SMALL = 64  # elements, in a constant of shape arithmetic

# Their results are no larger than their operands, so they are cheap enough for the event loop.
ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Sqrt", "Floor", "Ceil", "Cast", "Identity"}
    | {"Equal", "Less", "Greater", "Not", "And", "Or", "Where"}
    | {"Gather", "Slice", "Concat", "Split", "Reshape", "Squeeze", "Unsqueeze"}
)
_STRING = 8  # ONNX's code


class Place(enum.Enum):
    CONSTANT = enum.auto()  # on the host, and hoisted to Init
    SHAPE = enum.auto()  # arithmetic on shapes, on the host's loop
    VIEW = enum.auto()  # the same bytes under another shape
    LAUNCH = enum.auto()
    FALLBACK = enum.auto()  # the body in a host thread, between a download and an upload
    CONTROL = enum.auto()


class Placement:
    """`places` and `bound` cover every operator, also those of subgraphs."""

    def __init__(self, model: ComputeGraph, with_events: Collection[Operator]) -> None:
        self.places: dict[Operator, Place] = {}
        self.bound: dict[Operator, tuple[ops.OpSpec, ops.Body]] = {}
        self.on_device: dict[Operator, DeviceOperator] = {}
        self.numeric: set[Value] = set()  # known to be tensors of numbers
        self.constant: set[Value] = set()  # known at load
        self.literal: set[Value] = set()  # known at load even inside a subgraph
        self._opaque: set[Value] = set()  # known to be something else
        self._from_shapes: set[Value] = set()
        self._small: set[Value] = set()
        self._model, self._with_events = model, with_events
        self._outputs = {output.value for output in model.outputs.values()}
        for node in model.walk():
            if not is_control_flow(node):
                spec, body = self.bound[node] = attributes.bind(node)
                if rule := device_rule(spec):
                    self.on_device[node] = DeviceOperator(node.name, spec, body, rule)
        self._decides_a_shape = self._shape_deciders()
        for value in model.variables.values():
            (self.numeric if value.type is None or _holds_numbers(value) else self._opaque).add(value)
        self._place_all(model)

    def _shape_deciders(self) -> set[Value | None]:
        """The values that shape rules read, and those that they are computed from."""
        deciders: set[Value | None] = set()
        for node in reversed(self.bound):
            if node.type not in SHAPE_READERS and not deciders.isdisjoint(node.outputs):
                deciders.update(node.inputs)
            elif op := self.on_device.get(node):
                deciders.update(x for index, x in enumerate(node.inputs) if index in op.rule.value_inputs)
        return deciders

    def _place_all(self, graph: ComputeGraph) -> None:
        for value in (*graph.inputs.values(), *graph.constants):
            if value.type is not None:
                (self.numeric if _holds_numbers(value) else self._opaque).add(value)
        for value in graph.constants:
            self._add_literal(value, np.size(value.data))  # type: ignore[arg-type]
        for node in graph.nodes:
            place = self.places[node] = Place.CONTROL if is_control_flow(node) else self._place(node)
            for subgraph in node.subgraphs:
                self._place_all(subgraph)
            if _makes_other_than_numbers(node):
                self._opaque.update(node.outputs)
            elif place in (Place.VIEW, Place.LAUNCH) or self._keeps_to_numbers(node):
                self.numeric.update(node.outputs)

    def _keeps_to_numbers(self, node: Operator) -> bool:
        returned = [output.value for subgraph in node.subgraphs for output in subgraph.outputs.values()]
        sources = filter(None, [*node.inputs, *returned])
        return not node.domain and (node.type in SHAPE_READERS or self.numeric.issuperset(sources))

    def _add_literal(self, value: Value, size: int) -> None:
        for known in self.literal, self.constant, self._from_shapes:
            known.add(value)
        if size <= SMALL:
            self._small.add(value)

    def _place(self, node: Operator) -> Place:
        reads, op = node.reads, self.on_device.get(node)
        if (node.domain, node.type) == ("", "Constant"):
            self._add_literal(node.outputs[0], sum(map(np.size, self.bound[node][0].attrs.values())))
            return Place.CONSTANT
        has_events = node in self._with_events
        if not has_events and (place := self._place_before_the_device(node, reads)):
            return place
        if op is None or _makes_other_than_numbers(node) or not self._opaque.isdisjoint(reads):
            return Place.FALLBACK
        if op.rule.takes_any_type and not self.numeric.issuperset(reads):
            return Place.FALLBACK
        # An output needs a launch of its own to write into the caller's array.
        is_view = op.rule.is_view and len(node.outputs) == 1 and node.outputs[0] not in self._outputs
        return Place.VIEW if is_view and not has_events else Place.LAUNCH

    def _place_before_the_device(self, node: Operator, reads: list[Value]) -> Place | None:
        if ops.is_random(self.bound[node][0]):
            return None
        type = "" if node.domain else node.type
        if type not in SHAPE_READERS and not self._from_shapes.issuperset(reads):
            return None
        self._from_shapes.update(node.outputs)
        is_small = type in SHAPE_READERS or (type in ARITHMETIC and self._small.issuperset(reads))
        if is_small:
            self._small.update(node.outputs)
        if node.outputs[0].graph is self._model and self.constant.issuperset(reads):
            self.constant.update(node.outputs)
            return Place.CONSTANT
        if is_small or (type and not self._decides_a_shape.isdisjoint(node.outputs)):
            return Place.SHAPE
        self._from_shapes.difference_update(node.outputs)
        return None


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
