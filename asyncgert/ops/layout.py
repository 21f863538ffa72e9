"""Operators that make, view or move data without arithmetic.

Later opsets turned several attributes into inputs. The bodies take either.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array

Ints = Sequence[int] | None

_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def ints(given: Array | None, attribute: Ints) -> Ints:
    return attribute if given is None else given.ravel().tolist()


@operator("Constant")
def constant(**attrs: Any) -> Any:
    if len(attrs) != 1:
        raise ValueError(f"Constant needs exactly one attribute, not {sorted(attrs)}")
    [(name, value)] = attrs.items()
    return np.asarray(value, _CONSTANT_DTYPES.get(name.removeprefix("value_").removesuffix("s")))


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Array, /, *, value: Array | None = None) -> Array:
    return np.full(shape.tolist(), np.float32(0) if value is None else np.reshape(value, ()))


@operator("Identity")
def identity(x: Any, /) -> Any:
    return x


@operator("Dropout")
def dropout(
    x: Array,
    ratio_input: Array | None = None,
    training: Array | None = None,
    /,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    outputs: int,
) -> Any:
    if training is not None and training:
        return NotImplemented
    return x, np.broadcast_to(True, x.shape)


@operator("Shape")
def shape(x: Array, /, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size(x: Array, /) -> Array:
    return np.array(x.size, np.int64)


@operator("Reshape")
def reshape(x: Array, shape: Array, /, *, allowzero: int = 0) -> Array:
    dims = shape.tolist()
    if not allowzero and 0 in dims:
        dims = [size or x.shape[axis] for axis, size in enumerate(dims)]
    return x.reshape(dims)


@operator("Flatten")
def flatten(x: Array, /, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Array, axes_input: Array | None = None, /, *, axes: Ints = None) -> Array:
    axes = ints(axes_input, axes)
    return x.squeeze(tuple(axes) if axes else None)


@operator("Unsqueeze")
def unsqueeze(x: Array, axes_input: Array | None = None, /, *, axes: Ints = None) -> Array:
    axes = ints(axes_input, axes)
    if axes is None:
        raise ValueError("Unsqueeze needs its axes")
    return x[np.newaxis] if axes == [0] else np.expand_dims(x, tuple(axes))


@operator("Transpose")
def transpose(x: Array, /, *, perm: Ints = None) -> Array:
    return x.transpose(perm)


@operator("Expand", since=8)
def expand(x: Array, shape: Array, /) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


@operator("Concat")
def concat(first: Array, /, *rest: Array, axis: int) -> Array:
    return np.concatenate((first, *rest), axis)


@operator("Split")
def split(
    x: Array,
    split_input: Array | None = None,
    /,
    *,
    axis: int = 0,
    split: Ints = None,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Array, ...]:
    length, sizes = x.shape[axis], ints(split_input, split)
    if not sizes:
        return tuple(np.split(x, np.arange(1, outputs) * -(-length // outputs), axis))
    if len(sizes) != outputs or sum(sizes) != length:
        raise ValueError(f"cannot split {length} elements into {outputs} parts of sizes {sizes}")
    return tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))


@operator("Gather")
def gather(x: Array, indices: Array, /, *, axis: int = 0) -> Array:
    return np.asarray(x.take(indices, axis), x.dtype)


@operator("Slice", since=10)
def slice_by_inputs(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None, /
) -> Array:
    return _slice(x, starts.tolist(), ends.tolist(), ints(axes, None), ints(steps, None))


@operator("Slice", until=10)
def slice_by_attributes(
    x: Array, /, *, starts: Sequence[int], ends: Sequence[int], axes: Ints = None
) -> Array:
    return _slice(x, starts, ends, axes, None)


def _slice(x: Array, starts: Sequence[int], ends: Sequence[int], axes: Ints, steps: Ints) -> Array:
    index: list[Any] = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # ONNX clamps a start before the beginning to the first element, even when stepping backwards.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return np.asarray(x[tuple(index)])
