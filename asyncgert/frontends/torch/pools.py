"""torch's pools of streams and of pinned memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.ordering.clocks import CheckedStream

_STREAMS_IN_A_POOL = 32


class StreamPools:
    """`Stream()` hands out the streams of its device and priority in turn, so the 33rd is the first again."""

    def __init__(self, make: Callable[[int], Stream]) -> None:
        self._pools: defaultdict[tuple[int, int], list[Stream]] = defaultdict(list)
        self._make = make
        self._taken: Counter[tuple[int, int]] = Counter()

    def take(self, device: int, priority: int, priorities: int) -> Stream:
        level = device, min(max(-priority, 0), priorities - 1)
        pool, turn = self._pools[level], self._taken[level] % _STREAMS_IN_A_POOL
        if turn == len(pool):
            pool.append(self._make(device))
        self._taken[level] += 1
        return pool[turn]


class PinnedPools:
    """A dropped block of pinned memory goes to the next request that rounds up to the same power of two.

    The checker judges this as it does a stream's pool of device memory. A non-blocking `copy_` protects the
    block as `record_stream` would. Nothing else does, so a custom kernel may still be using it.
    """

    def __init__(self, controls: DeviceControls) -> None:
        self._controls = controls
        # The checker knows a pool by its stream. Number 0 makes each of these one of the host's.
        self._pools: defaultdict[int, CheckedStream] = defaultdict(lambda: CheckedStream(0, "pinned"))

    def add(self, buffer: Buffer) -> None:
        memory = self._controls.checked_memory(buffer)
        memory.pool = self._pools[(buffer.nbytes - 1).bit_length()]
        self._controls.checker.pools.allocate(memory)
