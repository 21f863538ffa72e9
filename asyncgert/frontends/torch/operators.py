"""The second of the two modes: it runs each operator on the CPU, and tells the device what it read and wrote.

By now torch has broken the program's call into operators of its dispatcher, such as `aten.mul`. After one has
run, `_OperatorCall.report` decides what it would have been on an accelerator:

- a transfer, if it is a `copy_` between the host and a device, or between two devices (`copies.py`);
- a launch on a device's current stream, if an argument is on that device or the result is meant to be;
- otherwise work of the host, which matters only if it touches memory that a copy may be using.

`schemas.py` says which arguments it reads and writes, and `waits.py` whether it makes the host wait. An
operator that is captured is also noted for the replays (`recording.py`).

An operator on a wrapper (`wrappers.py`) is left to it, and one on fake or meta tensors is no work at all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from asyncgert.device import Buffer, Stream
from asyncgert.frontends.torch import private
from asyncgert.frontends.torch.copies import Copy, copy_between_devices
from asyncgert.frontends.torch.devices import place_of
from asyncgert.frontends.torch.draws import Mark
from asyncgert.frontends.torch.functions import FunctionMode
from asyncgert.frontends.torch.private import no_function_mode, storage_key, storage_of
from asyncgert.frontends.torch.recording import Picked, Recording
from asyncgert.frontends.torch.schemas import Operand, Schema, schema_of
from asyncgert.frontends.torch.shadows import (
    DEVICE,
    HOST,
    PINNED,
    Place,
    Shadow,
    Space,
    is_on_device,
    tensors_in,
)
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.transfers import is_there, move
from asyncgert.frontends.torch.waits import Arguments, Wait
from asyncgert.frontends.torch.wrappers import is_wrapper, plain_tensors

Use = tuple[Operand, Tensor, Shadow | None]  # one tensor among an operator's arguments
# torch takes the first kind one tensor at a time, and the others fetch a value from wherever it is.
_MAY_MIX_DEVICES = "_foreach", "fill_", "masked_fill", "index_fill", "index_put", "_index_put"
# `thread.arguments` is one of these while an operator is on its way to a wrapper, and while the wrapper runs.
_TO_WRAPPER: list[Tensor] = []
_IN_WRAPPER: list[Tensor] = []
_TO_COPY = private.to_copy.default
_CPU = torch.device("cpu")


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, simulation: Simulation, functions: FunctionMode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._simulation, self._functions = simulation, functions

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled during a check, and the wrapper would slow every operator

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        # `with self` also sets process-wide flags, which threads that end out of order would leave wrong.
        private.push_operator_mode(self)
        try:
            yield
        finally:
            private.pop_operator_mode(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        simulation, kwargs = self._simulation, kwargs or {}
        if Simulation.current is not simulation:
            return func(*args, **kwargs)
        if private.fake_mode():
            return _run_fake(simulation, func, args, kwargs)
        if not isinstance(func, private.Operator):
            if func.name() == "run_dtensor_rng_op":
                return self._draw_for_dtensor(*args, **kwargs)
            if func.name() == "out_dtype":  # as in torchao's integer products
                with self._functions.for_callbacks(), self.on_this_thread():
                    return private.run_with_out_dtype(*args, **kwargs)
            simulation.skip(f"the operators inside `{func.name()}`")
            return func(*args, **kwargs)
        if types:
            if simulation.thread.arguments is _TO_WRAPPER:  # see `_leave_to_wrapper`
                simulation.thread.arguments = _IN_WRAPPER
                return NotImplemented
            if any(map(is_wrapper, tensors_in((args, *kwargs.values())))):
                return self._leave_to_wrapper(func, args, kwargs)
            if any(issubclass(kind, private.FakeTensor) for kind in types):
                return _run_fake(simulation, func, args, kwargs)
        if simulation.thread.arguments is _IN_WRAPPER:  # DTensor calls from C++, past the function mode
            with self._functions.for_callbacks(), self.on_this_thread():
                return func(*args, **kwargs)
        schema = schema_of(func)
        with no_function_mode():
            if schema.is_composite:  # as in inference mode, where autograd has not taken it apart
                with self.on_this_thread():
                    return private.run_parts(func, args, kwargs)
            if schema.is_view:
                return func(*args, **kwargs)
            if (
                func is _TO_COPY
                and kwargs.get("device") == _CPU
                and (place := simulation.thread.target)
                and not is_there(simulation, args[0], place)
            ):
                # One of the program's modes has let a wrapper go ahead of ours, so no handler saw this move.
                layout = {name: kwargs.get(name) for name in ("dtype", "memory_format")}
                with self._functions.for_callbacks(), self.on_this_thread():
                    return move(simulation, args[0], place, bool(kwargs.get("non_blocking")), **layout)
            if simulation.aliases:
                with simulation:
                    simulation.look_at_aliases(
                        map(simulation.shadows.of, tensors_in((args, *kwargs.values())))
                    )
            if not schema.is_built_in and (handler := simulation.operator_handlers.get(func.namespace)):
                with self.on_this_thread():
                    if (result := handler(func, *args, **kwargs)) is not NotImplemented:
                        return result
            if simulation.awaited and schema.fills_results:
                for tensor in tensors_in((args, *kwargs.values())):
                    simulation.await_values(tensor)
            if simulation.shapes_only is not None:
                func = partial(simulation.shapes_only.run, func)
            if simulation.recordings:
                return _run_during_capture(simulation, func, schema, args, kwargs)
            if schema.is_random and simulation.random.has_a_say(args, kwargs):
                func = partial(simulation.random.draw, func, _drawing_device(simulation, args))
            result = func(*args, **kwargs)
            _OperatorCall(simulation, schema, args, kwargs, result).report()
            return result

    def _draw_for_dtensor(self, start: int, size: int, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        simulation = self._simulation
        if simulation.recordings:
            simulation.skip("a DTensor's random values in a replay, which may differ between the ranks")
        with simulation.random.drawing(start, size), self._functions.for_callbacks(), self.on_this_thread():
            return operator(*args, **kwargs)

    def _leave_to_wrapper(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A wrapper gets the operator once we decline it, but by then torch has lifted the function mode.

        So we turn that on, send the operator again, and decline it when it comes back.
        """
        simulation, thread = self._simulation, self._simulation.thread
        if (device := kwargs.get("device")) is not None and device.type == "cpu":
            with no_function_mode():
                place = thread.target or simulation.shadows.first_device(args)
            if place is not None and place.space is DEVICE:
                with (
                    no_function_mode()
                ):  # only CUDA's name gets through the dispatcher, and it serves for both
                    kwargs = {**kwargs, "device": torch.device("cuda", place.device)}
            elif place is PINNED:
                kwargs = {**kwargs, "pin_memory": True}
        calls = simulation.controls.call_count
        with self._functions.for_callbacks(_TO_WRAPPER), self.on_this_thread():
            result = private.call_past_modes(func, (), args, kwargs)
        if simulation.controls.call_count == calls:
            _list_unseen_work(simulation, func, args, result)
        return _CPU if func is private.device_query and place_of(simulation, result) else result


