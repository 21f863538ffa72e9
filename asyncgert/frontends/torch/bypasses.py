"""Patches for the parts of torch that bypass both of its modes, or that take every tensor for the CPU's.

Each wrapper gets the simulation, then torch's original, and then the arguments of the call.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch._dynamo.eval_frame  # now: imported during a check, it would keep our stand-ins for good
import torch.cuda.nccl
import torch.utils.checkpoint
from torch import UntypedStorage
from torch.autograd.function import Function, _SingleLevelFunction

from asyncgert.frontends.torch import parallel
from asyncgert.frontends.torch.accumulators import note_new_nodes
from asyncgert.frontends.torch.backward import run_backward
from asyncgert.frontends.torch.devices import accelerator, place_of
from asyncgert.frontends.torch.functions import FunctionMode
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import function_modes, next_node_number, no_function_mode, storage_key
from asyncgert.frontends.torch.shadows import TORCH_FOLDER, Place, Shadow, is_on_device
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.source import users_line

Original = Callable[..., Any]


def install(patches: Patches, simulation: Simulation, functions: FunctionMode) -> None:
    def backward(engine: Original, *args: Any, **kwargs: Any) -> Any:
        with functions.for_callbacks():
            return run_backward(simulation, engine, *args, **kwargs)

    def push_hooks(push: Original, pack: Original, unpack: Original) -> None:
        push(functions.for_callbacks()(pack), functions.for_callbacks()(unpack))

    wrappers: list[tuple[Any, str, Original]] = [
        (torch.autograd, "_engine_run_backward", backward),
        (torch._C._autograd, "_push_saved_tensors_default_hooks", push_hooks),
        (torch._C, "_group_tensors_by_device_and_dtype", partial(_group_tensors, simulation)),
        (torch._dynamo.eval_frame, "_callback_from_stance", partial(_list_compiled, simulation)),
        (torch._C, "_set_deterministic_fill_uninitialized_memory", partial(_ask_for_fills, simulation)),
        (torch.utils.checkpoint, "_get_device_module", partial(_module_for_checkpoint, simulation)),
        (torch.serialization, "location_tag", partial(_save_storage, simulation)),
        (torch.serialization, "default_restore_location", partial(_load_storage, simulation)),
        (UntypedStorage, "clone", partial(_clone_storage, simulation)),
        (UntypedStorage, "cpu", partial(_download_storage, simulation)),
        (UntypedStorage, "__getitem__", partial(_index_storage, simulation)),
        (UntypedStorage, "resize_", partial(_resize_storage, simulation)),
    ]
    for owner, name, around in wrappers:
        patches.wrap(owner, name, around)
    patches.set(_SingleLevelFunction, "apply", classmethod(_apply_function))
    if not isinstance(vars(Function)["apply"], classmethod):  # since torch 2.14 it goes straight to C++
        patches.set(Function, "apply", classmethod(_apply_function))
    for name, answer in ("device", lambda device: device), ("is_cuda", lambda device: device.type == "cuda"):
        original = getattr(UntypedStorage, name).__get__
        patches.set(UntypedStorage, name, property(partial(_locate_storage, simulation, original, answer)))
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    patches.set(torch._C, "DisableTorchFunction", partial(_disable_overrides, functions))
    for name, stand_in in parallel.STAND_INS.items():
        patches.add(torch._C, name, stand_in)
    patches.set(torch.cuda.nccl, "is_available", lambda tensors: False)  # without torch's warning
    patches.set(vars(torch.backends.cudnn)["m"], "is_acceptable", lambda tensor: False)


def _disable_overrides(functions: FunctionMode) -> Any:
    """A program means to get past its subclasses. Lifting our mode too would show the CPU behind `cuda`."""
    is_torchs = sys._getframe(1).f_code.co_filename.startswith(TORCH_FOLDER)
    if is_torchs or function_modes() != [functions]:
        return no_function_mode()
    return torch._C.DisableTorchFunctionSubclass()


def _apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Custom autograd functions pass here. A library may keep this as its `apply` beyond the check."""
    first_node = next_node_number()
    result = super(_SingleLevelFunction, cls).apply(*args, **kwargs)
    if Simulation.current is not None:
        note_new_nodes(Simulation.current, result, first_node, is_custom=True)
    return result


