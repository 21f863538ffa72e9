"""The mark of a kernel that may be hoisted."""

from typing import Any

from asyncgert.graph.kernel import Kernel


class PureKernel(Kernel[..., Any]):
    """Its result depends on its arguments alone, so if those are constant it may run once, at load."""
