"""The declared types of a model's values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

Dim = int | str | None  # fixed, named or unknown


@dataclass(frozen=True)
class TensorType:
    """An array. A shape of None admits any rank, and strings have the dtype `object`."""

    dtype: np.dtype[Any]
    shape: tuple[Dim, ...] | None = None

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join("?" if d is None else str(d) for d in self.shape)
        return f"{'string' if self.dtype == object else self.dtype}[{dims}]"


@dataclass(frozen=True)
class SequenceType:
    """A list."""

    element: ValueType

    def __str__(self) -> str:
        return "sequence" if self.element is None else f"sequence of {self.element}"


@dataclass(frozen=True)
class OptionalType:
    """A value or None."""

    element: ValueType

    def __str__(self) -> str:
        return "optional" if self.element is None else f"optional {self.element}"


ValueType = TensorType | SequenceType | OptionalType | None  # None: undeclared, and so unchecked
