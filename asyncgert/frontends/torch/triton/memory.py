"""The loads and stores of one Triton kernel.

The interpreter hands arrays of raw addresses to four functions of a C++ module, and `Memory` takes that
module's place. It notes which storage each address is in, and masks those that are in none, which would
otherwise crash the process.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton._C.libtriton import interpreter as native

from asyncgert.frontends.torch.private import bytes_of, storage_key
from asyncgert.frontends.torch.recording import Recording
from asyncgert.frontends.torch.shadows import Shadow, Space
from asyncgert.frontends.torch.shapes_only import Unknown
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.ranges import merged, merged_runs

Array = NDArray[Any]


class Touched(NamedTuple):
    reads: list[tuple[int, int]]
    writes: list[tuple[int, int]]


class _Area:
    """The whole storage of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        whole = bytes_of(tensor.untyped_storage())
        self.tensor, self.touched = tensor, Touched([], [])
        self.start, self.stop = whole.data_ptr(), whole.data_ptr() + whole.nbytes


class Memory:
    def __init__(
        self, simulation: Simulation, tensors: dict[Shadow, Tensor], capture: Recording | None
    ) -> None:
        self._simulation, self._capture = simulation, capture
        self._areas = {shadow: _Area(tensor) for shadow, tensor in tensors.items()}
        self._strays: set[str] = set()
        self._scratch = np.zeros(1, np.uint64)

    def __getattr__(self, name: str) -> Any:
        return getattr(native, name)

    def load(self, addresses: Array, mask: Array, other: Array, dtype: np.dtype[Any]) -> Any:
        return native.load(addresses, self._admit(addresses, mask, dtype.itemsize, False), other, dtype)

    def store(self, addresses: Array, values: Array, mask: Array) -> Any:
        return native.store(addresses, values, self._admit(addresses, mask, values.itemsize, True))

    def atomic_rmw(self, kind: Any, addresses: Array, values: Array, mask: Array, order: Any) -> Any:
        mask = self._admit(addresses, mask, values.itemsize, True, is_atomic=True)
        return native.atomic_rmw(kind, addresses, values, mask, order)

    def atomic_cas(self, addresses: Array, expected: Array, values: Array, order: Any) -> Any:
        mask = self._admit(addresses, np.True_, values.itemsize, True, is_atomic=True)  # it takes no mask
        addresses = np.where(mask, addresses, np.uint64(self._scratch.ctypes.data))
        return native.atomic_cas(addresses, expected, values, order)

    def finish(self, name: str) -> dict[Shadow, Touched]:
        """What it has touched. Also lists what could not be followed."""
        for kind in sorted(self._strays):
            self._simulation.skip(f"a {kind} of the Triton kernel {name!r} outside its tensors, left out")
        areas = self._areas.values()
        if (shapes_only := self._simulation.shapes_only) is not None:
            read = [area.tensor for area in areas if area.touched.reads]
            shapes_only.steers(name, read)  # any value may decide what a kernel touches
            is_unknown = any(map(shapes_only.state, read))
            for tensor in (area.tensor for area in areas if area.touched.writes):
                if shapes_only.takes_no_values(tensor):
                    shapes_only.mark(tensor, Unknown.BLANK)
                elif is_unknown:
                    shapes_only.mark(tensor, Unknown.MADE_UP)
        return {shadow: Touched(*map(merged, area.touched)) for shadow, area in self._areas.items()}

    def _candidates(self, addresses: Array) -> Iterator[tuple[Shadow, _Area]]:
        """The arguments, then what a table of pointers can lead to: tensors whose address was asked for."""
        yield from list(self._areas.items())
        shadows = self._simulation.shadows
        for start, storage in list(shadows.by_address.items()):
            shadow = shadows.live.get(storage_key(storage))
            if shadow is None or shadow.space is Space.HOST or shadow in self._areas:
                continue
            if ((addresses >= start) & (addresses < start + shadow.nbytes)).any():
                self._simulation.await_values(shadow)
                self._areas[shadow] = _Area(bytes_of(storage))
                yield shadow, self._areas[shadow]

    def _admit(self, addresses: Array, mask: Any, size: int, writes: bool, is_atomic: bool = False) -> Array:
        """Note an access of `size` bytes at each address, and return the mask of those that may be made."""
        left = np.broadcast_to(mask, addresses.shape).astype(bool)
        admitted = np.zeros(addresses.shape, bool)
        if not left.any():
            return admitted
        for shadow, area in self._candidates(addresses):
            inside = left & (addresses >= area.start) & (addresses <= area.stop - size)
            if not inside.any():
                continue
            if writes and self._capture is not None:
                self._capture.keep([shadow])
            ranges = merged_runs(addresses[inside].astype(np.int64) - area.start, size)
            if writes:
                area.touched.writes.extend(ranges)
            if is_atomic or not writes:
                area.touched.reads.extend(ranges)
            if not self._is_blank(area.tensor, writes):
                admitted |= inside
            left &= ~inside
            if not left.any():
                return admitted
        if self._capture is None:  # whose indices may not be filled in yet
            self._strays.add("store" if writes else "load")
        return admitted

    def _is_blank(self, tensor: Tensor, writes: bool) -> bool:
        if (shapes_only := self._simulation.shapes_only) is None:
            return False
        return shapes_only.takes_no_values(tensor) if writes else shapes_only.state(tensor) is Unknown.BLANK
