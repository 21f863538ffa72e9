"""The checker's counterpart of each thing on a device.

`ordering/` judges order, and knows nothing of devices. It has a `CheckedOp` for an operation, a
`CheckedStream` for a stream, and a `CheckedMemory` for an allocation or an array. Each lasts as long as its
original: most in that one's `checked`, which the device never looks into, and the rest in a `ById`.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

import numpy as np

from asyncgert.device.capture import GraphPool
from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.device.memory.buffer import Allocation, Array, Buffer, Operand
from asyncgert.device.memory.layout import Strided
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.clocks import CheckedOp, CheckedStream
from asyncgert.ordering.graph_pools import CheckedPool, GraphMemory
from asyncgert.ordering.reuse import CheckedMemory
from asyncgert.ranges import Ranges

T = TypeVar("T")


class _KeyedRef(weakref.ref[Any]):
    __slots__ = ("key",)
    key: int


class ById(dict[int, T]):
    """Values by the `id` of an object, until that dies. `WeakKeyDictionary` is slower, and refuses arrays."""

    def __init__(self) -> None:
        self._refs: dict[int, _KeyedRef] = {}
        self._on_death = self._remove  # bound once

    def put(self, original: object, value: T) -> T:
        if (key := id(original)) not in self:
            self._refs[key] = ref = _KeyedRef(original, self._on_death)
            ref.key = key
        self[key] = value
        return value

    def _remove(self, ref: _KeyedRef) -> None:
        del self[ref.key], self._refs[ref.key]


class Counterparts:
    def __init__(self) -> None:
        self.checker = Checker()
        self._arrays: ById[CheckedMemory] = ById()
        self._graph_pools: ById[CheckedPool] = ById()

    def stream_of(self, stream: StreamState) -> CheckedStream:
        if stream.checked is None and stream.id < 0:
            stream.checked = self.checker.order.host
        elif stream.checked is None:
            stream.checked = CheckedStream(stream.id + 1, str(stream.name), stream.device_index)
        return stream.checked  # type: ignore[no-any-return]

    def graph_pool(self, pool: GraphPool) -> CheckedPool:
        return self._graph_pools.get(id(pool)) or self._graph_pools.put(pool, CheckedPool(pool.name))

    def new_op(self, op: Operation) -> CheckedOp:
        return CheckedOp(self.stream_of(op.stream), op.find_name(), op.site, op.id, op.replayed)

    def add_memory(self, allocation: Allocation) -> None:
        name, capture = str(allocation.name), allocation.capture
        pool = None if allocation.pinned else self.stream_of(allocation.pool)
        if capture is None:
            memory = CheckedMemory(name, allocation.nbytes, allocation.address, pool)
            self.checker.pools.allocate(memory)
        else:
            memory = GraphMemory(name, allocation.nbytes, allocation.address, pool, capture=capture.id)
            memory.graph_pool = self.graph_pool(capture.pool)
        allocation.checked = memory

    def touch(self, op: CheckedOp, reads: tuple[Operand, ...], writes: tuple[Operand, ...]) -> None:
        """Tell the checker which bytes these operands are."""
        for operand in writes:
            self._touch_one(op, operand, True)
        for operand in reads:
            self._touch_one(op, operand, False)

    def _touch_one(self, op: CheckedOp, operand: Operand, is_write: bool) -> None:
        if isinstance(operand, Buffer):
            ranges = operand.known_ranges or operand.byte_ranges()
            self.checker.touch(op, operand.allocation.checked, ranges, is_write)
            return
        whole = _outermost(operand)
        if id(whole) not in self._arrays:
            self._arrays.put(whole, CheckedMemory(f"the {whole.dtype}{list(whole.shape)} array"))
        self.checker.touch(op, self._arrays[id(whole)], _ranges_within(whole, operand), is_write)


def _outermost(array: Array) -> Array:
    """The array that `array` is a view of. Addresses would not do: a dead array's go to the next."""
    base = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            array = base
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return array


def _ranges_within(whole: Array, view: Array) -> Ranges:
    if not view.nbytes:
        return []
    if view is whole and view.flags.c_contiguous:
        return [(0, view.nbytes)]
    offset = view.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    # A layout of single bytes: one more axis runs along an element, and broadcast axes are left out.
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[1]]
    shape, strides = zip(*axes, (view.itemsize, 1), strict=True)
    return Strided(offset, shape, strides).ranges(1)
