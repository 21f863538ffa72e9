"""Patches for tensor subclasses, which have ways to name a device without passing either mode.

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

if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

Original = Callable[..., Any]


def install(patches: Patches, simulation: Simulation, functions: FunctionMode) -> None:
    # With the position of each one's `device` argument.
    for owner, name, position in (Tensor, "_make_wrapper_subclass", 7), (FakeTensor, "__new__", 3):
        patches.set(owner, name, staticmethod(partial(_make, simulation, getattr(owner, name), position)))
    device = vars(FakeTensor)["device"]
    patches.set(FakeTensor, "device", device.getter(partial(_fake_device, simulation, device.fget)))
    patches.wrap(torch._C, "_skip_one_hop_torch_function", partial(_redispatch, functions))
    if torch.distributed.is_available():
        _shard_attention(patches)


def _shard_attention(patches: Patches) -> None:
    """DTensor can split a device's attention operators, but not the CPU's, which run in their place."""
    aten, propagator = torch.ops.aten, DTensor._op_dispatcher.sharding_propagator
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for operator, inputs, outputs in (forward, 3, 2), (backward, 6, 3):
        if operator not in propagator.op_strategy_funcs:
            register_sharding(operator)(partial(_attention_splits, inputs, outputs))
            patches.callback(propagator.op_strategy_funcs.pop, operator)


def _attention_splits(inputs: int, outputs: int, *args: Any, attn_mask: Any = None, **options: Any) -> Any:
    """Each gives the placements of the outputs and of the inputs: whole, by the batch, or by the heads."""
    splits = []
    for dim in None, 0, 1:
        placement = Replicate() if dim is None else Shard(dim)
        mask = []
        if attn_mask is not None:
            is_shared = dim is None or attn_mask.ndim < 4 or attn_mask.shape[dim] == 1
            mask = [Replicate() if is_shared else placement]
        splits.append(([placement] * outputs, [placement] * inputs + mask))
    return splits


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
