"""One call of a Triton kernel, as a launch."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from asyncgert.device import Buffer
from asyncgert.device.lowlevel import Region
from asyncgert.frontends.torch.kernels import reachable, report_kernel
from asyncgert.frontends.torch.private import (
    fake_mode,
    has_operator_mode,
    no_function_mode,
    storage_key,
    unobserved,
)
from asyncgert.frontends.torch.recording import Recording
from asyncgert.frontends.torch.shadows import Shadow
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.triton.language import KernelCall
from asyncgert.frontends.torch.triton.memory import Memory, Touched
from asyncgert.frontends.torch.wrappers import is_wrapper

_REMEDY = "While checking, replace it with torch's operators, or describe it with ag.torch_launch."


def launch(
    simulation: Simulation, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> None:
    if warmup or fake_mode():
        return
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    signature, name = inspect.signature(kernel.fn), kernel.fn.__name__
    # The other names, such as `num_warps`, are for the compiler.
    bound = signature.bind(*args, **{key: kwargs[key] for key in kwargs.keys() & signature.parameters.keys()})
    bound.apply_defaults()
    sizes = tuple(map(operator.index, grid(bound.arguments) if callable(grid) else grid))
    if not math.prod(sizes):
        return
    with simulation, no_function_mode():
        tensors: list[Tensor] = []
        call = KernelCall(kernel, bound.arguments, sizes, tensors)
        if any(map(is_wrapper, tensors)):
            simulation.refuse(f"the Triton kernel {name!r} on a subclass that wraps tensors", _REMEDY)
        if not has_operator_mode():  # in a custom operator, which is reported as a whole
            _run(simulation, call, tensors, [storage_key(each.untyped_storage()) for each in tensors])
            return
        owners = [reachable(simulation, each, name) if each.numel() else None for each in tensors]
        shadows = list(filter(None, owners))
        simulation.look_at_aliases(shadows)
        recording = simulation.recording_on(simulation.current_device)
        for shadow in shadows:
            simulation.await_values(shadow)
        for other in simulation.recordings.values() if recording is None else ():
            other.take_back(shadows)
        touched = _run(simulation, call, tensors, owners, recording)
        simulation.aliases.accept(touched)
        reads = {shadow: Region(shadow.buffer, each.reads) for shadow, each in touched.items()}
        writes = {shadow: Region(shadow.buffer, each.writes) for shadow, each in touched.items()}
        if recording is None:
            report_kernel(simulation, name, list(touched), _not_empty(reads), _not_empty(writes))
        else:  # a replay may touch what this run has not
            report_kernel(simulation, name, list(touched), list(reads.values()), list(writes.values()))
            recording.add(_Replay(simulation, recording, call, owners, reads, writes), (tensors,), {})


def _run(
    simulation: Simulation,
    call: KernelCall,
    tensors: list[Tensor],
    owners: Sequence[Any],
    capture: Recording | None = None,
) -> dict[Shadow, Touched]:
    """`owners` has a key for each tensor's storage, normally its shadow, or None to leave it out."""
    with unobserved():
        memory = Memory(
            simulation,
            {shadow: each for shadow, each in zip(owners, tensors, strict=True) if shadow},
            capture,
        )
        try:
            call.run([tensor.data_ptr() for tensor in tensors], memory)
        except Exception as error:
            simulation.refuse(f"the Triton kernel {call.name!r}, which {call.explain(error)}", _REMEDY)
        return memory.finish(call.name)


def _not_empty(regions: dict[Shadow, Region]) -> list[Buffer]:
    return [region for region in regions.values() if region.byte_ranges()]


@dataclass
class _Replay:
    """Runs a captured kernel again, and moves its regions to the bytes that it touches this time."""

    simulation: Simulation
    recording: Recording
    call: KernelCall
    owners: list[Shadow | None]
    reads: dict[Shadow, Region]
    writes: dict[Shadow, Region]

    def __call__(self, tensors: list[Tensor]) -> None:
        touched = _run(self.simulation, self.call, tensors, self.owners)
        is_followed = touched.keys() <= self.reads.keys()
        for shadow in self.reads:
            now = touched.get(shadow, Touched([], []))
            for region, ranges in (self.reads[shadow], now.reads), (self.writes[shadow], now.writes):
                if self.recording.moves_regions:
                    region.move_to(ranges)
                else:
                    is_followed &= list(region.byte_ranges()) == ranges
        if not is_followed:
            self.simulation.skip(f"what the Triton kernel {self.call.name!r} touches, unlike in its capture")
