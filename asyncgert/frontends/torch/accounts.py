"""The figures behind `memory_stats` and `host_memory_stats`.

The device's own count of allocated bytes will not do, as it includes the spares (`spares.py`) and has no peak
that can be reset. So each allocation and each free is noted here. That must cost an operator next to nothing,
so a note is only a size appended to a list, and the sums are made later, many at a time.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from asyncgert.device import Device
from asyncgert.device.lowlevel import ALIGNMENT, DeviceControls
from asyncgert.errors import ExhaustedError

POOLS = "all", "small_pool", "large_pool"
LARGEST_SMALL_BLOCK, LARGEST_SMALL_SEGMENT = 1 << 20, 2 << 20  # torch's bounds between the last two
_NOTES_KEPT = 8192


class OutOfMemoryError(torch.OutOfMemoryError, ExhaustedError):
    """Programs catch it as either."""


@dataclass
class Figure:
    """As torch gives each: what it is now, its peak, and the sums of its rises and of its falls."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def change_by(self, step: int) -> None:
        self.current += step
        self.peak = max(self.peak, self.current)
        self.allocated += max(step, 0)
        self.freed -= min(step, 0)

    def change_by_each(self, steps: NDArray[np.int64]) -> None:
        if len(steps):
            totals, rises = steps.cumsum(), int(steps[steps > 0].sum())
            self.peak = max(self.peak, self.current + int(totals.max()))
            self.current += int(totals[-1])
            self.allocated += rises
            self.freed += rises - int(totals[-1])


class DeviceAccount:
    def __init__(self, device: Device) -> None:
        self.blocks: list[int] = []  # the size of each allocation, and minus that of each free
        self._segments: list[int] = []  # the same, for what the allocator has reserved and released
        self._figures: defaultdict[tuple[str, str], Figure] = defaultdict(Figure)  # by their name and pool
        self.failures = 0
        self.fraction = 1.0
        self.segments_of_pool: defaultdict[tuple[int, int], set[int]] = defaultdict(set)  # their addresses
        self.controls = DeviceControls(device)
        self.controls.watch_segments(self._segments.append)

    def figures(self) -> defaultdict[tuple[str, str], Figure]:
        blocks, segments = np.array(self.blocks, np.int64), np.array(self._segments, np.int64)
        self.blocks.clear()
        self._segments.clear()
        rounded = np.sign(blocks) * (-(-abs(blocks) // ALIGNMENT) * ALIGNMENT)
        for sizes, bound, steps_by_name in (
            (
                blocks,
                LARGEST_SMALL_BLOCK,
                {"allocation": np.sign(blocks), "allocated_bytes": rounded, "requested_bytes": blocks},
            ),
            (segments, LARGEST_SMALL_SEGMENT, {"segment": np.sign(segments), "reserved_bytes": segments}),
        ):
            is_small = abs(sizes) <= bound
            for name, steps in steps_by_name.items():
                for pool, part in zip(POOLS, (steps, steps[is_small], steps[~is_small]), strict=True):
                    self._figures[name, pool].change_by_each(part)
        return self._figures

    def failure(self, device_type: str, why: object) -> OutOfMemoryError:
        """Libraries know it by the first words of its message."""
        self.failures += 1
        error = OutOfMemoryError(f"{device_type.upper()} out of memory. {why}")
        error.add_note("For a larger card, pass `--memory GIB` or a profile with more `memory`.")
        return error

    def raise_if_too_large(self, error: RuntimeError, device_type: str) -> None:
        """The CPU computes a result before the device is asked for its memory, so it may fail first."""
        asked = re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", str(error))
        total = self.controls.device.profile.memory
        if asked and total is not None and (nbytes := int(asked[1])) > total:
            why = f"A tensor needs {nbytes:,} bytes, and the device has {total:,}."
            raise self.failure(device_type, why) from None

    def keep_short(self) -> None:
        if len(self.blocks) > _NOTES_KEPT:
            self.figures()


class PinnedAccount:
    """torch rounds each request up to a power of two, and keeps a dropped block for the next of that size."""

    def __init__(self) -> None:
        self.figures = {
            name: Figure() for name in ("allocations", "allocated_bytes", "active_requests", "active_bytes")
        }
        self._sizes: dict[int, int] = {}  # of the blocks in use, by the ids of their allocations
        self._cached: Counter[int] = Counter()

    def take(self, key: int, nbytes: int) -> None:
        if nbytes:
            size = self._sizes[key] = 1 << (nbytes - 1).bit_length()
            if self._cached[size]:
                self._cached[size] -= 1
            else:
                self._count("allocations", "allocated_bytes", 1, size)
            self._count("active_requests", "active_bytes", 1, size)

    def give(self, key: int) -> None:
        if size := self._sizes.pop(key, 0):
            self._cached[size] += 1
            self._count("active_requests", "active_bytes", -1, size)

    def empty_cache(self) -> None:
        while self._cached:
            size, count = self._cached.popitem()
            self._count("allocations", "allocated_bytes", -count, size)

    def _count(self, blocks: str, nbytes: str, count: int, size: int) -> None:
        self.figures[blocks].change_by(count)
        self.figures[nbytes].change_by(count * size)
