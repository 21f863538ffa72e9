"""Wrappers: tensors such as DTensor, which have no values of their own and hold other tensors.

torch hands each operator on a wrapper to its `__torch_dispatch__`, which runs operators on the inner tensors.
Only those have shadows and are launches. The wrapper is where they are, and to torch it is on the CPU too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import MemberDescriptorType
from typing import Any

from torch import Tensor

from asyncgert.frontends.torch.private import FakeTensor, has_bytes

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not _PLAIN_DISPATCH


def is_wrapper(tensor: Tensor) -> bool:
    """A subclass that has values of its own and holds no tensor counts as a plain tensor."""
    if not has_own_dispatch(type(tensor)) or isinstance(tensor, FakeTensor):
        return False
    return not has_bytes(tensor) or any(isinstance(each, Tensor) for each in _held_by(tensor))


def plain_tensors(values: Iterable[object], outer: tuple[int, ...] = ()) -> list[Tensor]:
    """The tensors among `values`, with its innermost ones in place of each wrapper."""
    plain: list[Tensor] = []
    for value in values:
        if not isinstance(value, Tensor) or id(value) in outer:  # wrappers may refer to each other
            continue
        plain += plain_tensors(_held_by(value), (*outer, id(value))) if is_wrapper(value) else [value]
    return plain


def _held_by(wrapper: Any) -> list[object]:
    try:
        return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]
    except (AttributeError, NotImplementedError):  # it does not say, or is still being built
        return list(_attributes(wrapper))


def _attributes(wrapper: Tensor) -> Iterator[object]:
    values = list(vars(wrapper).values())
    for kind in type(wrapper).__mro__:
        if "__slots__" in vars(kind):
            slots = (name for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType))
            values += [getattr(wrapper, name, None) for name in slots]
    for value in values:
        if isinstance(value, dict):
            yield from value.values()
        else:
            yield from value if isinstance(value, list | tuple) else (value,)
