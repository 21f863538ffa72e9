"""Tiling functions, and the blocks that work by them: elementwise operators, MatMul, and sums and means.

Each operator has a pair of functions. `tile_*` runs on the host, sees only shapes, and says how to cut the
work. `*_block` runs on the device, once for each block, and does that block's part. All that passes between
them is the `Tiling`. For an Add of two float32[100_000], on a device with enough cores:

    Tiling(block_dim=6, key=Cut.FLAT, data=pack(axis=-1, step=16_667))     block 2 adds [33_334 : 50_001]
"""

import enum
import math
import struct

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from asyncgert.ops.elementwise import UFUNCS
from asyncgert.ops.layout import ints
from asyncgert.ops.linear import matmul
from asyncgert.ops.rule import DeviceOperator, Tiling, TilingContext, Work
from asyncgert.ops.spec import Array

_BLOCK_ELEMENTS = 16384  # less is not worth a core
_TILE_ROWS, _TILE_COLUMNS = 256, 512
_PAIR, _TRIPLE = struct.Struct("<2q"), struct.Struct("<3q")


class Cut(enum.IntEnum):
    """The tiling keys of the built-in operators."""

    WHOLE = 0  # one block calls the body
    FLAT = 1  # equal shapes, as vectors
    ALONG_AXIS = 2
    TILES = 3  # of a matrix product
    ROWS = 4  # each block reduces rows of its own
    ATOMIC = 5  # blocks add their parts to the output
    STAGED = 6  # blocks leave their parts in a workspace, and the last one adds them up


def default_tiling(context: TilingContext) -> Tiling:
    """For an operator without blocks. Its body runs whole, and the block dim only sets its duration."""
    elements = sum(x.size for x in (*context.inputs, *context.outputs) if x is not None)
    return Tiling(_blocks_for(elements, context), atomic_clean=False)


def run_whole(work: Work) -> None:
    results = work.op.body(*work.inputs)
    for result, out in zip(results if type(results) is tuple else (results,), work.outputs, strict=True):
        if result.shape != out.shape or result.dtype != out.dtype:
            raise ValueError(
                f"the body of {work.op!r} gave {result.dtype}{list(result.shape)}, but its shape rule "
                f"said {out.dtype}{list(out.shape)}; make them agree"
            )
        out[...] = result


def tile_elementwise(context: TilingContext) -> Tiling:
    [out] = context.outputs
    blocks = _blocks_for(out.size, context)
    if blocks == 1:
        return _WHOLE
    if all(x is None or x.shape in (out.shape, ()) for x in context.inputs):
        return _cut(Cut.FLAT, -1, out.size, blocks)
    axis = max(range(-len(out.shape), 0), key=lambda axis: min(out.shape[axis], blocks))
    return _cut(Cut.ALONG_AXIS, axis, out.shape[axis], blocks)


def elementwise_block(work: Work, index: int) -> None:
    arrays = [*work.inputs, *work.outputs]
    if work.tiling.key == Cut.FLAT:
        arrays = [x if x is None or not x.ndim else x.reshape(-1) for x in arrays]
    if work.tiling.key != Cut.WHOLE:
        axis, step = _PAIR.unpack_from(work.tiling.data)
        arrays = [_part(x, axis, index, step) for x in arrays]
    if ufunc := UFUNCS.get(work.op.spec.type):
        ufunc(*arrays)
    else:
        arrays[-1][...] = work.op.body(*arrays[:-1])


