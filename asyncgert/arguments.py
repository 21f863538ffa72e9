"""Checks of arguments that several folders share."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

_INTEGERS = int, Integral  # `int` first, since asking an abstract class is slow
_REALS = int, float, Real


def is_count(value: object, least: int = 1) -> bool:
    """Whether it is an integer, Python's or NumPy's, of `least` or more."""
    return isinstance(value, _INTEGERS) and int(value) >= least


def checked_count(value: int, what: str, error: Callable[[str], Exception], least: int = 1) -> int:
    if not is_count(value, least):
        kind = "a positive integer" if least == 1 else f"an integer, {least} or more"
        raise error(f"{what} must be {kind}, not {value!r}")
    return int(value)


def is_amount(value: Any) -> bool:
    """Whether it is a finite number, zero or more."""
    return isinstance(value, _REALS) and 0 <= float(value) < math.inf


def plain(value: Any) -> Any:
    """Python's number for NumPy's, whose type would spread to each sum, and then round or overflow."""
    return value.item() if isinstance(value, np.number) else value
