"""Built-in kernels, which `g.call` finds by name."""

from asyncgert.kernels import launch, memory, operator, shape, sync, tiling, transfer, variable

__all__ = ["launch", "memory", "operator", "shape", "sync", "tiling", "transfer", "variable"]
