"""Tensors whose bytes are in a file beside the model.

onnx's own reader refuses every symbolic link, and so Hugging Face's cache.
"""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from asyncgert.errors import ModelError

# Types of under 8 bits, which share bytes in a file. onnx ignores what follows them when it unpacks.
_PACKED = {code for name, code in onnx.TensorProto.DataType.items() if re.match(r"[A-Z]+[246](?!\d)", name)}


def is_external(proto: onnx.TensorProto) -> bool:
    return proto.data_location == onnx.TensorProto.EXTERNAL


def array_size(data_type: int, dims: Sequence[int]) -> int:
    """The bytes of such an array in memory. It is 0 for a damaged type or shape, which reading refuses."""
    is_sound = data_type in helper.get_all_tensor_dtypes() and all(size >= 0 for size in dims)
    return math.prod(dims) * helper.tensor_dtype_to_np_dtype(data_type).itemsize if is_sound else 0


def read_external(proto: onnx.TensorProto, model_path: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location: str = entries.get("location", "")
    what = f"The tensor {proto.name!r} keeps its data in {location!r}"
    if model_path is None:
        raise ModelError(f"{what}, and a ModelProto has no folder to look in. Pass the model's path instead.")
    path = model_path.parent / os.fsdecode(str.encode(location))  # the name is UTF-8, whatever the locale
    if Path(location).anchor or not _belongs_to(path, model_path):
        raise ModelError(f"{what}, which is outside the model's folder. Put it beside the model.")
    try:
        if not path.is_file():
            raise ModelError(f"{what}, but {path} is missing. External data must be copied with the model.")
        size, needed = path.stat().st_size, array_size(proto.data_type, proto.dims)
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
        if not length:  # it is optional, and other tensors may follow in the file
            length = min(needed, max(size - offset, 0)) if proto.data_type in _PACKED else needed
        if not 0 <= offset <= offset + length <= size:
            raise ModelError(
                f"{what} at bytes {offset} to {offset + length}, but that file has {size}: "
                "it is truncated, or a Git LFS pointer. Download it again."
            )
        if length > needed:
            raise ValueError(f"its length is {length} bytes, and its shape and type take {needed}")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise ModelError(f"{what}, which cannot be read: {error.strerror}.") from error


def _belongs_to(path: Path, model_path: Path) -> bool:
    """Whether `path` is in the model's folder. A link may lead there, or beside the model's real file."""
    if not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(model_path.parent)):
        return False
    target = Path(os.path.realpath(path))
    return target.is_relative_to(model_path.parent.resolve()) or target.parent == model_path.resolve().parent
