"""Built-in kernels, which `g.call` finds by name."""

from asyncgert.kernels import launch, memory, sync, variable

__all__ = ["launch", "memory", "sync", "variable"]
