"""Batch, layer and local response normalization."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from asyncgert.ops import reductions
from asyncgert.ops.dtypes import like, widen
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array


@operator("BatchNormalization")
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if training_mode:
        return NotImplemented
    factor = widen(scale) / np.sqrt(widen(variance) + epsilon)
    # The statistics are per channel, or with `spatial=0` per channel and position.
    shape = factor.shape + (1,) * (x.ndim - 1 - factor.ndim)
    result = widen(x) - widen(mean).reshape(shape)
    result *= factor.reshape(shape)
    result += widen(bias).reshape(shape)
    return like(result, x)


@operator("LayerNormalization", since=17)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    if stash_type != 1:
        return NotImplemented
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    wide = widen(x)
    mean = reductions.mean(wide, axes, True)
    result = wide - mean
    inverse_deviation = 1 / np.sqrt(reductions.mean(result * result, axes, True) + epsilon)
    result *= inverse_deviation
    result *= widen(scale)
    if bias is not None:
        result += widen(bias)
    return like(result, x), mean.astype(np.float32), inverse_deviation.astype(np.float32)


@operator("LRN")
def local_response_normalization(
    x: Array, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    wide = widen(x)
    squares = wide * wide
    window = squares.copy()
    for shift in range(1, size // 2 + 1):
        window[:, :-shift] += squares[:, shift:]
        if shift <= (size - 1) // 2:
            window[:, shift:] += squares[:, :-shift]
    return like(wide * np.exp(-beta * np.log(bias + alpha / size * window)), x)
