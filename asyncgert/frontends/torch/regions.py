"""Which bytes of its storage a tensor names, whole or through indices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncgert.device.lowlevel import Strided
from asyncgert.ranges import Ranges, merged, merged_runs

# For some of a tensor's dimensions, the positions that are used. The arrays broadcast together.
Selection = dict[int, NDArray[np.int64]]

# By layout, since a model makes the same few views in each step.
_known: dict[tuple[Any, ...], Ranges] = {}
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 1024, 64


def view_ranges(tensor: Tensor) -> Ranges:
    """The bytes of `tensor`. The list may be shared, so leave it as it is."""
    layout = int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.element_size()
    if (ranges := _known.get(layout)) is None:
        ranges = _ranges(*layout)
        if len(ranges) <= _LONGEST_REMEMBERED:
            if len(_known) > _MOST_REMEMBERED:
                _known.clear()
            _known[layout] = ranges
    return ranges


def _ranges(offset: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Ranges:
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if stride or not length]
    lengths, steps = zip(*axes, strict=True) if axes else ((), ())
    return Strided(offset, lengths, steps).ranges(itemsize)


def selected_ranges(tensor: Tensor, selection: Selection) -> Ranges:
    if not all(index.size for index in selection.values()):  # torch allows such an index any shape
        return []
    if not tensor.numel() or not tensor.dim():
        return view_ranges(tensor)
    offsets = sum(index % tensor.shape[dim] * tensor.stride(dim) for dim, index in selection.items())
    rows = np.unique(offsets) * tensor.element_size()
    first_slice = [1 if dim in selection else length for dim, length in enumerate(tensor.shape)]
    pieces = _ranges(int(tensor.storage_offset()), first_slice, tensor.stride(), tensor.element_size())
    if len({stop - start for start, stop in pieces}) > 1:  # only a view that overlaps itself
        return merged((row + start, row + stop) for row in rows.tolist() for start, stop in pieces)
    return merged_runs(rows[:, None] + [start for start, _ in pieces], pieces[0][1] - pieces[0][0])


def _positions(index: Tensor) -> NDArray[np.int64]:
    return np.array(index.tolist(), np.int64).reshape(index.shape)


def _by_indices(tensor: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Selection:
    along: list[NDArray[np.int64] | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            along.extend(_positions(index.nonzero()).T)
        else:
            along.append(None if index is None else _positions(index))
    return {dim: positions for dim, positions in enumerate(along) if positions is not None}


def _by_slices(tensor: Tensor, dim: int, index: Tensor, *rest: Any) -> Selection:
    return {dim % max(tensor.dim(), 1): _positions(index)}


def _by_rows(tensor: Tensor, index: Tensor, *rest: Any) -> Selection:
    return {0: _positions(index)}


def _by_elements(tensor: Tensor, dim: int, index: Tensor, *rest: Any) -> Selection:
    return dict(enumerate(np.indices(index.shape, sparse=True))) | _by_slices(tensor, dim, index)


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


# The operators that touch only a part of their first argument. Each function takes the same arguments.
SELECTORS: Mapping[str, Callable[..., Selection]] = {
    **dict.fromkeys(["index", "_unsafe_index", "index_put_", "_index_put_impl_"], _by_indices),
    **dict.fromkeys(
        ["index_select", "index_copy_", "index_add_", "index_fill_", "index_reduce_"], _by_slices
    ),
    **dict.fromkeys(["gather", "scatter_", "scatter_add_", "scatter_reduce_"], _by_elements),
    "embedding": _by_rows,
}
