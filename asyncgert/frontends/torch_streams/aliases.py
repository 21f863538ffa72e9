"""NumPy arrays over pinned memory. torch never hears of their use, so writes are found by comparing bytes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from asyncgert.device import Buffer
from asyncgert.frontends.torch_streams.storages import Block, Region
from asyncgert.ordering.edits import Site


class Alias:
    """One block that arrays refer to, and its bytes as they were last seen."""

    def __init__(self, block: Block, storage: torch.UntypedStorage, site: Site) -> None:
        self.site = site
        self._block = block
        self._arrays: list[weakref.ref[NDArray[Any]]] = []
        with torch._C._DisableTorchDispatch():
            self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        self._seen = self._bytes.copy()

    def add(self, array: NDArray[Any], site: Site) -> None:
        self.site = site
        self._arrays = [*(earlier for earlier in self._arrays if earlier() is not None), weakref.ref(array)]

    @property
    def is_alive(self) -> bool:
        return any(array() is not None for array in self._arrays)

    def changes(self) -> Iterator[Buffer]:
        """What has been written since the last look, if anything has."""
        changed = self._bytes != self._seen
        if changed.any():
            self._seen[...] = self._bytes
            edges = np.flatnonzero(np.diff(changed, prepend=False, append=False)).tolist()
            yield Region(self._block.buffer, list(zip(edges[::2], edges[1::2], strict=True)))

    def accept_changes(self) -> None:
        self._seen[...] = self._bytes
