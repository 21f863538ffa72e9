"""The shadow of each storage: where the program believes it to be, and the buffer that stands for it.

The values stay in torch's CPU storage. The buffer exists only so that the checker can be told which of its
bytes are touched. Tensors that share a storage share its shadow. A storage without one is plain host memory.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import Region
from asyncgert.frontends.torch.private import storage_key, storage_of
from asyncgert.frontends.torch.regions import Selection, selected_ranges, view_ranges
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import Site
from asyncgert.source import users_frame

TORCH_FOLDER = (os.path.dirname(torch.__file__) + os.sep,)  # its lines are not the user's


class Space(Enum):
    HOST = "pageable"
    PINNED = "pinned"
    DEVICE = "device"


@dataclass(slots=True, eq=False)
class Shadow:
    space: Space
    buffer: Buffer
    nbytes: int
    storage: weakref.ref[UntypedStorage]
    device_uses: dict[Stream, CheckedOp] = field(default_factory=dict)  # of host memory: each stream's latest
    copied_on: tuple[Stream, ...] = ()  # of pinned memory: the streams that torch holds it back for
    used_by_kernel: bool = False  # of pinned memory: a use that torch's allocator never hears of

    def region(self, tensor: Tensor, selection: Selection | None = None) -> Buffer:
        if selection:
            return Region(self.buffer, selected_ranges(tensor, selection))
        if tensor.nbytes == self.nbytes and tensor.is_contiguous():
            return self.buffer
        return Region(self.buffer, view_ranges(tensor))


class Shadows:
    def __init__(self) -> None:
        self.live: dict[int, Shadow] = {}  # by `storage_key`
        # A storage may die in the middle of a device call, so its free waits here until the next call begins.
        self.dead: deque[tuple[Shadow, Site]] = deque()

    def add(self, storage: UntypedStorage, space: Space, buffer: Buffer) -> Shadow:
        key = storage_key(storage)
        shadow = Shadow(space, buffer, storage.nbytes(), weakref.ref(storage, lambda _: self._died(key)))
        self.live[key] = shadow
        return shadow

    def of(self, tensor: Tensor) -> Shadow | None:
        storage = storage_of(tensor)
        return None if storage is None else self.live.get(storage_key(storage))

    def space(self, tensor: Tensor) -> Space:
        shadow = self.of(tensor)
        return Space.HOST if shadow is None else shadow.space

    def any_on_device(self, values: Any) -> bool:
        return any(self.space(tensor) is Space.DEVICE for tensor in tensors_in(values))

    def _died(self, key: int) -> None:
        if shadow := self.live.pop(key, None):
            frame = users_frame(TORCH_FOLDER)
            self.dead.append((shadow, (frame.f_code.co_filename, frame.f_lineno)))


def is_on_device(shadow: Shadow | None) -> TypeGuard[Shadow]:
    return shadow is not None and shadow.space is Space.DEVICE


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
