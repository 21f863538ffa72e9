"""The lives of one device's allocations, and what happens when memory runs out.

An allocation is *live* from `place` to `free`. Its block then goes straight back to the allocator, unless
`record_stream` has named other streams: it is then *held back* until those have ended what they had queued.

What is allocated during a capture comes from the graph's pool, and goes back to that, for later captures
only. Other work gets those blocks once the pool's last graph is closed.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from asyncgert.device.capture import GraphPool, MemoryStep
from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.device.core.waits import HostWait
from asyncgert.device.memory.allocator import Allocator, Block, round_up
from asyncgert.device.memory.buffer import Allocation, Buffer
from asyncgert.device.memory.layout import Strided
from asyncgert.device.owners.owner import Resource
from asyncgert.device.owners.quota import list_holders
from asyncgert.device.state import DeviceState
from asyncgert.errors import DeviceArgumentError, ExhaustedError


@dataclass(frozen=True)
class MemoryStats:
    """Device memory in bytes, with every allocation rounded up to 512."""

    allocated: int
    """What live buffers take."""
    peak_allocated: int
    """The most that `allocated` has been."""
    awaiting_streams: int
    """Freed, but held back by `record_stream`."""
    reserved: int
    """All of that, and the cached blocks. This is what counts against the profile's `memory`."""
    peak_reserved: int
    """The most that `reserved` has been."""
    live_buffers: int
    """How many allocations have not been freed."""