def tile_matmul(context: TilingContext) -> Tiling:
    (a, b), [out] = context.inputs, context.outputs
    if min(len(a.shape), len(b.shape)) < 2 or not (a.size and b.size):
        return _WHOLE
    if len(b.shape) > 2:
        blocks = _blocks_for(a.size + b.size + out.size, context)
        axis = max(range(-len(out.shape), -2), key=lambda axis: min(out.shape[axis], blocks))
        return _cut(Cut.ALONG_AXIS, axis, out.shape[axis], blocks)
    rows, columns = math.prod(a.shape[:-1]), b.shape[1]
    width, across = _divide(columns, min(context.cores, -(-columns // _TILE_COLUMNS)))
    height, down = _divide(rows, min(context.cores // across, -(-rows // _TILE_ROWS)))
    return Tiling(down * across, Cut.TILES, _TRIPLE.pack(height, width, across), atomic_clean=False)


def matmul_block(work: Work, index: int) -> None:
    (a, b), [out] = work.inputs, work.outputs
    if work.tiling.key == Cut.WHOLE:
        run_whole(work)
        return
    if work.tiling.key == Cut.ALONG_AXIS:
        axis, step = _PAIR.unpack_from(work.tiling.data)
        a, b, out = (_part(x, axis, index, step) for x in (a, b, out))
    else:
        height, width, across = _TRIPLE.unpack_from(work.tiling.data)
        rows, columns = _range(index // across, height), _range(index % across, width)
        a, b = a.reshape(-1, len(b))[rows], b[:, columns]
        out = out.reshape(-1, out.shape[-1])[rows, columns]
    if a.dtype == b.dtype == np.float32:
        np.matmul(a, b, out=out)
    else:
        out[...] = matmul(a, b)


def reduced_axes(op: DeviceOperator, rank: int, axes_input: Array | None = None) -> list[int]:
    axes = ints(axes_input, op.attrs.get("axes"))
    if axes:
        return sorted(normalize_axis_tuple(axes, rank))
    return [] if op.attrs.get("noop_with_empty_axes") else list(range(rank))


def tile_sum(context: TilingContext) -> Tiling:
    """The input is seen as (outer, reduced, inner). `cond` is what a sum is divided by."""
    x, *rest = context.inputs
    axes = reduced_axes(context.op, len(x.shape), *rest)
    are_adjacent = bool(axes) and axes[-1] - axes[0] == len(axes) - 1
    if not (are_adjacent and x.size and x.dtype in (np.float32, np.float64)):
        return _WHOLE
    outer, reduced = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[0] : axes[-1] + 1])
    blocks = _blocks_for(x.size, context)
    # Where a row is cut depends on the batch and the cores, and changes its rounding. Level 2 cuts none.
    if outer >= min(blocks, reduced) or context.deterministic_level >= 2:
        key, (step, blocks) = Cut.ROWS, _divide(outer, blocks)
    else:
        key, (step, blocks) = Cut.STAGED if context.deterministic else Cut.ATOMIC, _divide(reduced, blocks)
    return Tiling(
        blocks,
        key,
        _TRIPLE.pack(outer, reduced, step),
        atomic_clean=key == Cut.ATOMIC,
        cond=reduced if context.op.spec.type == "ReduceMean" else 1,
        workspaces=[blocks * context.outputs[0].nbytes] if key == Cut.STAGED else [],
    )


def sum_block(work: Work, index: int) -> None:
    tiling = work.tiling
    if tiling.key == Cut.WHOLE:
        run_whole(work)
        return
    outer, reduced, step = _TRIPLE.unpack_from(tiling.data)
    x, out = work.inputs[0].reshape(outer, reduced, -1), work.outputs[0].reshape(outer, -1)
    mine = _range(index, step)
    if tiling.key == Cut.ROWS:
        np.divide(np.add.reduce(x[mine], 1), tiling.cond, out=out[mine])
    elif tiling.key == Cut.ATOMIC:
        out += np.add.reduce(x[:, mine], 1) / tiling.cond
    else:
        parts = np.ndarray((tiling.block_dim, *out.shape), out.dtype, work.workspaces[0])
        np.add.reduce(x[:, mine], 1, out=parts[index])
        if index == tiling.block_dim - 1:
            np.divide(np.add.reduce(parts), tiling.cond, out=out)


_WHOLE = Tiling(1, Cut.WHOLE, atomic_clean=False)


def _blocks_for(elements: int, context: TilingContext) -> int:
    return max(1, min(context.cores, elements // _BLOCK_ELEMENTS))


def _divide(length: int, parts: int) -> tuple[int, int]:
    """The length of a part, and how many of those it takes."""
    step = -(-length // parts)
    return step, -(-length // step)


def _cut(key: Cut, axis: int, length: int, blocks: int) -> Tiling:
    step, blocks = _divide(length, blocks)
    return Tiling(blocks, key, _PAIR.pack(axis, step), atomic_clean=False)


def _range(index: int, step: int) -> slice:
    return slice(index * step, (index + 1) * step)


def _part(x: Array, axis: int, index: int, step: int) -> Array:
    """One block's share of an array, which is all of it if it broadcasts along the negative `axis`."""
    if x is None or x.ndim < -axis or x.shape[axis] == 1:
        return x
    return x[(slice(None),) * (x.ndim + axis) + (_range(index, step),)]
