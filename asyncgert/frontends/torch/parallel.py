"""The copies behind `DataParallel` and `torch.cuda.comm`, which a CPU build of torch lacks.

Each is made of the calls that torch's own makes where it has no NCCL.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def scatter(
    tensor: Tensor,
    devices: Sequence[int],
    sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[Any] | None,
) -> list[Tensor]:
    if sizes and len(sizes) != len(devices):
        raise RuntimeError(f"Expected as many chunk sizes as devices, not {len(sizes)} and {len(devices)}")
    chunks = torch.split(tensor, list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    moved = []
    for chunk, device, stream in zip(chunks, devices, streams or [None] * len(devices), strict=False):
        with _on(stream, device):
            moved.append(chunk.to(device, non_blocking=True))
    return moved


def scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Sequence[Any] | None) -> Any:
    chunks = torch.split(tensor, [target.size(dim) for target in out], dim)
    for chunk, target, stream in zip(chunks, out, streams or [None] * len(out), strict=True):
        with _on(stream, target.get_device()):
            target.copy_(chunk, non_blocking=True)
    return out


def _on(stream: Any, device: int) -> Any:
    if stream is not None and stream.device_index != device:
        raise RuntimeError(f"Expected a stream of device {device}, not of device {stream.device_index}")
    return nullcontext() if stream is None else stream


def gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    out = torch.empty(shape, dtype=tensors[0].dtype, device="cpu" if destination < 0 else destination)
    return gather_out(tensors, out, dim)


def gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    targets = torch.split(out, [each.size(dim) for each in tensors], dim)
    for tensor, target in zip(tensors, targets, strict=True):
        if tensor.shape != target.shape:  # `copy_` would broadcast
            raise RuntimeError(f"Expected to gather the shape {list(target.shape)}, not {list(tensor.shape)}")
        target.copy_(tensor, non_blocking=not out.is_cpu)
    return out


def broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(device, non_blocking=True) for device in devices]


def broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return [target.copy_(tensor, non_blocking=True) for target in out]


def broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [list(tensors), *([each.detach().to(device) for each in tensors] for device in devices[1:])]


STAND_INS = {
    f"_{function.__name__}": function
    for function in (scatter, scatter_out, gather, gather_out, broadcast, broadcast_out, broadcast_coalesced)
}