class DeviceMemory:
    def __init__(self, device: DeviceState) -> None:
        self.allocator = Allocator(device.profile.memory, device.engine)
        self._device = device
        self._engine = device.engine
        self._live: dict[Allocation, Resource] = {}
        self._held_back: dict[Allocation, list[Operation]] = {}  # freed, with the work that each waits for
        self._leaving: dict[tuple[Block, ...], list[Operation]] = {}  # the same, from closed graph pools
        self._allocated = self._peak = 0
        self._private: dict[GraphPool, dict[StreamState, Hashable]] = {}  # the allocator's names for them
        device.on_stream_done, device.on_pool_released = self.allocator.share, self._release_pool

    def place(self, allocation: Allocation) -> Buffer:
        """Give `allocation` memory. If it is short, run the queued work that holds freed blocks back."""
        driver = self._device.driver
        self._check_injected(allocation)
        while not self._try_place(allocation):
            pending = self._pending(allocation)
            while all(op.end is None for op in pending):
                if not driver.time_would_help([op.stream for op in pending]):
                    raise self._out_of_memory(allocation)
                driver.step()
        return self._announce(allocation)

    async def place_waiting(self, allocation: Allocation) -> Buffer:
        """As `place`, but awaiting that work, which may then be behind a callback or a stall."""
        self._check_injected(allocation)
        while not self._try_place(allocation):
            what = f"memory for {allocation.name!r} ({allocation.made.where})"
            await HostWait(self._device.driver.waits, self._pending(allocation), what, any_one=True).wait()
            self._device.admit()
        return self._announce(allocation)

    def free(self, buffer: Buffer, call: Operation) -> None:
        if not isinstance(buffer, Buffer) or buffer.allocation.device is not self._device:
            raise DeviceArgumentError(f"{buffer!r} is not a buffer of this device; free it where it was made")
        allocation = call.subject = buffer.allocation
        if allocation.freed_at is not None:
            raise DeviceArgumentError(
                f"{buffer!r} is freed twice: {allocation.why_gone}; remove one of the frees"
            )
        if buffer.nbytes != allocation.nbytes:
            raise DeviceArgumentError(f"{buffer!r} is only a part of its allocation; free the whole buffer")
        for stream in call.owner.streams_at_risk():
            allocation.mark_used_on(stream, call.site)
        self._release(allocation, call)

    def _reclaim(self, resource: Resource) -> None:
        allocation: Allocation = resource.state
        if allocation.freed_at is None:
            allocation.reclaimed = resource.ended
            self._release(allocation, self._device.host_call("free", allocation))

    def _release(self, allocation: Allocation, call: Operation) -> None:
        allocation.freed_at = call.site
        allocation.tell(call)
        if resource := self._live.pop(allocation, None):
            resource.end("it was freed")
        if (block := allocation.block) is None:
            return
        self._allocated -= block.size
        block.busy_until = allocation.pool.last
        if allocation.capture is not None:
            self._release_to_graphs(allocation, allocation.capture.pool)
        elif allocation.used_on:
            self._held_back[allocation] = self._engine.unfinished(other.last for other in allocation.used_on)
            self._engine.when_finished(self._held_back[allocation], self._give_back, allocation)
        else:
            self._give_back(allocation)

    def _give_back(self, allocation: Allocation) -> None:
        """To its stream's pool, or to the shared one if that stream is closed and done."""
        block, stream, allocation.block = allocation.block, allocation.pool, None
        assert block is not None
        self._held_back.pop(allocation, None)
        self.allocator.give(block, stream if stream in self._device.streams else None, block.busy_until)

    def _release_to_graphs(self, allocation: Allocation, pool: GraphPool) -> None:
        capture = next((each for each in self._engine.captures if each.pool is pool), None)
        if capture is not None and allocation.used_on:  # nothing can tell when captured work has ended
            capture.at_end.append(partial(self._release_to_graphs, allocation, pool))
            return
        block, allocation.block = allocation.block, None
        assert block is not None
        if capture is not None:
            capture.steps.append(MemoryStep("free", allocation))
        if pool.graphs:
            self.allocator.give(block, self._private_pool(pool, allocation.pool), None)
        else:
            self._share_when_idle([block])

    def _private_pool(self, pool: GraphPool, stream: StreamState) -> Hashable:
        """As elsewhere, a block goes only to the stream that had it."""
        by_stream = self._private.setdefault(pool, {})
        if stream not in by_stream:
            by_stream[stream] = self.allocator.open_private()
        return by_stream[stream]

    def _release_pool(self, pool: GraphPool) -> None:
        for private in self._private.pop(pool, {}).values():
            if blocks := self.allocator.close_private(private):
                self._share_when_idle(blocks)

    def _share_when_idle(self, blocks: list[Block]) -> None:
        """A replay on any stream may still be using them."""
        leaving = tuple(blocks)
        streams = (stream for peer in self._device.peers for stream in peer.streams)
        self._leaving[leaving] = self._engine.unfinished(stream.last for stream in streams)
        self._engine.when_finished(self._leaving[leaving], self._share, leaving)

    def _share(self, blocks: tuple[Block, ...]) -> None:
        del self._leaving[blocks]
        for block in blocks:
            self.allocator.give(block, None, None)

    def close(self) -> None:
        """Let go of the real memory. The statistics stay as they are."""
        for allocation in self._live:
            allocation.forget_elements()
        self.allocator.discard_bytes()

    def stats(self) -> MemoryStats:
        held_back = sum(round_up(allocation.nbytes) for allocation in self._held_back)
        reserved, peak_reserved = self.allocator.reserved, self.allocator.peak_reserved
        return MemoryStats(self._allocated, self._peak, held_back, reserved, peak_reserved, len(self._live))

    def segments(self) -> dict[tuple[int, int], list[Allocation]]:
        """What is live or held back in each, by its address and size. All is in the order of addresses."""
        found: dict[tuple[int, int], list[Allocation]] = {
            key: [] for key in sorted((segment.address, segment.size) for segment in self.allocator.segments)
        }
        for allocation in sorted((*self._live, *self._held_back), key=lambda each: each.address):
            if (block := allocation.block) is not None:
                found[block.segment.address, block.segment.size].append(allocation)
        return found

    def _try_place(self, allocation: Allocation) -> bool:
        if allocation.nbytes:
            capture, stream = allocation.capture, allocation.pool
            pool = stream if capture is None else self._private_pool(capture.pool, stream)
            block = allocation.block = self.allocator.take(round_up(allocation.nbytes), pool)
            if block is None:
                return False
            allocation.segment, allocation.address = block.segment, block.address
            self._allocated += block.size
            self._peak = max(self._peak, self._allocated)
        return True

    def _pending(self, allocation: Allocation) -> list[Operation]:
        """Work whose end may make room. Frees that nobody has asked for yet are not waited for."""
        pending = self.allocator.busy_work() + self._engine.unfinished(
            op for ops in (*self._held_back.values(), *self._leaving.values()) for op in ops
        )
        if not pending or self._allocated + round_up(allocation.nbytes) > self.allocator.limit:
            raise self._out_of_memory(allocation)
        return pending

    def _announce(self, allocation: Allocation) -> Buffer:
        buffer = Buffer(allocation, Strided.dense(allocation.shape))
        self._live[allocation] = Resource(buffer, allocation.made, self._reclaim, allocation)
        allocation.tell(allocation.made)
        if allocation.capture is not None:
            allocation.capture.steps.append(MemoryStep("alloc", allocation))
        return buffer

    def _check_injected(self, allocation: Allocation) -> None:
        if self._device.alloc_failures and self._device.alloc_failures.strikes(allocation.name):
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
