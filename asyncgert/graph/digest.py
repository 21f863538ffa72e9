"""A digest of a value, the same in every process. Values that differ in type or content never share one.

Pickle would not do: its bytes depend on which equal strings are one object, and on the order of a set. Stores
outlive releases, so a change to this encoding makes every saved entry a miss.
"""

from __future__ import annotations

import array
import dataclasses
import enum
import hashlib
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping, Set
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np


class NoDigestError(Exception):
    """Its message says what has none."""


def digest(value: object) -> str:
    try:
        return _digest(value).hex()
    except RecursionError:
        raise NoDigestError("a value that contains itself, or is nested too deeply") from None


def _digest(value: Any) -> bytes:
    """Of its type and its content. A container's content is the digests of its parts."""
    kind = type(value)
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    whole = hashlib.sha256(f"{module}:{kind.__qualname__}\0".encode())
    if isinstance(value, enum.Enum):
        whole.update(_digest(value.value))
    elif dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(value)]
        whole.update(_in_order(getattr(value, name) for name in fields) + _other_attributes(value, fields))
    else:
        content = _content(value)
        whole.update(_other_attributes(value, ()))
        whole.update(content)
    return whole.digest()


def _other_attributes(value: object, known: Collection[str]) -> bytes:
    """It may keep more than its base class or its fields show, as a masked array does."""
    others = [
        (name, attribute)
        for name, attribute in getattr(value, "__dict__", {}).items()
        if name not in known
        and name != "__orig_class__"  # which `Box[int](1)` leaves there
        and not isinstance(getattr(type(value), name, None), cached_property)
    ]
    return _in_any_order(others) + b"\0" if others else b"\1"


def _content(value: Any) -> bytes:
    if isinstance(value, str):
        return str.encode(value, "utf-8", "surrogatepass")
    if isinstance(value, np.ndarray | np.generic):
        layout = _in_order([str(value.dtype), value.shape])
        return layout + (_digest(value.tolist()) if value.dtype.hasobject else np.asarray(value).tobytes())
    if isinstance(value, int):
        return hex(value).encode()  # which, unlike `str`, takes any number of digits
    for base in float, complex, Decimal, Fraction, range, type(None):
        if isinstance(value, base):
            return base.__repr__(value).encode()  # type: ignore[call-arg]  # a subclass's may round it
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, array.array):
        return value.typecode.encode() + value.tobytes()
    if isinstance(value, list | tuple | deque):
        return _in_order(value)
    if isinstance(value, Mapping):
        return (_in_order if isinstance(value, OrderedDict) else _in_any_order)(value.items())
    if isinstance(value, Set):
        return _in_any_order(value)
    raise NoDigestError(f"a value of type {type(value).__qualname__}")


def _in_order(parts: Iterable[object]) -> bytes:
    return b"".join([_digest(part) for part in parts])


def _in_any_order(parts: Iterable[object]) -> bytes:
    return b"".join(sorted([_digest(part) for part in parts]))
