"""`torch.cuda`, `torch.accelerator` and `torch.npu`, as they are during a check."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from asyncgert.frontends.torch import graphs, streams
from asyncgert.frontends.torch.devices import accelerator, index_of, place_of, type_of
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.simulation import Simulation, active

_TorchGenerator = torch.Generator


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


class _LikeGenerator(type(_TorchGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _TorchGenerator)


class Generator(_TorchGenerator, metaclass=_LikeGenerator):
    """For `torch.Generator`. The device's generators are the CPU's."""

    def __new__(cls, device: Any = "cpu") -> Any:
        is_simulated = Simulation.current is not None and place_of(active(), device)
        return _TorchGenerator("cpu" if is_simulated else device)


def _exchange_device(device: Any) -> int:
    simulation = active()
    before, simulation.thread.device = simulation.current_device, index_of(simulation, device)
    return before


def _set_device(device: Any) -> None:
    _exchange_device(device)


def _always(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _memory_figures(device: Any) -> object:
    with active():
        active().spares.free_all()
        return active().devices[index_of(active(), device)].usage().memory


def _memory(field: str) -> Callable[..., int]:
    return lambda device=None: int(getattr(_memory_figures(device), field))


def _total_memory() -> int:
    return active().device.profile.memory or 1 << 62


def _free_and_total_memory(device: Any = None) -> tuple[int, int]:
    return _total_memory() - _memory("reserved")(device), _total_memory()


def _properties(device: Any = None) -> SimpleNamespace:
    profile = active().devices[index_of(active(), device)].profile
    name, memory = f"Simulated {profile.name} device", _total_memory()
    return SimpleNamespace(
        name=name, major=8, minor=0, total_memory=memory, multi_processor_count=profile.cores
    )


def _sleep(cycles: int) -> None:
    with active():
        active().launch(active().stream, "_sleep", (), (), cycles / 1000)


def _is_in_use(device_type: str) -> bool:
    """In a forked child there is no check, and so no device."""
    return Simulation.current is not None and Simulation.current.device_type == device_type


def _manual_seed(seed: int) -> None:
    if Simulation.current is not None:  # a DataLoader's worker seeds every device too
        Simulation.current.random.manual_seed(seed)


def _empty_cache() -> None:
    """CUDA waits only if it happens to have a whole segment to give back, which no program can count on."""
    if active().vendor.empty_cache_waits:
        streams.synchronize()


def _refuse_graph_update(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    """These let a replay wait for later calls of the host, but we compute its values when it is enqueued."""
    active().refuse(
        f"`torch.npu.{name}`, which changes a graph or steers its replay from outside",
        "For the check, capture a graph for each case, and order its replays with an `Event`.",
    )


def _refuse_memory_pool(*args: Any, **kwargs: Any) -> NoReturn:
    active().refuse(
        "a `MemPool`", "For the check, let graphs share a `graph_pool_handle()`, or leave it out."
    )


def _refuse_real_device() -> NoReturn:
    """Whatever has no stand-in ends up here, as torch first tries to start CUDA."""
    active().refuse(
        "a use of CUDA that is not modelled, or that comes from a thread older than the check",
        "Leave it out for the check, or start the thread inside the checked code.",
    )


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
    "is_available": _always(True),
    "is_bf16_supported": _always(True),
    "device_count": lambda: len(active().devices),
    "current_device": lambda: active().current_device,
    "current_device_index": lambda: active().current_device,
    "can_device_access_peer": lambda device, peer_device: (
        index_of(active(), device) != index_of(active(), peer_device)
    ),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "memory_allocated": _memory("allocated"),
    "max_memory_allocated": _memory("peak_allocated"),
    "memory_reserved": _memory("reserved"),
    "max_memory_reserved": _memory("peak_reserved"),
    "mem_get_info": _free_and_total_memory,
    "get_memory_info": _free_and_total_memory,
    **dict.fromkeys(["init", "ipc_collect", "empty_host_cache", "reset_peak_memory_stats"], _always(None)),
    "get_rng_state": lambda device=None: active().random.get(),
    "set_rng_state": lambda new_state, device=None: active().random.set(new_state),
    **dict.fromkeys(["manual_seed", "manual_seed_all"], _manual_seed),
    **dict.fromkeys(["seed", "seed_all"], _always(None)),
    "empty_cache": _empty_cache,
    "memory_summary": lambda device=None, abbreviated=False: str(_memory_figures(device)),
    "_sleep": _sleep,
    "ExternalStream": streams.ExternalStream,
    "get_stream_from_external": lambda data_ptr, device=None: streams.ExternalStream(data_ptr, device),
    "MemPool": type("MemPool", (), {"__init__": _refuse_memory_pool}),
    "CUDAGraph": graphs.Graph,
    "graph": graphs.Capturing,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_current_stream_capturing": graphs.is_current_stream_capturing,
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
    stand_ins |= {torch.cuda._lazy_init: _refuse_real_device, torch.cuda._lazy_call: _always(None)}
    stand_ins[torch.get_device_module] = _device_module
    stand_ins |= {
        torch.Stream: streams.GenericStream,
        torch.Event: streams.GenericEvent,
        torch.Generator: Generator,
        torch.accelerator.Graph: graphs.AcceleratorGraph,
    }
    stand_ins[torch._C._to_dlpack] = _to_dlpack
    patches.replace_everywhere(stand_ins)
    patches.set(torch.utils.dlpack, "to_dlpack", vars(torch)["to_dlpack"])
    for module in torch.cuda.memory, torch.cuda.random:
        patches.set(module, "is_initialized", really_initialized)
    patches.set(torch.nn.parallel._functions, "_streams", None)  # DataParallel keeps one for each device
    patches.set(torch.cuda, "default_generators", (torch.default_generator,) * len(simulation.devices))
    if torch.distributed.is_available():
        simulation.random.serve_dtensor(patches)
    markers = ["rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"]
    patches.set(torch.cuda.nvtx, "_nvtx", SimpleNamespace(**dict.fromkeys(markers, _always(0))))
    if simulation.offers_npu:
        _install_npu(patches, simulation)


def _install_npu(patches: Patches, simulation: Simulation) -> None:
    amp = SimpleNamespace(autocast=partial(torch.autocast, "npu"), GradScaler=torch.amp.GradScaler)
    captures: dict[str, Any] = {
        "NPUGraph": graphs.Graph,
        "make_graphed_callables": torch.cuda.make_graphed_callables,
    }
    updates = [f"graph_task_{kind}_{end}" for kind in ("group", "update") for end in ("begin", "end")]
    captures |= {name: partial(_refuse_graph_update, name) for name in ("ExternalEvent", *updates)}
    questions = dict.fromkeys(["is_available", "is_initialized"], partial(_is_in_use, "npu"))
    contents = {**_STAND_INS, **captures, **questions, "amp": amp}

    def look_up(name: str) -> Any:
        if name not in contents:
            raise AttributeError(f"module 'torch.npu' has no attribute {name!r}")
        simulation.choose_npu()
        return contents[name]

    def to_npu(movable: Any, *args: Any, **kwargs: Any) -> Any:
        type_of(simulation, "npu")
        return movable.cuda(*args, **kwargs)

    npu = _module("torch.npu", {"__getattr__": look_up, "__all__": list(contents)})
    patches.set(torch, "npu", npu)
    patches.add_module(npu)
    patches.add_module(_module("torch_npu", {"npu": npu, "_C": torch._C, "__version__": torch.__version__}))
    patches.set(torch.Tensor, "npu", to_npu)
    patches.set(torch.Tensor, "is_npu", property(lambda tensor: tensor.device.type == "npu"))
    patches.set(torch.nn.Module, "npu", to_npu)


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None))
    return module
