"""Convolution and pooling, in any number of dimensions."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncgert.ops.dtypes import like, lowest, widen
from asyncgert.ops.layout import Ints
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array

_PATCH_ELEMENTS = 2**20


@dataclass(frozen=True)
class _Axis:
    """How a window slides along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    count: int  # of the window's positions
    before: int = 0
    after: int = 0

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input. With `ceil_mode` this can exceed the padding."""
        return max(
            0,
            (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1 - self.before - self.size,
        )

    def tap(self, index: int) -> slice:
        """The padded elements that one tap of the kernel meets."""
        start = index * self.dilation
        return slice(start, start + self.count * self.stride, self.stride)

    def covered(self, with_padding: bool) -> Array:
        """How many elements each position of the window covers."""
        at = (
            np.add.outer(np.arange(self.count) * self.stride, np.arange(self.kernel) * self.dilation)
            - self.before
        )
        inside = at < self.size + self.after if with_padding else (at >= 0) & (at < self.size)
        return np.asarray(inside.sum(1))


def _axes(
    shape: tuple[int, ...],
    kernel: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[_Axis]:
    rank = len(kernel)
    if len(shape) != rank + 2:
        raise ValueError(f"a kernel of shape {tuple(kernel)} needs an input of rank {rank + 2}, not {shape}")
    ones = [1] * rank
    if not pads or auto_pad == "VALID":
        pads = [0] * 2 * rank
    axes = []
    for size, width, stride, dilation, before, after in zip(
        shape[2:], kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:], strict=True
    ):
        span = (width - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            padding = max(0, (-(-size // stride) - 1) * stride + span - size)
            before = (padding + (auto_pad == "SAME_LOWER")) // 2
            after = padding - before
        count, rest = divmod(before + size + after - span + stride, stride)
        if ceil_mode:
            count += rest > 0
            count -= (count - 1) * stride >= before + size  # no window starts in the trailing padding
        if count < 1:
            raise ValueError(f"a kernel of shape {tuple(kernel)} does not fit in an input of shape {shape}")
        axes.append(_Axis(size, width, stride, dilation, count, before, after))
    return axes


def window_counts(shape: tuple[int, ...], kernel: Sequence[int], attrs: Mapping[str, Any]) -> list[int]:
    """The spatial sizes of a convolution's or a pool's output."""
    strides, dilations, pads = map(attrs.get, ("strides", "dilations", "pads"))
    rounding = attrs.get("auto_pad", "NOTSET"), attrs.get("ceil_mode", 0)
    return [axis.count for axis in _axes(shape, kernel, strides, dilations, pads, *rounding)]


def _taps(x: Array, axes: list[_Axis], fill: Any) -> Iterator[Array]:
    """For each tap of the kernel, yield a view of what it meets, in the shape of the output."""
    if any(axis.before or axis.overhang for axis in axes):
        padded = np.full((*x.shape[:2], *(a.before + a.size + a.overhang for a in axes)), fill, x.dtype)
        padded[:, :, *(slice(a.before, a.before + a.size) for a in axes)] = x
        x = padded
    for index in itertools.product(*([axis.tap(i) for i in range(axis.kernel)] for axis in axes)):
        yield x[:, :, *index]


def _pool(ufunc: np.ufunc, taps: Iterator[Array]) -> Array:
    result = next(taps).copy()
    for tap in taps:
        ufunc(result, tap, out=result)
    return result


@operator("Conv")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _axes(x.shape, weight.shape[2:], strides, dilations, pads, auto_pad)
    if x.shape[1] != weight.shape[1] * group:
        raise ValueError(
            f"the weights expect {weight.shape[1] * group} channels, but the input has {x.shape[1]}"
        )
    counts = [axis.count for axis in axes]
    filters = widen(weight).reshape(group, len(weight) // group, -1)
    result = np.empty((len(x), *filters.shape[:2], math.prod(counts)), filters.dtype)
    taps = list(_taps(widen(x), axes, 0))
    # Patches take as much room as the input times the kernel, so they are made for a band of rows at a time.
    row = math.prod(counts[1:])
    band = max(1, _PATCH_ELEMENTS // (row * x.shape[1] * len(taps)))
    for image, top in itertools.product(range(len(x)), range(0, counts[0], band)):
        parts = [tap[image, :, top : top + band] for tap in taps]
        patches = (np.stack(parts, 1) if len(parts) > 1 else parts[0]).reshape(group, filters.shape[2], -1)
        np.matmul(filters, patches, out=result[image, ..., top * row : (top + band) * row])
    if bias is not None:
        result += widen(bias).reshape(group, -1, 1)
    return like(result.reshape(len(x), len(weight), *counts), x)


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    rank = x.ndim - 2
    counts, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
    steps, gaps = np.array(strides or [1] * rank), np.array(dilations or [1] * rank)
    full = (counts - 1) * steps + (kernel - 1) * gaps + 1 + (output_padding or 0)
    if output_shape or auto_pad.startswith("SAME"):
        sizes = np.array(output_shape[-rank:]) if output_shape else np.minimum(counts * steps, full)
        before = (np.maximum(full - sizes, 0) + (auto_pad != "SAME_UPPER")) // 2
    else:
        before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        sizes = full - before - after

    # Each input element adds its patch to the output, through the views that Conv would read.
    filters = widen(weight).reshape(group, len(weight) // group, -1).mT
    patches = filters @ widen(x).reshape(len(x), group, filters.shape[2], counts.prod())
    patches = patches.reshape(len(x), group * weight.shape[1], kernel.prod(), *counts)
    result = np.zeros((*patches.shape[:2], *np.maximum(full, sizes)), patches.dtype)
    axes = [_Axis(*axis) for axis in zip(full, kernel, steps, gaps, counts, strict=True)]
    for index, tap in enumerate(_taps(result, axes, 0)):
        tap += patches[:, :, index]
    result = result[:, :, *map(slice, before, before + sizes)]
    return like(result if bias is None else result + widen(bias).reshape(-1, *[1] * rank), x)


@operator("MaxPool")
def max_pool(
    x: Array,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int,
) -> Any:
    axes = _axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    peaks = _pool(np.maximum, _taps(x, axes, lowest(x)))
    if outputs == 1:
        return peaks
    plane = math.prod(x.shape[2:])
    within_plane = np.arange(plane).reshape(x.shape[2:], order="F" if storage_order else "C")
    positions = within_plane + plane * np.arange(math.prod(x.shape[:2])).reshape(
        x.shape[:2] + (1,) * len(axes)
    )
    indices = np.full(peaks.shape, -1, np.int64)
    for values, at in zip(_taps(x, axes, lowest(x)), _taps(positions, axes, -1), strict=True):
        np.copyto(indices, at, where=(values == peaks) & (indices < 0))
    return peaks, indices


@operator("AveragePool")
def average_pool(
    x: Array,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = _pool(np.add, _taps(widen(x), axes, 0))
    sums /= math.prod(np.ix_(*(axis.covered(bool(count_include_pad)) for axis in axes)))
    return like(sums, x)


@operator("LpPool")
def lp_pool(
    x: Array,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return like(_pool(np.add, _taps(np.abs(widen(x)) ** p, axes, 0)) ** (1 / p), x)
