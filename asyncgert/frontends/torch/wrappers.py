"""Wrappers: tensors such as DTensor, which have no values of their own and hold other tensors.

torch hands each operator on a wrapper to its `__torch_dispatch__`, which runs operators on the inner tensors.
Only those have shadows and are launches. The wrapper is where they are, and to torch it is on the CPU too.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

from torch import Tensor

from asyncgert.frontends.torch.private import FakeTensor

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def is_wrapper(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not _PLAIN_DISPATCH and not issubclass(kind, FakeTensor)


def plain_tensors(tensor: Tensor, outer: tuple[int, ...] = ()) -> list[Tensor]:
    """The innermost tensors of a wrapper. Any other tensor stands for itself."""
    if not is_wrapper(type(tensor)):
        return [tensor]
    outer += (id(tensor),)  # a view may refer to its base, and the base to it
    inner = [each for each in _held_by(tensor) if isinstance(each, Tensor) and id(each) not in outer]
    return [plain for each in inner for plain in plain_tensors(each, outer)]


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