def _module_for_checkpoint(simulation: Simulation, find: Original, device: str = "cuda") -> Any:
    """It saves a device's random state only if the device has started, which torch must not believe."""
    module = find(device)
    if device != simulation.device_type:
        return module
    started = ModuleType(module.__name__)
    vars(started).update(_initialized=True, __getattr__=partial(getattr, module))
    return started


def _ask_for_fills(simulation: Simulation, set_fills: Original, fills: bool) -> None:
    set_fills(fills)
    simulation.asked_for_fills = True


def _group_tensors(simulation: Simulation, group: Original, lists: Any, with_indices: bool = False) -> Any:
    """Optimisers and gradient clipping move their scalars to the device that this names."""
    groups = {}
    with no_function_mode():
        for (device, dtype), (columns, indices) in group(lists, True).items():
            by_place: defaultdict[Place | None, list[int]] = defaultdict(list)
            for row, first in enumerate(columns[0]):
                by_place[simulation.shadows.first_device(first)].append(row)
            for place, rows in by_place.items():
                groups[device if place is None else accelerator(simulation, place.device), dtype] = (
                    [[column[row] for row in rows] if column else [] for column in columns],
                    [indices[row] for row in rows] if with_indices else [],
                )
    return groups


def _list_compiled(simulation: Simulation, choose: Original, compiler: Any) -> Any:
    if compiler not in (None, False):
        simulation.skip("the kernels of torch.compile; the function ran eagerly in their place")
    return choose(compiler)


def _shadow(simulation: Simulation, storage: Any) -> Shadow | None:
    return simulation.shadows.live.get(storage_key(getattr(storage, "_untyped_storage", storage)))


def _locate_storage(simulation: Simulation, original: Original, answer: Original, storage: Any) -> Any:
    """torch's own code is told the truth, as it would go on to make storages on the real device."""
    if is_on_device(shadow := _shadow(simulation, storage)):
        file = users_line().file
        if not file.startswith(TORCH_FOLDER) or file.startswith(os.path.join(*TORCH_FOLDER, "distributed")):
            return answer(accelerator(simulation, shadow.place.device))
    return original(storage)


def _save_storage(simulation: Simulation, location_tag: Original, storage: Any) -> Any:
    if shadow := _shadow(simulation, storage):
        simulation.host_reads("save", shadow, shadow.buffer)
    if simulation.shapes_only is not None:
        simulation.shapes_only.steers("save", [getattr(storage, "_untyped_storage", storage)])
    return (
        str(accelerator(simulation, shadow.place.device)) if is_on_device(shadow) else location_tag(storage)
    )


def _load_storage(simulation: Simulation, restore: Original, storage: Any, location: str) -> Any:
    if (place := place_of(simulation, location)) is None:
        return restore(storage, location)
    with simulation:
        shadow = simulation.adopt(getattr(storage, "_untyped_storage", storage), place)
        if shadow.nbytes:
            stream = simulation.stream_on(place.device)
            simulation.launch(stream, "load", [], [shadow.buffer])
            simulation.synchronize(stream)
    return storage


def _clone_storage(simulation: Simulation, clone: Original, storage: UntypedStorage) -> Any:
    """`copy.deepcopy` comes this way."""
    if not is_on_device(shadow := _shadow(simulation, storage)):
        return clone(storage)
    copy = UntypedStorage(storage.nbytes())  # type: ignore[no-untyped-call]
    with simulation:
        simulation.adopt(copy, shadow.place)
    return copy.copy_(storage)


def _download_storage(simulation: Simulation, cpu: Original, storage: UntypedStorage) -> Any:
    if not is_on_device(_shadow(simulation, storage)):
        return cpu(storage)
    return UntypedStorage(storage.nbytes()).copy_(storage)  # type: ignore[no-untyped-call]


def _index_storage(simulation: Simulation, index: Original, storage: UntypedStorage, key: Any) -> Any:
    """A slice is a new storage over the same bytes, which would pass for the host's."""
    if _shadow(simulation, storage) and not simulation.thread.in_kernel:
        simulation.skip("what is done with a part of a storage; use a view of the tensor")
    return index(storage, key)


def _resize_storage(simulation: Simulation, resize: Original, storage: UntypedStorage, nbytes: int) -> Any:
    """Sharded training frees a parameter by resizing its storage to nothing."""
    if nbytes and (shadow := _shadow(simulation, storage)):
        simulation.await_values(shadow)
    result = resize(storage, nbytes)
    if (shadow := _shadow(simulation, storage)) and shadow.nbytes != nbytes:
        with simulation:
            simulation.resized(storage, shadow)
    return result
