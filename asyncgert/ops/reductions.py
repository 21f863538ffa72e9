"""Reductions, and the softmax family."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncgert.ops.dtypes import highest, like, lowest, widen
from asyncgert.ops.layout import Ints, ints
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array, Body

Axes = tuple[int, ...] | None


def total(x: Array, axes: Axes, keepdims: Any) -> Any:
    return np.add.reduce(x, axes, keepdims=keepdims)


def sum_of_squares(x: Array, axes: Axes, keepdims: Any) -> Any:
    return total(x * x, axes, keepdims)


def mean(x: Array, axes: Axes, keepdims: Any) -> Any:
    sums = total(x, axes, keepdims)
    return sums / (x.size // max(sums.size, 1))


def largest(x: Array, axes: Axes, keepdims: Any) -> Any:
    return np.maximum.reduce(x, axes, keepdims=keepdims, initial=lowest(x))


def smallest(x: Array, axes: Axes, keepdims: Any) -> Any:
    return np.minimum.reduce(x, axes, keepdims=keepdims, initial=highest(x))


def _reduction(reduce: Callable[[Array, Axes, bool], Array]) -> Body:
    def body(
        x: Array,
        axes_input: Array | None = None,
        /,
        *,
        axes: Ints = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        axes = ints(axes_input, axes)
        chosen = tuple(axes) if axes else () if noop_with_empty_axes else None
        return like(reduce(widen(x), chosen, bool(keepdims)), x)

    return body


_REDUCTIONS = {"Sum": total, "SumSquare": sum_of_squares, "Mean": mean, "Max": largest, "Min": smallest}
for _type, _reduce in _REDUCTIONS.items():
    operator(f"Reduce{_type}")(_reduction(_reduce))


@operator("GlobalAveragePool")
def global_average_pool(x: Array, /) -> Array:
    return like(mean(widen(x), tuple(range(2, x.ndim)), True), x)


@operator("GlobalMaxPool")
def global_max_pool(x: Array, /) -> Array:
    return like(largest(widen(x), tuple(range(2, x.ndim)), True), x)


@operator("Softmax", since=13)
def softmax(x: Array, /, *, axis: int = -1) -> Array:
    result = _below_peak(x, axis)
    np.exp(result, out=result)
    result /= total(result, (axis,), True)
    return like(result, x)


@operator("LogSoftmax", since=13)
def log_softmax(x: Array, /, *, axis: int = -1) -> Array:
    result = _below_peak(x, axis)
    # The peak's own term is 1. Leaving it to `log1p` keeps the digits of a probability close to 1.
    peaks = result == 0
    others = total(np.exp(result) - peaks, (axis,), True) + (total(peaks, (axis,), True) - 1)
    result -= np.log1p(others)
    return like(result, x)


@operator("Hardmax", since=13)
def hardmax(x: Array, /, *, axis: int = -1) -> Array:
    result = np.zeros_like(x)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _below_peak(x: Array, axis: int) -> Any:
    wide = widen(x)
    return wide - largest(wide, (axis,), True)


def _over_trailing_axes(along_one_axis: Body) -> Body:
    """Before opset 13 the family treats `axis` and all axes after it as one."""

    def body(x: Array, /, *, axis: int = 1) -> Any:
        return along_one_axis(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)

    return body


for _type, _body in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    operator(_type, until=13)(_over_trailing_axes(_body))
