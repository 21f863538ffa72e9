"""What an operator's body is chosen by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

OLDEST_OPSET = 7

Array = NDArray[Any]
Body = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class OpSpec:
    """One use of an operator, apart from any graph."""

    type: str
    opset: int
    attrs: Mapping[str, Any]
    inputs: tuple[bool, ...]  # whether each is given
    outputs: int = 1
    domain: str = ""
