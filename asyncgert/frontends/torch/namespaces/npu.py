"""`torch.npu` and `torch_npu`, which exist only during a check. Most of their names are `torch.cuda`'s."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from asyncgert.frontends.torch import graphs
from asyncgert.frontends.torch.devices import type_of
from asyncgert.frontends.torch.namespaces import legacy
from asyncgert.frontends.torch.namespaces.answers import always, setting
from asyncgert.frontends.torch.namespaces.unmodelled import refusal
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.simulation import Simulation

# Besides the stand-ins, these are as in `torch.cuda` during a check.
_AS_IN_CUDA = """
    make_graphed_callables get_device_capability default_generators get_rng_state_all set_rng_state_all
    memory_summary memory_cached max_memory_cached reset_max_memory_allocated reset_max_memory_cached
    host_memory_stats change_current_allocator current_blas_handle OutOfMemoryError
"""
_GRAPH_UPDATES = [f"graph_task_{kind}_{end}" for kind in ("group", "update") for end in ("begin", "end")]


def _own_names(stand_ins: Mapping[str, Any]) -> dict[str, Any]:
    set_jit, is_jit = setting(False)
    return {
        "NPUGraph": graphs.Graph,
        "NPUPluggableAllocator": torch.cuda.CUDAPluggableAllocator,
        "host_empty_cache": stand_ins["empty_host_cache"],
        "amp": SimpleNamespace(
            autocast=partial(torch.autocast, "npu"), GradScaler=partial(torch.amp.GradScaler, "npu")
        ),
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16, torch.float32],
        "is_autocast_enabled": lambda: torch.is_autocast_enabled("npu"),
        "set_autocast_enabled": lambda enable: torch.set_autocast_enabled("npu", enable),
        "get_autocast_dtype": lambda: torch.get_autocast_dtype("npu"),
        "set_autocast_dtype": lambda dtype: torch.set_autocast_dtype("npu", dtype),
        "set_compile_mode": lambda jit_compile=False: set_jit(jit_compile),
        "is_jit_compile_false": lambda: not is_jit(),
        "mstx": SimpleNamespace(**dict.fromkeys(["mark", "range_start", "range_end"], always(0))),
        # These let a replay wait for later calls of the host, but we compute its values when it is enqueued.
        **{
            name: refusal(
                f"`torch.npu.{name}`, which changes a graph or steers its replay from outside",
                "For the check, capture a graph for each case, and order its replays with an `Event`.",
            )
            for name in ("ExternalEvent", *_GRAPH_UPDATES)
        },
    }


def install(patches: Patches, simulation: Simulation, stand_ins: Mapping[str, Any]) -> None:
    """Call it once `torch.cuda` has been changed."""
    shared = {name: getattr(torch.cuda, name) for name in _AS_IN_CUDA.split()}
    contents = {**stand_ins, **shared, **legacy.STORAGE_TYPES, **_own_names(stand_ins)}

    def look_up(name: str) -> Any:
        if name not in contents:
            raise AttributeError(f"module 'torch.npu' has no attribute {name!r}")
        simulation.choose_npu()
        return contents[name]

    def to_npu(movable: Any, *args: Any, **kwargs: Any) -> Any:
        type_of(simulation, "npu")
        return movable.cuda(*args, **kwargs)

    npu = _module("torch.npu", {"__getattr__": look_up, "__all__": list(contents)})
    patches.add(torch, "npu", npu)
    patches.add_module(npu)
    patches.add_module(_module("torch_npu", {"npu": npu, "_C": torch._C, "__version__": torch.__version__}))
    patches.add(torch.Tensor, "npu", to_npu)
    patches.add(torch.Tensor, "is_npu", property(lambda tensor: tensor.device.type == "npu"))
    patches.add(torch.nn.Module, "npu", to_npu)


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None))
    return module
