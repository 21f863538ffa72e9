"""The cache behind InferShape and Tiling, and its keys."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")

_MOST_VALUE_BYTES = 8192
_MASK_BITS = 64


class TilingCache(Generic[T]):
    """Least recently used out first, `evict` at a time. A key of None is never stored."""

    def __init__(self, capacity: int = 120, evict: int = 8) -> None:
        self._capacity, self._evict = capacity, evict
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._newest: tuple[Hashable, T | None] = None, None

    def get(self, key: Hashable) -> T | None:
        newest, entry = self._newest
        # Comparing is far cheaper than hashing, and shapes repeat. To NumPy, None equals the dtype float64.
        if key is not None and key == newest:
            return entry
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
            self._newest = key, entry
        return entry

    def add(self, key: Hashable, entry: T) -> None:
        if key is not None and key not in self._entries:
            self._entries[key] = entry
            self._newest = key, entry
        if len(self._entries) > self._capacity:
            for _ in range(min(self._evict, len(self._entries) - 1)):
                self._entries.popitem(last=False)

    def __len__(self) -> int:
        return len(self._entries)


def data_dependency(inputs: int, value_inputs: Iterable[int]) -> int | None:
    """A bit for each input whose value matters. None, for "cache nothing", if GE's 64 bits are too few."""
    mask = sum(1 << index for index in set(value_inputs) if index < inputs)
    return None if mask and inputs >= _MASK_BITS else mask


def cache_key(inputs: Sequence[Any], dependency: int | None) -> Hashable:
    """Each input's shape and dtype, and the bytes of those whose values matter.

    None, which is never cached, if such a value is large or is not on the host.
    """
    if dependency is None:
        return None
    key: list[Hashable] = [None if x is None else (x.shape, x.dtype) for x in inputs]
    if dependency:
        for index, x in enumerate(inputs):
            if dependency >> index & 1 and x is not None:
                if not isinstance(x, np.ndarray) or x.nbytes > _MOST_VALUE_BYTES:
                    return None
                key.append(x.tobytes())
    return tuple(key)
