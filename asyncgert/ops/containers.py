"""The operators on optionals, sequences and maps that the reference lacks or gets wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array


@operator("Optional", since=15)
def optional(x: Any = None, /, *, type: object = None) -> Any:
    return x


@operator("SequenceInsert", since=11)
def sequence_insert(sequence: list[Array], x: Array, position: Array | None = None, /) -> list[Array]:
    index = len(sequence) if position is None else int(np.ravel(position)[0])
    if abs(index) > len(sequence):
        raise IndexError(f"position {index} is outside a sequence of length {len(sequence)}")
    return [*sequence[:index], x, *sequence[index:]]


@operator("ZipMap", domain="ai.onnx.ml")
def zip_map(
    x: Array, /, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[int | str, float]]:
    labels: Sequence[int | str] = classlabels_int64s or classlabels_strings
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]
