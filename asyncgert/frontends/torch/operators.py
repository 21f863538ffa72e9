"""Runs each operator on the CPU, and tells the device what it read and wrote."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from asyncgert.device import Buffer, Stream
from asyncgert.frontends.torch.copies import Copy
from asyncgert.frontends.torch.schemas import Operand, Schema, schema_of
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.storages import Block, Place, storage_of, tensors_in
from asyncgert.frontends.torch.waits import Arguments, Wait

Use = tuple[Operand, Tensor, Block | None]


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._simulation = simulation

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled during a check, and the wrapper would slow every operator

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        # `with self` also sets process-wide flags, which threads that end out of order would leave wrong.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        simulation, kwargs = self._simulation, kwargs or {}
        if Simulation.current is not simulation:
            return func(*args, **kwargs)
        if not isinstance(func, torch._ops.OpOverload):
            simulation.skip(f"the operators inside `{func.name()}`")
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and then its plain tensors come here
        schema = schema_of(func)
        with torch._C.DisableTorchFunction():
            if schema.is_composite:  # as in inference mode, where autograd has not taken it apart
                with self.on_this_thread():
                    return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if schema.is_view:
                return func(*args, **kwargs)
            if simulation.aliases:
                with simulation:
                    simulation.look_at_aliases(
                        map(simulation.storages.block, tensors_in((args, *kwargs.values())))
                    )
            result = func(*args, **kwargs)
            _Call(simulation, schema, args, kwargs, result).report()
            return result


class _Call:
    """One operator that has run."""

    __slots__ = ("args", "kwargs", "results", "schema", "simulation", "uses")

    def __init__(
        self, simulation: Simulation, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        self.simulation, self.schema, self.args, self.kwargs = simulation, schema, args, kwargs
        self.results = tensors_in(result)
        self.uses: list[Use] = []
        positional = len(args)
        for operand in schema.operands:
            value = args[operand.position] if operand.position < positional else kwargs.get(operand.name)
            for tensor in (value,) if isinstance(value, Tensor) else tensors_in(value):
                self.uses.append((operand, tensor, self._block(tensor)))

    def report(self) -> None:
        simulation, name = self.simulation, self.schema.name
        places = [block.place for _, _, block in self.uses if block is not None]
        from_device = Place.DEVICE in places
        place = simulation.thread.target or (Place.DEVICE if from_device else self._inherited_place())
        if not places and place is Place.HOST:
            return
        with simulation:
            if name == "copy_" and self._is_transfer():
                (_, target, _), (_, source, _) = self.uses
                non_blocking = self.args[2] if len(self.args) > 2 else self.kwargs.get("non_blocking")
                Copy(simulation, target, source, bool(non_blocking)).report()
            elif place is Place.DEVICE or (from_device and not self.schema.is_template):
                self._launch(place)
            else:
                self._on_host(place)
            if simulation.aliases:
                simulation.aliases.accept(block for _, _, block in self.uses)

    def _block(self, tensor: Tensor) -> Block | None:
        simulation, storage = self.simulation, storage_of(tensor)
        if storage is None:
            return None
        block = simulation.storages.blocks.get(storage._cdata)
        if block is not None and block.nbytes != storage.nbytes():
            with simulation:
                block = simulation.resized(storage, block)
                if self.schema.resizes and block.place is Place.DEVICE and simulation.fills_empty:
                    simulation.launch(self.schema.name, [], [block.buffer])
        return block

    def _inherited_place(self) -> Place:
        """torch makes its own new tensors "beside" others, and takes that for the CPU."""
        simulation, thread = self.simulation, self.simulation.thread
        if self.uses and self.schema.name != "lift_fresh":
            return Place.HOST
        if thread.is_indexing and self._lifts_number() and simulation.vendor.assigns_numbers_from_host:
            return Place.HOST
        if thread.arguments is not None:
            on_device = simulation.storages.any_on_device(thread.arguments)
        else:
            on_device = thread.backward is not None and thread.backward.is_on_device()
        return Place.DEVICE if on_device else Place.HOST

    def _lifts_number(self) -> bool:
        return self.schema.name == "lift_fresh" and self.results[0].dim() == 0

    def _new_results(self, place: Place, stream: Stream | None = None) -> list[Buffer]:
        """Give memory to the results that have none, and return what the operator wrote of it."""
        simulation, written = self.simulation, []
        fills = self.schema.fills_results or (self.schema.is_empty and simulation.fills_empty)
        filled_on = stream if fills else None
        for tensor in self.results[: self.schema.results_on_device]:
            storage = storage_of(tensor)
            if storage is None:
                simulation.skip(f"a tensor with the layout {tensor.layout}, from `{self.schema.name}`")
            elif storage._cdata not in simulation.storages.blocks and self._is_new(tensor):
                written.append(simulation.adopt(storage, place, filled_on).buffer)
        return written if fills else []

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
        for operand, tensor, block in self.uses:
            if block is not None and (block.place is Place.DEVICE) == on_device:
                is_written = operand.writes or (operand.writes_in_training and self._is_training())
                if is_written or operand.reads:
                    selection = select(*self.args) if select and operand.position == 0 else None
                    (writes if is_written else reads).append(block.region(tensor, selection))
        return reads, writes

    def _is_training(self) -> bool:
        return self.schema.name != "native_batch_norm" or bool(self.args[5])

    def _launch(self, place: Place) -> None:
        simulation, schema = self.simulation, self.schema
        name, stream, backward = schema.name, simulation.stream, simulation.thread.backward
        if backward is not None:
            name, stream = backward.describe(name, [block for _, _, block in self.uses])
        reads, writes = self._regions(on_device=True)
        if len(reads) + len(writes) < len(self.uses) or not schema.is_built_in:
            self._touch_host()
            if not simulation.thread.in_kernel:
                self._list_doubts()
        wait = self._wait()
        if wait is not None and not wait.is_last:
            simulation.launch(name, reads, (), stream=stream)
            simulation.synchronize(stream)
        if place is not Place.HOST:
            writes += self._new_results(place, stream)
        if reads or writes:
            nbytes = sum([tensor.nbytes for _, tensor, block in self.uses if block is not None])
            simulation.launch(name, reads, writes, simulation.kernel_duration(nbytes), stream)
        if wait is not None and wait.is_last:
            simulation.synchronize(stream)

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
        name = self.schema.name
        if not self.schema.is_built_in:
            if "c10d" in name:
                self.simulation.skip(f"the collective `{name}`, which runs on a stream of its own")
            else:
                self.simulation.skip(f"the custom operator `{name}`, which was taken at its schema's word")
        for operand, tensor, block in self.uses:
            is_on_host = block is None or block.place is not Place.DEVICE
            is_used = operand.writes or (operand.reads and is_on_host and tensor.dim() and tensor.numel())
            if is_on_host and is_used and not operand.may_be_on_host and name != "lift_fresh":
                self.simulation.skip(f"`{name}` mixes device tensors with one that is not known to be there")

    def _on_host(self, place: Place) -> None:
        self._touch_host()
        if place is Place.PINNED:
            for buffer in self._new_results(place):
                self.simulation.host_touches(self.schema.name, buffer, writes=True)

    def _touch_host(self) -> None:
        for regions, writes in zip(self._regions(on_device=False), (False, True), strict=True):
            for region in regions:
                self.simulation.host_touches(self.schema.name, region, writes)

    def _is_transfer(self) -> bool:
        on_device = [block is not None and block.place is Place.DEVICE for _, _, block in self.uses]
        return on_device in ([True, False], [False, True])
