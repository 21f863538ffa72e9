"""A model's feeds from files, and its outputs to a file."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from asyncgert.cli.terminal import BadInput
from asyncgert.files import GiB, SizeLimit, replacing
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.compute_types import OptionalType, SequenceType, ValueType

LIMIT = SizeLimit("a file of inputs", 8 * GiB, BadInput, "Pass a smaller batch.")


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
    for name, value in model.inputs.items():  # a sequence comes as NAME.0, NAME.1 and so on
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
        with LIMIT.open(path) as file:
            return _parse(path, file)
    except OSError as error:
        raise BadInput(
            f"cannot read {path}: {error.strerror}; --input takes FILE.npz, FILE.npy or NAME=FILE.npy"
        ) from None


def _parse(path: Path, file: BinaryIO) -> Any:
    try:
        content = np.load(file)
        if isinstance(content, np.ndarray):
            return content
        LIMIT.check(f"{path}, unpacked,", sum(member.file_size for member in content.zip.infolist()))
        return dict(content)
    except (BadInput, MemoryError):
        raise
    except Exception:  # NumPy, zipfile and zlib raise many kinds, and NumPy takes any text for a pickle
        raise BadInput(
            f"{path} is not a whole .npy or .npz file of plain arrays; save the values with numpy.save or "
            "numpy.savez, as numbers or with the dtype str, and not as Python objects"
        ) from None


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
