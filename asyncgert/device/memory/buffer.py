"""Buffers: the host's names for device memory and pinned host memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from threading import get_ident
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from asyncgert.device.callback import running_callback
from asyncgert.device.capture import Capture
from asyncgert.device.core.engine import StreamMap
from asyncgert.device.core.operation import Operation, StreamHandle, StreamState
from asyncgert.device.faults import refuse_tainted
from asyncgert.device.memory.allocator import Block, Segment
from asyncgert.device.memory.layout import Layout
from asyncgert.device.owners.owner import Fault
from asyncgert.device.state import DeviceState
from asyncgert.errors import DeviceArgumentError
from asyncgert.ranges import RangeMap, Ranges
from asyncgert.source import Location, users_line

Array: TypeAlias = NDArray[Any]
Shape = int | Sequence[int]


class Allocation:
    """One `alloc` or `alloc_host`, which all of its views share. Observers see a `hooks.DeviceAllocation`."""

    def __init__(
        self, shape: Shape, dtype: DTypeLike, name: str | None, pool: StreamState, site: Location
    ) -> None:
        self.shape, self.dtype = _parse(shape, dtype)
        self.device: DeviceState = pool.device
        self.pool = pool
        self.pinned = pool is self.device.host_stream
        self.capture: Capture | None = pool.branch and pool.branch.capture  # whose graph's pool it is from
        self.made = self.device.host_call("alloc", self, site)
        self.id = next(self.device.engine.allocation_ids)
        self.name = f"{'pinned' if self.pinned else 'buffer'}{self.id}" if name is None else name
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize
        self.address = 0
        self.freed_at: tuple[str, int] | None = None
        self.reclaimed: str | None = None  # why it was freed for its owner, which its user may not know
        self.used_on: StreamMap[None] = StreamMap()  # the streams that `record_stream` has named
        self.taint: RangeMap[Fault] | None = None  # the bytes that failed work was to write
        self.block: Block | None = None
        self.segment: Segment | None = None
        self.checked: Any = None  # the checker's counterpart of it
        self._elements: Array | None = None

    @property
    def why_gone(self) -> str:
        assert self.freed_at is not None
        return self.reclaimed or f"it was freed at {Location(*self.freed_at)}"

    def elements(self) -> Array:
        """Its memory. After a free this is still the same bytes, which the next allocation may share."""
        if self._elements is None:
            segment = self.segment or Segment(0, self.nbytes)
            start = self.address - segment.address
            self._elements = segment.bytes(start, start + self.nbytes).view(self.dtype)
        return self._elements

    def forget_elements(self) -> None:
        self._elements = None

    def mark_used_on(self, stream: StreamState, site: tuple[str, int]) -> None:
        if stream is not self.pool:
            self.used_on.put(stream, None, self.device.engine)
        call = self.device.host_call("record_stream", self, site)
        call.stream = stream
        self.tell(call)

    def tell(self, call: Operation) -> None:
        """Tell observers of a call about this allocation, which the call must not keep alive afterwards."""
        self.device.tell_host_call(call)
        call.subject = None


class Buffer:
    """Device memory, or a part of it. Only launches and copies can reach its bytes.

    Indexing follows NumPy, except that the result always names the same memory, also for index arrays.
    """

    __slots__ = ("__weakref__", "_base", "allocation", "known_ranges", "layout")

    def __init__(self, allocation: Allocation, layout: Layout, base: Buffer | None = None) -> None:
        self.allocation = allocation
        self.layout = layout
        self.known_ranges: Ranges | None = None  # `byte_ranges()`, once that has been asked
        self._base = base  # a view keeps the whole buffer from counting as abandoned

    @property
    def name(self) -> str:
        """That of its allocation, which errors, findings and traces use."""
        return self.allocation.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis of this view."""
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its elements."""
        return self.allocation.dtype

    @property
    def nbytes(self) -> int:
        """The size of this view's elements together."""
        return math.prod(self.layout.shape) * self.allocation.dtype.itemsize

    def __getitem__(self, key: Any) -> Self:
        return type(self)(self.allocation, self.layout.index(key), self._base or self)

    def reshape(self, shape: int | tuple[int, ...]) -> Self:
        """The same elements, in C order, in another shape."""
        try:
            layout = self.layout.reshape(tuple(np.atleast_1d(shape).tolist()))
        except (TypeError, ValueError) as error:
            raise DeviceArgumentError(f"{self!r} cannot take the shape {shape!r}: {error}") from None
        return type(self)(self.allocation, layout, self._base or self)

    def byte_ranges(self) -> Ranges:
        """Exactly the bytes of its allocation that it names, as sorted, separate `(start, stop)` pairs."""
        if self.known_ranges is None:
            self.known_ranges = self.layout.ranges(self.allocation.dtype.itemsize)
        return self.known_ranges

    def record_stream(self, stream: StreamHandle) -> None:
        """Once this is freed, keep its block out of use until `stream` has ended what is queued by then."""
        allocation = self.allocation
        allocation.device.admit()
        state = allocation.device.checked_stream(stream, or_peers=True)
        if allocation.freed_at is not None:
            raise DeviceArgumentError(
                f"{self!r} is gone: {allocation.why_gone}; call `record_stream` before that"
            )
        allocation.mark_used_on(state, users_line())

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
        host_access(self, "read")
        refuse_tainted(self, self.allocation.device.host)
        return load(self).copy()

    def write(self, value: ArrayLike) -> None:
        """Assign `value`, which broadcasts as in NumPy."""
        host_access(self, "write")
        array = load(self)
        try:
            array[...] = value
        except (TypeError, ValueError) as error:
            raise DeviceArgumentError(f"{self!r} cannot hold that value: {error}") from None
        store(self, array)
        self.allocation.device.faults.taint([self], None)


