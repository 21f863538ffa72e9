"""Random numbers on the device.

They come from the CPU's generator, so that a program computes what it would on the CPU. But a program may
seed a device alone, and count on that to leave the CPU's numbers as they were. The device then has a
generator of its own until the next `torch.manual_seed`, whose state the CPU's borrows for each draw.

DTensor needs more: ranks that hold the same part of a tensor must draw the same numbers, whatever else each
has drawn. It counts on a device's state being a seed and an offset, which all ranks advance by the whole
tensor's size, while each draws from where its own part begins.

So we keep such a pair, for DTensor alone. For each of its draws the CPU's generator is seeded from the pair,
and put back afterwards.
"""

from __future__ import annotations

import hashlib
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import generator_key, unobserved

PAIR = struct.Struct("<QQ")
_Generator = torch.Generator


def mixed_seed(position: bytes) -> int:
    """The CPU's generator looks at only 32 bits of a seed, so both numbers of a pair are mixed into those."""
    return int.from_bytes(hashlib.blake2s(position, digest_size=4).digest())


class RandomState:
    def __init__(self) -> None:
        self.own: dict[int, torch.Generator] = {}  # by device
        self.default_keys: set[int] = set()  # those of `default_generators`
        self._seed, self._offset = torch.initial_seed(), 0
        self._lock = threading.RLock()
        self._is_lent = False  # the CPU's generator has another state than its own

    def source(self, device: int) -> torch.Generator:
        return self.own.get(device, torch.default_generator)

    def manual_seed(self, seed: int, devices: Iterable[int]) -> None:
        """A seed that the CPU has just been given too changes nothing, as most programs give it to both."""
        self._seed, self._offset = int(seed) % 2**64, 0
        for device in devices:
            seeded = _Generator().manual_seed(int(seed))
            with unobserved():
                if seeded.get_state().equal(torch.get_rng_state()):
                    self.own.pop(device, None)
                else:
                    self.own.setdefault(device, seeded).manual_seed(int(seed))

    def get(self, device: int) -> Tensor:
        """The state of its generator, and after it the pair."""
        with unobserved():
            return torch.cat([self.source(device).get_state(), self._pair()])

    def set(self, new_state: Tensor, device: int) -> None:
        """It takes either part of the state too. The pair alone is what a real device would have saved."""
        with unobserved():
            size = len(torch.get_rng_state())
            if len(new_state) != PAIR.size:
                self.source(device).set_state(new_state[:size].clone())
            if len(new_state) != size:
                self._seed, self._offset = PAIR.unpack(bytes(new_state[-PAIR.size :].tolist()))

    def has_a_say(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a random operator may need `draw`."""
        return bool(self.own) or any(isinstance(each, _Generator) for each in (*args, *kwargs.values()))

    def draw(self, operator: Any, device: int | None, /, *args: Any, **kwargs: Any) -> Any:
        """Run a random operator for a device, or for the host."""

        def without_default(value: Any) -> Any:
            return (
                None if isinstance(value, _Generator) and generator_key(value) in self.default_keys else value
            )

        with self.lent_to(device):
            return operator(
                *map(without_default, args),
                **{name: without_default(value) for name, value in kwargs.items()},
            )

    @contextmanager
    def lent_to(self, device: int | None) -> Iterator[None]:
        """Inside, the CPU's generator has the state of the device's own, if there is one."""
        with self._lock if self.own else nullcontext():
            if device is None or device not in self.own or self._is_lent:
                yield
                return
            with self._lent(self.own[device]):
                yield

    @contextmanager
    def _lent(self, generator: torch.Generator) -> Iterator[None]:
        with unobserved():
            before = torch.get_rng_state()
            torch.set_rng_state(generator.get_state())
        outer, self._is_lent = self._is_lent, True
        try:
            yield
        finally:
            self._is_lent = outer
            with unobserved():
                generator.set_state(torch.get_rng_state())
                torch.set_rng_state(before)

    @contextmanager
    def drawing(self, start: int, size: int, generator: torch.Generator | None = None) -> Iterator[None]:
        """For this rank's part, which begins at `start` in a tensor of `size` elements."""
        with unobserved():
            if generator is None:
                position = PAIR.pack(self._seed, self._offset + start)
                self._offset += size
            else:
                position = PAIR.pack(int(torch.randint(2**62, (), generator=generator)), start)
        with self._lent(_Generator().manual_seed(mixed_seed(position))):
            yield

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
            return torch.tensor(list(PAIR.pack(self._seed, self._offset)), dtype=torch.uint8)
