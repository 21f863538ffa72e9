"""Patches for the ways in which a tensor subclass can name a device without passing either mode.

A tensor that torch believed to be on a device which this build lacks would abort the process, as soon as
autograd met it. So wrappers and fake tensors are made on the CPU too, and we note the device that they claim.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch.devices import accelerator, place_of
from asyncgert.frontends.torch.functions import FunctionMode
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import FakeTensor, function_modes, has_function_mode, no_function_mode
from asyncgert.frontends.torch.simulation import Simulation

Original = Callable[..., Any]


def install(patches: Patches, simulation: Simulation, functions: FunctionMode) -> None:
    # With the position of each one's `device` argument.
    for owner, name, position in (Tensor, "_make_wrapper_subclass", 7), (FakeTensor, "__new__", 3):
        patches.set(owner, name, staticmethod(partial(_make, simulation, getattr(owner, name), position)))
    device = vars(FakeTensor)["device"]
    patches.set(FakeTensor, "device", device.getter(partial(_fake_device, simulation, device.fget)))
    patches.wrap(torch._C, "_skip_one_hop_torch_function", partial(_redispatch, functions))


def _make(simulation: Simulation, make: Original, position: int, /, *args: Any, **kwargs: Any) -> Any:
    is_positional = len(args) > position
    device = args[position] if is_positional else kwargs.get("device")
    if device is None or (place := place_of(simulation, device)) is None:
        return make(*args, **kwargs)
    with no_function_mode():
        cpu = torch.device("cpu")
        if is_positional:
            tensor = make(*args[:position], cpu, *args[position + 1 :], **kwargs)
        else:
            tensor = make(*args, **{**kwargs, "device": cpu})
        simulation.shadows.claim(tensor, place)
    return tensor


def _fake_device(simulation: Simulation, get: Original, tensor: Tensor) -> Any:
    """As with a real tensor, code that runs without the function mode sees the CPU."""
    device = get(tensor)
    if device.type != "cpu" or not has_function_mode():
        return device
    with no_function_mode():
        place = simulation.shadows.first_device(tensor)
    return device if place is None else accelerator(simulation, place.device)


def _redispatch(
    functions: FunctionMode, skip: Original, func: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """A subclass means to pass by its own `__torch_function__`, and would pass by our mode as well."""
    if type(func) is FunctionType or function_modes()[-1:] != [functions]:
        return skip(func, types, args, kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs or {})
