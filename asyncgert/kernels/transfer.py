"""Built-in kernels that move a model's tensors between the host and the device, and hand over its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncgert.device import Buffer, Device, Stream
from asyncgert.device.lowlevel import Operand
from asyncgert.errors import FeedError
from asyncgert.graph.kernel import LAUNCH, USE_MEMORY, KernelOptions, kernel
from asyncgert.kernels.memory import free_memory
from asyncgert.kernels.pure import PureKernel
from asyncgert.kernels.shape import viewed
from asyncgert.ops.rule import TensorSpec
from asyncgert.ops.spec import Array

_UPLOADS: KernelOptions = {"placement": "device", "expects": {"array": "host"}}


async def _upload(stream: Stream, array: Array, name: str) -> Buffer:
    buffer: Buffer = await stream.device.alloc_when_ready(array.nbytes, np.uint8, stream, name)
    stream.copy(array, buffer, f"upload {name}")
    return buffer


async def _upload_constant(device: Device, array: Array, name: str) -> Buffer:
    """Only for Init. A load waits for its device work, so every run comes after this copy."""
    return await _upload(device.default_stream, array, name)


upload_constant = PureKernel(_upload_constant, type="UploadConstant", keys=[USE_MEMORY, LAUNCH], **_UPLOADS)


@kernel(name="CopyH2D", keys=[USE_MEMORY, LAUNCH], **_UPLOADS)
async def copy_to_device(
    stream: Stream, array: Array, name: str, default: Array | None = None, resident: Buffer | None = None
) -> Buffer:
    """A feed that was left at its `default` is on the device already, as `resident`."""
    return resident if resident is not None and array is default else await _upload(stream, array, name)


@kernel(name="FreeOwnMemory", keys=[USE_MEMORY])
async def free_own_memory(buffer: Buffer, borrowed: Operand | None, *used_on: Stream) -> None:
    """FreeMemory, unless the buffer turned out to be a weight or the caller's array."""
    if buffer is not borrowed:
        await free_memory(buffer, *used_on)


@kernel(name="CopyD2H", keys=[LAUNCH], placement="host", expects={"data": "device"})
async def copy_to_host(spec: TensorSpec, data: Operand, stream: Stream, name: str) -> Array:
    """The array is filled once the stream gets there."""
    return _download(stream, data, np.empty(spec.shape, spec.dtype), name)


def _download(stream: Stream, data: Operand, array: Array, name: str) -> Array:
    if data.nbytes == array.nbytes:
        stream.copy(data, array, f"download {name}")
    else:  # a variable whose storage is padded
        time = array.nbytes / stream.device.profile.copy_bandwidth
        stream.launch(lambda src, dst: np.copyto(dst, viewed(src, dst)), [data], [array], time, name)
    return array


@kernel(name="OutputData")
async def output_data(names: Sequence[str], outs: Sequence[Any], feeds: Sequence[Any], trusted: bool) -> Any:
    """Each `out` array that the device may write to, or None. The run's end fills the others by a copy."""
    usable = []
    for index, (name, out) in enumerate(zip(names, outs, strict=True)):
        others = (x for x in (*feeds, *outs[:index], *outs[index + 1 :]) if isinstance(x, np.ndarray))
        fits = isinstance(out, np.ndarray) and out.flags.c_contiguous and not out.dtype.hasobject
        fits = fits and not any(np.may_share_memory(out, other) for other in others)
        if trusted and not fits:
            raise FeedError(
                f"out[{name!r}] is written in place, so it must be a C-contiguous array of numbers that "
                "overlaps no feed and no other out array; or lower without trust_shape_on_out_tensor"
            )
        usable.append(out if fits else None)
    return usable[0] if len(usable) == 1 else usable


@kernel(name="CheckOutputs")
async def check_outputs(names: Sequence[str], outs: Sequence[Array | None], specs: Sequence[Any]) -> None:
    """Whatever writes to an `out` array comes after this, so that a refused run has written nothing."""
    for name, out, spec in zip(names, outs, specs, strict=True):
        if out is not None:
            spec = spec if isinstance(spec, TensorSpec) else np.asarray(spec)
            if (out.shape, out.dtype) != (spec.shape, spec.dtype):
                raise FeedError(
                    f"out[{name!r}] is {TensorSpec(out.shape, out.dtype)}, but the output is "
                    f"{TensorSpec(spec.shape, spec.dtype)}; pass an array like that"
                )


@kernel(name="SplitTensorForOutputData", keys=[USE_MEMORY])
async def split_tensor_for_output(out: Array | None, stream: Stream, name: str, size: int = 0) -> Operand:
    """The caller's array in place of an allocation, if there is one."""
    return await stream.device.alloc_when_ready(size, np.uint8, stream, name) if out is None else out


@kernel(name="EnsureTensorAtOutMemory", keys=[LAUNCH])
async def ensure_tensor_at_out_memory(
    spec: TensorSpec, data: Any, stream: Stream | None, out: Array | None, name: str
) -> Any:
    """Bring an output to `out`, or to a fresh array. Without a stream, `data` is a fresh array already."""
    if stream is not None and data is not out:
        return _download(stream, data, np.empty(spec.shape, spec.dtype) if out is None else out, name)
    if out is None or data is out:
        return data
    np.copyto(out, data)
    return out
