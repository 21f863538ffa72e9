"""Optionals, which are a value or None, and the sequence operators that the reference gets wrong."""

from typing import Any

import numpy as np

from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array


@operator("Optional", since=15, arithmetic=False)
def optional(x: Any = None, /, *, type: object = None) -> Any:
    return x


@operator("SequenceInsert", since=11, arithmetic=False)
def sequence_insert(sequence: list[Array], x: Array, position: Array | None = None, /) -> list[Array]:
    index = len(sequence) if position is None else int(np.ravel(position)[0])
    if abs(index) > len(sequence):
        raise IndexError(f"position {index} is outside a sequence of length {len(sequence)}")
    return [*sequence[:index], x, *sequence[index:]]
