"""The first of the two modes: it sees each call of a torch function, as the program wrote it.

A CPU build of torch would refuse `device="cuda"`, so the mode replaces that with "cpu" and notes the wish in
`thread.target`. The operator mode, further in, then gives the result a shadow on the device.

The rest of this module are handlers for calls that need more: those that ask where a tensor is, that move it,
or that read its values without any operator, such as `tolist`.
"""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from asyncgert.frontends.torch import private
from asyncgert.frontends.torch.accumulators import note_new_nodes
from asyncgert.frontends.torch.devices import NpuDevice, accelerator, place_of, type_of
from asyncgert.frontends.torch.early_arrays import EarlyArray
from asyncgert.frontends.torch.kernels import launch_kernel
from asyncgert.frontends.torch.private import next_node_number, no_operator_mode
from asyncgert.frontends.torch.shadows import (
    DEVICE,
    HOST,
    PINNED,
    TORCH_FOLDER,
    TRITON_FOLDER,
    Place,
    Space,
    folder_of,
    is_on_device,
    tensors_in,
)
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.streams import simulated_stream
from asyncgert.frontends.torch.transfers import is_there, move, with_gradient_sent_back
from asyncgert.frontends.torch.wrappers import has_own_dispatch, plain_tensors
from asyncgert.source import users_line

# Each takes the simulation, torch's own function, and the call's arguments. One that returns
# NotImplemented leaves the call to that function, with the mode on inside it.
Handler = Callable[..., Any]
_HANDLERS: dict[Any, Handler] = {}
# These parts of torch only compare addresses, as accelerate does to find tied weights.
_COMPARE_ADDRESSES = (
    *(os.path.join(TORCH_FOLDER[0], part) for part in ("nn/", "cuda/graphs", "distributed/")),
    *folder_of("accelerate"),
    *TRITON_FOLDER,  # which tests their alignment
)
_OPTIONS_OF_TO = "device", "dtype", "non_blocking", "memory_format"
_ABOUT_PLACES = {"device", "is_cuda", "is_cpu", "get_device", "is_pinned", "cpu", "cuda"}


