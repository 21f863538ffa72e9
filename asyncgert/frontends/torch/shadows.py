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
from importlib.machinery import PathFinder
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
import typing_extensions
from torch import Tensor, UntypedStorage

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import Region
from asyncgert.frontends.torch.private import negated_view, storage_key, storage_of
from asyncgert.frontends.torch.regions import Selection, selected_ranges, view_ranges
from asyncgert.frontends.torch.wrappers import has_own_dispatch, is_wrapper, plain_tensors
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import Site
from asyncgert.source import at_users_frame


def folder_of(package: str) -> list[str]:
    """Empty if it is not installed."""
    spec = PathFinder.find_spec(package)
    return [os.path.dirname(spec.origin) + os.sep] if spec and spec.origin else []


TRITON_FOLDER = folder_of("triton")
# Its lines are not the user's, and nor are Triton's, or those of the wrapper around its deprecated functions.
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep, typing_extensions.__file__, *TRITON_FOLDER
_users_site = at_users_frame(lambda frame: (frame.f_code.co_filename, frame.f_lineno), TORCH_FOLDER)


class Space(Enum):
    HOST = "pageable"
    PINNED = "pinned"
    DEVICE = "device"


DEVICE = Space.DEVICE  # looking a member up is slow enough to show in each operator


class Place(NamedTuple):
    space: Space
    device: int = 0  # its index


HOST, PINNED = Place(Space.HOST), Place(Space.PINNED)


@dataclass(slots=True, eq=False)
class Shadow:
    place: Place
    space: Space  # that of its place, which is asked for so often that it is kept here too
    buffer: Buffer
    nbytes: int
    storage: weakref.ref[UntypedStorage]
    is_download_target: bool = False  # of a copy that did not block
    device_uses: dict[Stream, CheckedOp] = field(default_factory=dict)  # of host memory: each stream's latest
    copied_on: tuple[Stream, ...] = ()  # of pinned memory: the streams that torch holds it back for
    used_by_kernel: bool = False  # of pinned memory: a use that torch's allocator never hears of
    is_captured: bool = False  # some graph has its address
    remains: UntypedStorage | None = None  # what replays use in place of a storage that has died

    def selected(self, tensor: Tensor, selection: Selection) -> Region:
        return Region(self.buffer, selected_ranges(tensor, selection))

    def region(self, tensor: Tensor) -> Buffer:
        if tensor.nbytes == self.nbytes and tensor.is_contiguous():
            return self.buffer
        return Region(self.buffer, view_ranges(tensor))


@dataclass(frozen=True, slots=True)
class Address:
    """Where a tensor's elements are. Unlike the tensor, it does not keep its memory from being freed."""

    shadow: Shadow
    dtype: torch.dtype
    layout: tuple[Any, ...]  # the offset, the shape and the strides
    is_conj: bool
    is_neg: bool


class Shadows:
    def __init__(self) -> None:
        self.live: dict[int, Shadow] = {}  # by `storage_key`
        # A storage may die in the middle of a device call, so its free waits here until the next call begins.
        self.dead: deque[tuple[Shadow, Site]] = deque()
        # Those whose addresses the program has asked for. See `registered.py`.
        self.by_address: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
        # Where wrappers and fake tensors were made to be, by their storages, which have no bytes.
        self._claims: weakref.WeakKeyDictionary[UntypedStorage, Place] = weakref.WeakKeyDictionary()

    def add(self, storage: UntypedStorage, place: Place, buffer: Buffer) -> Shadow:
        key = storage_key(storage)
        watch = weakref.ref(storage, lambda _: self._died(key))
        shadow = self.live[key] = Shadow(place, place.space, buffer, buffer.allocation.nbytes, watch)
        return shadow

    def claim(self, tensor: Tensor, place: Place) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._claims[storage] = place

    def of(self, tensor: Tensor) -> Shadow | None:
        storage = storage_of(tensor)
        return None if storage is None else self.live.get(storage_key(storage))

    def inside(self, tensor: Tensor) -> list[Shadow]:
        """Its own, or those of the tensors in a wrapper."""
        if (shadow := self.of(tensor)) is not None:
            return [shadow]
        return list(filter(None, map(self.of, plain_tensors([tensor]))))

    def storage_with(self, shadow: Shadow) -> UntypedStorage | None:
        """None once it has died, or has been resized and so got other memory."""
        storage = shadow.storage()
        return storage if storage is not None and self.live.get(storage_key(storage)) is shadow else None

    def memory_of(self, shadow: Shadow) -> UntypedStorage:
        """Its storage, or else what is left in place of that. Call this `unobserved`, like the next two."""
        if (storage := self.storage_with(shadow)) is not None:
            return storage
        if shadow.remains is None:
            zeros = np.zeros(shadow.nbytes, np.uint8)  # unlike torch's, they take no memory until written
            shadow.remains = torch.from_numpy(zeros).untyped_storage()
        return shadow.remains

    def address_of(self, tensor: Tensor) -> Address | None:
        if (shadow := self.of(tensor)) is None:
            return None
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return Address(shadow, tensor.dtype, layout, tensor.is_conj(), tensor.is_neg())

    def tensor_at(self, address: Address) -> Tensor:
        tensor = torch.empty(0, dtype=address.dtype).set_(self.memory_of(address.shadow), *address.layout)
        tensor = tensor.conj() if address.is_conj else tensor
        return negated_view(tensor) if address.is_neg else tensor

    def place(self, tensor: Tensor) -> Place:
        if (shadow := self.of(tensor)) is not None:
            return shadow.place
        if not has_own_dispatch(type(tensor)):
            return HOST
        inner = plain_tensors([tensor]) if is_wrapper(tensor) else []
        if place := self.first_device(inner):
            return place
        if (storage := storage_of(tensor)) is not None and storage in self._claims:
            return self._claims[storage]
        return self.place(inner[0]) if inner else HOST

    def first_device(self, values: Any) -> Place | None:
        """The place of the first tensor among `values` that is on a device."""
        for tensor in tensors_in(values):
            if (place := self.place(tensor)).space is DEVICE:
                return place
        return None

    def _died(self, key: int) -> None:
        if shadow := self.live.pop(key, None):
            self.dead.append((shadow, _users_site()))


def is_on_device(shadow: Shadow | None) -> TypeGuard[Shadow]:
    return shadow is not None and shadow.space is DEVICE


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
