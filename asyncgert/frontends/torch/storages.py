"""The device's buffer for each storage. To torch every tensor is on the CPU, and only this knows better."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import Region
from asyncgert.frontends.torch.regions import Selection, selected_ranges, view_ranges
from asyncgert.frontends.torch.source import user_site
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import Site


class Place(Enum):
    HOST = "pageable"
    PINNED = "pinned"
    DEVICE = "device"


@dataclass(slots=True, eq=False)
class Block:
    place: Place
    buffer: Buffer
    nbytes: int
    storage: weakref.ref[UntypedStorage]
    device_uses: dict[Stream, CheckedOp] = field(default_factory=dict)  # of host memory: each stream's latest
    copied_on: tuple[Stream, ...] = ()  # of pinned memory: the streams that torch holds it back for
    met_a_kernel: bool = False  # of pinned memory: a use that torch's allocator never hears of

    def region(self, tensor: Tensor, selection: Selection | None = None) -> Buffer:
        if selection:
            return Region(self.buffer, selected_ranges(tensor, selection))
        if tensor.nbytes == self.nbytes and tensor.is_contiguous():
            return self.buffer
        return Region(self.buffer, view_ranges(tensor))


class Storages:
    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        # A storage may die in the middle of a device call, so its free waits here for the next one.
        self.dead: deque[tuple[Block, Site]] = deque()

    def add(self, storage: UntypedStorage, place: Place, buffer: Buffer) -> Block:
        key = storage._cdata
        block = Block(place, buffer, storage.nbytes(), weakref.ref(storage, lambda _: self._died(key)))
        self.blocks[key] = block
        return block

    def block(self, tensor: Tensor) -> Block | None:
        storage = storage_of(tensor)
        return None if storage is None else self.blocks.get(storage._cdata)

    def place(self, tensor: Tensor) -> Place:
        block = self.block(tensor)
        return Place.HOST if block is None else block.place

    def any_on_device(self, values: Any) -> bool:
        return any(self.place(tensor) is Place.DEVICE for tensor in tensors_in(values))

    def _died(self, key: int) -> None:
        if block := self.blocks.pop(key, None):
            self.dead.append((block, user_site()))


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None for a tensor without one plain storage, such as a sparse one."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        functorch = torch._C._functorch
        is_wrapped = functorch.is_functorch_wrapped_tensor(tensor)
        return storage_of(functorch.get_unwrapped(tensor)) if is_wrapped else None


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
