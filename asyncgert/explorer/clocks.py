"""What `time.time` and `time.monotonic` say in a scenario: a starting point, plus the loop's virtual time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

_READS_BEFORE_SPINNING = 100  # at one instant
_SECONDS_FOR_A_SPIN = 1e-6


class Origin(NamedTuple):
    """Where the clocks start.

    They are near the real ones, to agree with `datetime.now()` and with values from before the scenario. They
    are whole minutes, so that a window such as `time.time() // 10` falls alike in every process.
    """

    time: float
    monotonic: float

    @classmethod
    def now(cls) -> Origin:
        return cls(time.time() // 60 * 60, (time.monotonic() // 60 + 1) * 60)


class Clock:
    """Keeps two things that programs expect of a real clock: it moves, and no sleep looks too short."""

    def __init__(self, origin: float, virtual_time: Callable[[], float]) -> None:
        self._virtual_time = virtual_time
        self._shown = origin
        self._read_at = 0.0
        self._reads = 0  # at that instant

    def read(self) -> float:
        passed = self._virtual_time() - self._read_at
        self._read_at = self._virtual_time()
        self._reads = 1 if passed else self._reads + 1
        if self._reads > _READS_BEFORE_SPINNING:  # or a loop that waits for a deadline would never end
            passed = _SECONDS_FOR_A_SPIN
        before, self._shown = self._shown, self._shown + passed
        if self._shown - before < passed or (self._shown == before and self._reads > 1):
            self._shown = math.nextafter(self._shown, math.inf)
        return self._shown

    def read_ns(self) -> int:
        seconds, fraction = divmod(self.read(), 1)
        return int(seconds) * 10**9 + math.ceil(fraction * 1e9)
