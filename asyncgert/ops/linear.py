"""Matrix products."""

import math

import numpy as np

from asyncgert.ops.dtypes import like, widen
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array


@operator("MatMul")
def matmul(a: Array, b: Array, /) -> Array:
    if a.ndim > 2 and b.ndim == 2:
        # One tall product, where NumPy would have BLAS repack `b` for each batch.
        # Other layouts or blockings of constant weights would gain under 10%.
        rows = widen(a).reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return like((rows @ widen(b)).reshape(*a.shape[:-1], b.shape[1]), a)
    return like(np.matmul(widen(a), widen(b)), a)


@operator("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    result = matmul(widen(a.mT if transA and a.ndim > 1 else a), widen(b.T if transB else b))
    if alpha != 1:
        result = result * alpha
    if c is not None and beta != 0:
        result = result + (widen(c) if beta == 1 else widen(c) * beta)
    return like(result, a)


@operator("MatMulInteger", since=10)
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None, /) -> Array:
    # BLAS has no integer kernels, and float64 holds these sums exactly.
    left, right = a.astype(np.float64), b.astype(np.float64)
    if a_zero is not None:
        left -= a_zero[:, np.newaxis] if a_zero.ndim == 1 and a.ndim > 1 else a_zero  # one for each row
    if b_zero is not None:
        right -= b_zero
    return matmul(left, right).astype(np.int64).astype(np.int32)