def _drawing_device(simulation: Simulation, args: Any) -> int | None:
    thread = simulation.thread
    place = thread.target or simulation.shadows.first_device(tensors_in(args) or thread.arguments)
    return place.device if place is not None and place.space is DEVICE else None


def _list_unseen_work(simulation: Simulation, func: Any, args: Any, result: Any) -> None:
    """A wrapper has launched nothing. If it has new values all the same, it went round the dispatcher."""
    if simulation.thread.target is not None or func.is_view or simulation.thread.in_kernel:
        return
    with no_function_mode():
        made = plain_tensors(tensors_in(result))
        is_lost = made and all(private.has_bytes(each) and not simulation.shadows.of(each) for each in made)
        if is_lost and simulation.shadows.first_device(args):
            simulation.skip(
                f"`{schema_of(func).name}` on a tensor subclass that hides its work from torch's modes"
            )


def _run_fake(simulation: Simulation, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Nothing is computed, so all that there is to note is where the new tensors claim to be."""
    thread, shadows = simulation.thread, simulation.shadows
    with no_function_mode():
        result = func(*args, **kwargs)
        if results := tensors_in(result):
            given = tensors_in((args, *kwargs.values()))
            place = thread.target or shadows.first_device(given or thread.arguments)
            if place is not None and place is not HOST:
                old = list(map(storage_of, plain_tensors(given)))
                for plain in plain_tensors(results):
                    if plain.is_cpu and storage_of(plain) not in old:
                        shadows.claim(plain, place)
    return result


def _run_during_capture(simulation: Simulation, func: Any, schema: Schema, args: Any, kwargs: Any) -> Any:
    """Some capture is under way, though this operator may be on a stream that takes no part in it."""

    def recording_of(shadows: Iterable[Shadow | None]) -> Recording | None:
        recordings = (
            simulation.recording_on(shadow.place.device) for shadow in shadows if is_on_device(shadow)
        )
        return next(filter(None, recordings), None)

    used, written = [], []
    for operand in schema.operands:
        value = args[operand.position] if operand.position < len(args) else kwargs.get(operand.name)
        shadows = list(filter(None, map(simulation.shadows.of, tensors_in(value))))
        used += shadows if operand.reads or operand.writes else []
        written += shadows if operand.writes or operand.writes_in_training else []
    drew_from = Mark.of(*args, *kwargs.values()) if schema.is_random else None
    if (recording := recording_of(used)) is not None:
        result = recording.run(func, args, kwargs, written)
    else:
        for other in simulation.recordings.values():
            other.take_back(used)
        result = func(*args, **kwargs)
    call = _OperatorCall(simulation, schema, args, kwargs, result)
    new = [tensor for tensor in call.results if simulation.shadows.of(tensor) is None]
    call.report()
    if recording := recording or recording_of(map(simulation.shadows.of, new)):
        if schema.name == "lift_fresh":
            recording.add_constant(result)
        elif schema.needs_values and call.waits:  # which only a kernel's body gets away with
            simulation.skip_captured_read(schema.name)
        elif schema.fills_results:
            recording.add(func, args, kwargs, result, drew_from, call.picked)
    return result


class _OperatorCall:
    """One operator that has run."""

    __slots__ = (
        *("args", "devices", "is_shadowed", "kwargs", "nbytes"),
        *("picked", "results", "schema", "simulation", "uses"),
    )

    def __init__(
        self, simulation: Simulation, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        self.simulation, self.schema, self.args, self.kwargs = simulation, schema, args, kwargs
        self.results = tensors_in(result)
        self.uses: list[Use] = []
        self.devices: list[Place] = []  # of the uses that are on one
        self.is_shadowed = False  # whether any use has a shadow
        self.nbytes = 0  # of those that have
        self.picked: Picked | None = None
        positional, live = len(args), simulation.shadows.live
        for operand in schema.operands:
            value = args[operand.position] if operand.position < positional else kwargs.get(operand.name)
            for tensor in (value,) if isinstance(value, Tensor) else tensors_in(value):
                storage, shadow = storage_of(tensor), None
                if storage is not None and (shadow := live.get(storage_key(storage))) is not None:
                    if shadow.nbytes != storage.nbytes():
                        shadow = self._resized(storage, shadow)
                    if shadow.space is DEVICE:
                        self.devices.append(shadow.place)
                    self.is_shadowed = True
                    self.nbytes += tensor.nbytes
                self.uses.append((operand, tensor, shadow))

    def report(self) -> None:
        simulation, name, devices = self.simulation, self.schema.name, self.devices
        place = simulation.thread.target or (devices[0] if devices else self._inherited_place())
        if (place is HOST and not self.is_shadowed) or (self.results and self.results[0].is_meta):
            return
        with simulation:
            if name == "copy_" and devices and (len(devices) == 1 or devices[0] != devices[1]):
                (_, target, _), (_, source, _) = self.uses
                non_blocking = self.args[2] if len(self.args) > 2 else self.kwargs.get("non_blocking")
                if len(devices) == 1:
                    Copy(simulation, target, source, bool(non_blocking)).report()
                else:
                    copy_between_devices(simulation, target, source)
            elif (is_on_a_device := place.space is DEVICE) or (devices and not self.schema.is_template):
                device = (place if is_on_a_device else devices[0]).device
                if len(simulation.devices) > 1 and any(other.device != device for other in devices):
                    self._mixes_devices(device)
                self._launch(place, device)
            else:
                self._on_host(place)
            if simulation.aliases:
                simulation.aliases.accept(shadow for _, _, shadow in self.uses)

    def _resized(self, storage: UntypedStorage, shadow: Shadow) -> Shadow:
        """The new shadow of a storage whose size has changed, as by `resize_` or `out=`."""
        with (simulation := self.simulation):
            shadow = simulation.resized(storage, shadow)
            if self.schema.resizes and shadow.space is DEVICE and simulation.fills_empty:
                stream = simulation.stream_on(shadow.place.device)
                simulation.launch(stream, self.schema.name, [], [shadow.buffer])
        return shadow

    def _inherited_place(self) -> Place:
        """Where the result belongs, for an operator with no device argument and no `device=`.

        Inside `x.foo()`, torch may make a helper tensor on `x`'s device, which it takes for the CPU. So the
        tensor goes where the arguments of the program's call are. `lift_fresh` is the operator by which a
        number or a list becomes a tensor.
        """
        simulation, thread = self.simulation, self.simulation.thread
        if self.uses and self.schema.name != "lift_fresh":
            return HOST
        if thread.is_indexing and self._lifts_number() and simulation.vendor.assigns_numbers_from_host:
            return HOST
        if thread.arguments is not None:
            return simulation.shadows.first_device(thread.arguments) or HOST
        return (thread.backward and thread.backward.place()) or HOST

    def _mixes_devices(self, device: int) -> None:
        simulation, name = self.simulation, self.schema.name
        for operand, _, shadow in self.uses:
            if (operand.reads or operand.writes) and is_on_device(shadow) and shadow.place.device != device:
                first, second = (f"{simulation.device_type}:{each}" for each in (device, shadow.place.device))
                if (
                    self.schema.is_built_in
                    and not name.startswith(_MAY_MIX_DEVICES)
                    and not simulation.thread.in_kernel
                ):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, "
                        f"but found at least two devices, {first} and {second}! (in `{name}`)"
                    )
                simulation.skip(f"the streams of `{name}`, whose tensors are on {first} and {second}")

    def _lifts_number(self) -> bool:
        return self.schema.name == "lift_fresh" and self.results[0].dim() == 0

    def _new_results(self, place: Place, stream: Stream | None = None) -> list[Buffer]:
        """Give memory to the results that have none, and return what the operator wrote of it."""
        simulation, written = self.simulation, []
        fills = self.schema.fills_results or (self.schema.is_empty and simulation.fills_empty)
        filled_on = stream if fills else None
        if len(self.results) > 1:
            simulation.naming.expect_several_tensors()
        for tensor in self.results[: self.schema.results_on_device]:
            storage = storage_of(tensor)
            if storage is None:
                simulation.skip(f"a tensor with the layout {tensor.layout}, from `{self.schema.name}`")
            elif storage_key(storage) not in simulation.shadows.live and self._is_new(tensor):
                written.append(simulation.adopt(storage, place, filled_on).buffer)
        return written if fills else []

    def _is_in_place(self) -> bool:
        """Whether its one result is its first argument, which has memory already."""
        results, uses = self.results, self.uses
        return len(results) == 1 and bool(uses) and results[0] is uses[0][1] and uses[0][2] is not None

    def _is_new(self, result: Tensor) -> bool:
        if self.schema.name == "lift_fresh":
            return True
        for _, tensor, _ in self.uses:
            if tensor is result:
                return False
        return result.is_cpu

    def _regions(self, on_device: bool) -> tuple[list[Buffer], list[Buffer]]:
        """What it read and what it wrote of its arguments, on the device or on the host."""
        reads: list[Buffer] = []
        writes: list[Buffer] = []
        select = self.schema.select
        for operand, tensor, shadow in self.uses:
            if shadow is not None and (shadow.space is DEVICE) == on_device:
                is_written = operand.writes or (operand.writes_in_training and self._is_training())
                if is_written or operand.reads:
                    if select and operand.position == 0 and (selection := select(*self.args)):
                        region: Buffer = (picked := shadow.selected(tensor, selection))
                        self.picked = picked, select
                    else:
                        region = shadow.region(tensor)
                    (writes if is_written else reads).append(region)
        return reads, writes

    def _is_training(self) -> bool:
        return self.schema.name != "native_batch_norm" or bool(self.args[5])

    def _launch(self, place: Place, device: int) -> None:
        simulation, schema = self.simulation, self.schema
        if (backward := simulation.thread.backward) is None:
            name, stream = schema.name, simulation.stream_on(device)
        else:
            name, stream = backward.describe(schema.name, [shadow for _, _, shadow in self.uses], device)
        reads, writes = self._regions(on_device=True)
        if len(self.devices) < len(self.uses) or not schema.is_built_in:  # the others are on the host
            self._touch_host()
            if not simulation.thread.in_kernel:
                self._list_doubts()
        wait = self._wait()
        if wait is not None and not wait.is_last:  # one kernel finds what the host needs, and more follow
            simulation.launch(stream, name, reads, ())
            simulation.synchronize(stream)
        if place != HOST and not self._is_in_place():
            writes += self._new_results(place, stream)
        if reads or writes:
            simulation.launch(stream, name, reads, writes, simulation.kernel_duration(self.nbytes))
        if wait is not None and wait.is_last:
            simulation.synchronize(stream)

    @property
    def waits(self) -> bool:
        return self._wait() is not None

    def _wait(self) -> Wait | None:
        """How the operator makes the host wait, if it does."""
        simulation, schema = self.simulation, self.schema
        if (wait := simulation.vendor.operator_waits.get(schema.name)) is not None:
            return wait if wait.applies(self._arguments()) else None
        if schema.name == "lift_fresh" and simulation.thread.is_indexing:  # `x[[0, 2]]` uploads its list
            return Wait(is_last=True) if self.results[0].numel() and not self._lifts_number() else None
        return Wait() if schema.needs_values else None

    def _arguments(self) -> Arguments:
        defaults = self.schema.defaults
        values = {**defaults, **dict(zip(defaults, self.args, strict=False)), **self.kwargs}
        return Arguments(values, self.simulation.on_device)

    def _list_doubts(self) -> None:
        """List as unchecked an operator that is not torch's own, or that mixes the device with the host."""
        name = self.schema.name
        if not self.schema.is_built_in:
            if "c10d" in name:
                self.simulation.skip(f"the collective `{name}`, whose backend has streams of its own")
            else:
                self.simulation.skip(f"the custom operator `{name}`, which was taken at its schema's word")
        for operand, tensor, shadow in self.uses:
            is_on_host = not is_on_device(shadow)
            is_used = operand.writes or (operand.reads and is_on_host and tensor.dim() and tensor.numel())
            if is_on_host and is_used and not operand.may_be_on_host and name != "lift_fresh":
                self.simulation.skip(f"`{name}` mixes device tensors with one that is not known to be there")

    def _on_host(self, place: Place) -> None:
        self._touch_host()
        if place.space is Space.PINNED:
            self.simulation.host_touches(self.schema.name, self._new_results(place), writes=True)

    def _touch_host(self) -> None:
        reads, writes = self._regions(on_device=False)
        self.simulation.host_touches(self.schema.name, reads, writes=False)
        self.simulation.host_touches(self.schema.name, writes, writes=True)
