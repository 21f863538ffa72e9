"""Where the ranks first fell out of step.

Collectives pair up by their order alone. If one rank skips a call, its next takes that one's place, and all
may seem well until the end, where the others are one call ahead. The hang is then far from its cause. But
from the cause on, the calls that meet come from different lines.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from asyncgert.frontends.torch.ranks.messages import Called, CommunicatorId
from asyncgert.ordering.findings import named_ranks, quote

_Meeting = tuple[CommunicatorId, int]


class Steps:
    def __init__(self) -> None:
        self._counts: Counter[tuple[CommunicatorId, int]] = Counter()  # of each rank's calls
        self._open: dict[_Meeting, dict[int, Called]] = {}  # those that lack a call, the oldest first
        # The first of the latest unbroken row that came from different lines. An earlier row was harmless,
        # as when only the root of a broadcast takes an `if`.
        self._astray: dict[CommunicatorId, tuple[int, dict[int, Called]]] = {}

    def add(self, rank: int, called: Called) -> None:
        if called.calls[0].is_transfer:
            return
        id = called.part.communicator
        self._counts[id, rank] += 1
        number = self._counts[id, rank]
        calls = self._open.setdefault((id, number), {})
        calls[rank] = called
        if len(calls) == len(id.members):
            del self._open[id, number]
            if len({each.site for each in calls.values()}) > 1:
                self._astray.setdefault(id, (number, calls))
            else:
                self._astray.pop(id, None)

    def describe(self) -> list[str]:
        """For the communicators whose ranks are out of step now."""
        firsts = dict(self._astray)
        for (id, number), calls in self._open.items():
            firsts.setdefault(id, (number, calls))
        lines = []
        for id, (number, calls) in sorted(firsts.items()):
            lines.append(f"the ranks first fell out of step at collective {number} of {id.name!r}:")
            by_call: defaultdict[str, list[int]] = defaultdict(list)
            for rank in id.members:
                called = calls.get(rank)
                did = (
                    f"called {called.calls[0].kind} at {quote(called.site)}" if called else "did not call it"
                )
                by_call[did].append(rank)
            lines += (f"  {named_ranks(ranks)} {did}" for did, ranks in by_call.items())
        return lines
