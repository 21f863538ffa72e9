"""What the device needs to know about an operator beyond its body: shapes, tiling and blocks."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncgert.errors import ArgumentError, KernelError
from asyncgert.ops.spec import Array, Body, OpSpec


class TensorSpec(NamedTuple):
    """A tensor without its values. An array serves wherever one is read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Tiling:
    """How one launch divides its work. `key`, `cond` and `data` mean whatever its blocks take them to."""

    block_dim: int = 1
    key: int = 0
    data: bytes = b""
    atomic_clean: bool = True  # zero the outputs first, so that blocks can add to them
    cond: int = -1
    local_memory: int = 0
    workspaces: Sequence[int] = ()  # in bytes


class TilingContext(NamedTuple):
    op: DeviceOperator
    inputs: Sequence[Any]  # a TensorSpec each; an array for a value input; None if left out
    outputs: Sequence[TensorSpec]
    compile_info: Any
    cores: int
    deterministic: bool
    deterministic_level: int = 0


class Work(NamedTuple):
    """What the blocks of one launch share."""

    op: DeviceOperator
    tiling: Tiling
    inputs: Sequence[Any]
    outputs: Sequence[Array]
    workspaces: Sequence[Array]


class LaunchContext(NamedTuple):
    """What an operator that enqueues for itself gets, on the host. `enqueue()` is the usual launch."""

    stream: Any
    events: Sequence[Any]
    inputs: Sequence[Any]  # buffers, as plain bytes, without value inputs and those left out
    outputs: Sequence[Any]
    enqueue: Callable[..., None]


TilingFunction = Callable[[TilingContext], Tiling]


@dataclass(frozen=True, kw_only=True)
class DeviceRule:
    """docs/lowering.md describes each field."""

    shape: Callable[..., Any]
    value_inputs: Sequence[int] = ()
    applies: Callable[[OpSpec], bool] = lambda spec: True
    flops: Callable[[TilingContext], float] = lambda context: sum(spec.size for spec in context.outputs)
    tiling: TilingFunction | None = None
    parse: Callable[[str], Any] = json.loads
    block: Callable[[Work, int], None] | None = None
    launch: Callable[[LaunchContext], None] | None = None
    fallible: bool = False
    cacheable: bool = True
    cache_key: Callable[..., Hashable] | None = None
    uses_workspaces: bool | Literal["if deterministic"] = True
    takes_any_type: bool = False
    is_view: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class DeviceOperator:
    """One node's body and rule."""

    name: str
    spec: OpSpec
    body: Body
    rule: DeviceRule

    @property
    def attrs(self) -> Any:
        return self.spec.attrs

    def __repr__(self) -> str:
        return f"<{self.spec.type} {self.name!r}>"

    def described(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The inputs as rules see them. Values are copied, because results that hold them are cached."""
        values = self.rule.value_inputs
        return tuple(
            None if x is None else np.array(x) if index in values else TensorSpec(x.shape, x.dtype)
            for index, x in enumerate(inputs)
        )

    def cache_key(self, inputs: Sequence[Any]) -> Hashable:
        assert self.rule.cache_key is not None
        key = self.rule.cache_key(self, *self.described(inputs))
        try:
            hash(key)
        except TypeError:
            raise KernelError(f"the cache_key of {self!r} must give a hashable value, not {key!r}") from None
        return key

    def infer(self, inputs: Sequence[Any]) -> tuple[TensorSpec, ...]:
        inferred = self.rule.shape(self, *self.described(inputs))
        count = self.spec.outputs
        try:
            results = [inferred] if hasattr(inferred, "dtype") else inferred[:count]
            specs = tuple(TensorSpec(tuple(map(int, x.shape)), np.dtype(x.dtype)) for x in results)
        except (AttributeError, KeyError, TypeError, ValueError):
            specs = ()
        if len(specs) < count:
            raise KernelError(
                f"the shape rule of {self!r} must give {count} TensorSpec(shape, dtype), "
                f"not {inferred!r:.200}"
            )
        for spec in specs:
            if spec.dtype.hasobject:  # the device's raw bytes would be taken for pointers
                raise KernelError(
                    f"an output of {self!r} would be {spec}, but the device holds no Python objects; to keep "
                    "it on the host, declare the dtype of the variable it reads, or give it no shape rule"
                )
            if min(spec.shape, default=0) < 0:
                raise ArgumentError(f"an output of {self!r} would be {spec}, with a negative dimension")
        return specs
