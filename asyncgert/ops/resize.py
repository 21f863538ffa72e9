"""Resize and Upsample in their nearest and linear modes, one axis at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncgert.ops.dtypes import is_integer, like, widen
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array

# Where in the input each output index `i` lies, given the scale and the old and new sizes.
_COORDINATES: dict[str, Callable[[Array, np.float32, int, int], Array]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5 if new > 1 else i * 0,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
}
_ROUNDING: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@operator("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    /,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
) -> Any:
    if mode == "cubic" or antialias or coordinate_transformation_mode not in _COORDINATES:
        return NotImplemented
    old = np.array(x.shape, np.float32)
    if sizes is not None and sizes.size:
        scales = sizes.astype(np.float32) / old
    elif scales is not None and scales.size:
        sizes = (old * scales).astype(np.int64)
    else:
        raise ValueError("Resize needs scales or sizes")
    return _resample(
        x, scales, sizes, mode, coordinate_transformation_mode, lambda _: _ROUNDING[nearest_mode]
    )


@operator("Upsample", since=9)
@operator("Resize", since=10, until=11)
def resize_by_scales(x: Array, scales: Array, /, *, mode: str = "nearest") -> Array:
    sizes = (np.array(x.shape, np.float32) * scales).astype(np.int64)
    return _resample(x, scales, sizes, mode, "asymmetric", lambda scale: np.ceil if scale < 1 else np.floor)


@operator("Upsample", until=9)
def upsample(x: Array, /, *, scales: Sequence[float], mode: str = "nearest") -> Array:
    return resize_by_scales(x, np.array(scales, np.float32), mode=mode)


def _resample(
    x: Array,
    scales: Array,
    sizes: Array,
    mode: str,
    coordinates: str,
    rounding_for: Callable[[float], Callable[[Array], Array]],
) -> Array:
    result = x if mode == "nearest" else x.astype(np.float64) if is_integer(x) else widen(x)
    for axis, (old, new, scale) in enumerate(zip(x.shape, sizes.tolist(), scales, strict=True)):
        if scale == 1:
            continue
        at = _COORDINATES[coordinates](np.arange(new, dtype=np.float32), scale, old, new).clip(0, old - 1)
        if mode == "nearest":
            result = result.take(rounding_for(scale)(at).astype(np.intp), axis)
        else:
            below = at.astype(np.intp)
            weight = (at % 1).reshape(new, *[1] * (x.ndim - axis - 1))
            result = (
                result.take(below, axis) * (1 - weight) + result.take(below + 1, axis, mode="clip") * weight
            )
    return like(result, x)
