"""NumPy arrays over pinned memory. torch never hears of their use, so writes are found by comparing bytes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from asyncgert.device import Buffer
from asyncgert.device.lowlevel import Region
from asyncgert.frontends.torch.storages import Block
from asyncgert.ordering.edits import Site


class Alias:
    """A block's bytes, as they are and as they were last seen."""

    def __init__(self, storage: torch.UntypedStorage | None) -> None:
        self.site: Site = "", 0
        self.arrays = 0  # how many are alive
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            self.bytes = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()  # type: ignore[arg-type]
        self.seen = self.bytes.copy()


class Aliases(dict[Block, Alias]):
    """A write counts from the next look, so one must come before the block's next use or a synchronise."""

    def __init__(self) -> None:
        super().__init__()
        # Those that a synchronise has to look at: a copy may be using them, or an array has just died.
        self._watched: dict[Block, None] = {}

    def add(self, block: Block, array: NDArray[Any], site: Site) -> None:
        if block not in self:
            self[block] = Alias(block.storage())
        alias = self[block]
        alias.site = site
        alias.arrays += 1
        self._watched[block] = None
        weakref.finalize(array, self._died, block).atexit = False

    def in_flight(self, block: Block) -> None:
        if block in self:
            self._watched[block] = None

    def hold(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` lies in one of these blocks, as the `torch.from_numpy` of an array does."""
        address = tensor.data_ptr()
        return any(0 <= address - alias.bytes.ctypes.data < alias.bytes.size for alias in self.values())

    def writes(self, blocks: Iterable[Block | None] | None = None) -> Iterator[tuple[Buffer, Site]]:
        """What has changed since the last look at `blocks`, or at all that are watched."""
        for block in list(self._watched if blocks is None else blocks):
            if block is None or (alias := self.get(block)) is None:
                continue
            changed = alias.bytes != alias.seen
            if changed.any():
                self.accept([block])
                edges = np.flatnonzero(np.diff(changed, prepend=False, append=False)).tolist()
                yield Region(block.buffer, list(zip(edges[::2], edges[1::2], strict=True))), alias.site
            if not alias.arrays or all(step.is_settled for step in block.device_uses.values()):
                self._watched.pop(block, None)
            if not alias.arrays:
                del self[block]

    def accept(self, blocks: Iterable[Block | None]) -> None:
        """The changes to these are torch's own."""
        for block in blocks:
            if block is not None and (alias := self.get(block)):
                alias.seen[...] = alias.bytes

    def _died(self, block: Block) -> None:
        if alias := self.get(block):
            alias.arrays -= 1
            self._watched[block] = None
