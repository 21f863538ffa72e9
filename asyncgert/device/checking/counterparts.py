"""The checker's counterpart of each thing on a device.

`ordering/` judges order, and knows nothing of devices. It has a `CheckedOp` for an operation, a
`CheckedStream` for a stream, and a `CheckedMemory` for an allocation or an array. The device knows nothing of
those. They are kept here, each for as long as its original lives.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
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
    def __init__(self, checker: Checker) -> None:
        self.ops: ById[CheckedOp] = ById()
        self.memories: ById[CheckedMemory] = ById()
        self._streams: ById[CheckedStream] = ById()
        self._graph_pools: ById[CheckedPool] = ById()
        self._checker = checker

    def stream(self, stream: StreamState) -> CheckedStream:
        if known := self._streams.get(id(stream)):
            return known
        if stream.id < 0:
            return self._streams.put(stream, self._checker.order.host)
        return self._streams.put(stream, CheckedStream(stream.id + 1, str(stream.name), stream.device_index))

    def graph_pool(self, pool: GraphPool) -> CheckedPool:
        return self._graph_pools.get(id(pool)) or self._graph_pools.put(pool, CheckedPool(pool.name))

    def new_op(self, op: Operation) -> CheckedOp:
        return CheckedOp(self.stream(op.stream), op.name, op.site, op.id, op.replayed)

    def add_memory(self, allocation: Allocation) -> None:
        name, capture = str(allocation.name), allocation.capture
        pool = None if allocation.pinned else self.stream(allocation.pool)
        if capture is None:
            memory = CheckedMemory(name, allocation.nbytes, allocation.address, pool)
            self._checker.pools.allocate(memory)
        else:
            memory = GraphMemory(name, allocation.nbytes, allocation.address, pool, capture=capture.id)
            memory.graph_pool = self.graph_pool(capture.pool)
        self.memories.put(allocation, memory)

    def touch(self, op: CheckedOp, reads: Iterable[Operand], writes: Iterable[Operand]) -> None:
        """Tell the checker which bytes these operands are."""
        touch, memories = self._checker.touch, self.memories
        for operands, is_write in (writes, True), (reads, False):
            for operand in operands:
                if isinstance(operand, Buffer):
                    touch(op, memories[id(operand.allocation)], operand.byte_ranges(), is_write)
                    continue
                whole = _outermost(operand)
                if id(whole) not in memories:
                    memories.put(whole, CheckedMemory(f"the {whole.dtype}{list(whole.shape)} array"))
                touch(op, memories[id(whole)], _ranges_within(whole, operand), is_write)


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
