"""Handing the buffer of a dead temporary straight to the next result of its size.

In a loop of `y = relu(x @ w)`, each operator frees one result and allocates another. Checking those two calls
costs three times as much as checking the launch. So a dead buffer is kept as a spare, and the checker sees
one buffer that is written again, and no free.

The checker has one rule about frees: new memory must be used only after the last use of all that was freed
into its pool. Four conditions see to it that a program which breaks the rule is still caught:

1. A buffer becomes a spare only if no other stream has used it, and it goes only to a result that this stream
   writes whole. The stream's own order then puts the new use after the old.
2. Memory that starts out unwritten, as from `torch.empty`, may be used first on another stream. So all spares
   are really freed before such memory is allocated.
3. The spare that was used last is never taken. Its free stands for those that were left out, since whatever
   is not ordered after their last uses is not ordered after its later one either.
4. A spare that is older than the free of a buffer which other streams have used is not taken, since only a
   new allocation is checked against that free.

Memory of a captured graph or of a `MemPool` is never a spare, and neither takes one.

tests/frontends/torch/test_random_programs.py compares the verdicts with those of a device that hears every
free.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Callable

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.frontends.torch.shadows import Shadow
from asyncgert.ordering.edits import Site

_KEPT = 8  # for each stream
_Spare = tuple[int, int, Shadow, Site]  # its last use, an id to break ties, and where it died


class Spares:
    def __init__(self, controls: DeviceControls, free: Callable[[Buffer, Site], None]) -> None:
        self._controls = controls
        self._free = free
        self._kept: defaultdict[int, list[_Spare]] = defaultdict(list)  # by stream, in order of last use
        self._last_shared_free = 0  # the device's call count at that free, for condition 4

    def give(self, shadow: Shadow, site: Site) -> None:
        """Keep a dead storage's buffer, or free it."""
        allocation = shadow.buffer.allocation
        memory = self._controls.checked_memory(shadow.buffer)
        uses = memory.last_uses
        use = None if memory.pool is None else uses.get(memory.pool)
        if (
            use is None
            or len(uses) > 1
            or allocation.used_on
            or shadow.is_captured
            or allocation.capture
            or memory.private_pool
        ):
            self._free(shadow.buffer, site)
            self._last_shared_free = self._controls.call_count
            return
        kept = self._kept[allocation.pool.id]
        insort(kept, (use.index, allocation.id, shadow, site))
        if len(kept) > _KEPT:
            _, _, shadow, site = kept.pop(0)
            self._free(shadow.buffer, site)

    def take(self, nbytes: int, stream: Stream, name: str) -> Buffer | None:
        kept = self._kept[self._controls.stream_id(stream)]
        for spare in kept[:-1]:
            shadow = spare[2]
            if shadow.nbytes == nbytes and shadow.buffer.allocation.made.id > self._last_shared_free:
                kept.remove(spare)
                shadow.buffer.allocation.name = self._controls.checked_memory(shadow.buffer).name = name
                return shadow.buffer
        return None

    def free_all(self) -> bool:
        """Returns whether there were any."""
        had_any = False
        while self._kept:
            for _, _, shadow, site in self._kept.popitem()[1]:
                self._free(shadow.buffer, site)
                had_any = True
        return had_any
