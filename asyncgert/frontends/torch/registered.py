"""`cudaHostRegister`, by which a program pins memory that it has already.

It takes a bare address, so we note the storage behind each address that the program asks for.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import UntypedStorage

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import storage_key
from asyncgert.frontends.torch.shadows import HOST, PINNED, Space
from asyncgert.frontends.torch.simulation import Simulation

# CUDA's codes
_SUCCESS, _INVALID_VALUE, _ALREADY_REGISTERED, _NOT_REGISTERED = 0, 1, 712, 713


def install(patches: Patches, simulation: Simulation) -> None:
    shadows, registered = simulation.shadows, set[int]()

    def data_ptr(data_ptr: Callable[[UntypedStorage], int], storage: UntypedStorage) -> int:
        shadows.by_address[address := data_ptr(storage)] = storage
        return address

    def register(address: int, nbytes: int, flags: int) -> int:
        storage = shadows.by_address.get(address)
        if storage is None or storage.data_ptr() != address or nbytes < storage.nbytes():
            simulation.skip("`cudaHostRegister` of anything but a tensor's whole storage; it stays pageable")
        else:
            with simulation:
                shadow = shadows.live.get(storage_key(storage)) or simulation.adopt(storage, HOST)
            if shadow.space is not Space.HOST:
                return _ALREADY_REGISTERED if shadow.space is Space.PINNED else _INVALID_VALUE
            shadow.place, shadow.space = PINNED, Space.PINNED
        registered.add(address)
        return _SUCCESS

    def unregister(address: int) -> int:
        if address not in registered:
            return _NOT_REGISTERED
        registered.remove(address)
        storage = shadows.by_address.get(address)
        if storage is not None and (shadow := shadows.live.get(storage_key(storage))):
            shadow.place, shadow.space = HOST, Space.HOST
        return _SUCCESS

    runtime = SimpleNamespace(
        cudaHostRegister=register,
        cudaHostUnregister=unregister,
        cudaProfilerStart=lambda: _SUCCESS,
        cudaProfilerStop=lambda: _SUCCESS,
        cudaError=SimpleNamespace(success=_SUCCESS),
    )
    patches.wrap(UntypedStorage, "data_ptr", data_ptr)
    patches.set(torch.cuda, "cudart", lambda: runtime)
    patches.set(torch.cuda.profiler, "cudart", lambda: runtime)
    patches.set(torch._C, "_cudart", runtime)  # noqa: SLF001
