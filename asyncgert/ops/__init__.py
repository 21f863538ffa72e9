"""Operators with ONNX's meanings: NumPy bodies where it matters, and onnx's reference for the rest."""

# Importing these modules registers their bodies.
from asyncgert.ops import (  # noqa: F401
    containers,
    elementwise,
    layout,
    linear,
    normalization,
    old_versions,
    recurrent,
    reductions,
    registry,
    resize,
    spatial,
    spectral,
)
from asyncgert.ops.legacy_tiling import LegacyTiling, OpRunInfo
from asyncgert.ops.registry import bind, is_random, is_supported, on_device, operator
from asyncgert.ops.rule import LaunchContext, TensorSpec, Tiling, TilingContext, Work
from asyncgert.ops.spec import Body, OpSpec

# isort: split
from asyncgert.ops import builtin_rules  # noqa: F401 (rules come after the bodies that they describe)

registry.end_built_ins()

__all__ = [
    "Body",
    "LaunchContext",
    "LegacyTiling",
    "OpRunInfo",
    "OpSpec",
    "TensorSpec",
    "Tiling",
    "TilingContext",
    "Work",
    "bind",
    "is_random",
    "is_supported",
    "on_device",
    "operator",
]
