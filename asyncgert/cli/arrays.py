"""A model's feeds from files or from a seed, and its outputs to a file."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncgert.cli.terminal import BadInput
from asyncgert.files import replacing
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.compute_types import OptionalType, TensorType, ValueType


def required_inputs(model: ComputeGraph) -> dict[str, ValueType]:
    return {
        name: value.type
        for name, value in model.inputs.items()
        if value.data is None and not isinstance(value.type, OptionalType)
    }


def read_feeds(model: ComputeGraph, sources: Iterable[str]) -> dict[str, Any]:
    """Each source is FILE.npz, NAME=FILE.npy, or FILE.npy named after its input or for the only one."""
    feeds: dict[str, Any] = {}
    for source in sources:
        name, _, path = ("", "", source) if Path(source).exists() else source.partition("=")
        content = _read(Path(path or source))
        if not isinstance(content, dict):
            required = list(required_inputs(model))
            stem = Path(source).stem
            content = {
                name or (required[0] if len(required) == 1 and stem not in model.inputs else stem): content
            }
        elif name:
            raise BadInput(f"{path} names its own arrays, {list(content)}; pass it without '{name}='")
        for twice in feeds.keys() & content.keys():
            raise BadInput(f"the input {twice!r} is given twice; pass it once")
        feeds |= content
    return feeds


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            content = np.load(file)
            return dict(content) if isinstance(content, Mapping) else content
        except Exception as error:  # NumPy, zipfile and zlib each have their own
            raise BadInput(
                f"{path} is not a whole .npy or .npz file of plain arrays; save it again with numpy.save or "
                f"numpy.savez, and strings with the dtype str. NumPy says: {error}"
            ) from None


def seeded_feeds(model: ComputeGraph, dims: Iterable[str], seed: int) -> dict[str, Any]:
    """Normal floats, and 0 or 1 for integers, which suits both indices and masks. Free sizes default to 1."""
    types: dict[str, TensorType] = {}
    for name, declared in required_inputs(model).items():
        if not isinstance(declared, TensorType) or declared.shape is None:
            raise BadInput(
                f"cannot make up the input {name!r} ({declared or 'untyped'}); pass it with --input"
            )
        types[name] = declared
    known = sorted(
        {dim for declared in types.values() for dim in declared.shape or () if isinstance(dim, str)}
    )
    sizes: dict[str | None, int] = {}
    for setting in dims:
        name, _, size = setting.rpartition("=")
        if name not in known or not size.isdecimal():
            raise BadInput(f"--dim takes NAME=SIZE with a name from {known}, not {setting!r}")
        sizes[name] = int(size)

    rng = np.random.default_rng(seed)
    feeds = {}
    for name, declared in types.items():
        shape = [sizes.get(dim, 1) if isinstance(dim, str | None) else dim for dim in declared.shape or ()]
        values = rng.integers(0, 2, shape) if declared.dtype.kind in "biuO" else rng.standard_normal(shape)
        feeds[name] = np.asarray(values).astype(str if declared.dtype == object else declared.dtype)
    return feeds


def flatten(name: str, value: Any) -> Iterator[tuple[str, np.ndarray[Any, Any]]]:
    """A sequence's or a map's items are NAME.KEY. An absent optional has none."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(f"{name}.{key}", item)
    elif value is not None:
        array = np.asarray(value)
        yield name, array.astype(str) if array.dtype == object else array


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    # numpy.savez takes names as keywords, so it cannot save an output named "file".
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # A .npy file has no name for bfloat16 and the like, and float32 holds them all exactly.
                np.save(member, array.astype(np.float32) if array.dtype.isbuiltin == 2 else array)
