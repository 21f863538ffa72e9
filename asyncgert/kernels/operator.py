"""The built-in kernels that launch an operator, and what then runs on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from asyncgert.device import Buffer, Event, Stream
from asyncgert.device.faults import Described
from asyncgert.graph.kernel import LAUNCH, kernel
from asyncgert.kernels.shape import viewed
from asyncgert.kernels.tiling import LaunchArgs, check_sizes
from asyncgert.ops.blocks import run_whole
from asyncgert.ops.registry import quietly
from asyncgert.ops.rule import LaunchContext, TensorSpec, Work
from asyncgert.ops.spec import Array


@kernel(name="LaunchKernelWithHandle", keys=[LAUNCH], expects={"workspaces": "device", "tensors": "device"})
async def launch_operator(
    stream: Stream, args: LaunchArgs, workspaces: Sequence[Buffer], events: Sequence[Event], *tensors: Any
) -> None:
    """`tensors` are the buffers of the inputs and then of the outputs."""
    if args.record:
        check_sizes(args, (*tensors, *workspaces))
    count = len(tensors) - len(args.outputs)
    inputs, outputs, own_launch = list(tensors[:count]), list(tensors[count:]), args.op.rule.launch
    if own_launch is None:
        _enqueue(stream, args, inputs, outputs, workspaces)
    else:
        enqueue = partial(_enqueue, stream, args, inputs, outputs, workspaces)
        own_launch(LaunchContext(stream, events, inputs, outputs, enqueue))


kernel(name="AicpuLaunchKernel")(launch_operator)  # the same, for the arguments of a tiling that failed


def _enqueue(
    stream: Stream, args: LaunchArgs, inputs: list[Any], outputs: list[Any], workspaces: Sequence[Buffer]
) -> None:
    name = args.op.name
    if args.tiling.atomic_clean:
        profile = stream.device.profile
        time = profile.launch_overhead + sum(out.nbytes for out in outputs) / profile.memory_bandwidth
        stream.launch(_clean, (), outputs, time, f"{name} (atomic clean)")
    stream.launch(_Execution(args), inputs, [*outputs, *workspaces], args.duration, name)


def _clean(*outputs: Array) -> None:
    for out in outputs:
        out.fill(0)


class _Execution(Described):
    launched_with: LaunchArgs

    def __init__(self, args: LaunchArgs) -> None:
        self.launched_with = args

    def __call__(self, *arrays: Array) -> None:
        args, memory = self.launched_with, iter(arrays)
        inputs = [viewed(next(memory), x) if type(x) is TensorSpec else x for x in args.inputs]
        outputs = [viewed(next(memory), spec) for spec in args.outputs]
        quietly(_run_blocks, Work(args.op, args.tiling, inputs, outputs, list(memory)), args.is_fallback)


def _run_blocks(work: Work, is_fallback: bool) -> None:
    block = work.op.rule.block
    if block is None or is_fallback:
        run_whole(work)
    else:
        for index in range(work.tiling.block_dim):
            block(work, index)
