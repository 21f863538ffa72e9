"""Buffers: the host's names for device memory and pinned host memory."""

from __future__ import annotations

import math
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asyncgert.device.callback import running_callback
from asyncgert.device.layout import Layout
from asyncgert.device.spoilage import Spoilage
from asyncgert.errors import DeviceArgumentError
from asyncgert.ranges import Ranges

if TYPE_CHECKING:
    from asyncgert.device.faults import Fault
    from asyncgert.device.memory import Allocation
    from asyncgert.device.stream import Stream

Array: TypeAlias = NDArray[Any]


class Buffer:
    """Device memory, or a part of it. Only launches and copies can reach its bytes.

    Indexing follows NumPy, except that the result always names the same memory, also for index arrays.
    """

    __slots__ = ("__weakref__", "_base", "_layout", "_ranges", "allocation")

    def __init__(self, allocation: Allocation, layout: Layout, base: Buffer | None = None) -> None:
        self.allocation = allocation
        self._layout = layout
        self._ranges: Ranges | None = None
        self._base = base  # a view keeps the whole buffer from counting as abandoned

    @property
    def name(self) -> str:
        return self.allocation.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.allocation.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self._layout.shape) * self.allocation.dtype.itemsize

    def __getitem__(self, key: Any) -> Self:
        return type(self)(self.allocation, self._layout.index(key), self._base or self)

    def reshape(self, shape: int | tuple[int, ...]) -> Self:
        """The same elements, in C order, in another shape."""
        try:
            layout = self._layout.reshape(tuple(np.atleast_1d(shape).tolist()))
        except (TypeError, ValueError) as error:
            raise DeviceArgumentError(f"{self!r} cannot take the shape {shape!r}: {error}") from None
        return type(self)(self.allocation, layout, self._base or self)

    def byte_ranges(self) -> Ranges:
        """Exactly the bytes of its allocation that it names, as sorted, separate `(start, stop)` pairs."""
        if self._ranges is None:
            self._ranges = self._layout.ranges(self.allocation.dtype.itemsize)
        return self._ranges

    def record_stream(self, stream: Stream) -> None:
        """Once this is freed, keep its block out of use until `stream` has ended what is queued by then."""
        self.allocation.memory.record_stream(self, stream)

    def _load(self) -> Array:
        return self._layout.load(self.allocation.elements())

    def _store(self, array: Array) -> None:
        self._layout.store(self.allocation.elements(), array)

    def _spoiled_by(self) -> Fault | None:
        spoilage = self.allocation.spoilage
        return None if spoilage is None else spoilage.fault_in(self.byte_ranges())

    def _spoil(self, fault: Fault | None) -> None:
        """Mark these bytes as left wrong by `fault`, or as good again."""
        allocation = self.allocation
        if allocation.spoilage is None and fault is not None:
            allocation.spoilage = Spoilage(fault)
        if allocation.spoilage is not None:
            allocation.spoilage.mark(self.byte_ranges(), fault)

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise DeviceArgumentError(
            f"{self!r} is not an array; copy it to pinned memory, synchronise, and call `.read()` on that"
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.dtype}{list(self.shape)}>"


class HostBuffer(Buffer):
    """Pinned host memory. `read` and `write` act now, whatever work is queued on it."""

    __slots__ = ()

    def read(self) -> Array:
        """A copy of the present contents."""
        self._access("read")
        self.allocation.engine.faults.refuse_spoiled(self)
        return self._load().copy()

    def write(self, value: ArrayLike) -> None:
        """Assign `value`, which broadcasts as in NumPy."""
        self._access("write")
        array = self._load()
        try:
            array[...] = value
        except (TypeError, ValueError) as error:
            raise DeviceArgumentError(f"{self!r} cannot hold that value: {error}") from None
        self._store(array)
        self._spoil(None)

    def _access(self, kind: str) -> None:
        engine = self.allocation.engine
        callback = running_callback(engine)
        on_loop = engine.thread == get_ident()
        if on_loop and callback is None and not engine.closed:
            engine.admit()
            engine.run_ahead()
        if not engine.observers:
            return
        op = engine.host_call(kind, self.allocation, depth=3)
        op.reads, op.writes = ((self,), ()) if kind == "read" else ((), (self,))
        if callback is not None:
            op.stream = callback.lane
        if on_loop:
            engine.tell("submitted", op)
        elif engine.driver.loop is not None:
            engine.from_threads.append(op)
            engine.driver.loop.call_soon_threadsafe(engine.tell_from_threads)


Operand: TypeAlias = Buffer | Array


def is_on_device(operand: Operand) -> bool:
    return isinstance(operand, Buffer) and not operand.allocation.pinned
