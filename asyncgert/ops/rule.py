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
    """The size of each axis."""
    dtype: np.dtype[Any]
    """The type of its elements."""

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that it takes."""
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Tiling:
    """How one launch divides its work. `key`, `cond` and `data` mean whatever its blocks take them to."""

    block_dim: int = 1
    """The number of blocks. Each takes one core."""
    key: int = 0
    """Which of the operator's methods the blocks use. The error of a failed launch shows it."""
    data: bytes = b""
    """Parameters for the blocks, such as the size of a part. That error shows these too."""
    atomic_clean: bool = True
    """Whether the outputs are zeroed first, so that blocks can add to them."""
    cond: int = -1
    """One more number for the blocks."""
    local_memory: int = 0
    """The bytes that a block wants on its core. The device does not model them."""
    workspaces: Sequence[int] = ()
    """The size in bytes of each scratch buffer: at most 16, each rounded up to a multiple of 512."""


class TilingContext(NamedTuple):
    """What a tiling function, and a rule's `flops`, are given."""

    op: DeviceOperator
    """The node, with its `name` and `attrs`."""
    inputs: Sequence[Any]
    """A TensorSpec for each input; an array for a value input; None for one that is left out."""
    outputs: Sequence[TensorSpec]
    """What the shape rule gave."""
    compile_info: Any
    """The node's `_compile_info_json`, parsed, or None."""
    cores: int
    """The device's number of cores."""
    deterministic: bool
    """Whether `deterministic_level` is above 0."""
    deterministic_level: int = 0
    """At 1, the result must not depend on the blocks' order. At 2, nor on the batch size or the cores."""


class Work(NamedTuple):
    """What the blocks of one launch share."""

    op: DeviceOperator
    """The node, with its `name` and `attrs`."""
    tiling: Tiling
    """What its tiling function gave."""
    inputs: Sequence[Any]
    """An array for each input, or None for one that is left out. They must not be written."""
    outputs: Sequence[Array]
    """The arrays to fill."""
    workspaces: Sequence[Array]
    """An array of bytes for each workspace."""


class LaunchContext(NamedTuple):
    """What an operator that enqueues for itself gets, on the host."""

    stream: Any
    """The stream that the operator was given."""
    events: Sequence[Any]
    """Its attached events."""
    inputs: Sequence[Any]
    """The inputs' buffers, as plain bytes. Value inputs, and those that are left out, have none."""
    outputs: Sequence[Any]
    """The outputs' buffers. One may be the caller's `out` array."""
    enqueue: Callable[..., None]
    """`enqueue()` makes the usual launch. `inputs=` and `outputs=` put other buffers in its arguments."""


@dataclass(frozen=True, kw_only=True)
class DeviceRule:
    """docs/lowering.md describes each field."""

    shape: Callable[..., Any]
    value_inputs: Sequence[int] = ()
    applies: Callable[[OpSpec], bool] = lambda spec: True
    flops: Callable[[TilingContext], float] = lambda context: sum(spec.size for spec in context.outputs)
    tiling: Callable[[TilingContext], Tiling] | None = None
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
        """The inputs as rules see them. A value input is copied, since the cache keeps it beyond this run."""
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
        """Run the shape rule, and refuse what the device could not hold."""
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
