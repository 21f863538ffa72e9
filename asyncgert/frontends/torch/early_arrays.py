"""NumPy arrays that were made before their bytes arrived.

    sizes = counts.to("cpu", non_blocking=True).numpy()     # reads nothing yet
    event.synchronize()
    sizes.sum()                                             # in time

That is correct, and without the second line it is a race. torch never hears of the third line, so the program
gets an array that tells us when it is used. Compiled code can still read it unseen. So an array that is
dropped before the host has waited counts as read, and one that lives until then is listed as unchecked.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

from asyncgert.device import Buffer
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import Site

_NEEDS_NO_VALUES = frozenset(
    ["__class__", "dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"]
)
_READING_SLOTS = ["bool", "contains", "float", "format", "getitem", "index", "int", "iter", "repr", "str"]


class WatchedArray(np.ndarray[Any, Any]):
    """Whatever is done with it is done with the plain array, after a call of `on_read`."""

    def __getattribute__(self, name: str) -> Any:
        if name in _NEEDS_NO_VALUES or name.startswith("__array"):
            return super().__getattribute__(name)
        return getattr(_read(self), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call_plainly(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call_plainly(func, args, kwargs)


def _read(watched: WatchedArray) -> NDArray[Any]:
    if on_read := object.__getattribute__(watched, "__dict__").get("on_read"):
        on_read()
    plain: NDArray[Any] = np.ndarray.view(watched, np.ndarray)
    return plain


def _call_plainly(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(WatchedArray, _read, (args, kwargs))
    return func(*args, **kwargs)


def _reading(name: str) -> Callable[..., Any]:
    return lambda watched, *args: getattr(_read(watched), name)(*args)


for _slot in _READING_SLOTS:  # Python looks these up on the class, past `__getattribute__`
    setattr(WatchedArray, f"__{_slot}__", _reading(f"__{_slot}__"))


@dataclass(eq=False)
class EarlyArray:
    array: weakref.ref[NDArray[Any]]
    region: Buffer
    copies: list[CheckedOp]
    site: Site

    @property
    def has_arrived(self) -> bool:
        return all(copy.is_settled for copy in self.copies)


class EarlyArrays(dict[EarlyArray, None]):
    """Those of which no read has been seen."""

    def watch(self, early: EarlyArray, array: NDArray[Any], report_read: Callable[[], None]) -> WatchedArray:
        def on_read() -> None:
            if early in self and not early.has_arrived:
                del self[early]
                report_read()

        self[early] = None
        watched = array.view(WatchedArray)
        watched.on_read = on_read  # type: ignore[attr-defined]
        return watched

    def take_decided(self, is_last_look: bool) -> Iterator[EarlyArray]:
        """Those whose bytes have arrived, and those that the program can no longer wait for."""
        for early in list(self):
            if is_last_look or early.has_arrived or early.array() is None:
                del self[early]
                yield early
