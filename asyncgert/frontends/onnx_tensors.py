"""ONNX's tensors and types as NumPy's and ours."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from asyncgert.errors import ModelError
from asyncgert.graph.compute_types import Dim, OptionalType, SequenceType, TensorType, ValueType
from asyncgert.ops.spec import Array


def read_type(proto: onnx.TypeProto) -> ValueType:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return SequenceType(read_type(proto.sequence_type.elem_type))
        case "optional_type":
            return OptionalType(read_type(proto.optional_type.elem_type))
        case "tensor_type" if (tensor := proto.tensor_type).elem_type:
            if tensor.elem_type not in helper.get_all_tensor_dtypes():
                raise ModelError(f"The element type {tensor.elem_type} is unknown. A newer onnx may know it.")
            shape = tuple(map(_read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
            return TensorType(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)
    return None


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    # Some exporters write -1 for any size.
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


def read_tensor(proto: onnx.TensorProto, model_path: Path | None) -> Array:
    try:
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            data = _read_external(proto, model_path)
            proto = onnx.TensorProto(
                name=proto.name, data_type=proto.data_type, dims=proto.dims, raw_data=data
            )
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(
            f"The tensor {proto.name!r} is corrupt ({error}). Download or export it again."
        ) from error


def read_sparse_tensor(proto: onnx.SparseTensorProto, model_path: Path | None) -> Array:
    values, indices = read_tensor(proto.values, model_path), read_tensor(proto.indices, model_path)
    try:
        dense = np.zeros(math.prod(proto.dims), values.dtype)
        dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), proto.dims)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise ModelError(f"The sparse tensor {proto.values.name!r} is corrupt ({error}).") from error
    return dense.reshape(proto.dims)


def _read_external(proto: onnx.TensorProto, model_path: Path | None) -> bytes:
    """Read a tensor's bytes. onnx's own reader refuses every symbolic link, and so Hugging Face's cache."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    location: str = entries.get("location", "")
    what = f"The tensor {proto.name!r} keeps its data in {location!r}"
    if model_path is None:
        raise ModelError(f"{what}, and a ModelProto has no folder to look in. Pass the model's path instead.")
    path = model_path.parent / location
    if Path(location).anchor or not _belongs_to(path, model_path):
        raise ModelError(f"{what}, which is outside the model's folder. Put it beside the model.")
    if not path.is_file():
        raise ModelError(f"{what}, but {path} is missing. External data must be copied with the model.")
    try:
        size = path.stat().st_size
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", max(size - offset, 0)))
        if not 0 <= offset <= offset + length <= size:
            raise ModelError(
                f"{what} at bytes {offset} to {offset + length}, but that file has {size}: "
                "it is truncated, or a Git LFS pointer. Download it again."
            )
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
