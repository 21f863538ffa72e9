"""The caching allocator: segments of address space, cut into blocks, in one pool for each stream.

The host frees a buffer while work that uses it is still queued. That is safe as long as the block's next user
comes later on the same stream, so a freed block goes back to the pool of its own stream:

    segment:  [ x, in use ][ free, in a's pool, busy until a's launch 7 ][ free, shared ]

Only when memory is short do the blocks whose work has ended move to the shared pool, which any stream may
use. The blocks of a *private* pool never do: a captured graph goes on using them after they are freed.

- The blocks of a segment cover it exactly, and are linked `left` to `right`.
- Free neighbours in one pool are always joined.
- A pool is sorted by size and then address, so the first block that is large enough is the best fit.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from asyncgert.device.core.engine import Engine
from asyncgert.device.core.operation import Operation

ALIGNMENT = 512
POISON = 0xFF  # NaN in every float type, and -1 in every signed integer
_SEGMENT = 2 << 20
_SHARED = None  # the pool of blocks that no queued work can touch, which any stream may take


class Segment:
    """Address space. It costs real memory only as far as its bytes have been used."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size
        self.discard()

    def discard(self) -> None:
        self._bytes: NDArray[np.uint8] | None = None
        self._poisoned = 0

    def bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        if self._bytes is None:
            self._bytes = np.empty(self.size, np.uint8)
        if stop > self._poisoned:
            self._bytes[self._poisoned : stop] = POISON
            self._poisoned = stop
        return self._bytes[start:stop]


@dataclass(slots=True, eq=False)
class Block:
    segment: Segment
    address: int
    size: int
    left: Block | None = None
    right: Block | None = None
    free: bool = False
    pool: Hashable = _SHARED
    busy_until: Operation | None = None  # once freed: the last work of its stream that may touch it


class Allocator:
    """Best fit, with splitting and merging. It never waits: the caller decides when a block is free."""

    def __init__(self, limit: int | None, engine: Engine) -> None:
        self._unfinished = engine.unfinished
        self.limit = math.inf if limit is None else limit
        self.reserved = self.peak_reserved = 0
        # A small device gets small segments, so that one stream's cache cannot take all of it.
        self._segment_size = round_up(min(_SEGMENT, limit // 64) if limit is not None else _SEGMENT)
        self._pools: dict[Hashable, list[tuple[int, int, Block]]] = {}
        self._private: set[Hashable] = set()
        self.segments: set[Segment] = set()
        self._next_address = 0
        self.on_segment: Callable[[int], object] = lambda size: None  # negative for one that is released

    def take(self, size: int, pool: Hashable) -> Block | None:
        """From the pool, the shared pool or a new segment; failing those, from other streams' caches."""
        block = self._fit(size, pool) or self._fit(size, _SHARED) or self._grow(size, pool)
        if block is None:
            self._share_idle_blocks()
            block = self._fit(size, _SHARED)
        if block is None:
            self.release_idle()
            block = self._grow(size, pool)
        return block

    def give(self, block: Block, pool: Hashable, busy_until: Operation | None) -> None:
        block.free, block.pool, block.busy_until = True, pool, busy_until
        if (right := block.right) is not None and right.free and right.pool is pool:
            self._remove(right)
            self._join(block, right)
        if (left := block.left) is not None and left.free and left.pool is pool:
            self._remove(left)
            self._join(left, block)
            block = left
        self._insert(block)

    def share(self, pool: Hashable) -> None:
        """Open to all streams the pool of one that will never run again."""
        for _, _, block in list(self._pools.get(pool, ())):
            self._move_to_shared(block)
        self._pools.pop(pool, None)

    def open_private(self) -> Hashable:
        self._private.add(pool := object())
        return pool

    def close_private(self, pool: Hashable) -> list[Block]:
        """Take its free blocks out, for the caller to give back when no work can touch them."""
        self._private.remove(pool)
        blocks = [block for _, _, block in self._pools.pop(pool, ())]
        for block in blocks:
            block.free = False
        return blocks

    def release_idle(self) -> None:
        """Give back every segment that is wholly free and that no queued work can touch."""
        self._share_idle_blocks()
        for _, _, block in list(self._pools.get(_SHARED, ())):
            if block.size == block.segment.size:
                self._remove(block)
                self.segments.remove(block.segment)
                self.reserved -= block.size
                self.on_segment(-block.size)

    def discard_bytes(self) -> None:
        for segment in self.segments:
            segment.discard()

    def busy_work(self) -> list[Operation]:
        """The queued work that keeps free blocks to their own streams."""
        return self._unfinished(block.busy_until for pool in self._pools.values() for _, _, block in pool)

    def _fit(self, size: int, pool: Hashable) -> Block | None:
        blocks = self._pools.get(pool, [])
        index = bisect_left(blocks, (size,))
        return self._cut(blocks.pop(index)[2], size) if index < len(blocks) else None

    def _grow(self, size: int, pool: Hashable) -> Block | None:
        for length in (max(size, self._segment_size), size):
            if self.reserved + length <= self.limit:
                segment = Segment(self._next_address, length)
                self.segments.add(segment)
                self._next_address += length
                self.reserved += length
                self.on_segment(length)
                self.peak_reserved = max(self.peak_reserved, self.reserved)
                return self._cut(Block(segment, segment.address, length, pool=pool), size)
        return None

    def _cut(self, block: Block, size: int) -> Block:
        if block.size > size:
            rest = Block(block.segment, block.address + size, block.size - size, block, block.right)
            rest.free, rest.pool, rest.busy_until = True, block.pool, block.busy_until
            if block.right is not None:
                block.right.left = rest
            block.right, block.size = rest, size
            self._insert(rest)
        block.free = False
        return block

    def _join(self, left: Block, right: Block) -> None:
        left.size += right.size
        left.right = right.right
        if right.right is not None:
            right.right.left = left
        busy = self._unfinished([left.busy_until, right.busy_until])
        left.busy_until = max(busy, key=lambda op: op.id, default=None)

    def _share_idle_blocks(self) -> None:
        own = [
            blocks
            for pool, blocks in self._pools.items()
            if pool is not _SHARED and pool not in self._private
        ]
        for block in [block for blocks in own for _, _, block in blocks]:
            if not self._unfinished([block.busy_until]):
                self._move_to_shared(block)

    def _move_to_shared(self, block: Block) -> None:
        self._remove(block)
        self.give(block, _SHARED, None)

    def _insert(self, block: Block) -> None:
        insort(self._pools.setdefault(block.pool, []), (block.size, block.address, block))

    def _remove(self, block: Block) -> None:
        blocks = self._pools[block.pool]
        del blocks[bisect_left(blocks, (block.size, block.address))]


def round_up(nbytes: int, multiple: int = ALIGNMENT) -> int:
    return -(-nbytes // multiple) * multiple
