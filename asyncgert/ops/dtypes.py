"""Element types."""

from typing import Any

import numpy as np

from asyncgert.ops.spec import Array

# ONNX's first element types, in the order of their codes. NumPy has the numeric ones by itself.
_NAMES = "float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64"
BY_CODE = {code: np.dtype(name) for code, name in enumerate(_NAMES.split(), 1) if name != "string"}


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iub"


def widen(x: Array) -> Array:
    """Turn narrow floats into float32: they overflow in sums, and BLAS has no kernels for them."""
    return x if x.itemsize >= 4 or is_integer(x) else x.astype(np.float32)


def like(result: Array, x: Array) -> Array:
    return result.astype(x.dtype, copy=False)


def lowest(x: Array) -> Any:
    """The value that never wins a maximum."""
    return False if x.dtype == bool else np.iinfo(x.dtype).min if is_integer(x) else -np.inf


def highest(x: Array) -> Any:
    return True if x.dtype == bool else np.iinfo(x.dtype).max if is_integer(x) else np.inf
