"""Built-in kernels for shapes and sizes. They never look at the device, so they run far ahead of it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from asyncgert.graph.kernel import kernel
from asyncgert.kernels.cache import TilingCache, cache_key, data_dependency
from asyncgert.kernels.variable import VariableShape
from asyncgert.ops.rule import DeviceOperator, TensorSpec
from asyncgert.ops.spec import Array


class ShapeFunction(NamedTuple):
    """A node's shape rule with its cache. Init makes it, so that the graph holds nothing that changes."""

    op: DeviceOperator
    dependency: int | None
    cache: TilingCache[tuple[TensorSpec, ...]]


@kernel(name="FindInferShapeFunc")
async def find_infer_shape_func(op: DeviceOperator) -> ShapeFunction:
    return ShapeFunction(op, data_dependency(len(op.spec.inputs), op.rule.value_inputs), TilingCache())


@kernel(name="InferShape")
async def infer_shape(function: ShapeFunction, *inputs: Any) -> Any:
    key: Hashable = cache_key(inputs, function.dependency)
    specs = function.cache.get(key)
    if specs is None:
        specs = function.op.infer(inputs)
        function.cache.add(key, specs)
    return specs[0] if len(specs) == 1 else specs


@kernel(name="CalcTensorSizeFromShape")
async def calc_tensor_size(spec: TensorSpec) -> int:
    return spec.nbytes


@kernel(name="BuildTensor", placement="host", expects={"value": "host"})
async def build_tensor(value: Any) -> Array:
    """For a value of unknown type, which an operator on numbers is about to read."""
    array = np.asarray(value)
    if array.dtype.kind in "OUS":
        raise TypeError(f"the device needs a tensor of numbers here, not {value!r:.60}")
    return array


@kernel(name="VariableSpec")
async def variable_spec(shape: VariableShape, storage: Any) -> TensorSpec:
    return TensorSpec(shape.origin, storage.dtype)


@kernel(name="ViewVariable", placement="host", expects={"storage": "host"})
async def view_variable(spec: TensorSpec, storage: Array) -> Array:
    return viewed(np.asarray(storage), spec)


def viewed(memory: Array, spec: TensorSpec | Array) -> Array:
    """The tensor at the start of `memory`. NumPy refuses one that would reach beyond its end."""
    return np.ndarray(spec.shape, spec.dtype, memory if memory.flags.c_contiguous else memory.ravel())
