"""The optional dependencies, which are imported on first use."""

import importlib

from asyncgert.errors import MissingExtraError

_MODULES = {"dask": "distributed", "onnx": "onnx", "otel": "opentelemetry.trace", "torch": "torch"}


def require_extra(extra: str, purpose: str) -> None:
    try:
        importlib.import_module(_MODULES[extra])
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {extra} extra ({error}). Run `pip install 'asyncgert[{extra}]'`."
        ) from error
