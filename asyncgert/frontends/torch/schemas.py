"""What an operator does with its arguments, as far as its schema and tags tell."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from asyncgert.frontends.torch.regions import SELECTORS, Selection

_BUILT_IN = {"aten", "prim", "prims", "profiler"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_RESIZES = {"resize_", "resize_as_"}
_METADATA_ONLY = {"_unsafe_view", "is_same_size", "is_set_to", "set_", *_RESIZES}
# These update their running statistics in training, though their schemas do not say so.
_STATISTICS = {"running_mean", "running_var"}
_BATCH_NORMS = {"native_batch_norm", "batch_norm_update_stats"}
# What CUDA takes from the host even when the other arguments are on the device.
_HOST_ARGUMENTS = {"indices", "lengths", "input_lengths", "target_lengths", "batch_sizes"}


@dataclass(frozen=True, slots=True)
class Operand:
    position: int
    name: str
    reads: bool
    writes: bool
    writes_in_training: bool
    may_be_on_host: bool


@dataclass(frozen=True, slots=True)
class Schema:
    name: str
    operands: tuple[Operand, ...]  # the arguments that can hold tensors
    defaults: Mapping[str, Any]  # of every argument, in order
    is_built_in: bool
    is_composite: bool
    is_view: bool
    is_template: bool  # it takes only the shape and the dtype of its first argument
    fills_results: bool
    is_empty: bool  # `empty` or one of its like, which fill their results only in deterministic mode
    resizes: bool
    results_on_device: int | None  # how many, if the rest stay on the host
    needs_values: bool  # by its tags: it returns one, or a shape that depends on them
    select: Callable[..., Selection] | None


@cache
def schema_of(operator: Any) -> Schema:
    name, tags, arguments = operator.overloadpacket.__name__, operator.tags, operator._schema.arguments
    is_built_in = operator.namespace in _BUILT_IN
    if not is_built_in:
        name = f"{operator.namespace}::{name}"
    metadata_only = name in _METADATA_ONLY or torch.Tag.inplace_view in tags
    is_template = name.endswith("_like") or name.startswith("new_")
    operands = []
    for position, argument in enumerate(arguments):
        if "Tensor" in str(argument.type):
            writes = argument.is_write and not metadata_only
            reads = not (writes or metadata_only or (is_template and position == 0))
            in_training = name in _BATCH_NORMS and argument.name in _STATISTICS
            on_host = argument.name in _HOST_ARGUMENTS
            operands.append(Operand(position, argument.name, reads, writes, in_training, on_host))
    return Schema(
        name,
        tuple(operands),
        {argument.name: argument.default_value for argument in arguments},
        is_built_in,
        is_composite=is_built_in and _has_kernel(operator, torch.DispatchKey.CompositeImplicitAutograd),
        is_view=operator.is_view and name != "lift_fresh",
        is_template=is_template,
        fills_results=name not in _UNINITIALISED and not metadata_only,
        is_empty=name in _UNINITIALISED,
        resizes=name in _RESIZES,
        results_on_device=1 if name == "_pack_padded_sequence" else None,
        needs_values=torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags,
        select=SELECTORS.get(name),
    )


def _has_kernel(operator: Any, key: Any) -> bool:
    name = operator.name()
    return bool(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, torch.DispatchKey.CPU)
    )
