"""Operators that treat each element alone."""

import functools
import math
from typing import Any

import numpy as np

from asyncgert.ops.dtypes import BY_CODE, is_integer, like, widen
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array, Body

UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.absolute,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


def _body_of(ufunc: np.ufunc) -> Body:
    """A bare ufunc would take one input too many as the array to write to."""
    return (lambda x, /: ufunc(x)) if ufunc.nin == 1 else (lambda a, b, /: ufunc(a, b))


def _variadic(ufunc: np.ufunc) -> Body:
    return lambda first, /, *rest: functools.reduce(ufunc, rest, first)


for _type, _ufunc in UFUNCS.items():
    operator(_type)(_body_of(_ufunc))
for _type, _ufunc in ("Max", np.maximum), ("Min", np.minimum), ("Sum", np.add):
    operator(_type)(_variadic(_ufunc))


@operator("Mean")
def mean(first: Array, /, *rest: Array) -> Any:
    return like(functools.reduce(np.add, rest, widen(first)) / (1 + len(rest)), first)


@operator("Div")
def divide(a: Array, b: Array, /) -> Any:
    # Integers round towards zero, where `//` alone would round down.
    return (a - np.fmod(a, b)) // b if is_integer(a) else a / b


@operator("Pow")
def power(x: Array, exponent: Array, /) -> Any:
    if exponent.ndim == 0 and exponent.item() == 2:
        return x * x
    if is_integer(x) and is_integer(exponent) and (exponent < 0).any():
        exponent = exponent.astype(np.float64)
    elif exponent.ndim == 0 and exponent.item() == 3:  # the tanh form of GELU; `np.power` is far slower
        return x * x * x
    return like(np.power(x, exponent), x)


@operator("Where", since=9)
def where(condition: Array, a: Array, b: Array, /) -> Array:
    return np.where(condition, a, b)


@operator("Cast")
def cast(x: Array, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    if to not in BY_CODE or not (x.dtype.isbuiltin == 1 and x.dtype.kind in "biuf"):
        return NotImplemented
    return x.astype(BY_CODE[to], copy=False)


@operator("Relu")
def relu(x: Array, /) -> Any:
    return np.maximum(x, x.dtype.type(0))


@operator("LeakyRelu")
def leaky_relu(x: Array, /, *, alpha: float = 0.01) -> Array:
    scaled = x * x.dtype.type(alpha)
    return np.maximum(x, scaled) if 0 < alpha <= 1 else np.where(x < 0, scaled, x)


@operator("Clip")
def clip(
    x: Array, low: Any = None, high: Any = None, /, *, min: float | None = None, max: float | None = None
) -> Array:
    for ufunc, bound in (
        (np.maximum, min if low is None else low),
        (np.minimum, max if high is None else high),
    ):
        if bound is not None:
            x = ufunc(x, np.asarray(bound, x.dtype))
    return x


@operator("Sigmoid")
def sigmoid(x: Array, /) -> Array:
    return like(1 / (1 + np.exp(-widen(x))), x)


@operator("Softsign")
def softsign(x: Array, /) -> Any:
    return x / (x.dtype.type(1) + abs(x))


# A minimax fit of erf(x) = tanh(x * P(x * x)), highest power first, with a relative error of 3e-7. P keeps
# growing beyond the fitted range, so nothing needs clipping. Arrays of rank 0 are faster than scalars.
_ERF_POLYNOMIAL = [
    np.array(c, np.float32)
    for c in (1.293288e-7, -5.433156e-6, 8.609644e-5, -6.154397e-4, -1.9708619e-4, 0.10277138, 1.1283791)
]
_ERF_BLOCK = 32768  # elements: the input, its square and the result stay in a core's own cache


@operator("Erf", since=9)
def erf(x: Array, /) -> Array:
    if x.dtype == np.float64 or is_integer(x):
        return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape).astype(x.dtype)
    first, *middle, last = _ERF_POLYNOMIAL
    flat = widen(x).ravel()
    result = np.empty_like(flat)
    for start in range(0, flat.size, _ERF_BLOCK):
        block = flat[start : start + _ERF_BLOCK]
        square = block * block
        total = np.multiply(square, first, out=result[start : start + _ERF_BLOCK])
        for coefficient in middle:
            total += coefficient
            total *= square
        total += last
        total *= block
        np.tanh(total, out=total)
    return like(result.reshape(x.shape), x)


@operator("Gelu", since=20)
def gelu(x: Array, /, *, approximate: str = "none") -> Array:
    wide = widen(x)
    if approximate == "tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        gate = erf(np.asarray(wide * math.sqrt(0.5)))
    gate += 1
    gate *= wide
    gate *= 0.5
    return like(gate, x)