class FunctionMode(TorchFunctionMode):
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        simulation, kwargs = self._simulation, kwargs or {}
        if Simulation.current is not simulation:
            return func(*args, **kwargs)
        if types and types != (Tensor,) and _overrides_functions(types):
            return NotImplemented  # the subclass goes first, with this mode on, and its own calls come here
        default = private.default_device()
        if default and kwargs.get("device") is None and private.takes_default_device(func):
            kwargs["device"] = default
        thread = simulation.thread
        outer = thread.target, thread.arguments
        thread.target, thread.arguments = None, (args, *kwargs.values())
        first_node = next_node_number()
        try:
            if handler := _HANDLERS.get(func):
                result = handler(simulation, func, *args, **kwargs)
                if result is NotImplemented:
                    result = self._follow_into(func, args, kwargs)
            elif type(func) is FunctionType and _minds_places(func.__code__) and outer[1] is not func:
                result = self._follow_into(func, args, kwargs)
            else:
                if kwargs:
                    thread.target = _take_target(simulation, kwargs)
                result = func(*args, **kwargs)
            if next_node_number() != first_node:  # `x[i] = y` returns nothing, and gives `x` the new node
                note_new_nodes(simulation, args[:1] if result is None else result, first_node)
            return result
        except RuntimeError as error:
            place = thread.target or simulation.shadows.first_device(args)
            if place is not None and place.space is DEVICE:
                simulation.accounts[place.device].raise_if_too_large(error, simulation.device_type)
            raise
        finally:
            thread.target, thread.arguments = outer

    def _follow_into(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """If it hands itself over a second time, we know it by `thread.arguments`, and lift the mode."""
        with self.for_callbacks(func):
            return private.call_past_modes(func, (), args, kwargs)

    def is_on(self) -> bool:
        return self in private.function_modes()

    @contextmanager
    def for_callbacks(self, arguments: Any = None) -> Iterator[None]:
        """torch lifts a mode while it handles a call, but the user's hooks inside that call still need it."""
        thread = self._simulation.thread
        outer = thread.target, thread.arguments
        thread.target, thread.arguments = None, arguments
        try:
            with nullcontext() if self.is_on() else self:
                yield
        finally:
            thread.target, thread.arguments = outer


def _overrides_functions(types: tuple[type[Tensor], ...]) -> bool:
    for kind in types:
        if kind is not Tensor and kind.__torch_function__ is not private.NO_TORCH_FUNCTION:
            return private.subclasses_have_a_say()
    return False


@lru_cache(maxsize=4096)
def _minds_places(code: CodeType) -> bool:
    """Whether a Python function needs the mode inside it. Most of torch's would only be slowed."""
    return not code.co_filename.startswith(TORCH_FOLDER) or not _ABOUT_PLACES.isdisjoint(code.co_names)


def _take_target(simulation: Simulation, kwargs: dict[str, Any]) -> Place | None:
    """Where the arguments ask for the result to be. They are left asking for plain CPU memory."""
    if kwargs.get("device") is not None and (place := place_of(simulation, kwargs["device"])):
        kwargs["device"] = "cpu"
        return place
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
        return PINNED
    return None if kwargs.get("device") is None else HOST


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


# What a device tensor says of itself. Reading a property reaches the mode as a call of its `__get__`.
_ANSWERS: dict[Any, Callable[[Simulation, int], object]] = {
    inspect.getattr_static(Tensor, "device").__get__: accelerator,
    inspect.getattr_static(Tensor, "is_cuda").__get__: lambda simulation, _: simulation.device_type == "cuda",
    inspect.getattr_static(Tensor, "is_cpu").__get__: lambda simulation, _: False,
    Tensor.get_device: lambda simulation, index: index,
}


@_handles(*_ANSWERS)
def _where(simulation: Simulation, func: Any, tensor: Tensor) -> object:
    place = simulation.shadows.place(tensor)
    return _ANSWERS[func](simulation, place.device) if place.space is DEVICE else func(tensor)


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
        return simulation.shadows.first_device(first) or HOST
    if not isinstance(first, str | int | torch.device):
        return None
    if (place := place_of(simulation, first)) is None:
        return HOST
    args[0] = "cpu"
    return place


@_handles(private.parse_to)
def _parse_to(simulation: Simulation, func: Any, *args: Any, **kwargs: Any) -> Any:
    rest = list(args)
    place = _take_destination(simulation, rest, kwargs)
    device, *options = func(*rest, **kwargs)
    return accelerator(simulation, place.device) if place and place.space is DEVICE else device, *options


@_handles(Tensor.to, Tensor.type_as)
def _to(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    rest = list(args)
    place = _take_destination(simulation, rest, kwargs)
    if place is None or is_there(simulation, tensor, place):
        return func(tensor, *rest, **kwargs)
    # The usual `.to(device)` and `.cuda()` have no arguments that torch must read for us.
    if len(rest) == 1 and isinstance(rest[0], str) and rest[0] == "cpu" and _asks_only_to_move(kwargs):
        return move(simulation, tensor, place, **kwargs)
    with no_operator_mode():  # let torch read the arguments, and refuse wrong ones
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


@_handles(private.to_copy, private.to_copy.default)
def _to_copy(simulation: Simulation, func: Any, tensor: Tensor, **kwargs: Any) -> Any:
    options = {name: kwargs[name] for name in _OPTIONS_OF_TO if kwargs.get(name) is not None}
    return _to(simulation, Tensor.to, tensor, copy=True, **options)


@_handles(Tensor.cuda)
def _cuda(
    simulation: Simulation, func: Any, tensor: Tensor, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    rest = (None, *args) if args else ()  # `to` has a dtype before `non_blocking`
    return _to(simulation, Tensor.to, tensor, -1 if device is None else device, *rest, **kwargs)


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
    with no_operator_mode():
        element = func(torch.empty(0, device="cpu"), f"torch.{parts[-1]}").dtype
    return _to(simulation, Tensor.to, tensor, device, element, non_blocking, **kwargs)


@_handles(Tensor.__getitem__, Tensor.__setitem__)
def _index(simulation: Simulation, func: Any, tensor: Tensor, *args: Any) -> Any:
    thread = simulation.thread
    if args[1:]:  # the value that is assigned
        args = args[0], _as_source_for(simulation, tensor, args[1])
    outer, thread.is_indexing = thread.is_indexing, simulation.on_device(tensor)
    try:
        return func(tensor, *args)
    finally:
        thread.is_indexing = outer


@_handles(Tensor.copy_)
def _copy(simulation: Simulation, func: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = _as_source_for(simulation, target, args[0]), *args[1:]
    return func(target, *args, **kwargs)


def _as_source_for(simulation: Simulation, target: Tensor, source: Any) -> Any:
    device_of = simulation.shadows.first_device
    if isinstance(source, Tensor) and source.requires_grad and device_of(source) != device_of(target):
        return with_gradient_sent_back(simulation, source, source.detach)
    return source


@_handles(torch._foreach_copy_)
def _copy_each(simulation: Simulation, func: Any, self: Any, src: Any, non_blocking: bool = False) -> Any:
    """From one place to another, these are separate transfers."""
    if len(self) != len(src) or len({simulation.shadows.first_device(each) for each in (*self, *src)}) < 2:
        return func(self, src, non_blocking)
    for target, source in zip(self, src, strict=True):
        target.copy_(source, non_blocking)
    return self


@_handles(torch.nn.functional.one_hot)
def _one_hot(simulation: Simulation, func: Any, input: Tensor, num_classes: Any = -1) -> Any:
    """Only on the CPU does torch fetch the labels to check their range, which would count as a wait."""
    if simulation.on_device(input) and (num_classes := int(num_classes)) != -1:
        if simulation.recordings:  # captured labels may not be filled in yet
            return input.new_zeros(*input.shape, num_classes).scatter_(-1, input[..., None], 1)
        return launch_kernel(lambda: func(input, num_classes), [input], [], "one_hot")
    return func(input, num_classes)


@_handles(torch.unravel_index)
def _unravel_index(simulation: Simulation, func: Any, indices: Tensor, shape: Any) -> Any:
    """It uploads the shape, which waits. We would miss that, as torch lifts this mode inside the call."""
    if place := simulation.shadows.first_device(indices):
        simulation.synchronize(simulation.stream_on(place.device))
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
        place = simulation.shadows.first_device(args[0]) or HOST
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


@_handles(Tensor.pin_memory, private.pinned_copy.default)
def _pin_memory(simulation: Simulation, func: Any, tensor: Tensor, device: Any = None) -> Tensor:
    if simulation.on_device(tensor):
        raise RuntimeError("Only a CPU tensor can be pinned, and this one is on the device.")
    return move(simulation, tensor, PINNED)


@_handles(Tensor.is_pinned, torch.ops.aten.is_pinned.default)
def _is_pinned(simulation: Simulation, func: Any, tensor: Tensor, device: Any = None) -> bool:
    return simulation.shadows.place(tensor) == PINNED


@_handles(Tensor.record_stream, torch.ops.aten.record_stream, torch.ops.aten.record_stream.default)
def _record_stream(simulation: Simulation, func: Any, tensor: Tensor, s: Any) -> None:
    if not simulation.on_device(tensor):
        raise NotImplementedError("`record_stream` is for device tensors, and this one is on the CPU.")
    with simulation:
        for shadow in filter(is_on_device, simulation.shadows.inside(tensor)):
            shadow.buffer.record_stream(simulated_stream(s))


def _read(simulation: Simulation, name: str, tensor: Tensor) -> None:
    for plain in plain_tensors([tensor]):
        if shadow := simulation.shadows.of(plain):
            simulation.host_reads(name, shadow, shadow.region(plain))
        if simulation.shapes_only is not None:
            simulation.shapes_only.steers(name, [plain])


@_handles(Tensor.tolist, Tensor.__repr__, Tensor.__format__)
def _show(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_plain = not has_own_dispatch(type(tensor))
    if not is_plain and func is not Tensor.__repr__:  # which alone turns the operator mode off
        return NotImplemented
    _read(simulation, func.__name__.strip("_"), tensor)
    if simulation.shapes_only is not None:
        tensor = simulation.shapes_only.readable(tensor)
    with no_operator_mode() if is_plain else nullcontext():
        return func(tensor, *args, **kwargs)


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if simulation.on_device(tensor) and not simulation.thread.in_kernel:
        if not kwargs.get("force"):
            raise TypeError("NumPy cannot see a tensor that is on the device. Call `.cpu()` on it first.")
        tensor = move(simulation, tensor.detach(), HOST)
    array = func(tensor, *args, **kwargs)
    if simulation.recordings and simulation.thread.in_kernel:
        simulation.skip("the values that a captured kernel computes with NumPy, which a replay leaves out")
    shadow = simulation.shadows.of(tensor)
    if simulation.shapes_only is not None:
        with simulation:
            simulation.look_at_aliases([shadow])
            simulation.shapes_only.expose(tensor)
            simulation.aliases.accept([shadow])
    if shadow is not None and shadow.space is Space.PINNED:
        with simulation:
            simulation.look_at_aliases([shadow])
            simulation.aliases.add(shadow, array, simulation.site)
    if func is Tensor.numpy and shadow is not None and shadow.is_download_target:
        region = shadow.region(tensor)
        with simulation:
            early = EarlyArray(weakref.ref(array), region, [*shadow.device_uses.values()], simulation.site)
        if not early.has_arrived and not simulation.thread.in_kernel:
            report_read = partial(simulation.host_reads, "numpy", shadow, region)
            return simulation.early_arrays.watch(early, array, report_read)
    _read(simulation, "numpy", tensor)
    return array


@_handles(Tensor.data_ptr, Tensor.__dlpack__)
def _escape(simulation: Simulation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if simulation.shadows.of(tensor) and not users_line().file.startswith(_COMPARE_ADDRESSES):
        entry = simulation.skip_raw_use(f"what is done with a tensor's `{func.__name__}()`")
        if func is Tensor.data_ptr and not simulation.on_device(tensor):  # perhaps for `cudaHostRegister`
            simulation.handle_notes[func(tensor)] = entry
    if type(tensor) in (Tensor, torch.nn.Parameter) and private.has_bytes(tensor):
        tensor.untyped_storage().data_ptr()  # which `registered.py` notes
    return func(tensor, *args, **kwargs)
