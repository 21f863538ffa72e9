"""Short-lived results take over dead buffers, since a free and an allocation cost more than their launch.

No bug is lost by it. A spare was used on its own stream alone, and its heir is first written there, whole.
Only memory that starts out unwritten can meet a spare's last use, so all spares are freed before that is
allocated. The spare that was used last is never taken, and then speaks for the ones that were.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Callable

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.frontends.torch.storages import Block
from asyncgert.ordering.edits import Site

_KEPT = 8  # for each stream
_Spare = tuple[int, int, Block, Site]  # its last use, an id to break ties, and where it died


class Spares:
    def __init__(self, controls: DeviceControls, free: Callable[[Buffer, Site], None]) -> None:
        self._controls = controls
        self._free = free
        self._kept: defaultdict[int, list[_Spare]] = defaultdict(list)
        # An heir is not checked against the frees since its buffer's allocation, so those must be harmless.
        self._last_shared_free = 0

    def give(self, block: Block, site: Site) -> None:
        allocation = block.buffer.allocation
        uses = self._controls.checked_memory(block.buffer).last_uses
        use = uses.get(self._controls.checked_stream(allocation.pool))
        if use is None or len(uses) > 1 or allocation.used_on:
            self._free(block.buffer, site)
            self._last_shared_free = self._controls.call_count
            return
        kept = self._kept[allocation.pool.id]
        insort(kept, (use.index, allocation.id, block, site))
        if len(kept) > _KEPT:
            _, _, block, site = kept.pop(0)
            self._free(block.buffer, site)

    def take(self, nbytes: int, stream: Stream, name: str) -> Buffer | None:
        kept = self._kept[self._controls.stream_id(stream)]
        for spare in kept[:-1]:
            block = spare[2]
            if (
                block.nbytes == nbytes
                and (allocation := block.buffer.allocation).made.id > self._last_shared_free
            ):
                kept.remove(spare)
                allocation.name = self._controls.checked_memory(block.buffer).name = name
                return block.buffer
        return None

    def free_all(self) -> None:
        while self._kept:
            for _, _, block, site in self._kept.popitem()[1]:
                self._free(block.buffer, site)
