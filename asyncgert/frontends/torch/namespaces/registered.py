"""`torch.cuda.cudart()`, and above all its `cudaHostRegister`, which pins memory that exists already.

It takes a bare address, so we note the storage behind each address that the program asks for.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from enum import IntEnum
from types import SimpleNamespace

import torch
from torch import UntypedStorage

from asyncgert.frontends.torch.namespaces.unmodelled import refusal
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import storage_key
from asyncgert.frontends.torch.shadows import HOST, PINNED, Shadow, Space
from asyncgert.frontends.torch.simulation import Simulation


class Status(IntEnum):
    """For `cudaError`, with CUDA's codes."""

    success = 0
    invalid_argument = 1
    host_memory_already_registered = 712
    host_memory_not_registered = 713
    unknown_error = 999

    @classmethod
    def _missing_(cls, value: object) -> Status:
        return cls.unknown_error


def install(patches: Patches, simulation: Simulation) -> None:
    shadows = simulation.shadows
    registered: dict[int, Shadow | None] = {}  # by address; None for memory that has stayed pageable

    def data_ptr(data_ptr: Callable[[UntypedStorage], int], storage: UntypedStorage) -> int:
        shadows.by_address[address := data_ptr(storage)] = storage
        return address

    def register(address: int, nbytes: int, flags: int) -> Status:
        simulation.explain_handle(address)
        storage = shadows.by_address.get(address)
        if not address or not nbytes:
            return Status.invalid_argument
        if storage is None or storage.data_ptr() != address or nbytes < storage.nbytes():
            simulation.skip("`cudaHostRegister` of anything but a tensor's whole storage; it stays pageable")
            registered[address] = None
            return Status.success
        with simulation:
            shadow = shadows.live.get(storage_key(storage)) or simulation.adopt(storage, HOST)
        if shadow.space is Space.DEVICE:
            return Status.invalid_argument
        if shadow.space is Space.PINNED:
            return Status.host_memory_already_registered
        if not storage.resizable() and not storage.is_shared():
            simulation.skip("uses of registered memory through the array or buffer that shares it")
        shadow.place, shadow.space = PINNED, Space.PINNED
        registered[address] = shadow
        patches.callback(weakref.finalize(storage, list_if_in_use, shadow).detach)
        return Status.success

    def unregister(address: int) -> Status:
        simulation.explain_handle(address)
        if address not in registered:
            return Status.host_memory_not_registered
        if (shadow := registered.pop(address)) is not None:
            shadow.place, shadow.space = HOST, Space.HOST
        return Status.success

    def list_if_in_use(shadow: Shadow) -> None:
        """torch holds back only the pinned memory that it has allocated itself."""
        if not all(use.is_settled for use in shadow.device_uses.values()):
            simulation.skip("registered memory that is dropped while a copy may still be using it")

    own_streams = refusal("a stream that is made outside torch", "Use a `Stream()` for the check.")
    runtime = SimpleNamespace(
        cudaHostRegister=register,
        cudaHostUnregister=unregister,
        cudaMemGetInfo=torch.cuda.mem_get_info,
        cudaProfilerStart=lambda: Status.success,
        cudaProfilerStop=lambda: Status.success,
        cudaStreamCreate=own_streams,
        cudaStreamDestroy=own_streams,
        cudaError=Status,
        cudaGetErrorString=lambda status: Status(status).name.replace("_", " "),
    )
    patches.wrap(UntypedStorage, "data_ptr", data_ptr)
    for module in torch.cuda, torch.cuda.profiler:
        patches.set(module, "cudart", lambda: runtime)
    for module in torch.cuda, torch._C:
        patches.add(module, "_cudart", runtime)
