"""The calls that must not reach torch as they are, or that never reach its dispatcher."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from asyncgert.frontends.torch.accumulators import next_node_number, note_new_accumulators
from asyncgert.frontends.torch.devices import NpuDevice, accelerator, is_accelerator, type_of
from asyncgert.frontends.torch.kernels import launch_kernel
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.storages import Place, tensors_in
from asyncgert.frontends.torch.streams import queue_of
from asyncgert.frontends.torch.transfers import is_there, move

# Each takes the simulation, torch's own function, and the call's arguments.
Handler = Callable[..., Any]
_HANDLERS: dict[Any, Handler] = {}
_OPTIONS_OF_TO = "device", "dtype", "non_blocking", "memory_format"


class FunctionMode(TorchFunctionMode):
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        simulation, kwargs = self._simulation, kwargs or {}
        if Simulation.current is not simulation:
            return func(*args, **kwargs)
        default = default_device.CURRENT_DEVICE
        if default and kwargs.get("device") is None and func in default_device._device_constructors():
            kwargs["device"] = default
        thread = simulation.thread
        outer = thread.target, thread.arguments
        thread.target, thread.arguments = None, (args, *kwargs.values())
        first_node = next_node_number()
        try:
            if handler := _HANDLERS.get(func):
                result = handler(simulation, func, *args, **kwargs)
            else:
                if kwargs:
                    thread.target = _take_target(simulation, kwargs)
                result = func(*args, **kwargs)
            if next_node_number() != first_node:  # `x[i] = y` returns nothing, and gives `x` the new node
                note_new_accumulators(simulation, args[:1] if result is None else result, first_node)
            return result
        finally:
            thread.target, thread.arguments = outer

    def is_on(self) -> bool:
        return self in torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]

    @contextmanager
    def for_callbacks(self) -> Iterator[None]:
        """torch lifts a mode while it handles a call, but the user's hooks inside that call still need it."""
        thread = self._simulation.thread
        outer = thread.target, thread.arguments
        thread.target = thread.arguments = None
        try:
            if self.is_on():
                yield
            else:
                with self:
                    yield
        finally:
            thread.target, thread.arguments = outer


def _take_target(simulation: Simulation, kwargs: dict[str, Any]) -> Place | None:
    """Where the arguments ask for the result to be. They are left asking for plain CPU memory."""
    if kwargs.get("device") is not None and is_accelerator(simulation, kwargs["device"]):
        kwargs["device"] = "cpu"
        return Place.DEVICE
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
        return Place.PINNED
    return None if kwargs.get("device") is None else Place.HOST


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _on_device_answer(function: Any, answer: Callable[[Simulation], object]) -> None:
    @_handles(function)
    def handler(simulation: Simulation, func: Any, tensor: Tensor) -> object:
        return answer(simulation) if simulation.on_device(tensor) else func(tensor)


_on_device_answer(_getter("device"), accelerator)
_on_device_answer(_getter("is_cuda"), lambda simulation: simulation.device_type == "cuda")
_on_device_answer(_getter("is_cpu"), lambda simulation: False)
_on_device_answer(Tensor.get_device, lambda simulation: 0)


@_handles(torch.device)
def _device(simulation: Simulation, func: Any, *args: Any, **kwargs: Any) -> Any:
    kind = args[0] if args else kwargs.get("type", kwargs.get("device"))
    if isinstance(kind, int):
        return accelerator(simulation, kind)
    if isinstance(kind, str) and kind.partition(":")[0] == "npu":
        type_of(simulation, "npu")
        return accelerator(simulation, args[1] if args[1:] else kwargs.get("index", NpuDevice(kind).index))
    return func(*args, **kwargs)


def _take_destination(simulation: Simulation, args: list[Any], kwargs: dict[str, Any]) -> Place | None:
    """As `_take_target`, for the several signatures of `to`."""
    if kwargs.get("device") is not None:
        return _take_target(simulation, kwargs)
    first = args[0] if args else kwargs.get("other", kwargs.get("tensor"))
    if isinstance(first, Tensor):
        return Place.DEVICE if simulation.on_device(first) else Place.HOST
    if not isinstance(first, str | int | torch.device):
        return None
    if not is_accelerator(simulation, first):
        return Place.HOST
    args[0] = "cpu"
    return Place.DEVICE


