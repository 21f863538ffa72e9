"""The ways in which a program can name a device."""

from __future__ import annotations

from typing import Any

import torch

from asyncgert.frontends.torch.private import no_function_mode
from asyncgert.frontends.torch.simulation import Simulation


class NpuDevice(str):
    """`torch.device("npu")`. It is a string, since torch could not unlearn a new device type afterwards."""

    type = "npu"

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(self[4:]) if self[4:] else None

    def __repr__(self) -> str:
        return "device(type='npu')" if self.index is None else f"device(type='npu', index={self.index})"


def accelerator(simulation: Simulation, index: int | None = 0) -> Any:
    if simulation.device_type == "npu":
        return NpuDevice("npu" if index is None else f"npu:{index}")
    with no_function_mode():
        return torch.device("cuda" if index is None else f"cuda:{index}")


def type_of(simulation: Simulation, device: Any) -> str:
    """The type of a `device` argument, where an index, "cuda" and "npu" all mean the simulated one."""
    if isinstance(device, int):
        kind, index = simulation.device_type, str(max(device, 0))
    else:
        kind, _, index = str(device).partition(":")
    if kind not in ("cuda", "npu"):
        return kind
    if kind == "npu":
        simulation.choose_npu()
        if simulation.device_type != "npu":
            simulation.refuse("an NPU program under a CUDA profile", 'Use the profile "ascend".')
    if index not in ("", "0"):
        simulation.refuse(f"a second device, {kind}:{index}", "Run the program on device 0 alone.")
    return simulation.device_type


def is_accelerator(simulation: Simulation, device: Any) -> bool:
    return type_of(simulation, device) == simulation.device_type


def require_accelerator(simulation: Simulation, device: Any) -> None:
    if device is not None and not is_accelerator(simulation, device):
        raise ValueError(f"Expected a {simulation.device_type} device, not {device}")
