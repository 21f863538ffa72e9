"""Random numbers on the device.

They come from the CPU's generator, so that a program computes what it would on the CPU. DTensor needs more:
ranks that hold the same part of a tensor must draw the same numbers, whatever else each has drawn on its CPU.
It counts on a device's state being a seed and an offset, which all ranks advance by the whole tensor's size,
while each draws from where its own part begins.

So we keep such a pair, for DTensor alone. For each of its draws the CPU's generator is seeded from the pair,
and put back afterwards.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import unobserved

_PAIR = struct.Struct("<QQ")


class RandomState:
    def __init__(self) -> None:
        self.manual_seed(torch.initial_seed())

    def manual_seed(self, seed: int) -> None:
        self._seed, self._offset = int(seed) % 2**64, 0

    def get(self) -> Tensor:
        """The CPU generator's state, and after it the pair."""
        with unobserved():
            return torch.cat([torch.get_rng_state(), self._pair()])

    def set(self, new_state: Tensor) -> None:
        """It takes either part of the state too. The pair alone is what a real device would have saved."""
        with unobserved():
            size = len(torch.get_rng_state())
            if len(new_state) != _PAIR.size:
                torch.set_rng_state(new_state[:size].clone())
            if len(new_state) != size:
                self._seed, self._offset = _PAIR.unpack(bytes(new_state[-_PAIR.size :].tolist()))

    @contextmanager
    def drawing(self, start: int, size: int, generator: torch.Generator | None = None) -> Iterator[None]:
        """For this rank's part, which begins at `start` in a tensor of `size` elements."""
        with unobserved():
            if generator is None:
                position = _PAIR.pack(self._seed, self._offset + start)
                self._offset += size
            else:
                position = _PAIR.pack(int(torch.randint(2**62, (), generator=generator)), start)
            before = torch.get_rng_state()
        # The CPU's generator looks at only 32 bits of a seed, so both numbers are mixed into those.
        torch.default_generator.manual_seed(int.from_bytes(hashlib.blake2s(position, digest_size=4).digest()))
        try:
            yield
        finally:
            torch.set_rng_state(before)

    def serve_dtensor(self, patches: Patches) -> None:
        """Its tracker would take the state apart by itself, and knows only the pair."""
        from torch.distributed.tensor import _random  # a build without torch.distributed lacks it

        def region(tracker: Any, spec: Any, generator: Any = None) -> Any:
            if not tracker.distribute_region_enabled:
                return nullcontext()
            start, size = tracker._compute_rng_offsets(spec)
            return self.drawing(start, size, generator)

        tracker = _random.OffsetBasedRNGTracker
        patches.set(tracker, "_get_device_state", lambda tracker: self._pair().to(tracker._device))
        patches.set(tracker, "_distribute_region", region)
        patches.set(_random, "_rng_tracker", None)  # one is for one check

    def _pair(self) -> Tensor:
        with unobserved():
            return torch.tensor(list(_PAIR.pack(self._seed, self._offset)), dtype=torch.uint8)
