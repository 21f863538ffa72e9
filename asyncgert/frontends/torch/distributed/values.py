"""The values that this rank sends to others, and those that it has yet to get.

A rank sends at the call. It must not wait there for what it receives, since the sender may first need a later
call of ours. So the target memory is only marked as awaited, and the first operator to touch it waits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch.distributed.exchanges import Reduction
from asyncgert.frontends.torch.private import as_kernels
from asyncgert.frontends.torch.ranks.messages import MeetingId, NeverComputed
from asyncgert.frontends.torch.shadows import Address, Shadow
from asyncgert.frontends.torch.shapes_only import ShapesOnly, Unknown
from asyncgert.frontends.torch.simulation import Simulation


@dataclass(eq=False)
class Delivery:
    meeting: MeetingId
    kind: str
    targets: Mapping[int, Address | Tensor]  # by sender. A tensor without an address is filled at once.
    reduction: Reduction | None
    own: dict[int, Any]  # what this rank sends to itself

    @property
    def addresses(self) -> list[Address]:
        targets = {id(each): each for each in self.targets.values()}.values()
        return [target for target in targets if isinstance(target, Address)]


def packed(
    simulation: Simulation, sends: Mapping[int, Tensor], reduction: Reduction | None
) -> dict[int, Any]:
    """A copy of each tensor's bytes. Ranks that get the same tensor share one copy."""
    copies: dict[int, Any] = {}
    with as_kernels():
        for tensor in sends.values():
            if id(tensor) not in copies:
                copies[id(tensor)] = _packed(simulation.shapes_only, tensor, reduction)
    return {rank: copies[id(tensor)] for rank, tensor in sends.items()}


def _packed(shapes_only: ShapesOnly | None, tensor: Tensor, reduction: Reduction | None) -> Any:
    state = shapes_only and shapes_only.state(tensor)
    if shapes_only and (state is Unknown.BLANK or shapes_only.is_skipped(tensor)):
        return NeverComputed(None)
    values = tensor if reduction is None or reduction.factor is None else tensor * reduction.factor
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(values)
    data = flat.view(torch.uint8).numpy()
    return data if state is None else NeverComputed(data)


class Deliveries:
    def __init__(self, simulation: Simulation, wait: Callable[[Delivery], object]) -> None:
        self._shadows, self._awaited, self._wait = simulation.shadows, simulation.awaited, wait
        self._shapes_only = simulation.shapes_only
        self._expected: dict[MeetingId, Delivery] = {}

    def expect(self, delivery: Delivery) -> None:
        self._expected[delivery.meeting] = delivery
        for address in delivery.addresses:
            self._awaited.setdefault(address.shadow, {})[delivery] = None

    def complete(self, delivery: Delivery) -> None:
        """Wait for its values, unless they have come. If they cannot come, its targets stay as they are."""
        if delivery.meeting in self._expected:
            self._wait(delivery)
            self._forget(delivery)

    def await_values(self, where: Address | Shadow) -> None:
        shadow = where.shadow if isinstance(where, Address) else where
        for delivery in list(self._awaited.get(shadow, ())):
            if not isinstance(where, Address) or any(_overlap(where, each) for each in delivery.addresses):
                self.complete(delivery)

    def arrive(self, meeting: MeetingId, values: Mapping[int, Any]) -> None:
        if (delivery := self._expected.get(meeting)) is None:
            return
        self._forget(delivery)
        values = {**values, **delivery.own}
        with as_kernels():
            if delivery.reduction is None:
                for sender, target in delivery.targets.items():
                    if (tensor := self._tensor(target)) is not None:
                        self._fill(tensor, [values[sender]], None)
            elif (tensor := self._tensor(next(iter(delivery.targets.values())))) is not None:
                self._fill(tensor, [values[each] for each in delivery.targets], delivery.reduction)

    def _fill(self, target: Tensor, received: list[Any], reduction: Reduction | None) -> None:
        parts = [each.made_up if isinstance(each, NeverComputed) else each for each in received]
        if self._shapes_only is not None and any(part is None for part in parts):
            self._shapes_only.overwrite_with_unknown(target)
            return
        tensors = [_unpacked(part, target) for part in parts]
        source = tensors[0] if reduction is None else reduction.of(tensors)
        if self._shapes_only is None:
            target.copy_(source)
            return
        self._shapes_only.run(torch.ops.aten.copy_.default, target, source)
        if any(isinstance(each, NeverComputed) for each in received):
            self._shapes_only.mark(target, Unknown.MADE_UP)

    def _tensor(self, target: Address | Tensor) -> Tensor | None:
        """None if nothing can read it any more."""
        if isinstance(target, Tensor):
            return target
        is_gone = self._shadows.storage_with(target.shadow) is None and not target.shadow.is_captured
        return None if is_gone else self._shadows.tensor_at(target)

    def _forget(self, delivery: Delivery) -> None:
        if self._expected.pop(delivery.meeting, None):
            for shadow in {address.shadow for address in delivery.addresses}:
                del self._awaited[shadow][delivery]
                if not self._awaited[shadow]:
                    del self._awaited[shadow]


def _unpacked(data: Any, like: Tensor) -> Tensor:
    return torch.from_numpy(data).view(like.dtype).view(like.shape) if like.numel() else like


def _overlap(first: Address, second: Address) -> bool:
    """Whether the stretches from their first bytes to their last do."""
    (start, stop), (other_start, other_stop) = _stretch(first), _stretch(second)
    return first.shadow is second.shadow and start < other_stop and other_start < stop


def _stretch(address: Address) -> tuple[int, int]:
    offset, shape, strides = address.layout
    span = (
        0 if 0 in shape else 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    )
    return offset * address.dtype.itemsize, (offset + span) * address.dtype.itemsize
