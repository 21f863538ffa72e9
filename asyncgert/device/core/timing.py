"""Who decides which operation ends next, when the durations do not: a seed, or the explorer."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Protocol

from asyncgert.device.core.operation import Operation

_MOST_IDLE_STREAMS = 4096  # remembered, on a device whose streams come and go


class Timing(Protocol):
    """Takes over every decision that durations would otherwise make."""

    def choose(self, ready: Sequence[Operation]) -> int:
        """The index of the operation that ends next. The others are delayed past it."""

    def runs_ahead(self) -> bool:
        """Whether the device ends one more operation before the host goes on."""

    def consulted(self, op: Operation, to_wait: bool) -> None:
        """What happens next depends on whether `op` has ended; if `to_wait`, only in when it happens."""


class SeededTiming:
    """Runs the ready stream of highest random priority.

    A fair coin for each step would almost never hold one operation back behind a thousand others.
    Priorities do, and each stream redraws its own at its own rate, so fine interleavings occur too.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._eagerness = self._random.choice((0.0, 0.2, 0.6, 0.9))
        self._priority: dict[int, float] = {}
        self._restlessness: dict[int, float] = {}

    def choose(self, ready: Sequence[Operation]) -> int:
        draw = self._random.random
        streams = [op.stream.id for op in ready]
        if len(self._priority) > len(streams) + _MOST_IDLE_STREAMS:
            self._priority, self._restlessness = {}, {}
        for stream in streams:
            if stream not in self._priority:
                self._priority[stream] = draw()
                self._restlessness[stream] = self._random.choice((0.0, 0.2, 1.0))
        chosen = max(streams, key=self._priority.__getitem__)
        if draw() < self._restlessness[chosen]:
            self._priority[chosen] = draw()
        return streams.index(chosen)

    def runs_ahead(self) -> bool:
        return self._random.random() < self._eagerness

    def consulted(self, op: Operation, to_wait: bool) -> None:
        return
