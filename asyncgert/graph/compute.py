"""A model as operators over values, before it is lowered to kernels. Names and meanings are ONNX's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from asyncgert.arguments import is_count
from asyncgert.errors import ModelError
from asyncgert.graph.compute_types import Dim, OptionalType, SequenceType, TensorType, ValueType
from asyncgert.source import Location, users_line

DEFAULT_OPSET = 29
MAX_NESTING = 64


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An input, a constant, or an operator's result."""

    name: str
    """Its given name, or `operator:index` for a result."""
    graph: ComputeGraph = field(repr=False)
    """The model or subgraph that it belongs to."""
    type: ValueType = None
    """Its declared type, such as `float32[batch, 8]`, or None."""
    data: NDArray[Any] | None = field(default=None, repr=False)
    """A constant's value, or an input's default."""


@dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """One node of a model."""

    name: str
    """Unique in the model, subgraphs included."""
    type: str
    """What it computes, such as "MatMul"."""
    inputs: tuple[Value | None, ...]
    """The values that it takes, with None for an optional one that is left out."""
    outputs: tuple[Value, ...]
    """Its results."""
    attrs: dict[str, Any]
    """Its attributes, which may be edited before lowering. Names with a leading `_` are for scheduling."""
    domain: str
    """The family of its type. ONNX's own is ""."""
    opset: int
    """The version of that domain which gives the type its meaning."""
    location: Location
    """The line that added it, which errors and findings about its kernels cite."""

    @property
    def subgraphs(self) -> list[ComputeGraph]:
        """The branches or the body among its attributes."""
        return [value for value in self.attrs.values() if isinstance(value, ComputeGraph)]

    @property
    def reads(self) -> list[Value]:
        """Its inputs, and what its subgraphs capture."""
        captured = [value for subgraph in self.subgraphs for value in subgraph.captures()]
        return [value for value in self.inputs if value is not None] + captured


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    value: Value
    type: ValueType


_Input = Value | ArrayLike | None


class _Options(TypedDict, total=False):
    name: str | None
    attrs: Mapping[str, Any] | None
    domain: str
    opset: int | None
    location: Location | None


