"""Stand-ins for a device's generators and for `torch.cuda.random`. Their numbers: `../randomness.py`."""

from __future__ import annotations

import struct
from typing import Any, Self

import torch
from torch import Tensor

from asyncgert.frontends.torch.devices import accelerator, index_of, place_of
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import generator_key, unobserved
from asyncgert.frontends.torch.randomness import PAIR, mixed_seed
from asyncgert.frontends.torch.simulation import Simulation, active

_TorchGenerator = torch.Generator
_OFFSET_STEP = 4  # CUDA's offsets are multiples of this


class DeviceGenerator(_TorchGenerator):
    """A CPU generator that says it is the device's.

    CUDA's has an offset, by which a program can go back to an earlier state. Here an offset is only a name,
    which a state gets when the program first asks for one.
    """

    _device: Any
    _states: dict[tuple[int, int], Tensor]  # by their seeds and offsets

    def __new__(cls, device: Any) -> Self:
        self = super().__new__(cls)
        self._device, self._states = device, {}
        return self

    def __reduce__(self) -> Any:
        return _restored, (self._device, self.get_state())

    @property
    def device(self) -> Any:  # type: ignore[override]
        return self._device

    def clone_state(self) -> DeviceGenerator:
        return _restored(self._device, self.get_state())

    def set_state(self, new_state: Tensor) -> Self:
        """It also takes what `get_rng_state` gives, and what a real device would have saved."""
        with unobserved():
            if len(new_state) == PAIR.size:
                super().manual_seed(mixed_seed(bytes(new_state.tolist())))
            else:
                super().set_state(new_state[: len(super().get_state())].clone())
        return self

    def get_offset(self) -> int:
        seed, state = self.initial_seed(), self.get_state()
        with unobserved():
            known = {offset: each for (other, offset), each in self._states.items() if other == seed}
            offset = next((offset for offset, each in known.items() if each.equal(state)), None)
            if offset is None:
                is_fresh = _TorchGenerator.get_state(_TorchGenerator().manual_seed(seed)).equal(
                    state[: len(torch.get_rng_state())]
                )
                offset = 0 if is_fresh else max(known, default=0) + _OFFSET_STEP
        self._states[seed, offset] = state
        return offset

    def set_offset(self, offset: int) -> Self:
        seed = self.initial_seed()
        if (seed, offset) not in self._states:
            with unobserved():
                start = mixed_seed(PAIR.pack(seed, offset)) if offset else seed
                state = _TorchGenerator().manual_seed(start).get_state()
                state[:8] = torch.tensor(list(struct.pack("Q", seed)))  # the state begins with `initial_seed`
            self._states[seed, offset] = state
        return self.set_state(self._states[seed, offset])


def _restored(device: Any, state: Tensor) -> DeviceGenerator:
    return DeviceGenerator(device).set_state(state)


class DefaultGenerator(DeviceGenerator):
    """One of `default_generators`. Its own state is never used: it stands for what its device draws from."""

    def manual_seed(self, seed: int) -> Self:
        active().random.manual_seed(seed, [self.device.index])
        return self

    def seed(self) -> int:
        self.manual_seed(seed := _TorchGenerator().seed())
        return seed

    def initial_seed(self) -> int:
        return active().random.source(self.device.index).initial_seed()

    def get_state(self) -> Tensor:
        return active().random.get(self.device.index)

    def set_state(self, new_state: Tensor) -> Self:
        active().random.set(new_state, self.device.index)
        return self

    def graphsafe_get_state(self) -> Any:
        """A generator that shares this one's state, and keeps it when this one is given another."""
        own = active().random.own
        if not isinstance(own.get(self.device.index), DeviceGenerator):
            own[self.device.index] = self.clone_state()
        return own[self.device.index]

    def graphsafe_set_state(self, state: Any) -> Self:
        if state is not self:
            active().random.own[self.device.index] = state
        return self


class _LikeGenerator(type(_TorchGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _TorchGenerator)


class Generator(_TorchGenerator, metaclass=_LikeGenerator):
    """For `torch.Generator`."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if Simulation.current is None or (place := place_of(active(), device)) is None:
            return _TorchGenerator(device)
        has_index = isinstance(device, int) or ":" in str(device)
        return DeviceGenerator(accelerator(active(), place.device if has_index else None))


def _manual_seed_all(seed: int) -> None:
    if (simulation := Simulation.current) is not None:  # a DataLoader's worker seeds every device too
        simulation.random.manual_seed(seed, range(len(simulation.devices)))


def _manual_seed(seed: int) -> None:
    if (simulation := Simulation.current) is not None:
        simulation.random.manual_seed(seed, [simulation.current_device])


STAND_INS: dict[str, Any] = {
    "get_rng_state": lambda device=None: active().random.get(index_of(active(), device)),
    "set_rng_state": lambda new_state, device=None: active().random.set(
        new_state, index_of(active(), device)
    ),
    "manual_seed": _manual_seed,
    "manual_seed_all": _manual_seed_all,
    "seed": lambda: _manual_seed(_TorchGenerator().seed()),
    "seed_all": lambda: _manual_seed_all(_TorchGenerator().seed()),
    "initial_seed": lambda: active().random.source(active().current_device).initial_seed(),
}


def install(patches: Patches, simulation: Simulation) -> None:
    def seed_everything(manual_seed: Any, seed: int) -> Any:
        generator = manual_seed(seed)
        simulation.random.own.clear()
        return generator

    defaults = tuple(
        DefaultGenerator(accelerator(simulation, index)) for index in range(len(simulation.devices))
    )
    simulation.random.default_keys.update(map(generator_key, defaults))
    patches.set(torch.cuda, "default_generators", defaults)
    patches.add(torch._C, "_accelerator_getDefaultGenerator", defaults.__getitem__)
    patches.wrap(torch.random, "_manual_seed_impl", seed_everything)
    if torch.distributed.is_available():
        simulation.random.serve_dtensor(patches)
