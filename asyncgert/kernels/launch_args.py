"""The arguments of an operator's launch: built once for a shape, and refreshed with each run's addresses.

Tiling builds a `LaunchArgs` the first time that it meets a shape, and caches it. For `Reshape(x, [4, 2])`:

    arguments:  [ x: float32[8] | the array [4, 2] | y: float32[4, 2] ]    + tiling, duration
                  needs memory    a value, inline    needs memory

That is all of a launch but the memory, which differs from run to run. `refreshed` adds it. GE writes the
addresses into the cached block itself. Here runs overlap and their launches wait in queues, so each launch
gets a small object of its own, and the `LaunchArgs` never changes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from asyncgert.device import Buffer
from asyncgert.device.lowlevel import Described
from asyncgert.kernels.shape import viewed
from asyncgert.ops.blocks import run_whole
from asyncgert.ops.registry import quietly
from asyncgert.ops.rule import DeviceOperator, TensorSpec, Tiling, Work
from asyncgert.ops.spec import Array


@dataclass(frozen=True, eq=False)
class LaunchArgs:
    """All of a launch but its buffers."""

    op: DeviceOperator
    inputs: tuple[Any, ...]  # a TensorSpec each; an array for a value input; None if left out
    outputs: tuple[TensorSpec, ...]
    tiling: Tiling
    duration: float
    number: int  # counts up from 1 with each LaunchArgs that its node builds
    is_fallback: bool = False  # a fallible tiling raised, so the body runs whole
    record: tuple[int, ...] = ()  # with memcheck: the sizes, each input's rank and dims, 0 for each output
    _extended: dict[Hashable, LaunchArgs] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def tensors(self) -> dict[int, TensorSpec]:
        """The arguments that need a buffer, by their position among the inputs and outputs."""
        return {at: x for at, x in enumerate((*self.inputs, *self.outputs)) if type(x) is TensorSpec}

    def extended(self, extend: Callable[[LaunchArgs, Any], LaunchArgs], setting: Hashable) -> LaunchArgs:
        """`extend(self, setting)`, which only the first run works out."""
        if (extend, setting) not in self._extended:
            self._extended[extend, setting] = extend(self, setting)
        return self._extended[extend, setting]

    def refreshed(self, buffers: Sequence[Any]) -> RefreshedArgs:
        """`buffers` are those of `tensors`, and then the workspaces."""
        return RefreshedArgs(self, [x.allocation.address if isinstance(x, Buffer) else None for x in buffers])

    def __str__(self) -> str:
        tiling = self.tiling
        record = f", argument record {list(self.record)}" if self.record else ""
        return (
            f"tiling key {tiling.key:d}, block dim {tiling.block_dim}, "
            f"tiling data {tiling.data.hex() or 'empty'}{record}"
        )


@dataclass(slots=True, eq=False)
class RefreshedArgs(Described):
    """One launch, which the device calls with the bytes that lie at its addresses."""

    args: LaunchArgs
    addresses: list[int | None]  # None for an array on the host

    @property
    def launched_with(self) -> str:  # type: ignore[override]
        addresses = ", ".join("host" if address is None else hex(address) for address in self.addresses)
        return f"{self.args}, addresses [{addresses}]"

    def __call__(self, *memory: Array) -> None:
        args = self.args
        arguments: list[Any] = [*args.inputs, *args.outputs]
        for (position, spec), raw in zip(args.tensors.items(), memory, strict=False):
            arguments[position] = viewed(raw, spec)
        split, workspaces = len(args.inputs), list(memory[len(args.tensors) :])
        work = Work(args.op, args.tiling, arguments[:split], arguments[split:], workspaces)
        quietly(run_whole if args.is_fallback or args.op.rule.block is None else _run_blocks, work)


def _run_blocks(work: Work) -> None:
    assert work.op.rule.block is not None
    for index in range(work.tiling.block_dim):
        work.op.rule.block(work, index)
