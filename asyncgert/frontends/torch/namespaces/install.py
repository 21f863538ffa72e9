"""Puts the stand-ins in place, and has those for choosing a device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from asyncgert.frontends.torch import graphs, streams
from asyncgert.frontends.torch.devices import accelerator, index_of, type_of
from asyncgert.frontends.torch.namespaces import (
    answers,
    generators,
    legacy,
    memory,
    npu,
    registered,
    unmodelled,
)
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.simulation import Simulation, active

_SYNC_DEBUG_MODES = "default", "warn", "error"


class DeviceContext:
    """For `torch.cuda.device` and its like. A negative index changes nothing."""

    def __init__(self, device: Any) -> None:
        self.idx = -1 if isinstance(device, int) and device < 0 else index_of(active(), device)
        self._outer: list[int] = []

    def __enter__(self) -> None:
        self._outer.append(_exchange_device(self.idx))

    def __exit__(self, *exception: object) -> None:
        _exchange_device(self._outer.pop())


class DeviceOf(DeviceContext):
    def __init__(self, obj: Any) -> None:
        super().__init__(-1 if obj.device.type == "cpu" else obj.device)


def _exchange_device(device: Any) -> int:
    simulation = active()
    before, simulation.thread.device = simulation.current_device, index_of(simulation, device)
    return before


def _set_device(device: Any) -> None:
    _exchange_device(device)


def _sleep(cycles: int) -> None:
    with active():
        active().launch(active().stream, "_sleep", (), (), cycles / 1000)


def _is_in_use(device_type: str) -> bool:
    """In a forked child there is no check, and so no device."""
    return Simulation.current is not None and Simulation.current.device_type == device_type


def _call_now(callable: Callable[[], object], **options: Any) -> None:
    """For `_lazy_call`, as the device has started."""
    if Simulation.current is not None:
        callable()


def _set_sync_debug_mode(debug_mode: int | str) -> None:
    mode = _SYNC_DEBUG_MODES.index(debug_mode) if debug_mode in _SYNC_DEBUG_MODES else debug_mode
    if not isinstance(mode, int) or mode not in range(len(_SYNC_DEBUG_MODES)):
        raise RuntimeError(f"`debug_mode` is one of {_SYNC_DEBUG_MODES} or its index, not {debug_mode!r}.")
    active().sync_debug_mode = mode


def _to_dlpack(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Unlike `Tensor.__dlpack__`, this goes round the function mode."""
    if Simulation.current is not None and active().shadows.of(tensor):
        active().skip_raw_use("what is done with a tensor's `to_dlpack()`")
    return torch._C._to_dlpack(tensor, *args, **kwargs)


def _device_module(device: Any = None) -> Any:
    kind = active().device_type if device is None else type_of(active(), device)
    return getattr(torch, kind)


# By name. `torch.cuda` and `torch.accelerator` get those that they have, and `torch.npu` gets all.
_STAND_INS: dict[str, Any] = {
    "Stream": streams.VendorStream,
    "Event": streams.VendorEvent,
    "StreamContext": streams.StreamContext,
    "stream": lambda stream: streams.StreamContext(stream),
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "device": DeviceContext,
    "device_of": DeviceOf,
    "device_index": lambda device: DeviceContext(-1 if device is None else device),
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "set_device": _set_device,
    "set_device_index": _set_device,
    "current_accelerator": lambda check_available=False: accelerator(active(), None),
    "is_available": answers.always(True),
    "device_count": lambda: len(active().devices),
    "current_device": lambda: active().current_device,
    "current_device_index": lambda: active().current_device,
    "can_device_access_peer": lambda device, peer_device: (
        index_of(active(), device) != index_of(active(), peer_device)
    ),
    "set_sync_debug_mode": _set_sync_debug_mode,
    "get_sync_debug_mode": lambda: active().sync_debug_mode,
    "_sleep": _sleep,
    "ExternalStream": streams.ExternalStream,
    "get_stream_from_external": lambda data_ptr, device=None: streams.ExternalStream(data_ptr, device),
    "CUDAGraph": graphs.Graph,
    "graph": graphs.Capturing,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_current_stream_capturing": graphs.is_current_stream_capturing,
    **memory.STAND_INS,
    **generators.STAND_INS,
    **answers.STAND_INS,
    **legacy.TENSOR_TYPES,
}


def install(patches: Patches, simulation: Simulation) -> None:
    stand_ins = {
        vars(module)[name]: stand_in
        for module in (torch.cuda, torch.accelerator)
        for name, stand_in in _STAND_INS.items()
        if name in vars(module)
    }
    stand_ins |= dict.fromkeys(
        [torch.cuda.is_available, torch.cuda.is_initialized], partial(_is_in_use, "cuda")
    )
    # torch.cuda's own code must not believe `is_initialized`, or it would go on to the real driver.
    really_initialized = torch.cuda.is_initialized
    stand_ins |= unmodelled.stand_ins()
    stand_ins[torch.cuda._lazy_call] = _call_now
    stand_ins[torch.accelerator.get_device_capability] = answers.accelerator_capability
    stand_ins[torch.get_device_module] = _device_module
    stand_ins |= {
        torch.Stream: streams.GenericStream,
        torch.Event: streams.GenericEvent,
        torch.Generator: generators.Generator,
        torch.accelerator.Graph: graphs.AcceleratorGraph,
    }
    stand_ins[torch._C._to_dlpack] = _to_dlpack
    patches.replace_everywhere(stand_ins)
    patches.set(torch.utils.dlpack, "to_dlpack", vars(torch)["to_dlpack"])
    for module in torch.cuda.memory, torch.cuda.random:
        patches.set(module, "is_initialized", really_initialized)
    patches.set(torch.nn.parallel._functions, "_streams", None)  # DataParallel keeps one for each device
    patches.set(torch.cuda.memory, "_get_device_index", lambda device, optional: index_of(simulation, device))
    # The deprecated names of `torch.accelerator` go straight to these.
    patches.set(torch._C, "_accelerator_getDeviceIndex", _STAND_INS["current_device"])
    patches.set(torch._C, "_accelerator_setDeviceIndex", _set_device)
    generators.install(patches, simulation)
    registered.install(patches, simulation)
    for module in answers, legacy, unmodelled:
        module.install(patches)
    if simulation.offers_npu:
        questions = dict.fromkeys(["is_available", "is_initialized"], partial(_is_in_use, "npu"))
        npu.install(patches, simulation, _STAND_INS | questions)
