"""The bookkeeping of Loop, Scan and SequenceMap."""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from asyncgert.graph.compute_types import TensorType, ValueType
from asyncgert.graph.kernel import Kernel, RunsOn
from asyncgert.ops.spec import Array

# What the trips so far have collected, as a linked list: (the earlier ones, the newest). Adding to it is
# cheap, and leaves the previous trip's state as it was.
Kept = tuple["Kept", Array] | None

FIRST_TRIP = np.broadcast_to(np.int64(0), ())  # read-only


def _kernel(type: str, runs_on: RunsOn = "loop") -> Callable[[Callable[..., Any]], Kernel[..., Any]]:
    return lambda function: Kernel(function, type=type, runs_on=runs_on)


@_kernel("FirstCondition")
def first_condition(given: Array | None) -> Array:
    return np.array(True) if given is None else given


@_kernel("LoopContinues")
def loop_continues(trip: Array, limit: Array | int | None, condition: Array | bool) -> bool:
    return bool(condition) and (limit is None or bool(trip < limit))


@_kernel("NextTrip")
def next_trip(trip: Array) -> Array:
    return np.array(int(trip) + 1, np.int64)


@_kernel("ScanOrder")
def scan_order(x: Array, axis: int, backwards: int) -> Array:
    return np.moveaxis(x, axis, 0)[:: -1 if backwards else 1]


@_kernel("AsSequence")
def as_sequence(value: Array | list[Array], mapped: list[Array]) -> list[Array]:
    return value if isinstance(value, list) else [value] * len(mapped)


@_kernel("CommonLength")
def common_length(*series: Sized) -> int:
    lengths = [len(items) for items in series]
    if len(set(lengths)) > 1:
        raise ValueError(f"inputs that are iterated together must have one length, not {lengths}")
    return lengths[0]


@_kernel("Item")
def item(series: Array | list[Array], trip: Array) -> Array:
    return series[int(trip)] if isinstance(series, list) else series[int(trip), ...]


@_kernel("Append")
def append(kept: Kept, value: Array) -> Kept:
    return kept, value


@_kernel("ToList", "compute")
def to_list(kept: Kept) -> list[Array]:
    items = []
    while kept is not None:
        kept, value = kept
        items.append(value)
    return items[::-1]


@_kernel("Stack", "compute")
def stack(kept: Kept, declared: ValueType, axis: int = 0, backwards: int = 0) -> Array:
    if kept is not None:
        return np.stack(to_list(kept)[:: -1 if backwards else 1], axis)
    if not isinstance(declared, TensorType):
        return np.empty(0, np.float32)
    dims = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
    return np.moveaxis(np.empty([0, *dims], declared.dtype), 0, axis if dims else 0)
