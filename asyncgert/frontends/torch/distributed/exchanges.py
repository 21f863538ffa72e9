"""What each of torch's collective operators asks for, in one form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from asyncgert.device.lowlevel import Call

_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(["sum", "avg", "premul_sum"], torch.add),
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Reduction(NamedTuple):
    name: str
    factor: Any = None  # of a "premul_sum", by which each rank multiplies what it sends

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        """In rank order, so that every rank gets the very same bits."""
        total = reduce(_FUNCTIONS[self.name], tensors)
        if self.name != "avg":
            return total
        return total.div(len(tensors), rounding_mode=None if total.is_floating_point() else "trunc")


@dataclass
class Exchange:
    """Ranks are those of the group. With a `reduction`, all of `receives` are one tensor."""

    call: Call
    sends: Mapping[int, Tensor] = field(default_factory=dict)
    receives: Mapping[int, Tensor] = field(default_factory=dict)
    reduction: Reduction | None = None


class Arguments:
    """Those of one operator on one rank. Each method is named after an operator, and takes its arguments."""

    def __init__(self, rank: int, size: int, factor: Any) -> None:
        self._rank, self._size, self._factor = rank, size, factor

    def allreduce_(self, tensors: list[Tensor], group: Any, op: Any, *rest: Any) -> list[Exchange]:
        return [self._reducing("all_reduce", each, op, self._all(each), self._all(each)) for each in tensors]

    allreduce_coalesced_ = allreduce_

    def reduce_(self, tensors: list[Tensor], group: Any, op: Any, root: int, *rest: Any) -> list[Exchange]:
        [tensor] = tensors
        receives = self._all(tensor) if self._rank == root else {}
        return [self._reducing("reduce", tensor, op, {root: tensor}, receives, self._peer(root))]

    def broadcast_(self, tensors: list[Tensor], group: Any, root: int, *rest: Any) -> list[Exchange]:
        [tensor] = tensors
        call = Call("broadcast", _terms(_dense(tensor)), self._peer(root))
        return [
            Exchange(call, self._all(tensor)) if self._rank == root else Exchange(call, {}, {root: tensor})
        ]

    def allgather_(self, outputs: list[list[Tensor]], inputs: list[Tensor], *rest: Any) -> list[Exchange]:
        return [
            self._paired("all_gather", self._all(input), self._each(output))
            for output, input in zip(outputs, inputs, strict=True)
        ]

    def allgather_coalesced_(self, outputs: list[list[Tensor]], inputs: list[Tensor], *rest: Any) -> Any:
        raise RuntimeError("NCCL and HCCL do not support `all_gather_coalesced`.")

    def allgather_base_(self, output: Tensor, input: Tensor, *rest: Any) -> list[Exchange]:
        return self.allgather_([self._parts(output, input)], [input])

    def allgather_into_tensor_coalesced_(self, outputs: Any, inputs: Any, *rest: Any) -> list[Exchange]:
        return self.allgather_(list(map(self._parts, outputs, inputs)), inputs)

    def reduce_scatter_(self, outputs: Any, inputs: Any, group: Any, op: Any, *rest: Any) -> list[Exchange]:
        return [
            self._paired("reduce_scatter", self._each(input), self._all(output), self._reduction(op))
            for output, input in zip(outputs, inputs, strict=True)
        ]

    def reduce_scatter_base_(self, output: Tensor, input: Tensor, *rest: Any) -> list[Exchange]:
        return self.reduce_scatter_([output], [self._parts(input, output)], *rest)

    def reduce_scatter_tensor_coalesced_(self, outputs: Any, inputs: Any, *rest: Any) -> list[Exchange]:
        return self.reduce_scatter_(outputs, list(map(self._parts, inputs, outputs)), *rest)

    def gather_(
        self, outputs: Any, inputs: list[Tensor], group: Any, root: int, *rest: Any
    ) -> list[Exchange]:
        receives = self._alike(outputs[0], inputs[0]) if self._rank == root else {}
        return [Exchange(Call("gather", _terms(inputs[0]), self._peer(root)), {root: inputs[0]}, receives)]

    def scatter_(
        self, outputs: list[Tensor], inputs: Any, group: Any, root: int, *rest: Any
    ) -> list[Exchange]:
        sends = self._alike(inputs[0], outputs[0]) if self._rank == root else {}
        return [Exchange(Call("scatter", _terms(outputs[0]), self._peer(root)), sends, {root: outputs[0]})]

    def alltoall_(self, outputs: list[Tensor], inputs: list[Tensor], *rest: Any) -> list[Exchange]:
        return [self._paired("all_to_all", self._each(inputs), self._each(outputs))]

    def alltoall_base_(
        self, output: Tensor, input: Tensor, group: Any, received: list[int], sent: list[int], *rest: Any
    ) -> list[Exchange]:
        return self.alltoall_(self._rows(output, received), self._rows(input, sent))

    def send(self, tensors: list[Tensor], group: Any, to: int, tag: int) -> list[Exchange]:
        return [Exchange(Call("send", _terms(tensors[0]), self._peer(to)), {to: tensors[0]})]

    def recv_(self, tensors: list[Tensor], group: Any, source: int, tag: int) -> list[Exchange]:
        return [Exchange(Call("recv", _terms(tensors[0]), self._peer(source)), {}, {source: tensors[0]})]

    def recv_any_source_(self, *args: Any) -> Any:
        raise RuntimeError("NCCL and HCCL cannot receive from any source. Pass `src`.")

    def _all(self, tensor: Tensor) -> dict[int, Tensor]:
        return dict.fromkeys(range(self._size), tensor)

    def _each(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        if len(tensors) != self._size:
            raise ValueError(f"Expected a tensor for each of the {self._size} ranks, and got {len(tensors)}.")
        return dict(enumerate(tensors))

    def _alike(self, tensors: Sequence[Tensor], like: Tensor) -> dict[int, Tensor]:
        if any(_terms(tensor) != _terms(like) for tensor in tensors):
            raise ValueError("All tensors of a gather or a scatter must have one size and dtype.")
        return self._each(tensors)

    def _parts(self, whole: Tensor, part: Tensor) -> list[Tensor]:
        if whole.numel() != part.numel() * self._size:
            raise ValueError(
                f"The larger tensor must have {self._size} times the {part.numel()} elements of the smaller, "
                f"and has {whole.numel()}."
            )
        if not whole.is_contiguous():
            raise ValueError("Tensors must be contiguous.")
        return list(whole.view(self._size, part.numel()))

    def _rows(self, tensor: Tensor, counts: list[int]) -> list[Tensor]:
        if not counts and len(tensor) % self._size:
            raise ValueError("Tensor's dim 0 does not divide equally across group size.")
        return list(torch.split(tensor, counts or [len(tensor) // self._size] * self._size))

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"There is no rank {rank} in a group of {self._size}.")
        return rank

    def _reduction(self, op: Any) -> Reduction:
        name = dist.ReduceOp.RedOpType(op.op()).name.lower()
        if name not in _FUNCTIONS:
            raise ValueError(f"Cannot use ReduceOp.{name.upper()} with NCCL or HCCL.")
        return Reduction(name, self._factor if name == "premul_sum" else None)

    def _reducing(
        self, kind: str, tensor: Tensor, op: Any, sends: Any, receives: Any, root: int | None = None
    ) -> Exchange:
        reduction = self._reduction(op)
        terms = _terms(_dense(tensor)) | {"op": reduction.name}
        return Exchange(Call(kind, terms, root), sends, receives, reduction)

    def _paired(
        self, kind: str, sends: dict[int, Tensor], receives: dict[int, Tensor], op: Reduction | None = None
    ) -> Exchange:
        """The parts may be of any sizes, so those are compared pair by pair."""
        if len({tensor.dtype for tensor in (*sends.values(), *receives.values())}) > 1:
            raise TypeError(f"The inputs and the outputs of `{kind}` must have one dtype.")
        terms = {"dtype": _dtype(sends[0])} | ({"op": op.name} if op else {})
        sent, received = ([tensor.numel() for tensor in each.values()] for each in (sends, receives))
        return Exchange(Call(kind, terms, splits=(sent, received)), sends, receives, op)


def _dense(tensor: Tensor) -> Tensor:
    if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
        raise ValueError("Tensors must be contiguous.")
    return tensor


def _terms(tensor: Tensor) -> dict[str, object]:
    return {"size": tensor.numel(), "dtype": _dtype(tensor)}


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