Operand: TypeAlias = Buffer | Array


def device_with(operand: Operand) -> DeviceState | None:
    """The device whose memory it is, or None for the host's."""
    return (
        operand.allocation.device if isinstance(operand, Buffer) and not operand.allocation.pinned else None
    )


def load(buffer: Buffer) -> Array:
    """Its elements: a view of them if NumPy can make one, and otherwise a copy for `store` to put back."""
    return buffer.layout.load(buffer.allocation.elements())


def store(buffer: Buffer, array: Array) -> None:
    buffer.layout.store(buffer.allocation.elements(), array)


def host_access(buffer: Buffer, kind: str) -> None:
    """Tell observers of a "read" or "write" by the host, which may be in a callback or on another thread."""
    device = buffer.allocation.device
    engine = device.engine
    callback = running_callback(engine)
    on_loop = engine.thread == get_ident()
    if on_loop and callback is None and not device.closed:
        device.admit()
        engine.run_ahead()
    if not engine.observers.members:
        return
    op = device.host_call(kind, buffer.allocation)
    op.reads, op.writes = ((buffer,), ()) if kind == "read" else ((), (buffer,))
    if callback is not None:
        op.stream = callback.op.stream
    if on_loop:
        engine.tell("submitted", op)
    elif device.driver.loop is not None:
        engine.from_threads.append(op)
        device.driver.loop.call_soon_threadsafe(engine.tell_from_threads)


def _parse(shape: Any, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        is_size = type(shape) is int or not np.iterable(shape)
        dims = (operator.index(shape),) if is_size else tuple(map(operator.index, shape))
        parsed = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:  # NumPy parses some dtypes as Python
        raise DeviceArgumentError(f"cannot allocate the shape {shape!r} of {dtype!r}: {error}") from None
    if dims and min(dims) < 0:
        raise DeviceArgumentError(f"cannot allocate the shape {shape!r}: no dimension may be negative")
    if parsed.hasobject or not parsed.itemsize or parsed.shape:
        raise DeviceArgumentError(
            f"a buffer holds plain bytes, so its dtype cannot be {parsed}; use a number type"
        )
    return dims, parsed
