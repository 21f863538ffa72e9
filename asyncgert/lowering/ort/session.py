"""Making one of onnxruntime's sessions, and the types of what goes in and out of it."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from asyncgert.graph.compute_types import OptionalType, SequenceType, TensorType, ValueType
from asyncgert.lowering.ort import catalog
from asyncgert.lowering.ort.export import Step, declare
from asyncgert.ops.dtypes import BY_CODE
from asyncgert.ops.spec import Array

_IR_VERSION = 10  # any from 4 would do: before that, a weight had to be an input too
_FATAL = 4  # a level of logging. Whatever goes wrong is raised, so it need not be printed as well
_LARGEST_INLINE = 4096  # bytes. Shape inference reads only the weights that are in the model itself

# The element types that onnxruntime can exchange with NumPy. It has others, such as bfloat16, only inside.
_NUMBERS = frozenset(BY_CODE.values())
_NAMES = {onnx.TensorProto.DataType.Name(code).lower() for code in (*BY_CODE, onnx.TensorProto.STRING)}


class MapType(NamedTuple):
    """A dict. A ComputeGraph leaves these undeclared."""

    key: int  # ONNX's codes
    value: int


InputType = ValueType | MapType


class Unexchangeable(Exception):
    """A value cannot pass between NumPy and onnxruntime."""


def is_exchangeable(dtype: np.dtype[Any]) -> bool:
    return dtype in _NUMBERS or dtype.kind in "OU"


def type_of(value: Any, sized: bool = False) -> InputType:
    """What to declare for a value. By default sizes are left open, so that one session serves them all."""
    if isinstance(value, np.ndarray):
        dtype = np.dtype(object) if value.dtype.kind == "U" else value.dtype
        return TensorType(dtype, value.shape if sized else (None,) * value.ndim)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return SequenceType(TensorType(value[0].dtype))
    if isinstance(value, dict):
        # An empty dict does not show its types, so it is taken for the commonest kind.
        key, item = next(iter(value.items()), ("", 0.0))
        are_integers = bool(value) and all(isinstance(x, int | np.integer) for x in value.values())
        codes = onnx.TensorProto
        items = codes.STRING if isinstance(item, str) else codes.INT64 if are_integers else codes.FLOAT
        return MapType(codes.STRING if isinstance(key, str) else codes.INT64, items)
    return None  # an empty list or an absent optional does not show what it would hold


def type_key(value: Any) -> Hashable:
    """Equal for values of one `type_of`, and quicker to make."""
    return (value.dtype, value.ndim) if type(value) is np.ndarray else type_of(value)


def can_take(declared: InputType) -> bool:
    match declared:
        case TensorType(dtype):
            return is_exchangeable(dtype)
        case SequenceType(element) | OptionalType(element):
            return can_take(element)
    return declared is not None


def new_run_options() -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.log_severity_level = _FATAL
    return options


def open_session(
    steps: Sequence[Step],
    inputs: Mapping[str, InputType],
    outputs: Sequence[str],
    weights: Mapping[str, Array],
    opsets: catalog.Opsets,
    threads: int,
) -> onnxruntime.InferenceSession:
    """The session may read `weights` in place, so they must be contiguous, and outlive it.

    Raises `Unexchangeable`, or whatever onnxruntime does: its errors have no common class.
    """
    for name, declared in inputs.items():
        if not can_take(declared):
            raise Unexchangeable(f"its input {name!r} is {declared or 'no array, sequence of arrays or map'}")
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.extend(helper.make_opsetid(*each) for each in opsets.items())
    model.graph.name = "stretch"
    model.graph.node.extend(step.proto for step in steps)
    model.graph.input.extend(map(_declare_input, inputs, inputs.values()))
    model.graph.output.extend(declare(name, None) for name in outputs)
    # Large weights go beside the model, which saves two copies and avoids protobuf's limit of 2 GiB.
    beside = {}
    for name, array in weights.items():
        if array.nbytes > _LARGEST_INLINE and array.dtype in _NUMBERS:
            beside[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
            model.graph.initializer.append(_placeholder(name, array))
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, name))

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = threads
    # Idle threads would spin, and take cores from the event loop and from the next kernel.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = len(steps) > 1  # an arena keeps its memory, and a model may have many
    if beside:
        options.add_external_initializers(list(beside), list(beside.values()))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, [catalog.PROVIDER], enable_fallback=False
    )
    for output in session.get_outputs():
        if not _NAMES.issuperset(re.findall(r"tensor\((\w+)\)", output.type)):
            raise Unexchangeable(f"its output {output.name!r} is {output.type}")
    return session


def _declare_input(name: str, declared: InputType) -> onnx.ValueInfoProto:
    if isinstance(declared, MapType):
        values = helper.make_tensor_type_proto(declared.value, None)
        return declare(name, helper.make_map_type_proto(declared.key, values))
    return declare(name, declared)


def _placeholder(name: str, array: Array) -> onnx.TensorProto:
    tensor = onnx.TensorProto(
        name=name,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        dims=array.shape,
        data_location=onnx.TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value="in memory")
    return tensor
