"""Copies of a tensor to the device, to the host and to pinned memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch_streams.simulation import Simulation
from asyncgert.frontends.torch_streams.storages import Place


def move(simulation: Simulation, tensor: Tensor, place: Place, non_blocking: bool = False) -> Tensor:
    """`tensor` itself if it is there already. Pinned memory counts as the host's."""
    source = simulation.storages.place(tensor)
    if source is place or (source is Place.PINNED and place is Place.HOST):
        return tensor
    if place is Place.HOST and non_blocking:
        place = Place.PINNED
    if tensor.requires_grad and torch.is_grad_enabled():
        moved: Tensor = Transfer.apply(tensor, simulation, place, non_blocking)  # type: ignore[no-untyped-call]
        return moved
    return _copy(simulation, tensor, place, non_blocking)


def _copy(simulation: Simulation, tensor: Tensor, place: Place, non_blocking: bool) -> Tensor:
    simulation.thread.target = place
    try:
        copy = torch.empty_like(tensor, device="cpu")
    finally:
        simulation.thread.target = None
    return copy.copy_(tensor, non_blocking)


class Transfer(torch.autograd.Function):
    """To torch both ends are the CPU, so its own derivative would not carry the gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, simulation: Simulation, place: Place, non_blocking: bool) -> Tensor:
        ctx.source = 0 if simulation.on_device(tensor) else "cpu"
        return _copy(simulation, tensor, place, non_blocking)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        is_checked = Simulation.current is not None
        return gradient.to(ctx.source) if is_checked else gradient, None, None, None