class ComputeGraph:
    """A model under construction. Operators read only what exists, so `nodes` is in topological order."""

    def __init__(
        self, name: str = "model", *, opset: int = DEFAULT_OPSET, location: Location | None = None
    ) -> None:
        self.name = name
        """Its name, which the lowered graph takes."""
        self.opset = opset
        """The ONNX opset of the operators that name none."""
        self.location = location or users_line()
        """The line that made it, which the kernels that belong to no operator cite."""
        self.inputs: dict[str, Value] = {}
        """The values given per run, by name."""
        self.constants: list[Value] = []
        """The weights and other fixed values."""
        self.variables: dict[str, Value] = {}
        """The session's variables that it reads, by name."""
        self.nodes: list[Operator] = []
        """Its operators, without those of its subgraphs."""
        self.outputs: dict[str, Output] = {}
        """The results by name, each with its `value` and declared `type`."""
        self.scopes: tuple[ComputeGraph, ...] = (self,)  # from the model down to this graph
        self._by_name: dict[str, Operator] = {}  # shared with every subgraph

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {value.type or 'any'}" for name, value in self.inputs.items())
        return (
            f"<ComputeGraph {self.name}({inputs}) -> {', '.join(self.outputs)}; {len(self.nodes)} operators>"
        )

    def input(
        self,
        name: str,
        dtype: DTypeLike | ValueType = None,
        shape: Iterable[Dim] | None = None,
        *,
        default: ArrayLike | None = None,
    ) -> Value:
        """Declare a value given per run. A dimension is a size, or a name or None for any size."""
        _check_name("input", name)
        if name in self.inputs:
            raise ModelError(f"{self.name!r} already has an input named {name!r}. Choose another name.")
        data = None if default is None else _frozen(default)
        self.inputs[name] = Value(name, self, _declared(name, dtype, shape), data)
        return self.inputs[name]

    def constant(self, data: ArrayLike, name: str | None = None) -> Value:
        """Fix a value now. As in ONNX, Python floats become float32, and integers int64."""
        array = _frozen(data)
        name = name or f"constant_{len(self.constants)}"
        self.constants.append(Value(name, self, TensorType(array.dtype, array.shape), array))
        return self.constants[-1]

    def variable(
        self, name: str, dtype: DTypeLike | ValueType = None, shape: Iterable[Dim] | None = None
    ) -> Value:
        """The session's variable of that name, bound at load and read in place.

        A type guides the costs of a lowering for the device, and keeps a variable of strings on the host.
        """
        model = self.scopes[0]
        return model.variables.setdefault(name, Value(name, model, _declared(name, dtype, shape)))

    @overload
    def op(
        self, type: str, *inputs: _Input, outputs: Literal[1] = 1, **options: Unpack[_Options]
    ) -> Value: ...
    @overload
    def op(self, type: str, *inputs: _Input, outputs: int, **options: Unpack[_Options]) -> Any: ...
    def op(
        self,
        type: str,
        *inputs: _Input,
        name: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        outputs: int = 1,
        domain: str = "",
        opset: int | None = None,
        location: Location | None = None,
    ) -> Value | tuple[Value, ...]:
        """Add an operator and return its result, or a tuple of them. Arrays as inputs are constants.

        Errors and findings point to `location`, which is the calling line by default.
        """
        _check_name("op", type)
        name = name or self.unused_name(type)
        if name in self._by_name:
            raise ModelError(f"The model already has a node named {name!r}. Choose another name.")
        if outputs < 1:
            raise ModelError(f"Node {name!r} has no outputs. An operator needs at least one.")
        node = Operator(
            name,
            type,
            tuple(None if value is None else self._visible(value, f"Node {name!r}") for value in inputs),
            tuple(Value(f"{name}:{index}", self) for index in range(outputs)),
            dict(attrs or {}),
            domain,
            opset or (1 if domain else self.opset),
            location or users_line(),
        )
        self.nodes.append(node)
        self._by_name[name] = node
        return node.outputs[0] if outputs == 1 else node.outputs

    def output(
        self,
        name: str,
        value: Value | ArrayLike,
        dtype: DTypeLike | ValueType = None,
        shape: Iterable[Dim] | None = None,
    ) -> None:
        """Name a result. A declared type shapes the scan output of a loop that makes no trip."""
        _check_name("output", name)
        if name in self.outputs:
            raise ModelError(f"{self.name!r} already has an output named {name!r}. Choose another name.")
        value = self._visible(value, f"Output {name!r}")
        self.outputs[name] = Output(name, value, _declared(name, dtype, shape) or value.type)

    def subgraph(self, name: str) -> ComputeGraph:
        """Start a branch or a loop body, to be given as an attribute. It may read this graph's values."""
        if len(self.scopes) > MAX_NESTING:
            raise ModelError(f"Subgraph {name!r} is nested more than {MAX_NESTING} deep. Flatten the model.")
        child = ComputeGraph(name, opset=self.opset, location=self.location)
        child.scopes = (*self.scopes, child)
        child._by_name = self._by_name
        return child

    def node(self, name: str) -> Operator:
        """Find an operator anywhere in the model."""
        if name not in self._by_name:
            raise ModelError(f"The model has no node named {name!r}. `walk()` lists them all.")
        return self._by_name[name]

    def walk(self) -> Iterator[Operator]:
        """Yield each operator, followed by those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                if subgraph.scopes[-2:-1] != (self,):
                    raise ModelError(
                        f"Node {node.name!r} holds {subgraph.name!r}, which is not a subgraph of "
                        f"{self.name!r}. Make it with that graph's `subgraph()`."
                    )
                yield from subgraph.walk()

    def captures(self) -> list[Value]:
        """The values of the graphs around this one that it reads, also in its own subgraphs."""
        read = [value for node in self.nodes for value in node.reads]
        read += [output.value for output in self.outputs.values()]
        return [value for value in dict.fromkeys(read) if value.graph is not self]

    def unused_name(self, stem: str) -> str:
        """Return `stem`, with a number added if a node has that name."""
        name, number = stem, len(self._by_name)
        while name in self._by_name:
            name, number = f"{stem}_{number}", number + 1
        return name

    def _visible(self, value: Value | ArrayLike, reader: str) -> Value:
        if not isinstance(value, Value):
            return self.constant(value)
        if value.graph not in self.scopes:
            raise ModelError(
                f"{reader} reads {value.name!r} of {value.graph.name!r}. "
                f"Only values of {self.name!r} and of the graphs around it can be read."
            )
        return value


def _check_name(method: str, name: object) -> None:
    if not isinstance(name, str):
        raise ModelError(f"{method}() takes a name first, not {name!r}.")


def _frozen(data: ArrayLike) -> NDArray[Any]:
    """Return an array that nobody can change. Weights backed by a file's bytes need no copy."""
    owner: object = data  # of the memory, at the end of a chain of views
    while isinstance(owner, np.ndarray):
        owner = owner.base
    try:
        array = np.asarray(data) if isinstance(owner, bytes) else np.array(data, order="C")
    except ValueError:
        raise ModelError("A constant must be rectangular. Give its rows one length.") from None
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise ModelError("A constant must hold numbers or strings. Give each value as an input of its own.")
    if array.dtype.kind == "U":
        array = array.astype(object)
    elif array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
        array = array.astype(np.float32)
    array.flags.writeable = False
    return array


def _declared(name: str, dtype: DTypeLike | ValueType, shape: Iterable[Dim] | None) -> ValueType:
    if dtype is None or isinstance(dtype, TensorType | SequenceType | OptionalType):
        if shape is not None:
            raise ModelError(f"The shape of {name!r} needs a dtype beside it, such as 'float32'.")
        return dtype
    if isinstance(shape, str):
        raise ModelError(f"The shape of {name!r} must be a tuple. Write ({shape!r},).")
    try:
        element = np.dtype(object if dtype == "string" else dtype)
        dims = None if shape is None else tuple(shape)
    except TypeError as error:
        raise ModelError(
            f"{name!r} needs a dtype and a shape, such as 'float32', ('batch', 8): {error}"
        ) from None
    if not all(isinstance(dim, str | None) or is_count(dim, least=0) for dim in dims or ()):
        raise ModelError(f"{name!r} has the shape {dims}. Each dimension must be a size, a name or None.")
    return TensorType(np.dtype(object) if element.kind == "U" else element, dims)
