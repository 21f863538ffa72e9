"""The shapes of an operator's results, found without running it.

torch can run an operator on "meta" tensors, which have a layout and no memory. Many of those kernels are slow
Python, and a model repeats a few calls in every layer, so the answers are remembered.
"""

from __future__ import annotations

import mmap
import sys
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from asyncgert.frontends.torch.private import storage_key
from asyncgert.frontends.torch.schemas import schema_of
from asyncgert.frontends.torch.shadows import tensors_in

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's, which Python names since 3.13


class Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    storage_bytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        offset, nbytes = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
        return cls(tensor.dtype, offset, tensor.shape, tensor.stride(), nbytes)

    def untouched(self) -> Tensor:
        """A tensor whose memory is only addresses, since the system gives out a page at its first use."""
        try:
            storage = UntypedStorage(self.storage_bytes)  # type: ignore[no-untyped-call]
        except RuntimeError:  # Linux refuses more than the machine has in one piece, unless asked like this
            if sys.platform != "linux":
                raise
            pages = mmap.mmap(-1, self.storage_bytes, mmap.MAP_PRIVATE | _NO_RESERVE)
            storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)


class Outline(NamedTuple):
    """Its tensors are on "meta"."""

    arguments: list[Tensor]  # as the operator leaves them: it may have resized an `out=`
    result: Any
    new: list[Tensor]  # those of the result that are not arguments
    has_views: bool  # among those, which share an argument's memory


def outline_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> Outline | None:
    """None if the shapes depend on values, or torch cannot tell them, or the call is wrong."""
    named = tuple((name, _frozen(value)) for name, value in kwargs.items())
    return _outline(operator, tuple(map(_frozen, args)), named, torch.get_default_dtype())


def _frozen(value: Any) -> Any:
    """With its type, since 1, 1.0 and True are one key and give three dtypes."""
    if isinstance(value, Tensor):
        return Tensor, Layout.of(value)
    if isinstance(value, list | tuple):
        return list, tuple(map(_frozen, value))
    return type(value), None if isinstance(value, torch.Generator | torch.ScriptObject) else value


def _thawed(frozen: Any) -> Any:
    kind, value = frozen
    if kind is Tensor:
        whole = torch.empty(value.storage_bytes // value.dtype.itemsize, dtype=value.dtype, device="meta")
        return whole.as_strided(value.shape, value.strides, value.offset)
    return list(map(_thawed, value)) if kind is list else value


@lru_cache(maxsize=4096)
def _outline(operator: Any, positional: Any, named: Any, default_dtype: torch.dtype) -> Outline | None:
    try:
        args, kwargs = list(map(_thawed, positional)), {name: _thawed(value) for name, value in named}
        arguments = tensors_in((args, *kwargs.values()))
        if "device" in schema_of(operator).defaults:
            kwargs["device"] = torch.device("meta")
        elif not arguments:
            return None
        result = operator(*args, **kwargs)
        new = [each for each in tensors_in(result) if not any(each is given for given in arguments)]
        if not all(each.is_meta and each.layout is torch.strided for each in new):
            return None
    except Exception:  # the real kernel will say what is wrong, if anything is
        return None
    memories = {storage_key(each.untyped_storage()) for each in arguments}
    has_views = any(storage_key(each.untyped_storage()) in memories for each in new)
    return Outline(arguments, result, new, has_views)


def with_tensors(value: Any, replacements: dict[int, Tensor]) -> Any:
    """`value`, in which each tensor whose `id` is a key has been replaced."""
    if isinstance(value, dict):
        return {name: with_tensors(each, replacements) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([with_tensors(each, replacements) for each in value])
    return replacements.get(id(value), value)
