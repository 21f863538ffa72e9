"""Built-in kernels for device memory."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import DTypeLike

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import device_of
from asyncgert.graph.kernel import USE_MEMORY, kernel
from asyncgert.kernels.launch_args import LaunchArgs


@kernel(name="AllocMemory", keys=[USE_MEMORY], placement="device")
async def alloc_memory(
    stream: Stream, shape: int | Sequence[int], dtype: DTypeLike = "float32", name: str | None = None
) -> Buffer:
    """If memory is short, it waits for freed blocks that queued work still uses, and holds its key meanwhile.

    It never waits for a buffer that is yet to be freed, since the free would need that key.
    """
    buffer: Buffer = await stream.device.alloc_when_ready(shape, dtype, stream, name)
    return buffer


@kernel(name="FreeMemory", keys=[USE_MEMORY])
async def free_memory(buffer: Buffer, *used_on: Stream) -> None:
    """`used_on` are the other streams whose queued work may still touch the buffer."""
    for stream in used_on:
        buffer.record_stream(stream)
    device_of(buffer).free(buffer)


@kernel(name="AllocBatchHbm", keys=[USE_MEMORY], placement="device")
async def alloc_workspaces(stream: Stream, args: LaunchArgs) -> list[Buffer]:
    """The workspaces of one launch. If one cannot be had, the run fails, and its end frees the others."""
    return [
        await stream.device.alloc_when_ready(size, "uint8", stream, f"{args.op.name} workspace {index}")
        for index, size in enumerate(args.tiling.workspaces)
    ]


@kernel(name="FreeBatchHbm", keys=[USE_MEMORY])
async def free_workspaces(buffers: Sequence[Buffer]) -> None:
    for buffer in buffers:
        await free_memory(buffer)
