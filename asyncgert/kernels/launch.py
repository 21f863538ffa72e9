"""Built-in kernels that enqueue work. They return at once, so the host runs ahead of the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from asyncgert.device import Stream
from asyncgert.device.lowlevel import Operand
from asyncgert.graph.kernel import LAUNCH, kernel


@kernel(name="LaunchKernel", keys=[LAUNCH])
async def launch_kernel(
    stream: Stream,
    fn: Callable[..., object] | None,
    reads: Sequence[Operand] = (),
    writes: Sequence[Operand] = (),
    duration: float = 1,
    name: str | None = None,
) -> None:
    stream.launch(fn, reads, writes, duration, name)


@kernel(name="CopyMemory", keys=[LAUNCH])
async def copy_memory(stream: Stream, src: Operand, dst: Operand, name: str | None = None) -> None:
    stream.copy(src, dst, name)
