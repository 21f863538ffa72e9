"""The optional dependencies, which are imported on first use."""

import importlib.util
import os
import sys

from asyncgert.errors import MissingExtraError

# Each extra's module, and its requirement as in pyproject.toml.
_EXTRAS = {
    "dask": ("distributed", "dask[distributed]>=2024.12"),
    "onnx": ("onnx", "onnx>=1.24"),
    "onnxruntime": ("onnxruntime", "onnxruntime>=1.32"),
    "otel": ("opentelemetry.trace", "opentelemetry-api>=1.27"),
    "torch": ("torch", "torch>=2.13"),
}


def require_extra(extra: str, purpose: str) -> None:
    module, requirement = _EXTRAS[extra]
    if module == "onnxruntime" and module not in sys.modules:
        # Its official builds report their use to Microsoft, unless this is set when they are imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {extra} extra ({error}). Run `{_install_command(requirement)}`."
        ) from error


def _install_command(requirement: str) -> str:
    """It names the dependency, as asyncgert is on no index, and this Python, as `pip` may be another's."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if importlib.util.find_spec("pip"):
        return f'{python} -m pip install "{requirement}"'
    return f'uv pip install --python {python} "{requirement}"'  # uv's environments have no pip
