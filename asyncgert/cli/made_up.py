"""Making up, from a seed, the inputs that the user gave no file for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncgert.cli.arrays import required_inputs
from asyncgert.cli.dimensions import Dimensions
from asyncgert.cli.terminal import BadInput, table
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.compute_types import Dim, OptionalType, SequenceType, TensorType
from asyncgert.ops.spec import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class MadeUp:
    feeds: dict[str, Array]
    types: dict[str, TensorType]
    sizes: dict[str, int]  # of the named dimensions

    def __str__(self) -> str:
        """What was chosen. Inputs that are alike, such as a cache's layers, share a row."""
        alike: dict[tuple[TensorType, Shape], list[str]] = defaultdict(list)
        for name, array in self.feeds.items():
            alike[self.types[name], array.shape].append(name)
        rows = [(some_of(names), *key) for key, names in alike.items()]
        lines = table(["made-up input", "declared", "shape"], rows)
        if self.sizes:
            lines.append("Dimensions: " + ", ".join(f"{name}={size}" for name, size in self.sizes.items()))
        return "\n".join(lines)


def some_of(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


def make_up(
    model: ComputeGraph, given: Mapping[str, Any], dims: Iterable[str], shapes: Iterable[str], seed: int
) -> MadeUp:
    """Make each required input that is not `given`, and each that a `--shape` names, to fit the others."""
    tensors = _tensor_inputs(model)
    asked = dict(_parse_shape(setting, tensors, given) for setting in shapes)
    types = {}
    for name, declared in required_inputs(model).items():
        if name not in given and name not in asked:
            if not isinstance(declared, TensorType) or declared.shape is None:
                raise _cannot_make_up(name, declared)
            types[name] = declared
    types |= {name: tensors[name] for name in asked}

    named = [dim for each in tensors.values() for dim in each.shape or () if isinstance(dim, str)]
    dimensions = Dimensions(dict.fromkeys(named))
    fixed = {name: np.shape(value) for name, value in given.items() if name in tensors} | asked
    sizes = dimensions.sizes(_known_sizes(dimensions, dims, tensors, fixed))

    rng = np.random.default_rng(seed)
    feeds = {}
    for name, declared in types.items():
        shape = asked[name] if name in asked else tuple(_size(dim, sizes) for dim in declared.shape or ())
        try:
            feeds[name] = _seeded(rng, shape, declared.dtype)
        except (MemoryError, ValueError):
            raise BadInput(
                f"the input {name!r} of shape {list(shape)} does not fit in memory; lower --dim or --shape"
            ) from None
    return MadeUp(feeds, types, {name: sizes[name] for name in dimensions.names})


def _tensor_inputs(model: ComputeGraph) -> dict[str, TensorType]:
    types = {
        name: value.type.element if isinstance(value.type, OptionalType) else value.type
        for name, value in model.inputs.items()
    }
    return {name: declared for name, declared in types.items() if isinstance(declared, TensorType)}


def _cannot_make_up(name: str, declared: object) -> BadInput:
    remedy = "pass it with --input"
    if isinstance(declared, SequenceType):
        remedy += f", as {name}.0, {name}.1 and so on"
    elif isinstance(declared, TensorType):
        remedy += f", or give its shape, as in --shape {name}=1,576"
    return BadInput(f"cannot make up the input {name!r} ({declared or 'untyped'}); {remedy}")


def _parse_shape(
    setting: str, tensors: Mapping[str, TensorType], given: Mapping[str, Any]
) -> tuple[str, Shape]:
    name, _, text = setting.rpartition("=")
    # A shape may be pasted from our own tables, as "(1, 576)" or "(3,)".
    parts = [part.strip() for part in text.strip("()[] ").removesuffix(",").split(",")]
    if name not in tensors or not (parts == [""] or all(map(_is_size, parts))):
        raise BadInput(f"--shape takes NAME=SIZE,SIZE,... with a name from {list(tensors)}, not {setting!r}")
    if name in given:
        raise BadInput(f"the input {name!r} has both a file and a --shape; drop one")
    shape, declared = tuple(int(part) for part in parts if part), tensors[name].shape
    if declared is not None and (
        len(shape) != len(declared)
        or any(isinstance(dim, int) and dim != size for dim, size in zip(declared, shape, strict=True))
    ):
        raise BadInput(f"--shape {setting} does not fit that input, which is {tensors[name]}")
    return name, shape


def _known_sizes(
    dimensions: Dimensions, dims: Iterable[str], tensors: Mapping[str, TensorType], fixed: Mapping[str, Shape]
) -> dict[str, int]:
    """The sizes that `--dim` sets, and those that the `fixed` shapes of inputs imply."""
    chosen = {}
    for setting in dims:
        name, _, text = setting.rpartition("=")
        if not dimensions.names:
            raise BadInput("the model names no dimension for --dim to set; use --shape NAME=SIZE,SIZE,...")
        if name not in dimensions or not _is_size(text):
            raise BadInput(f"--dim takes NAME=SIZE with a name from {dimensions.names}, not {setting!r}")
        chosen[name] = int(text)
    known = dict(chosen)
    for name, shape in fixed.items():
        for dim, size in zip(tensors[name].shape or (), shape, strict=False):  # the run checks the rank
            if isinstance(dim, str) and known.setdefault(dim, size) != size and dim in chosen:
                raise BadInput(
                    f"--dim sets {dim} to {chosen[dim]}, but the input {name!r} has {size}; drop --dim {dim}"
                )
    return known


def _is_size(text: str) -> bool:
    return text.isdecimal() and len(text) < 100  # `int` refuses thousands of digits


def _size(dim: Dim, sizes: Mapping[str, int]) -> int:
    size = sizes[dim] if isinstance(dim, str) else 1 if dim is None else dim
    if size < 0:
        raise BadInput(f"the dimension {dim!r} has no valid size; set it, or the names in it, with --dim")
    return size


def _seeded(rng: np.random.Generator, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Normal floats, and 0 or 1 for integers, which suits both indices and masks."""
    values = rng.integers(0, 2, shape) if dtype.kind in "biuO" else rng.standard_normal(shape)
    return np.asarray(values).astype(str if dtype.kind == "O" else dtype)
