"""Where the caller's values enter a model, and where its results leave."""

import functools
from typing import Any

import numpy as np

from asyncgert.errors import FeedError
from asyncgert.graph.builder import GraphBuilder
from asyncgert.graph.compute import Value
from asyncgert.graph.compute_types import OptionalType, SequenceType, TensorType, ValueType
from asyncgert.graph.draft import ValueHolder
from asyncgert.graph.kernel import Kernel, Placement
from asyncgert.ops.spec import Array


def add_feed(g: GraphBuilder, value: Value) -> ValueHolder:
    convert = functools.partial(_convert, f"The feed {value.name!r}", value.type)
    if value.data is not None or isinstance(value.type, OptionalType):
        return g.feed(value.name, value.data, convert=convert)
    return g.feed(value.name, convert=convert)


def add_variable(g: GraphBuilder, name: str, placement: Placement) -> tuple[ValueHolder, ValueHolder]:
    """Its spec as the model sees it, and its storage."""
    storage = g.variable(name, placement)
    with g.init(), g.compute_node(name):
        return g.call("VariableSpec", g.variable_shape(name), storage), storage


def add_output_copy(g: GraphBuilder, name: str, result: ValueHolder) -> ValueHolder:
    with g.compute_node(name):
        return g.call(_COPY_OUTPUT, result)


def copy_output(value: Any) -> Any:
    """Give the caller memory of their own. A result may be a view of a feed, a weight or another result."""
    if isinstance(value, list):
        return [copy_output(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


_COPY_OUTPUT = Kernel(copy_output, type="CopyOutput", runs_on="compute", expects={"value": "host"})


def _convert(what: str, declared: ValueType, value: Any) -> Any:
    match declared:
        case TensorType():
            return _read_only(_tensor(what, declared, value))
        case OptionalType(element):
            return None if value is None else _convert(what, element, value)
        case SequenceType(element):
            if not isinstance(value, list | tuple):
                raise FeedError(f"{what} must be a list ({declared}), not {type(value).__name__}.")
            return [_convert(f"{what}, item {index},", element, item) for index, item in enumerate(value)]
    return _read_only(value) if isinstance(value, np.ndarray) else value


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _tensor(what: str, declared: TensorType, value: Any) -> Array:
    try:
        array = np.asarray(value, object if declared.dtype == object else None)
    except (ValueError, TypeError) as error:
        raise FeedError(f"{what} must be {declared}, but is not a rectangular array: {error}") from None
    if declared.dtype == object:
        if not all(isinstance(item, str) for item in array.flat):
            raise FeedError(f"{what} must be {declared}, but holds something other than str.")
    elif array.dtype != declared.dtype:
        array = _cast(
            what, declared, array, is_literal=isinstance(value, list | tuple) or type(value) is float
        )
    if declared.shape is not None:
        if array.ndim != len(declared.shape):
            raise FeedError(
                f"{what} must be {declared}, of rank {len(declared.shape)}, "
                f"but has the shape {array.shape}, of rank {array.ndim}."
            )
        for axis, (size, expected) in enumerate(zip(array.shape, declared.shape, strict=True)):
            if size != expected and not isinstance(expected, str | None):
                raise FeedError(
                    f"{what} must be {declared}, but has the shape {array.shape}: "
                    f"the size of axis {axis} is {size}, not {expected}."
                )
    return array


@np.errstate(all="ignore")
def _cast(what: str, declared: TensorType, array: Array, is_literal: bool) -> Array:
    """Convert to the declared dtype, if converting back gives the same values."""
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        found = {"O": "Python objects", "U": "strings", "S": "bytes"}.get(array.dtype.kind, array.dtype)
        raise FeedError(
            f"{what} must be {declared}, but holds {found}. Give numbers of the dtype {declared.dtype}."
        )
    converted = array.astype(declared.dtype)
    restored = converted.astype(array.dtype)
    # The signs are compared too, because an integer that wraps around also wraps back.
    kept = ((restored == array) & ((converted < 0) == (array < 0))) | (np.isnan(array) & np.isnan(converted))
    if is_literal and array.dtype.kind == "f" and np.array(0.5).astype(declared.dtype) == 0.5:
        # A Python float names no precision, so it may round.
        kept |= np.isfinite(restored) & np.isfinite(array)
    if not kept.all():
        raise FeedError(
            f"{what} must be {declared}, but has the dtype {array.dtype}, and converting would change "
            f"{array[~kept][0]} to {converted[~kept][0].item()}. "
            f"If that is fine, pass np.asarray(value).astype('{declared.dtype}')."
        )
    return converted
