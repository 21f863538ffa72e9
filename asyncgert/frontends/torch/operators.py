"""The second of the two modes: it runs each operator on the CPU, and tells the device what it read and wrote.

By now torch has broken the program's call into operators of its dispatcher, such as `aten.mul`. After one has
run, `_OperatorCall.report` decides what it would have been on an accelerator:

- a transfer, if it is a `copy_` between the host and the device (`copies.py`);
- a launch on the current stream, if an argument is on the device or the result is meant to be;
- otherwise work of the host, which matters only if it touches memory that a copy may be using.

`schemas.py` says which arguments it reads and writes, and `waits.py` whether it makes the host wait.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from asyncgert.device import Buffer, Stream
from asyncgert.frontends.torch import private
from asyncgert.frontends.torch.copies import Copy
from asyncgert.frontends.torch.private import no_function_mode, storage_key, storage_of
from asyncgert.frontends.torch.schemas import Operand, Schema, schema_of
from asyncgert.frontends.torch.shadows import Shadow, Space, is_on_device, tensors_in
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.waits import Arguments, Wait

Use = tuple[Operand, Tensor, Shadow | None]  # one tensor among an operator's arguments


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
        private.push_operator_mode(self)
        try:
            yield
        finally:
            private.pop_operator_mode(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        simulation, kwargs = self._simulation, kwargs or {}
        if Simulation.current is not simulation:
            return func(*args, **kwargs)
        if not isinstance(func, private.Operator):
            simulation.skip(f"the operators inside `{func.name()}`")
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and then its plain tensors come here
        schema = schema_of(func)
        with no_function_mode():
            if schema.is_composite:  # as in inference mode, where autograd has not taken it apart
                with self.on_this_thread():
                    return private.run_parts(func, args, kwargs)
            if schema.is_view:
                return func(*args, **kwargs)
            if simulation.aliases:
                with simulation:
                    simulation.look_at_aliases(
                        map(simulation.shadows.of, tensors_in((args, *kwargs.values())))
                    )
            result = func(*args, **kwargs)
            _OperatorCall(simulation, schema, args, kwargs, result).report()
            return result


class _OperatorCall:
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
                self.uses.append((operand, tensor, self._shadow(tensor)))

    def report(self) -> None:
        simulation, name = self.simulation, self.schema.name
        spaces = [shadow.space for _, _, shadow in self.uses if shadow is not None]
        from_device = Space.DEVICE in spaces
        space = simulation.thread.target or (Space.DEVICE if from_device else self._inherited_space())
        if not spaces and space is Space.HOST:
            return
        with simulation:
            if name == "copy_" and self._is_transfer():
                (_, target, _), (_, source, _) = self.uses
                non_blocking = self.args[2] if len(self.args) > 2 else self.kwargs.get("non_blocking")
                Copy(simulation, target, source, bool(non_blocking)).report()
            elif space is Space.DEVICE or (from_device and not self.schema.is_template):
                self._launch(space)
            else:
                self._on_host(space)
            if simulation.aliases:
                simulation.aliases.accept(shadow for _, _, shadow in self.uses)

    def _shadow(self, tensor: Tensor) -> Shadow | None:
        """It is a new one if the operator has resized the storage, as `resize_` and `out=` do."""
        simulation, storage = self.simulation, storage_of(tensor)
        if storage is None:
            return None
        shadow = simulation.shadows.live.get(storage_key(storage))
        if shadow is not None and shadow.nbytes != storage.nbytes():
            with simulation:
                shadow = simulation.resized(storage, shadow)
                if self.schema.resizes and shadow.space is Space.DEVICE and simulation.fills_empty:
                    simulation.launch(self.schema.name, [], [shadow.buffer])
        return shadow

    def _inherited_space(self) -> Space:
        """Where the result belongs, for an operator with no device argument and no `device=`.

        Inside `x.foo()`, torch may make a helper tensor on `x`'s device, which it takes for the CPU. So the
        tensor goes where the arguments of the program's call are. `lift_fresh` is the operator by which a
        number or a list becomes a tensor.
        """
        simulation, thread = self.simulation, self.simulation.thread
        if self.uses and self.schema.name != "lift_fresh":
            return Space.HOST
        if thread.is_indexing and self._lifts_number() and simulation.vendor.assigns_numbers_from_host:
            return Space.HOST
        if thread.arguments is not None:
            on_device = simulation.shadows.any_on_device(thread.arguments)
        else:
            on_device = thread.backward is not None and thread.backward.is_on_device()
        return Space.DEVICE if on_device else Space.HOST

    def _lifts_number(self) -> bool:
        return self.schema.name == "lift_fresh" and self.results[0].dim() == 0

    def _new_results(self, space: Space, stream: Stream | None = None) -> list[Buffer]:
        """Give memory to the results that have none, and return what the operator wrote of it."""
        simulation, written = self.simulation, []
        fills = self.schema.fills_results or (self.schema.is_empty and simulation.fills_empty)
        filled_on = stream if fills else None
        for tensor in self.results[: self.schema.results_on_device]:
            storage = storage_of(tensor)
            if storage is None:
                simulation.skip(f"a tensor with the layout {tensor.layout}, from `{self.schema.name}`")
            elif storage_key(storage) not in simulation.shadows.live and self._is_new(tensor):
                written.append(simulation.adopt(storage, space, filled_on).buffer)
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
        for operand, tensor, shadow in self.uses:
            if shadow is not None and (shadow.space is Space.DEVICE) == on_device:
                is_written = operand.writes or (operand.writes_in_training and self._is_training())
                if is_written or operand.reads:
                    selection = select(*self.args) if select and operand.position == 0 else None
                    (writes if is_written else reads).append(shadow.region(tensor, selection))
        return reads, writes

    def _is_training(self) -> bool:
        return self.schema.name != "native_batch_norm" or bool(self.args[5])

    def _launch(self, space: Space) -> None:
        simulation, schema = self.simulation, self.schema
        name, stream, backward = schema.name, simulation.stream, simulation.thread.backward
        if backward is not None:
            name, stream = backward.describe(name, [shadow for _, _, shadow in self.uses])
        reads, writes = self._regions(on_device=True)
        if len(reads) + len(writes) < len(self.uses) or not schema.is_built_in:  # some may be on the host
            self._touch_host()
            if not simulation.thread.in_kernel:
                self._list_doubts()
        wait = self._wait()
        if wait is not None and not wait.is_last:  # one kernel finds what the host needs, and more follow
            simulation.launch(name, reads, (), stream=stream)
            simulation.synchronize(stream)
        if space is not Space.HOST:
            writes += self._new_results(space, stream)
        if reads or writes:
            nbytes = sum([tensor.nbytes for _, tensor, shadow in self.uses if shadow is not None])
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
        """List as unchecked an operator that is not torch's own, or that mixes the device with the host."""
        name = self.schema.name
        if not self.schema.is_built_in:
            if "c10d" in name:
                self.simulation.skip(f"the collective `{name}`, which runs on a stream of its own")
            else:
                self.simulation.skip(f"the custom operator `{name}`, which was taken at its schema's word")
        for operand, tensor, shadow in self.uses:
            is_on_host = not is_on_device(shadow)
            is_used = operand.writes or (operand.reads and is_on_host and tensor.dim() and tensor.numel())
            if is_on_host and is_used and not operand.may_be_on_host and name != "lift_fresh":
                self.simulation.skip(f"`{name}` mixes device tensors with one that is not known to be there")

    def _on_host(self, space: Space) -> None:
        self._touch_host()
        if space is Space.PINNED:
            self.simulation.host_touches(self.schema.name, self._new_results(space), writes=True)

    def _touch_host(self) -> None:
        reads, writes = self._regions(on_device=False)
        self.simulation.host_touches(self.schema.name, reads, writes=False)
        self.simulation.host_touches(self.schema.name, writes, writes=True)

    def _is_transfer(self) -> bool:
        return [is_on_device(shadow) for _, _, shadow in self.uses] in ([True, False], [False, True])
