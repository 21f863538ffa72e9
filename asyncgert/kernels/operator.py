"""The built-in kernels that launch an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from asyncgert.device import Buffer, Event, Stream
from asyncgert.errors import KernelError
from asyncgert.graph.kernel import LAUNCH, kernel
from asyncgert.kernels.launch_args import LaunchArgs
from asyncgert.kernels.memcheck import check_sizes
from asyncgert.ops.rule import LaunchContext
from asyncgert.ops.spec import Array


@kernel(name="LaunchKernelWithHandle", keys=[LAUNCH], expects={"workspaces": "device", "tensors": "device"})
async def launch_operator(
    stream: Stream, args: LaunchArgs, workspaces: Sequence[Buffer], events: Sequence[Event], *tensors: Any
) -> None:
    """`tensors` are the buffers of the inputs and then of the outputs."""
    check_sizes(args, (*tensors, *workspaces))
    count = len(tensors) - len(args.outputs)
    inputs, outputs, own_launch = list(tensors[:count]), list(tensors[count:]), args.op.rule.launch
    if own_launch is None:
        _enqueue(stream, args, inputs, outputs, workspaces)
        return

    def enqueue(inputs: Sequence[Any] = inputs, outputs: Sequence[Any] = outputs) -> None:
        given = [len(x) if isinstance(x, Sequence) else repr(x) for x in (inputs, outputs)]
        if given != [count, len(args.outputs)]:
            raise KernelError(
                f"a launch of {args.op!r} takes {count} input and {len(args.outputs)} output buffers, "
                f"not {given[0]} and {given[1]}; pass a list of each"
            )
        check_sizes(args, (*inputs, *outputs, *workspaces))
        _enqueue(stream, args, inputs, outputs, workspaces)

    own_launch(LaunchContext(stream, events, inputs, outputs, enqueue))


kernel(name="AicpuLaunchKernel")(launch_operator)  # the same, for the arguments of a tiling that failed


def _enqueue(
    stream: Stream, args: LaunchArgs, inputs: Sequence[Any], outputs: Sequence[Any], workspaces: Sequence[Any]
) -> None:
    name = args.op.name
    if args.tiling.atomic_clean:
        profile = stream.device.profile
        time = profile.launch_overhead + sum(out.nbytes for out in outputs) / profile.memory_bandwidth
        stream.launch(_clean, (), outputs, time, f"{name} (atomic clean)")
    writes = [*outputs, *workspaces]
    stream.launch(args.refreshed([*inputs, *writes]), inputs, writes, args.duration, name)


def _clean(*outputs: Array) -> None:
    for out in outputs:
        out.fill(0)
