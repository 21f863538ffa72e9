"""A model's feeds from files or from a seed, and its outputs to a file."""

import io
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncgert.cli.terminal import BadInput
from asyncgert.files import replacing
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.compute_types import OptionalType, SequenceType, TensorType, ValueType


def required_inputs(model: ComputeGraph) -> dict[str, ValueType]:
    return {
        name: value.type
        for name, value in model.inputs.items()
        if value.data is None and not isinstance(value.type, OptionalType)
    }


def split_source(source: str) -> tuple[str, Path]:
    """The name, which may be empty, and the file of one `--input`."""
    name, _, file = source.partition("=")
    if os.path.exists(source) or not file:
        return "", Path(source)
    return name, Path(os.path.expanduser(file))  # not every shell expands it after the "="


def read_feeds(model: ComputeGraph, sources: Iterable[tuple[str, Path]]) -> dict[str, Any]:
    """Each source is FILE.npz, NAME=FILE.npy, or FILE.npy named after its input or for the only one."""
    feeds: dict[str, Any] = {}
    for name, path in sources:
        content = _read(path)
        if not isinstance(content, dict):
            content = {name or _input_for(model, path.stem): content}
        elif name:
            raise BadInput(f"{path} names its own arrays, {list(content)}; pass it without '{name}='")
        for twice in feeds.keys() & content.keys():
            raise BadInput(f"the input {twice!r} is given twice; pass it once")
        feeds |= content
    for name, value in model.inputs.items():
        if isinstance(value.type, SequenceType) and name not in feeds:
            items: list[Any] = []
            while (item := f"{name}.{len(items)}") in feeds:
                items.append(feeds.pop(item))
            if items:
                feeds[name] = items
    return feeds


def _input_for(model: ComputeGraph, stem: str) -> str:
    required = required_inputs(model)
    sequence = model.inputs.get(stem.rpartition(".")[0])
    is_named = stem in model.inputs or (sequence and isinstance(sequence.type, SequenceType))
    return stem if is_named or len(required) != 1 else next(iter(required))


def _read(path: Path) -> Any:
    try:
        file = io.BytesIO(path.read_bytes())  # NumPy seeks, which a pipe cannot
    except OSError as error:
        raise BadInput(
            f"cannot read {path}: {error.strerror}; --input takes FILE.npz, FILE.npy or NAME=FILE.npy"
        ) from None
    try:
        content = np.load(file)
        return dict(content) if isinstance(content, Mapping) else content
    except Exception:  # NumPy, zipfile and zlib each have their own, and NumPy's calls any text a pickle
        raise BadInput(
            f"{path} is not a whole .npy or .npz file of plain arrays; save the values with numpy.save or "
            "numpy.savez, as numbers or with the dtype str, and not as Python objects"
        ) from None


def seeded_feeds(model: ComputeGraph, dims: Iterable[str], seed: int) -> dict[str, Any]:
    """Normal floats, and 0 or 1 for integers, which suits both indices and masks. Free sizes default to 1."""
    types: dict[str, TensorType] = {}
    for name, declared in required_inputs(model).items():
        if not isinstance(declared, TensorType) or declared.shape is None:
            how = f", as {name}.0, {name}.1 and so on" if isinstance(declared, SequenceType) else ""
            raise BadInput(
                f"cannot make up the input {name!r} ({declared or 'untyped'}); pass it with --input{how}"
            )
        types[name] = declared
    known = sorted(
        {dim for declared in types.values() for dim in declared.shape or () if isinstance(dim, str)}
    )
    sizes: dict[str | None, int] = {}
    for setting in dims:
        name, _, size = setting.rpartition("=")
        if not known:
            raise BadInput("the model names no dimension for --dim to set; pass arrays with --input")
        if name not in known or not size.isdecimal():
            raise BadInput(f"--dim takes NAME=SIZE with a name from {known}, not {setting!r}")
        sizes[name] = int(size)

    rng = np.random.default_rng(seed)
    feeds = {}
    for name, declared in types.items():
        shape = [sizes.get(dim, 1) if isinstance(dim, str | None) else dim for dim in declared.shape or ()]
        try:
            feeds[name] = _seeded(rng, shape, declared.dtype)
        except (MemoryError, ValueError):
            raise BadInput(
                f"the input {name!r} of shape {shape} does not fit in memory; lower --dim"
            ) from None
    return feeds


def _seeded(rng: np.random.Generator, shape: list[int], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    values = rng.integers(0, 2, shape) if dtype.kind in "biuO" else rng.standard_normal(shape)
    return np.asarray(values).astype(str if dtype.kind == "O" else dtype)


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
