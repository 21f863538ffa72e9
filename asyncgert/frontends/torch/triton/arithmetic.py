"""What Triton's interpreter lacks, or computes wrongly: `libdevice`, and bfloat16.

NumPy has no bfloat16, so the interpreter keeps its bits in 16-bit integers, and adds and compares those.
Here they are widened to float32 first, and the result is rounded back.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc rint"
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name) for name in [*_SAME_NAME.split(), "isnan", "isinf", "fmod", "copysign", "abs"]
    },
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "erf": np.vectorize(math.erf, otypes=[float]),
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_dividef": np.divide,
}


def mend(change: Callable[[Any, str, Any], None]) -> None:
    """`change` sets an attribute for the length of a launch."""
    for name, function in _LIBDEVICE.items():
        for module in libdevice, cuda_libdevice:
            change(module, name, partial(_elementwise, function))
    builder = interpreter_builder
    for name in "binary_op", "unary_op", "create_fma", "create_dot":
        change(builder, name, partial(_in_float32, getattr(builder, name)))
    for name in "cast_impl", "create_fp_to_fp":
        change(builder, name, partial(_cast, getattr(builder, name)))
    change(builder, "get_bf16", lambda number: _narrowed(np.array([number], np.float32)))


def _elementwise(function: Callable[..., Any], *arguments: Any) -> Any:
    tensors = list(map(interpreter_semantic.to_tensor, arguments))
    first = _widened(tensors[0].handle)
    values = function(*(_widened(each.handle).data for each in tensors))
    handle = (
        TensorHandle(values, tl.int1)
        if values.dtype == bool
        else TensorHandle(values.astype(first.data.dtype), first.dtype.scalar)
    )
    is_block = any(each.type.is_block() for each in tensors)
    return tl.tensor(handle, tl.block_type(handle.dtype, list(values.shape)) if is_block else handle.dtype)


def _in_float32(operation: Callable[..., Any], *arguments: Any) -> Any:
    handles = [each for each in arguments if isinstance(each, TensorHandle)]
    if not any(map(_is_bfloat16, handles)):
        return operation(*arguments)
    result = operation(*(_widened(each) if isinstance(each, TensorHandle) else each for each in arguments))
    return _narrowed(result.data) if _is_bfloat16(handles[-1]) and result.data.dtype != bool else result


def _cast(cast: Callable[..., Any], source: Any, target: Any, *rounding: Any) -> Any:
    if target.scalar.is_bf16():
        is_plain = source.dtype.scalar.is_standard_floating() or source.dtype.scalar.is_int()
        return _narrowed((_widened(source) if is_plain else cast(source, tl.float32, *rounding)).data)
    if _is_bfloat16(source) and target.scalar.is_fp32():
        return _widened(source)
    return cast(_widened(source), target, *rounding)


def _is_bfloat16(handle: Any) -> bool:
    return bool(handle.data.dtype == np.uint16 and handle.dtype.scalar.is_bf16())


def _widened(handle: Any) -> Any:
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(values: Any) -> Any:
    """To the nearest bfloat16, and in a tie to the even one."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)
