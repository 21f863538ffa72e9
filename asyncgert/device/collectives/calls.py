"""What one rank asks for in a collective or a transfer, and how the ranks' requests can disagree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_FROM_ROOT = ("broadcast", "scatter")
_TO_ROOT = ("reduce", "gather")


@dataclass(frozen=True, slots=True)
class Call:
    """The values are `combine(every rank's source, flat)[share]`. Without `combine`, it moves none."""

    kind: str
    terms: Mapping[str, object]  # such as the size and the dtype, on which all ranks must agree
    peer: int | None = None  # the root, or a transfer's other end
    splits: tuple[Sequence[int], Sequence[int]] | None = (
        None  # how much it sends to, and gets from, each rank
    )
    src: Any = None
    dst: Any = None
    combine: Callable[[list[Any]], Any] | None = None
    share: Any = ...

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("send", "recv")

    def sources(self, rank: int, size: int) -> Sequence[int] | None:
        """The seats of its meeting from which data reaches `rank`. None if all get data from all."""
        if self.is_transfer:
            return [0] if self.kind == "recv" else []
        if self.kind in _FROM_ROOT:
            return [] if rank == self.peer else [self.peer or 0]
        if self.kind in _TO_ROOT:
            return range(size) if rank == self.peer else []
        return None

    def __str__(self) -> str:
        terms = dict(self.terms)
        if self.peer is not None:
            terms = {{"send": "to", "recv": "source"}.get(self.kind, "root"): self.peer, **terms}
        if self.splits is not None:
            sent, received = (sizes[0] if len(set(sizes)) == 1 else list(sizes) for sizes in self.splits)
            terms |= {"to_each": sent, "from_each": received}
        return f"{self.kind}({', '.join(f'{name}={value}' for name, value in terms.items())})"


def disagreement(calls: Sequence[Call]) -> str | None:
    """What the calls of one meeting differ in, if anything."""
    first = calls[0]
    if not first.is_transfer:
        if any(call.kind != first.kind for call in calls):
            return "kind"
        if any(call.peer != first.peer for call in calls):
            return "root"
    if any(call.terms != first.terms for call in calls):
        names = dict.fromkeys(name for call in calls for name in call.terms)
        return " and ".join(
            name for name in names if any(call.terms.get(name) != first.terms.get(name) for call in calls)
        )
    return None


def uneven_pair(calls: Sequence[Call]) -> str | None:
    """For the calls of all ranks: a pair of them that disagree on how much goes from one to the other."""
    splits = [call.splits for call in calls if call.splits is not None]
    for sender, (sent, _) in enumerate(splits):
        for receiver, (_, received) in enumerate(splits):
            if sent[receiver] != received[sender]:
                return (
                    f"size: rank {sender} sends {sent[receiver]} to rank {receiver}, "
                    f"which expects {received[sender]}"
                )
    return None
