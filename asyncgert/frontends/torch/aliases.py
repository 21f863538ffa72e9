"""NumPy arrays over pinned memory.

    pinned.numpy()[0] = 1     # races with an upload of `pinned` that is still pending

torch never hears of such a write. So we keep a copy of the bytes, and look for changes before the memory's
next use and before each synchronise. A write counts as made at that look, which is sound because the host has
waited for nothing in between.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from asyncgert.device import Buffer
from asyncgert.device.lowlevel import Region
from asyncgert.frontends.torch.private import bytes_of, unobserved
from asyncgert.frontends.torch.shadows import Shadow
from asyncgert.ordering.edits import Site


class Alias:
    """A storage's bytes, as they are and as they were last seen."""

    def __init__(self, storage: torch.UntypedStorage | None) -> None:
        self.site: Site = "", 0
        self.arrays = 0  # how many are alive
        with unobserved():
            self.bytes = bytes_of(storage).numpy()  # type: ignore[arg-type]
        self.seen = self.bytes.copy()


class Aliases(dict[Shadow, Alias]):
    def __init__(self) -> None:
        super().__init__()
        # Those that a synchronise has to look at: a copy may be using them, or an array has just died.
        self._watched: dict[Shadow, None] = {}

    def add(self, shadow: Shadow, array: NDArray[Any], site: Site) -> None:
        if shadow not in self:
            self[shadow] = Alias(shadow.storage())
        alias = self[shadow]
        alias.site = site
        alias.arrays += 1
        self._watched[shadow] = None
        weakref.finalize(array, self._died, shadow).atexit = False

    def in_flight(self, shadow: Shadow) -> None:
        if shadow in self:
            self._watched[shadow] = None

    def contain(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` lies in this memory, as the `torch.from_numpy` of an array does."""
        address = tensor.data_ptr()
        return any(0 <= address - alias.bytes.ctypes.data < alias.bytes.size for alias in self.values())

    def writes(self, shadows: Iterable[Shadow | None] | None = None) -> Iterator[tuple[Buffer, Site]]:
        """What has changed since the last look at `shadows`, or at all that are watched."""
        for shadow in list(self._watched if shadows is None else shadows):
            if shadow is None or (alias := self.get(shadow)) is None:
                continue
            changed = alias.bytes != alias.seen
            if changed.any():
                self.accept([shadow])
                # Where `changed` flips: the start and the stop of each changed range, in turn.
                edges = np.flatnonzero(np.diff(changed, prepend=False, append=False)).tolist()
                yield Region(shadow.buffer, list(zip(edges[::2], edges[1::2], strict=True))), alias.site
            if not alias.arrays or all(use.is_settled for use in shadow.device_uses.values()):
                self._watched.pop(shadow, None)
            if not alias.arrays:
                del self[shadow]

    def accept(self, shadows: Iterable[Shadow | None]) -> None:
        """Take their present bytes as seen, since an operator has changed them and was reported itself."""
        for shadow in shadows:
            if shadow is not None and (alias := self.get(shadow)):
                alias.seen[...] = alias.bytes

    def _died(self, shadow: Shadow) -> None:
        if alias := self.get(shadow):
            alias.arrays -= 1
            self._watched[shadow] = None
