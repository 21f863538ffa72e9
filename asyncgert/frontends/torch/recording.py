"""The values of a captured graph. The device has its order: see `device/capture.py`.

On hardware a captured operator does nothing, but we need its result's shape. So it does run, and the
capture's end takes that back: older memory gets its old bytes, and the capture's own is filled with NaN or 0.

Each operator is noted with the *addresses* of its tensors, and a replay runs it on whatever those hold by
then. To keep the tensors themselves would not do, as the checker must see the program drop them. Memory
whose tensors have died lives on in its shadow's `remains`.

An operator such as `x[indices]` touches other bytes in each replay. So a replay moves the region that the
device has captured for it, and only then is the device told of the replay.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncgert.device.lowlevel import Region
from asyncgert.frontends.torch.draws import Draws, Mark
from asyncgert.frontends.torch.private import as_kernels, bytes_of, map_leaves, unobserved
from asyncgert.frontends.torch.regions import Selection, selected_ranges, view_ranges
from asyncgert.frontends.torch.shadows import Address, Shadow, Shadows, Space, tensors_in
from asyncgert.frontends.torch.shapes_only import ShapesOnly

_ATEN = torch.ops.aten
Picked = tuple[Region, Callable[..., Selection]]  # the part of its first argument, and how to find that


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Any = ((), {})  # by position and by name, with an Address for each tensor that has one
    results: tuple[Any, ...] = ()  # the Address of each new result, and None for one that is an argument
    is_grad_enabled: bool = False  # only then does the CPU's LSTM fill in what its backward pass needs


class Recording:
    def __init__(
        self, shadows: Shadows, shapes_only: ShapesOnly | None, first_call: int, error_mode: str
    ) -> None:
        """`first_call` is the device's call count at the capture's beginning."""
        self.used: dict[Shadow, None] = {}
        self._shadows, self._first_call, self._error_mode = shadows, first_call, error_mode
        run = operator.call if shapes_only is None else shapes_only.run
        self._clone, self._copy = partial(run, _ATEN.clone.default), partial(run, _ATEN.copy_.default)
        self._fill = partial(run, _ATEN.fill_.Scalar)
        self._thread = threading.get_ident()
        self._steps: list[Step] = []
        self._draws = Draws()
        self.moves_regions = False
        self._made: dict[Shadow, torch.dtype] = {}  # the memory of the graph's own pool
        self._before: dict[Shadow, Tensor] = {}  # the bytes of the other memory that it has written

    @property
    def is_empty(self) -> bool:
        return not self._steps

    @property
    def restricts_this_thread(self) -> bool:
        """Whether hardware may refuse even the calls that do not concern the capture."""
        if self._error_mode == "thread_local":
            return threading.get_ident() == self._thread
        return self._error_mode != "relaxed"

    def keep(self, written: Iterable[Shadow]) -> None:
        """Captured work is about to write these, which `end` must take back."""
        for shadow in written:
            if shadow not in self._before and not (shadow.space is Space.DEVICE and self._owns(shadow)):
                with unobserved():
                    self._before[shadow] = self._clone(bytes_of(self._shadows.memory_of(shadow)))

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], written: Iterable[Shadow]) -> Any:
        """Run an operator that is being captured."""
        self.keep(written)
        try:
            return function(*args, **kwargs)
        except (IndexError, RuntimeError):
            # It may have refused values that no replay will see, such as indices that are not filled in.
            for number in 0, 1:
                with suppress(IndexError, RuntimeError):
                    return self._run_on(number, function, args, kwargs)
            raise

    def add(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        result: Any = None,
        drew_from: Mark | None = None,
        picked: Picked | None = None,
    ) -> None:
        """Note a call for the replays."""
        tensors = tensors_in((args, *kwargs.values()))
        results = tuple(
            None if any(each is tensor for tensor in tensors) else self._address(each)
            for each in tensors_in(result)
        )
        arguments = map_leaves(self._address, (args, kwargs))
        steps = [Step(function, arguments, results, torch.is_grad_enabled())]
        if drew_from is not None:
            before, after = self._draws.around(drew_from)
            steps = [Step(before), *steps, Step(after)]
        if picked is not None:
            picked[0].move_to(view_ranges(args[0]))
            steps.append(Step(partial(self._move_region, *picked), (arguments[0], {})))
        self._steps += steps

    def add_resize(self, old: Shadow, new: Shadow) -> None:
        """Note that a storage has moved, with as many of its bytes as fit."""
        layout = 0, (min(old.nbytes, new.nbytes),), (1,)
        ends = [self._use(Address(each, torch.uint8, layout, False, False)) for each in (new, old)]
        self._steps.append(Step(self._copy, (ends, {})))

    def add_constant(self, tensor: Tensor) -> None:
        """Note that `tensor` has its present values in every replay."""
        with unobserved():
            self.add(self._copy, (tensor, self._clone(tensor)), {})

    def take_back(self, shadows: Iterable[Shadow]) -> None:
        for shadow in shadows:
            if (before := self._before.pop(shadow, None)) is not None:
                with unobserved():
                    self._copy(bytes_of(self._shadows.memory_of(shadow)), before)

    def end(self) -> None:
        self.take_back(list(self._before))
        with unobserved():
            self._steps += map(Step, self._draws.end())
            for shadow, dtype in self._made.items():
                if shadow.space is Space.DEVICE and self._shadows.storage_with(shadow) is not None:
                    self._fill(
                        bytes_of(self._shadows.memory_of(shadow)), 0xFF if dtype.is_floating_point else 0
                    )

    def replay(self, before_use: Callable[[Address], object], moves_regions: bool) -> None:
        """Without `moves_regions`, an operator with indices counts as touching all of its argument."""

        def tensor_at(value: Any) -> Any:
            if not isinstance(value, Address):
                return value
            before_use(value)
            return self._shadows.tensor_at(value)

        self.moves_regions = moves_regions
        self._draws.begin_replay()
        with as_kernels(), torch.no_grad():
            for function, arguments, results, is_grad_enabled in self._steps:
                args, kwargs = map_leaves(tensor_at, arguments)
                torch.set_grad_enabled(is_grad_enabled)
                for address, result in zip(results, tensors_in(function(*args, **kwargs)), strict=False):
                    if isinstance(address, Address):
                        self._copy(tensor_at(address), result)
            for shadow in self._made:  # another graph may read an output after the program has dropped it
                self._keep_values(shadow)

    def _move_region(self, region: Region, select: Callable[..., Selection], *args: Any) -> None:
        if self.moves_regions:
            region.move_to(selected_ranges(args[0], select(*args)))

    def _keep_values(self, shadow: Shadow) -> None:
        if (storage := self._shadows.storage_with(shadow)) is not None:
            shadow.remains = self._clone(bytes_of(storage)).untyped_storage()

    def _owns(self, shadow: Shadow) -> bool:
        allocation = shadow.buffer.allocation
        is_pooled = allocation.capture is not None or shadow.space is Space.PINNED
        return is_pooled and allocation.made.id > self._first_call

    def _address(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        with unobserved():
            if (address := self._shadows.address_of(value)) is None:
                return self._clone(value.detach())  # a kernel gets the host's numbers by value
            return self._use(address)

    def _use(self, address: Address) -> Address:
        shadow = address.shadow
        shadow.is_captured, self.used[shadow] = True, None
        if self._owns(shadow):
            self._made.setdefault(shadow, address.dtype)
            if shadow.space is Space.PINNED:  # torch never hands it out again, so its values last
                self._keep_values(shadow)
        elif shadow.space is Space.PINNED:
            shadow.used_by_kernel = True  # torch's allocator does not hear of the replays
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
