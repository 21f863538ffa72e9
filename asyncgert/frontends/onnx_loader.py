"""The entry point for ONNX files. onnx is an extra, so it is imported on first use."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from asyncgert.errors import ModelError
from asyncgert.extras import require_extra
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.draft import caller
from asyncgert.lowering import check_operators

if TYPE_CHECKING:
    from onnx import ModelProto

_LFS_POINTER = b"version https://git-lfs"
_PROTOBUF_LIMIT = 2**31


def load_onnx(source: str | os.PathLike[str] | ModelProto) -> ComputeGraph:
    """Read a model, with its external data, and inline its local functions. A ModelProto is left unchanged.

    Raises:
        ModelError: The model is unreadable, malformed or too large, or has operators that cannot run.
    """
    require_extra("onnx", "Reading an ONNX model")
    from onnx import ModelProto

    from asyncgert.frontends.onnx_graph import import_model

    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ModelError("The ModelProto has no graph.")
        model = import_model(source, None, caller(1))
    elif isinstance(source, str | os.PathLike):
        model = import_model(_read(Path(source)), Path(source), caller(1))
    else:
        raise ModelError(
            f"Expected a path or an onnx.ModelProto, not {type(source).__name__}. "
            "onnx.load and onnx.load_from_string make one from an open file and from bytes."
        )
    check_operators(model)
    return model


def _read(path: Path) -> ModelProto:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from onnx import ModelProto

    try:
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            raise ModelError(
                f"{path} is over ONNX's limit of 2 GiB. Save it with its weights as external data."
            )
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}.") from error
    if content.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`.")
    try:
        proto: ModelProto = ModelProto.FromString(content)
    except DecodeError as error:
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
