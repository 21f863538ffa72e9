"""Custom kernels, which say for themselves what they touch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from asyncgert.device import Buffer
from asyncgert.errors import DeviceArgumentError
from asyncgert.frontends.torch.private import no_function_mode
from asyncgert.frontends.torch.shadows import Shadow, Space, is_on_device, tensors_in
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.wrappers import plain_tensors


def tensor_list(tensors: Iterable[Tensor], role: str) -> list[Tensor]:
    listed = None if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable) else list(tensors)
    if listed is None or not all(isinstance(tensor, Tensor) for tensor in listed):
        raise DeviceArgumentError(f"`{role}` is a list of tensors; write `{role}=[tensor]`")
    return listed


def launch_kernel(work: Callable[[], Any], reads: list[Tensor], writes: list[Tensor], name: str) -> Any:
    """Run `work` unobserved, and report it as one launch. It also writes the new tensors that it returns."""
    simulation = Simulation.current
    if simulation is None:
        return work()
    with simulation, no_function_mode():
        reads, writes = plain_tensors(reads), plain_tensors(writes)
        shadows = [reachable(simulation, tensor, name) for tensor in (*reads, *writes)]
        regions = list(map(Shadow.region, shadows, (*reads, *writes)))
        read, written = regions[: len(reads)], regions[len(reads) :]
        simulation.look_at_aliases(shadows)
        first_new = simulation.controls.call_count
    thread = simulation.thread
    outer, thread.in_kernel = thread.in_kernel, True
    try:
        result = work()
    finally:
        thread.in_kernel = outer
    with simulation, no_function_mode():
        simulation.aliases.accept(shadows)
        for shadow in map(simulation.shadows.of, plain_tensors(tensors_in(result))):
            if is_on_device(shadow) and shadow.buffer.allocation.made.id > first_new:
                written.append(shadow.buffer)
        report_kernel(simulation, name, shadows, read, written)
    return result


def report_kernel(
    simulation: Simulation, name: str, shadows: list[Shadow], read: list[Buffer], written: list[Buffer]
) -> None:
    """One launch on the current stream, of a kernel that was given `shadows`."""
    stream = simulation.stream
    if any(shadow.space is Space.DEVICE and shadow.place.device != stream.device.index for shadow in shadows):
        simulation.skip(f"whether the kernel {name!r} can reach the memory of another device")
    simulation.launch(stream, name, read, written, simulation.device.profile.launch_overhead)
    for shadow in shadows:
        if shadow.space is Space.PINNED:
            simulation.in_flight(shadow, stream)
            shadow.used_by_kernel = True


def reachable(simulation: Simulation, tensor: Tensor, name: str) -> Shadow:
    shadow = simulation.shadows.of(tensor)
    if shadow is None or shadow.space is Space.HOST:
        raise DeviceArgumentError(
            f"the kernel {name!r} cannot reach a tensor in ordinary CPU memory; "
            "move it to the device, or pin it"
        )
    return shadow