@_handles(torch._C._nn._parse_to)
def _parse_to(simulation: Simulation, func: Any, *args: Any, **kwargs: Any) -> Any:
    rest = list(args)
    place = _take_destination(simulation, rest, kwargs)
    device, *options = func(*rest, **kwargs)
    return accelerator(simulation) if place is Place.DEVICE else device, *options


@_handles(Tensor.to, Tensor.type_as)
def _to(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    rest = list(args)
    place = _take_destination(simulation, rest, kwargs)
    if place is None or is_there(simulation, tensor, place):
        return func(tensor, *rest, **kwargs)
    if len(rest) == 1 and isinstance(rest[0], str) and rest[0] == "cpu" and _asks_only_to_move(kwargs):
        return move(simulation, tensor, place, **kwargs)
    with torch._C._DisableTorchDispatch():  # let torch read the arguments, and refuse wrong ones
        sample = func(torch.empty((0,) * tensor.dim(), device="cpu"), *rest, **kwargs)
    if not sample.is_cpu:  # "meta" takes no values
        return func(tensor, *rest, **kwargs)
    names_dtype = any(isinstance(arg, torch.dtype | Tensor) for arg in (*rest, *kwargs.values()))
    return move(
        simulation,
        tensor,
        place,
        kwargs.get("non_blocking", next((arg for arg in rest if isinstance(arg, bool)), False)),
        dtype=sample.dtype if names_dtype else None,
        memory_format=kwargs.get("memory_format"),
    )


def _asks_only_to_move(kwargs: dict[str, Any]) -> bool:
    return not kwargs or (len(kwargs) == 1 and isinstance(kwargs.get("non_blocking"), bool))


@_handles(torch.ops.aten._to_copy, torch.ops.aten._to_copy.default)
def _to_copy(simulation: Simulation, func: Any, tensor: Tensor, **kwargs: Any) -> Any:
    options = {name: kwargs[name] for name in _OPTIONS_OF_TO if kwargs.get(name) is not None}
    return _to(simulation, Tensor.to, tensor, copy=True, **options)


@_handles(Tensor.cuda)
def _cuda(
    simulation: Simulation, func: Any, tensor: Tensor, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    rest = (None, *args) if args else ()  # `to` has a dtype before `non_blocking`
    return _to(simulation, Tensor.to, tensor, 0 if device is None else device, *rest, **kwargs)


@_handles(Tensor.cpu)
def _cpu(simulation: Simulation, func: Any, tensor: Tensor, **kwargs: Any) -> Any:
    return _to(simulation, Tensor.to, tensor, "cpu", **kwargs)


@_handles(Tensor.type)
def _type(
    simulation: Simulation,
    func: Any,
    tensor: Tensor,
    dtype: Any = None,
    non_blocking: bool = False,
    **kwargs: Any,
) -> Any:
    if dtype is None:
        name = func(tensor)
        return name.replace(".", f".{simulation.device_type}.", 1) if simulation.on_device(tensor) else name
    if isinstance(dtype, torch.dtype):
        return func(tensor, dtype, non_blocking, **kwargs)
    parts = (dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}").split(".")
    device = parts[1] if parts[1:2] in (["cuda"], ["npu"]) else "cpu"
    with torch._C._DisableTorchDispatch():
        element = func(torch.empty(0, device="cpu"), f"torch.{parts[-1]}").dtype
    return _to(simulation, Tensor.to, tensor, device, element, non_blocking, **kwargs)


@_handles(Tensor.__getitem__, Tensor.__setitem__)
def _index(simulation: Simulation, func: Any, tensor: Tensor, *args: Any) -> Any:
    thread = simulation.thread
    outer, thread.is_indexing = thread.is_indexing, simulation.on_device(tensor)
    try:
        return func(tensor, *args)
    finally:
        thread.is_indexing = outer


@_handles(torch._foreach_copy_)
def _copy_each(simulation: Simulation, func: Any, self: Any, src: Any, non_blocking: bool = False) -> Any:
    """With the host at one end, these are separate transfers."""
    if len(self) != len(src) or len({simulation.on_device(tensor) for tensor in (*self, *src)}) < 2:
        return func(self, src, non_blocking)
    for target, source in zip(self, src, strict=True):
        target.copy_(source, non_blocking)
    return self


@_handles(torch.nn.functional.one_hot)
def _one_hot(simulation: Simulation, func: Any, input: Tensor, num_classes: Any = -1) -> Any:
    """Only on the CPU does torch fetch the labels to check their range, which would count as a wait."""
    if simulation.on_device(input) and (num_classes := int(num_classes)) != -1:
        return launch_kernel(lambda: func(input, num_classes), [input], [], "one_hot")
    return func(input, num_classes)


@_handles(torch.unravel_index)
def _unravel_index(simulation: Simulation, func: Any, indices: Tensor, shape: Any) -> Any:
    """It uploads the shape, which waits. We would miss that, as torch lifts this mode inside the call."""
    if simulation.on_device(indices) and not simulation.thread.in_kernel:
        with simulation:
            simulation.synchronize(simulation.stream)
    return func(indices, shape)


@_handles(Tensor.new)
def _new(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) in (list, tuple):  # values, as against a size or a storage
        return _from_data(simulation, Tensor.new_tensor, tensor, *args, **kwargs)
    simulation.thread.target = _take_target(simulation, kwargs)
    return func(tensor, *args, **kwargs)


@_handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(simulation: Simulation, func: Any, *args: Any, **kwargs: Any) -> Any:
    """These fill a tensor on the host, out of the dispatcher's sight, and then copy it."""
    if func is torch.as_tensor and len(args) == 3:
        kwargs["device"] = args[-1]
        args = args[:-1]
    place = _take_target(simulation, kwargs)
    if func is Tensor.new_tensor and place is None:
        place = Place.DEVICE if simulation.on_device(args[0]) else Place.HOST
    for data in args:
        if isinstance(data, list | tuple):
            for element in tensors_in(data):
                _read(simulation, func.__name__, element)
    simulation.thread.arguments = ()
    result = func(*args, **kwargs)
    if place is None:
        return result
    if not result.is_leaf or any(result is data for data in args):
        return move(simulation, result, place)
    return move(simulation, result.detach(), place).requires_grad_(result.requires_grad)


@_handles(Tensor.pin_memory)
def _pin_memory(simulation: Simulation, func: Any, tensor: Tensor, device: Any = None) -> Tensor:
    if simulation.on_device(tensor):
        raise RuntimeError("Only a CPU tensor can be pinned, and this one is on the device.")
    return move(simulation, tensor, Place.PINNED)


@_handles(Tensor.is_pinned)
def _is_pinned(simulation: Simulation, func: Any, tensor: Tensor, device: Any = None) -> bool:
    return simulation.storages.place(tensor) is Place.PINNED


@_handles(Tensor.record_stream, torch.ops.aten.record_stream, torch.ops.aten.record_stream.default)
def _record_stream(simulation: Simulation, func: Any, tensor: Tensor, s: Any) -> None:
    block = simulation.storages.block(tensor)
    if block is None or block.place is not Place.DEVICE:
        raise NotImplementedError("`record_stream` is for device tensors, and this one is on the CPU.")
    with simulation:
        block.buffer.record_stream(queue_of(s))


def _read(simulation: Simulation, name: str, tensor: Tensor) -> None:
    if block := simulation.storages.block(tensor):
        with simulation:
            if block.place is Place.DEVICE:
                simulation.download(name, block.region(tensor))
            else:
                simulation.host_touches(name, block.region(tensor), writes=False)


@_handles(Tensor.tolist, Tensor.__repr__, Tensor.__format__)
def _show(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    _read(simulation, func.__name__.strip("_"), tensor)
    with torch._C._DisableTorchDispatch():
        return func(tensor, *args, **kwargs)


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if simulation.on_device(tensor) and not simulation.thread.in_kernel:
        if not kwargs.get("force"):
            raise TypeError("NumPy cannot see a tensor that is on the device. Call `.cpu()` on it first.")
        tensor = move(simulation, tensor.detach(), Place.HOST)
    array = func(tensor, *args, **kwargs)
    _read(simulation, "numpy", tensor)
    block = simulation.storages.block(tensor)
    if block is not None and block.place is Place.PINNED:
        with simulation:
            simulation.look_at_aliases([block])
            simulation.aliases.add(block, array, simulation.site)
    return array


@_handles(Tensor.data_ptr, Tensor.__dlpack__)
def _escape(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if simulation.storages.block(tensor) and not simulation.thread.in_kernel and not _called_by_torch():
        simulation.skip(f"what is done with a tensor's `{func.__name__}()`; describe it with ag.torch_launch")
    return func(tensor, *args, **kwargs)


def _called_by_torch() -> bool:
    """Its modules only compare addresses."""
    return str(sys._getframe(3).f_globals.get("__name__")).startswith("torch.nn.")
