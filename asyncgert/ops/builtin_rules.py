"""The device rules of the built-in operators."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from asyncgert.ops import blocks
from asyncgert.ops.elementwise import UFUNCS
from asyncgert.ops.registry import on_device
from asyncgert.ops.rule import DeviceOperator, TensorSpec, TilingContext
from asyncgert.ops.spatial import window_counts
from asyncgert.ops.spec import Array, OpSpec


def _by_viewing(op: DeviceOperator, x: TensorSpec, *values: Array | None) -> Any:
    """A body that only makes views can run on a stand-in that takes no memory."""
    return op.body(np.broadcast_to(np.zeros((), x.dtype), x.shape), *values)


def _like_first(op: DeviceOperator, x: TensorSpec, *rest: object) -> TensorSpec:
    return x


def _broadcast(op: DeviceOperator, *inputs: TensorSpec | None) -> TensorSpec:
    """The dtype is whatever the body makes of inputs with one element."""
    samples = [x and np.ones((1,) if x.shape else (), x.dtype) for x in inputs]
    return TensorSpec(np.broadcast_shapes(*(x.shape for x in inputs if x)), op.body(*samples).dtype)


def _matmul(op: DeviceOperator, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"cannot multiply {a} by {b}: their inner sizes must be equal")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return TensorSpec((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), a.dtype)


def _gemm(op: DeviceOperator, a: TensorSpec, b: TensorSpec, c: TensorSpec | None = None) -> TensorSpec:
    a, b = (
        TensorSpec(x.shape[:-2] + x.shape[-2:][::-1], x.dtype) if op.attrs.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    product = _matmul(op, a, b)
    is_added = c is not None and op.attrs.get("beta", 1) != 0
    return TensorSpec(np.broadcast_shapes(product.shape, c.shape if c and is_added else ()), a.dtype)


def _product_flops(context: TilingContext) -> int:
    inner: int = context.inputs[0].shape[0 if context.op.attrs.get("transA") else -1]
    return 2 * inner * context.outputs[0].size


def _conv(op: DeviceOperator, x: TensorSpec, weight: TensorSpec, bias: object = None) -> TensorSpec:
    counts = window_counts(x.shape, weight.shape[2:], op.attrs)
    return TensorSpec((x.shape[0], weight.shape[0], *counts), x.dtype)


def _pool(op: DeviceOperator, x: TensorSpec) -> list[TensorSpec]:
    shape = (*x.shape[:2], *window_counts(x.shape, op.attrs["kernel_shape"], op.attrs))
    return [TensorSpec(shape, x.dtype), TensorSpec(shape, np.dtype(np.int64))]


def _global_pool(op: DeviceOperator, x: TensorSpec) -> TensorSpec:
    return TensorSpec(x.shape[:2] + (1,) * len(x.shape[2:]), x.dtype)


def _reduce(op: DeviceOperator, x: TensorSpec, axes_input: Array | None = None) -> TensorSpec:
    axes, keep = blocks.reduced_axes(op, len(x.shape), axes_input), op.attrs.get("keepdims", 1)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
    return TensorSpec(tuple(shape), x.dtype)


def _concat(op: DeviceOperator, *parts: TensorSpec) -> TensorSpec:
    axis = normalize_axis_index(op.attrs["axis"], len(parts[0].shape))
    if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"cannot join {', '.join(map(str, parts))} along axis {axis}")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return TensorSpec(tuple(shape), np.result_type(*(part.dtype for part in parts)))


def _gather(op: DeviceOperator, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
    axis = normalize_axis_index(op.attrs.get("axis", 0), len(x.shape))
    return TensorSpec(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)


def _filled(op: DeviceOperator, shape: Array) -> TensorSpec:
    return TensorSpec(tuple(shape.tolist()), op.body(np.zeros(0, np.int64)).dtype)


def _has_one_output(spec: OpSpec) -> bool:
    return spec.outputs == 1


def _input_flops(context: TilingContext) -> int:
    return int(context.inputs[0].size)


def _register(types: str, **rule: Any) -> None:
    for type in types.split():
        on_device(type, **{"uses_workspaces": False, **rule})


# Every input after the first, such as a shape or axes, is read by value.
_VIEW: dict[str, Any] = {"shape": _by_viewing, "value_inputs": range(1, 5), "takes_any_type": True}
_register("Identity Reshape Flatten Squeeze Unsqueeze", is_view=True, **_VIEW)
_register("Transpose Expand Slice Split", **_VIEW)
_register("Dropout", is_view=True, applies=lambda spec: not any(spec.inputs[2:]), **_VIEW)
_register("Concat", shape=_concat, takes_any_type=True)
_register("Gather", shape=_gather, takes_any_type=True)
_register("ConstantOfShape", shape=_filled, value_inputs=[0])

_ELEMENTWISE: dict[str, Any] = {
    "shape": _broadcast,
    "tiling": blocks.tile_elementwise,
    "block": blocks.elementwise_block,
}
_register(" ".join(UFUNCS), **_ELEMENTWISE)
_register("Div Pow Sum Mean Max Min Relu LeakyRelu Clip Sigmoid Softsign Erf Gelu", **_ELEMENTWISE)
_register("Equal Where Cast", takes_any_type=True, **_ELEMENTWISE)

_register("MatMul", shape=_matmul, flops=_product_flops, tiling=blocks.tile_matmul, block=blocks.matmul_block)
_register("Gemm", shape=_gemm, flops=_product_flops)
_register("Conv", shape=_conv, flops=lambda c: 2 * c.outputs[0].size * math.prod(c.inputs[1].shape[1:]))
_register(
    "MaxPool AveragePool LpPool",
    shape=_pool,
    flops=lambda c: c.outputs[0].size * math.prod(c.op.attrs["kernel_shape"]),
)
_register("GlobalAveragePool GlobalMaxPool", shape=_global_pool, flops=_input_flops)
_register("Softmax LogSoftmax Hardmax LRN", shape=_like_first)
_register("BatchNormalization LayerNormalization", shape=_like_first, applies=_has_one_output)

_REDUCTION: dict[str, Any] = {"shape": _reduce, "value_inputs": [1], "flops": _input_flops}
_register("ReduceSumSquare ReduceMax ReduceMin", **_REDUCTION)
_register(
    "ReduceSum ReduceMean",
    tiling=blocks.tile_sum,
    block=blocks.sum_block,
    uses_workspaces="if deterministic",
    **_REDUCTION,
)
