"""Custom kernels, which say for themselves what they touch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from asyncgert.device import Buffer
from asyncgert.errors import DeviceArgumentError
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.storages import Place, tensors_in


def tensor_list(tensors: Iterable[Tensor], role: str) -> list[Tensor]:
    listed = None if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable) else list(tensors)
    if listed is None or not all(isinstance(tensor, Tensor) for tensor in listed):
        raise DeviceArgumentError(f"`{role}` is a list of tensors; write `{role}=[tensor]`")
    return listed


def launch_kernel(work: Callable[[], Any], reads: list[Tensor], writes: list[Tensor], name: str) -> Any:
    simulation = Simulation.current
    if simulation is None:
        return work()
    read, written = _regions(simulation, reads, name), _regions(simulation, writes, name)
    with simulation, torch._C.DisableTorchFunction():
        blocks = [simulation.storages.block(tensor) for tensor in (*reads, *writes)]
        simulation.look_at_aliases(blocks)
        first_new = simulation.controls.call_count
    thread = simulation.thread
    outer, thread.in_kernel = thread.in_kernel, True
    try:
        result = work()
    finally:
        thread.in_kernel = outer
    with simulation, torch._C.DisableTorchFunction():
        simulation.aliases.accept(blocks)
        for block in map(simulation.storages.block, tensors_in(result)):
            if block and block.place is Place.DEVICE and block.buffer.allocation.made.id > first_new:
                written.append(block.buffer)
        simulation.launch(name, read, written, simulation.device.profile.launch_overhead)
        for block in blocks:
            if block and block.place is Place.PINNED:
                simulation.in_flight(block)
                block.met_a_kernel = True
    return result


def _regions(simulation: Simulation, tensors: list[Tensor], name: str) -> list[Buffer]:
    regions = []
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            block = simulation.storages.block(tensor)
            if block is None or block.place is Place.HOST:
                raise DeviceArgumentError(
                    f"the kernel {name!r} cannot reach a tensor in ordinary CPU memory; "
                    "move it to the device, or pin it"
                )
            regions.append(block.region(tensor))
    return regions
