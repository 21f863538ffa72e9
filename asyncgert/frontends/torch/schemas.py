"""What an operator does with its arguments, as far as its schema and tags tell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from asyncgert.frontends.torch.private import arguments_of, is_composite
from asyncgert.frontends.torch.regions import SELECTORS

_BUILT_IN = {"aten", "prim", "prims", "profiler"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_RESIZES = {"resize_", "resize_as_"}
_METADATA_ONLY = {"_unsafe_view", "is_same_size", "is_set_to", "set_", *_RESIZES}
# These update their running statistics in training, though their schemas do not say so.
_STATISTICS = {"running_mean", "running_var"}
_BATCH_NORMS = {"native_batch_norm", "batch_norm_update_stats", "batch_norm_gather_stats_with_counts"}
# What CUDA takes from the host even when the other arguments are on the device.
_HOST_ARGUMENTS = {"indices", "lengths", "input_lengths", "target_lengths", "batch_sizes"}


@dataclass(frozen=True, slots=True)
class Operand:
    """An argument that can hold tensors."""

    position: int
    name: str
    reads: bool
    writes: bool
    writes_in_training: bool
    may_be_on_host: bool


class Schema:
    """Get one from `schema_of`, so that it is worked out once for each operator."""

    def __init__(self, operator: Any) -> None:
        name, tags, arguments = operator.overloadpacket.__name__, operator.tags, arguments_of(operator)
        self.operator = operator
        self.is_built_in: bool = operator.namespace in _BUILT_IN
        self.name: str = name if self.is_built_in else f"{operator.namespace}::{name}"
        name = self.name
        metadata_only = name in _METADATA_ONLY or torch.Tag.inplace_view in tags
        self.defaults = {argument.name: argument.default_value for argument in arguments}  # in order
        self.is_composite = self.is_built_in and is_composite(operator)
        self.is_view: bool = operator.is_view and name != "lift_fresh"
        # It takes only the shape and the dtype of its first argument.
        self.is_template = name.endswith("_like") or name.startswith("new_")
        self.is_empty = name in _UNINITIALISED  # these fill their results only in deterministic mode
        self.fills_results = not (self.is_empty or metadata_only)
        self.resizes = name in _RESIZES
        self.results_on_device = 1 if name == "_pack_padded_sequence" else None  # how many; None for all
        # It returns a value, or a shape that depends on values, so the host must wait for them.
        self.needs_values = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.select = SELECTORS.get(name)  # if it touches only a part of its first argument
        self.operands: list[Operand] = []
        for position, argument in enumerate(arguments):
            if "Tensor" in str(argument.type):
                writes = argument.is_write and not metadata_only
                reads = not (writes or metadata_only or (self.is_template and position == 0))
                in_training = name in _BATCH_NORMS and argument.name in _STATISTICS
                on_host = argument.name in _HOST_ARGUMENTS
                self.operands.append(Operand(position, argument.name, reads, writes, in_training, on_host))


# By the operator's id, since its hash is a call of Python. An entry keeps its operator, and so that id.
_known: dict[int, Schema] = {}


def schema_of(operator: Any) -> Schema:
    return _known.get(id(operator)) or _known.setdefault(id(operator), Schema(operator))
