"""Copies of a tensor to a device, to the host and to pinned memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch.private import (
    fake_mode,
    is_below_autograd,
    no_operator_mode,
    pinned_copy,
    storage_of,
    to_copy,
)
from asyncgert.frontends.torch.shadows import HOST, PINNED, Place, Space
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.wrappers import is_wrapper


def is_there(simulation: Simulation, tensor: Tensor, place: Place) -> bool:
    """Pinned memory counts as the host's."""
    source = simulation.shadows.place(tensor)
    return source == place or (source == PINNED and place == HOST)


def move(
    simulation: Simulation, tensor: Tensor, place: Place, non_blocking: bool = False, **layout: Any
) -> Tensor:
    """`tensor` itself if it is there already. `layout` is the copy's `dtype` and `memory_format`."""
    if is_there(simulation, tensor, place):
        return tensor

    def copy() -> Any:
        if is_wrapper(tensor):
            return _copy_wrapper(simulation, tensor, place, non_blocking, layout)
        target = _empty_like(simulation, tensor, PINNED if place == HOST and non_blocking else place, layout)
        return target.copy_(tensor.resolve_conj().resolve_neg(), non_blocking)

    return with_gradient_sent_back(simulation, tensor, copy)


def with_gradient_sent_back(simulation: Simulation, tensor: Tensor, copy: Callable[[], Tensor]) -> Tensor:
    """The result of `copy`, whose gradient goes to where `tensor` is."""
    if not (tensor.requires_grad and torch.is_grad_enabled()) or is_below_autograd():
        return copy()
    place = simulation.shadows.place(tensor)
    source = place.device if place.space is Space.DEVICE else "cpu"
    moved: Tensor = Transfer.apply(tensor, source, copy)  # type: ignore[no-untyped-call]
    return moved


def _copy_wrapper(
    simulation: Simulation, wrapper: Tensor, place: Place, non_blocking: bool, layout: dict[str, Any]
) -> Any:
    """It moves its inner tensors by itself, when it gets the operator that torch would send."""
    if place == PINNED:
        return pinned_copy(wrapper)
    options = {"dtype": layout.get("dtype") or wrapper.dtype, "memory_format": layout.get("memory_format")}
    simulation.thread.target = place
    try:
        return to_copy(wrapper, layout=wrapper.layout, device="cpu", non_blocking=non_blocking, **options)
    finally:
        simulation.thread.target = None


def _empty_like(simulation: Simulation, tensor: Tensor, place: Place, layout: dict[str, Any]) -> Tensor:
    if (
        type(tensor) is not Tensor
        or tensor.layout is not torch.strided
        or simulation.fills_empty
        or fake_mode()
    ):
        simulation.thread.target = place
        try:
            return torch.empty_like(tensor, device="cpu", **layout)
        finally:
            simulation.thread.target = None
    # The common case has only an allocation to report, and going through our mode would double its cost.
    with no_operator_mode():
        target = torch.empty_like(tensor, device="cpu", **layout)
    if place != HOST and (storage := storage_of(target)) is not None:
        with simulation:
            simulation.adopt(storage, place)
    return target


class Transfer(torch.autograd.Function):
    """To torch both ends are the CPU, so its own derivative would not carry the gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: int | str, copy: Callable[[], Tensor]) -> Tensor:
        ctx.source, ctx.dtype = source, tensor.dtype
        return copy()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if gradient.is_complex() and not ctx.dtype.is_complex:
            gradient = gradient.real
        is_checked = Simulation.current is not None
        return gradient.to(ctx.source if is_checked else "cpu", ctx.dtype), None, None
