"""Built-in kernels. Importing their modules registers them, so that `g.call` finds them by name."""

from asyncgert.kernels import launch, memcheck, memory, operator, shape, sync, tiling, transfer, variable

__all__ = ["launch", "memcheck", "memory", "operator", "shape", "sync", "tiling", "transfer", "variable"]
