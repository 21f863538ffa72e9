"""Operators with ONNX's meanings: NumPy bodies where it matters, and onnx's reference for the rest."""

# Importing these modules registers their bodies.
from asyncgert.ops import (  # noqa: F401
    containers,
    elementwise,
    layout,
    legacy,
    linear,
    normalization,
    recurrent,
    reductions,
    resize,
    spatial,
)
from asyncgert.ops.registry import bind, is_random, is_supported, operator
from asyncgert.ops.spec import Body, OpSpec

__all__ = ["Body", "OpSpec", "bind", "is_random", "is_supported", "operator"]
