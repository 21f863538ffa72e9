"""Memcheck: tiling appends each buffer's size to its data, and the launch compares its buffers with them.

The layout is GE's, with an int64 for each number:

    [ tiling data, padded | size of each tensor | size of each workspace | number of the argument record ]
"""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncgert.device.lowlevel import round_up
from asyncgert.errors import KernelError
from asyncgert.graph.kernel import kernel
from asyncgert.kernels.launch_args import LaunchArgs
from asyncgert.ops.rule import TensorSpec


@kernel(name="TilingAppendDfxInfo")
async def tiling_append_dfx_info(args: LaunchArgs, original_size: int = 0) -> LaunchArgs:
    return args.extended(_with_sizes, original_size)


def _with_sizes(args: LaunchArgs, original_size: int) -> LaunchArgs:
    data = args.tiling.data
    if 0 < original_size < len(data):
        raise KernelError(
            f"the tiling data of {args.op!r} has {len(data)} bytes, but its `_ori_op_para_size` is "
            f"{original_size}; raise that"
        )
    sizes = [*(round_up(spec.nbytes, 32) + 32 for spec in args.tensors.values()), *args.tiling.workspaces]
    data = data.ljust(original_size or round_up(len(data), 8), b"\0")
    data += struct.pack(f"<{len(sizes) + 1}q", *sizes, args.number)
    dims = [n for x in args.inputs if type(x) is TensorSpec for n in (len(x.shape), *x.shape)]
    record = (*sizes, *dims, *[0] * len(args.outputs))
    return replace(args, tiling=replace(args.tiling, data=data), record=record)


def check_sizes(args: LaunchArgs, buffers: Sequence[Any]) -> None:
    """Refuse a buffer that is too small. It does nothing without memcheck."""
    if not args.record:
        return
    sizes = struct.unpack_from(f"<{len(buffers)}q", args.tiling.data, -8 * (len(buffers) + 1))
    tensors = list(args.tensors.values())
    for index, (buffer, size) in enumerate(zip(buffers, sizes, strict=True)):
        needed = tensors[index].nbytes if index < len(tensors) else size  # a tensor's own entry is padded
        if buffer.nbytes < needed:
            raise KernelError(
                f"memcheck: argument {index} of {args.op!r} has {buffer.nbytes} bytes, but the launch uses "
                f"{needed}; give it a buffer of that size ({args})"
            )
