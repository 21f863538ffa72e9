"""The values of a captured graph. The device has its order: see `device/capture.py`.

On hardware a captured operator does nothing, but we need its result's shape. So it does run, and the
capture's end takes that back: older memory gets its old bytes, and the capture's own is filled with NaN or 0.

Each operator is noted with the *addresses* of its tensors, and a replay runs it on whatever those hold by
then. To keep the tensors themselves would not do, as the checker must see the program drop them. Memory
whose tensors have died lives on in its shadow's `remains`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncgert.frontends.torch.private import as_kernels, bytes_of, map_leaves, unobserved
from asyncgert.frontends.torch.shadows import Address, Shadow, Shadows, tensors_in


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # by position and by name, with an Address for each tensor that has one
    results: list[Any]  # the Address of each new result, and None for one that is an argument


class Recording:
    def __init__(self, shadows: Shadows) -> None:
        self.used: dict[Shadow, None] = {}
        self._shadows = shadows
        self._steps: list[Step] = []
        self._made: dict[Shadow, torch.dtype] = {}
        self._before: dict[Shadow, Tensor] = {}  # the bytes of the older memory that it has written

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], written: Iterable[Shadow]) -> Any:
        """Run an operator that is being captured, such that `end` can take it back."""
        for shadow in written:
            if shadow not in self._made and shadow not in self._before:
                with unobserved():
                    self._before[shadow] = bytes_of(self._shadows.memory_of(shadow)).clone()
        try:
            return function(*args, **kwargs)
        except (IndexError, RuntimeError):
            # It may have refused values that no replay will see, such as indices that are not filled in.
            for number in 0, 1:
                with suppress(IndexError, RuntimeError):
                    return self._run_on(number, function, args, kwargs)
            raise

    def add(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any = None
    ) -> None:
        """Note a call for the replays."""
        tensors = tensors_in((args, *kwargs.values()))
        results = [
            None if any(each is tensor for tensor in tensors) else self._address(each)
            for each in tensors_in(result)
        ]
        self._steps.append(Step(function, map_leaves(self._address, (args, kwargs)), results))

    def add_constant(self, tensor: Tensor) -> None:
        """Note that `tensor` has its present values in every replay."""
        with unobserved():
            self.add(Tensor.copy_, (tensor, tensor.clone()), {})

    def note_made(self, shadow: Shadow, dtype: torch.dtype) -> None:
        self._made[shadow] = dtype

    def take_back(self, shadows: Iterable[Shadow]) -> None:
        for shadow in shadows:
            if (before := self._before.pop(shadow, None)) is not None:
                with unobserved():
                    bytes_of(self._shadows.memory_of(shadow)).copy_(before)

    def end(self) -> None:
        self.take_back(list(self._before))
        with unobserved():
            for shadow, dtype in self._made.items():
                if self._shadows.storage_with(shadow) is not None:
                    bytes_of(self._shadows.memory_of(shadow)).fill_(0xFF if dtype.is_floating_point else 0)

    def replay(self, before_use: Callable[[Address], object]) -> None:
        def tensor_at(value: Any) -> Any:
            if not isinstance(value, Address):
                return value
            before_use(value)
            return self._shadows.tensor_at(value)

        with as_kernels():
            for function, arguments, results in self._steps:
                args, kwargs = map_leaves(tensor_at, arguments)
                for address, result in zip(results, tensors_in(function(*args, **kwargs)), strict=False):
                    if isinstance(address, Address):
                        tensor_at(address).copy_(result)
            # Another graph may read an output after the program has dropped it.
            for shadow in self._made:
                if (storage := self._shadows.storage_with(shadow)) is not None:
                    shadow.remains = bytes_of(storage).clone().untyped_storage()

    def _address(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        with unobserved():
            if (address := self._shadows.address_of(value)) is None:
                return value.detach().clone()  # a kernel gets the host's numbers by value
        address.shadow.is_captured, self.used[address.shadow] = True, None
        return address

    def _run_on(self, number: int, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run it on harmless values in place of the device's: `number` for integers, and 1 for the rest."""
        originals: dict[int, Tensor] = {}

        def harmless(value: Any) -> Any:
            if not isinstance(value, Tensor) or self._shadows.of(value) is None:
                return value
            stand_in = torch.full_like(value, 1 if value.is_floating_point() else number)
            originals[id(stand_in)] = value
            return stand_in

        args, kwargs = map_leaves(harmless, (args, kwargs))
        return map_leaves(lambda each: originals.get(id(each), each), function(*args, **kwargs))
