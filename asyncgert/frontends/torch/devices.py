"""The ways in which a program can name a device."""

from __future__ import annotations

from typing import Any

import torch

from asyncgert.frontends.torch.private import no_function_mode
from asyncgert.frontends.torch.shadows import Place, Space
from asyncgert.frontends.torch.simulation import Simulation


class NpuDevice(str):
    """`torch.device("npu")`. It is a string, since torch could not unlearn a new device type afterwards."""

    type = "npu"

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(self[4:]) if self[4:] else None

    def __repr__(self) -> str:
        return "device(type='npu')" if self.index is None else f"device(type='npu', index={self.index})"


def accelerator(simulation: Simulation, index: int | None) -> Any:
    if simulation.device_type == "npu":
        return NpuDevice("npu" if index is None else f"npu:{index}")
    with no_function_mode():
        return torch.device("cuda" if index is None else f"cuda:{index}")


def place_of(simulation: Simulation, device: Any) -> Place | None:
    """Which simulated device an argument names, if any. "cuda" and "npu" alone mean the current one."""
    if isinstance(device, int):
        kind, index = simulation.device_type, "" if device < 0 else str(device)
    else:
        kind, _, index = str(device).partition(":")
    if kind not in ("cuda", "npu"):
        return None
    if kind == "npu":
        simulation.choose_npu()
        if simulation.device_type != "npu":
            simulation.refuse("an NPU program under a CUDA profile", 'Use the profile "ascend".')
    if not index:
        return Place(Space.DEVICE, simulation.current_device)
    if not index.isdecimal():
        raise RuntimeError(f"Invalid device string: {str(device)!r}")
    if int(index) >= (count := len(simulation.devices)):
        which = "a second device" if count == 1 else f"a device beyond the {count} that there are"
        needed = int(index) + 1
        simulation.refuse(f"{which}, {kind}:{index}", f"Pass `--devices {needed}`, or `devices={needed}`.")
    return Place(Space.DEVICE, int(index))


def type_of(simulation: Simulation, device: Any) -> str:
    """The type of a `device` argument, where an index, "cuda" and "npu" all mean the simulated one."""
    return simulation.device_type if place_of(simulation, device) else str(device).partition(":")[0]


def index_of(simulation: Simulation, device: Any) -> int:
    """For an argument that must be a simulated device. None means the current one."""
    if device is None:
        return simulation.current_device
    if (place := place_of(simulation, getattr(device, "idx", device))) is None:
        raise ValueError(f"Expected a {simulation.device_type} device, not {device}")
    return place.device
