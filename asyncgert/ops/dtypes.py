"""Element types."""

from typing import Any

import numpy as np

from asyncgert.ops.spec import Array

# ONNX's codes for the numeric types that NumPy has by itself.
BY_CODE: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {
        1: "float32",
        2: "uint8",
        3: "int8",
        4: "uint16",
        5: "int16",
        6: "int32",
        7: "int64",
        9: "bool",
        10: "float16",
        11: "float64",
        12: "uint32",
        13: "uint64",
    }.items()
}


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
