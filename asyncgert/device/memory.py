"""Allocations: their lives in stream order, and what happens when memory runs out."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from asyncgert.device.allocator import Allocator, Block, Segment, round_up
from asyncgert.device.buffer import Array, Buffer, HostBuffer
from asyncgert.device.layout import Strided
from asyncgert.device.operation import Lane, LaneMap, Operation, unfinished, when_finished
from asyncgert.device.quota import list_holders
from asyncgert.device.title import Title
from asyncgert.device.waits import HostWait
from asyncgert.errors import DeviceArgumentError, ExhaustedError
from asyncgert.source import Location

if TYPE_CHECKING:
    from asyncgert.device.device import Device
    from asyncgert.device.spoilage import Spoilage
    from asyncgert.device.stream import Stream
    from asyncgert.ordering import reuse

Shape = int | Sequence[int]


@dataclass(frozen=True)
class MemoryStats:
    """Device memory in bytes, with every allocation rounded up to 512."""

    allocated: int
    peak_allocated: int
    awaiting_streams: int  # freed, but held back by `record_stream`
    reserved: int  # all of that, and the cached blocks
    peak_reserved: int
    live_buffers: int


class Allocation:
    """One `alloc` or `alloc_host`, which all of its views share. Observers see a `hooks.DeviceAllocation`."""

    checked: reuse.CheckedMemory  # on a checked device

    def __init__(self, memory: Memory, shape: Shape, dtype: DTypeLike, name: str | None, pool: Lane) -> None:
        self.shape, self.dtype = _parse(shape, dtype)
        self.memory = memory
        self.engine = pool.engine
        self.pool = pool
        self.pinned = pool is self.engine.host_lane
        self.made = self.engine.host_call("alloc", self, depth=3)
        self.id = next(memory.ids)
        self.name = f"{'pinned' if self.pinned else 'buffer'}{self.id}" if name is None else name
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize
        self.address = 0
        self.freed_at: tuple[str, int] | None = None
        self.reclaimed: str | None = None  # why it was freed for its owner, which its user may not know
        self.used_on: LaneMap[None] = LaneMap()
        self.spoilage: Spoilage | None = None
        self.block: Block | None = None
        self.segment: Segment | None = None
        self._elements: Array | None = None

    @property
    def why_gone(self) -> str:
        assert self.freed_at is not None
        return self.reclaimed or f"it was freed at {Location(*self.freed_at)}"

    def reclaim(self, title: Title) -> None:
        if self.freed_at is None:
            self.reclaimed = title.ended
            self.memory.release(self, self.engine.host_call("free", self))

    def elements(self) -> Array:
        """Its memory. After a free this is still the same bytes, which the next allocation may share."""
        if self._elements is None:
            segment = self.segment or Segment(0, self.nbytes)
            start = self.address - segment.address
            self._elements = segment.bytes(start, start + self.nbytes).view(self.dtype)
        return self._elements


class Memory:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._engine = device._engine
        self.allocator = Allocator(device.profile.memory)
        self.ids = itertools.count(1)
        self._live: dict[Allocation, Title] = {}
        self._held_back: dict[Allocation, list[Operation]] = {}
        self._allocated = self._peak = 0

    def place(self, allocation: Allocation) -> Buffer:
        """Give `allocation` memory. If it is short, run the queued work that holds freed blocks back."""
        engine = self._engine
        self._check_injected(allocation)
        while not self._try_place(allocation):
            pending = self._pending(allocation)
            while all(op.end is None for op in pending):
                if not engine.driver.time_would_help([op.stream for op in pending]):
                    raise self._out_of_memory(allocation)
                engine.run_now(engine.ready[0][0])
        return self._announce(allocation)

    async def place_waiting(self, allocation: Allocation) -> Buffer:
        """As `place`, but awaiting that work, which may then be behind a callback or a stall."""
        self._check_injected(allocation)
        while not self._try_place(allocation):
            what = f"memory for {allocation.name!r} ({allocation.made.where})"
            await HostWait(self._engine, self._pending(allocation), what, any_one=True).wait()
            self._engine.admit()
        return self._announce(allocation)

    def pin(self, allocation: Allocation) -> HostBuffer:
        allocation.elements()  # now, because a thread may be the first to use it
        self._tell(allocation.made)
        return HostBuffer(allocation, Strided.dense(allocation.shape))

    def free(self, buffer: Buffer, call: Operation) -> None:
        if not isinstance(buffer, Buffer) or buffer.allocation.memory is not self:
            raise DeviceArgumentError(f"{buffer!r} is not a buffer of this device; free it where it was made")
        allocation = call.subject = buffer.allocation
        if allocation.freed_at is not None:
            raise DeviceArgumentError(
                f"{buffer!r} is freed twice: {allocation.why_gone}; remove one of the frees"
            )
        if buffer._base is not None and buffer.nbytes != allocation.nbytes:
            raise DeviceArgumentError(f"{buffer!r} is only a part of its allocation; free the whole buffer")
        for lane in call.owner.lanes_at_risk():
            self._mark(allocation, lane)
        self.release(allocation, call)

    def release(self, allocation: Allocation, call: Operation) -> None:
        allocation.freed_at = call.site
        self._tell(call)
        if title := self._live.pop(allocation, None):
            title.end("it was freed")
        if (block := allocation.block) is None:
            return
        self._allocated -= block.size
        block.busy_until = allocation.pool.last
        if allocation.used_on:
            self._held_back[allocation] = unfinished(other.last for other in allocation.used_on)
            when_finished(self._held_back[allocation], self._give_back, allocation)
        else:
            self._give_back(allocation)

    def _give_back(self, allocation: Allocation) -> None:
        block, lane, allocation.block = allocation.block, allocation.pool, None
        assert block is not None
        self._held_back.pop(allocation, None)
        self.allocator.give(block, lane if lane in self._engine.lanes else None, block.busy_until)

    def record_stream(self, buffer: Buffer, stream: Stream) -> None:
        engine, allocation = self._engine, buffer.allocation
        engine.admit()
        lane = self.device._lane_of(stream)
        if allocation.freed_at is not None:
            raise DeviceArgumentError(
                f"{buffer!r} is gone: {allocation.why_gone}; call `record_stream` before that"
            )
        self._mark(allocation, lane)

    def _mark(self, allocation: Allocation, lane: Lane) -> None:
        if lane is not allocation.pool:
            allocation.used_on.put(lane, None)
        call = self._engine.host_call("record_stream", allocation, depth=4)
        call.stream = lane
        self._tell(call)

    def close(self) -> None:
        """Let go of the real memory. The statistics stay as they are."""
        for allocation in self._live:
            allocation._elements = None
        self.allocator.discard_bytes()

    def stats(self) -> MemoryStats:
        held_back = sum(round_up(allocation.nbytes) for allocation in self._held_back)
        reserved, peak_reserved = self.allocator.reserved, self.allocator.peak_reserved
        return MemoryStats(self._allocated, self._peak, held_back, reserved, peak_reserved, len(self._live))

    def _try_place(self, allocation: Allocation) -> bool:
        if allocation.nbytes:
            block = allocation.block = self.allocator.take(round_up(allocation.nbytes), allocation.pool)
            if block is None:
                return False
            allocation.segment, allocation.address = block.segment, block.address
            self._allocated += block.size
            self._peak = max(self._peak, self._allocated)
        return True

    def _pending(self, allocation: Allocation) -> list[Operation]:
        """Work whose end may make room. Frees that nobody has asked for yet are not waited for."""
        pending = self.allocator.busy_work() + unfinished(
            op for ops in self._held_back.values() for op in ops
        )
        if not pending or self._allocated + round_up(allocation.nbytes) > self.allocator.limit:
            raise self._out_of_memory(allocation)
        return pending

    def _announce(self, allocation: Allocation) -> Buffer:
        buffer = Buffer(allocation, Strided.dense(allocation.shape))
        self._live[allocation] = Title(buffer, allocation.made, allocation.reclaim)
        self._tell(allocation.made)
        return buffer

    def _tell(self, call: Operation) -> None:
        if self._engine.observers:
            call.end = self._engine.now
            self._engine.tell("submitted", call)
        call.subject = None

    def _check_injected(self, allocation: Allocation) -> None:
        if self._engine.alloc_failures and self._engine.alloc_failures.strikes(allocation.name):
            raise ExhaustedError(f"out of device memory for {allocation.name!r}: the failure was injected")

    def _out_of_memory(self, allocation: Allocation) -> ExhaustedError:
        stats = self.stats()
        largest = sorted(self._live, key=lambda live: -live.nbytes)
        holders = [f"{live.name!r}, {live.nbytes:,} bytes, {self._live[live]}" for live in largest]
        return ExhaustedError(
            f"out of device memory: {allocation.name!r} needs {allocation.nbytes:,} bytes, and the limit is "
            f"{self.allocator.limit:,}; {stats.reserved - stats.allocated:,} are cached, but in pieces or "
            f"in use by queued work, and {stats.allocated:,} are allocated{':' if holders else ''}"
            f"{list_holders(holders)}\nfree buffers sooner, run less at once, or raise the profile's `memory`"
        )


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
