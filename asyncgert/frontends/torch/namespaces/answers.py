"""Plausible answers to questions about the hardware, and settings that are only remembered.

None of them can affect the order of any work. Questions about how torch was *built*, such as
`torch.version.cuda` and `torch.backends.cuda.is_built()`, keep their true answers: libraries ask those to
decide whether to load compiled CUDA code, which could not run here.
"""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from asyncgert.frontends.torch.devices import index_of
from asyncgert.frontends.torch.namespaces.memory import total_memory
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.simulation import active

# Besides what the profile says, the device is like a card of compute capability 8.0.
_PROPERTIES = {
    "major": 8,
    "minor": 0,
    "warp_size": 32,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 163 << 10,
    "shared_memory_per_multiprocessor": 164 << 10,
    "L2_cache_size": 40 << 20,
    "clock_rate": 1_400_000,  # in kHz, like the next
    "memory_clock_rate": 1_200_000,
    "memory_bus_width": 5120,
    **dict.fromkeys(["is_integrated", "is_multi_gpu_board", "pci_device_id", "pci_domain_id"], 0),
}
_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"

# In `torch._C`: what sets each, what gets it, and its first value.
_SETTINGS: list[tuple[str, str, Any]] = [
    ("_cuda_tunableop_enable", "_cuda_tunableop_is_enabled", False),
    ("_cuda_tunableop_tuning_enable", "_cuda_tunableop_tuning_is_enabled", True),
    ("_cuda_record_untuned_enable", "_cuda_record_untuned_is_enabled", False),
    ("_cuda_tunableop_set_max_tuning_duration", "_cuda_tunableop_get_max_tuning_duration", 30),
    ("_cuda_tunableop_set_max_tuning_iterations", "_cuda_tunableop_get_max_tuning_iterations", 100),
    ("_cuda_tunableop_set_filename", "_cuda_tunableop_get_filename", "tunableop_results0.csv"),
    ("_cuda_tunableop_set_rotating_buffer_size", "_cuda_tunableop_get_rotating_buffer_size", 0),
    (
        "_cuda_tunableop_set_cublaslt_requested_algo_count",
        "_cuda_tunableop_get_cublaslt_requested_algo_count",
        1,
    ),
    ("_cuda_setCublasWorkspaceSize", "_cuda_getCublasWorkspaceSize", 8 << 20),
    ("_cuda_setCublasLtWorkspaceSize", "_cuda_getCublasLtWorkspaceSize", 1 << 20),
    ("_cuda_setMemoryMetadata", "_cuda_getMemoryMetadata", ""),
    ("_set_linalg_preferred_backend", "_get_linalg_preferred_backend", torch._C._LinalgBackend.Default),
    ("_set_blas_preferred_backend", "_get_blas_preferred_backend", torch._C._BlasBackend.Cublas),
]


def always(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _of_any_device(value: object) -> Callable[..., Any]:
    def ask(device: Any = None) -> object:
        index_of(active(), device)  # which refuses a wrong one
        return value

    return ask


def _properties(device: Any = None) -> SimpleNamespace:
    index, profile = index_of(active(), device), active().device.profile
    name = f"Simulated {profile.name} device"
    return SimpleNamespace(
        name=name,
        gcnArchName=name,
        total_memory=total_memory(),
        multi_processor_count=profile.cores,
        uuid=uuid.UUID(int=index + 1),
        pci_bus_id=index + 1,
        **_PROPERTIES,
    )


def setting(first: Any) -> tuple[Callable[..., None], Callable[..., Any]]:
    """A function that sets it to its first argument, and one that gets it."""
    value = [first]
    return lambda new, *options: value.__setitem__(0, new), lambda *args: value[0]


STAND_INS: dict[str, Any] = {
    "is_bf16_supported": always(True),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_arch_list": lambda: ["sm_80"],
    **dict.fromkeys(["utilization", "memory_usage"], _of_any_device(0)),  # in per cent
    "temperature": _of_any_device(30),
    "power_draw": _of_any_device(50_000),  # in mW
    "clock_rate": _of_any_device(_PROPERTIES["clock_rate"] // 1000),
    **dict.fromkeys(["init", "ipc_collect"], always(None)),  # it has started, and holds no memory for others
}
accelerator_capability = _of_any_device(
    {"supported_dtypes": {getattr(torch, name) for name in _DTYPES.split()}}
)


def install(patches: Patches) -> None:
    for setter, getter, first in _SETTINGS:
        for name, function in zip((setter, getter), setting(first), strict=True):
            patches.add(torch._C, name, function)
    for name in "get_results", "get_validators":  # nothing is tuned
        patches.add(torch._C, f"_cuda_tunableop_{name}", always(()))
    patches.add(torch._C, "_cuda_tunableop_set_numerical_check_tolerances", always(None))
    patches.set(torch._C, "_get_blas_default_backend", always(torch._C._BlasBackend.Cublas))
    for kernel in "flash", "mem_efficient", "cudnn":  # a CUDA build would ask the driver
        patches.set(torch._C, f"_can_use_{kernel}_attention", always(False))
    patches.add(torch._C, "_has_gds", False)
    if labels := sys.modules.get("torch.cuda.graph_annotations"):  # since torch 2.14
        patches.set(labels, "is_available", always(False))
    markers = [
        "rangePushA",
        "rangePop",
        "rangeStartA",
        "rangeEnd",
        "markA",
        "deviceRangeStart",
        "deviceRangeEnd",
    ]
    patches.set(torch.cuda.nvtx, "_nvtx", SimpleNamespace(**dict.fromkeys(markers, always(0))))
    plans = partial(SimpleNamespace, size=0, max_size=4096, clear=always(None))
    patches.set(torch.backends.cuda, "cuFFTPlanCache", lambda index: plans(device_index=index))
    patches.callback(torch.backends.cuda.cufft_plan_cache.caches.clear)
