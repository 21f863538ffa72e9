"""The entry point for ONNX files. onnx is an extra, so it is imported on first use."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from asyncgert.errors import ModelError
from asyncgert.extras import require_extra
from asyncgert.files import GiB, SizeLimit
from asyncgert.graph.compute import ComputeGraph
from asyncgert.lowering import check_operators
from asyncgert.source import Location, users_line

if TYPE_CHECKING:
    from onnx import ModelProto

_LFS_POINTER = b"version https://git-lfs"
_FILE = SizeLimit("an ONNX file", 2 * GiB, ModelError, "Save it with its weights as external data.")


def load_onnx(source: str | os.PathLike[str] | ModelProto) -> ComputeGraph:
    """Read a model, with its external data, and inline its local functions. A ModelProto is left unchanged.

    Raises:
        ModelError: The model is unreadable, malformed or too large, or has operators that no backend can run.
    """
    return read_model(source, users_line())


def read_model(source: str | os.PathLike[str] | ModelProto, location: Location) -> ComputeGraph:
    """`load_onnx`, with the place that errors about the model's nodes are to cite."""
    require_extra("onnx", "Reading an ONNX model")
    from onnx import ModelProto

    from asyncgert.frontends.onnx.graph import import_model
    from asyncgert.frontends.onnx.limits import WEIGHTS

    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ModelError("The ModelProto has no graph.")
        proto, path = source, None
    elif isinstance(source, str | os.PathLike):
        proto, path = _read(Path(source)), Path(source)
    else:
        raise ModelError(
            f"Expected a path or an onnx.ModelProto, not {type(source).__name__}. "
            "onnx.load and onnx.load_from_string make one from an open file and from bytes."
        )
    with WEIGHTS.reporting_memory(path or "The model"):
        model = import_model(proto, path, location)
    check_operators(model, "onnxruntime")  # which runs the most; `lower` checks again for its own backend
    return model


def _read(path: Path) -> ModelProto:
    try:
        with _FILE.open(path) as file:
            return _parse(path, file.read())
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}.") from error


def _parse(path: Path, content: bytes) -> ModelProto:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from onnx import ModelProto

    if content.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`.")
    try:
        proto: ModelProto = ModelProto.FromString(content)
    except DecodeError as error:
        if "alloc" in str(error).lower():  # protobuf has one class for every failure
            raise MemoryError from error
        if "depth" in str(error).lower():
            raise ModelError(
                f"{path} nests its subgraphs too deeply for protobuf. Flatten the model."
            ) from error
        raise ModelError(
            f"{path} is corrupt, truncated or not an ONNX model in binary form. Download or export it again, "
            "unpack it if it is an archive, or convert a text form with onnx.load and onnx.save."
        ) from error
    # A file cut off between two fields still parses.
    if not proto.HasField("graph") or not proto.opset_import:
        state = "truncated or not an ONNX model" if content else "empty"
        raise ModelError(f"{path} is {state}. Download or export it again.")
    return proto
