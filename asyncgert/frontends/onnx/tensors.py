"""ONNX's tensors and types as NumPy's and ours."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from asyncgert.errors import ModelError
from asyncgert.frontends.onnx.external import is_external, read_external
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
        if is_external(proto):
            data = read_external(proto, model_path)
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
        if indices.dtype.kind not in "iu":
            raise ValueError(f"its indices are {indices.dtype}, not integers")
        if values.shape != indices.shape[:1] or (indices < 0).any():  # NumPy would broadcast, or wrap around
            raise ValueError("it needs one index, 0 or more, for each value")
        dense = np.zeros(tuple(proto.dims), values.dtype)
        places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), proto.dims)
        dense.reshape(-1)[places] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(
            f"The sparse tensor {proto.values.name!r} is corrupt ({error}). Download or export it again."
        ) from error
    return dense
