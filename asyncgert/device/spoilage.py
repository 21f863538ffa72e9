"""Which bytes of an allocation failed work was to write."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncgert.ranges import RangeMap, Ranges

if TYPE_CHECKING:
    from asyncgert.device.faults import Fault


class Spoilage:
    """Kept as ranges, not as a mask: the fault may be that the machine has no memory for so many bytes."""

    def __init__(self, fault: Fault) -> None:
        self._fault = fault  # the latest
        self._spoiled: RangeMap[Fault] = RangeMap()

    def mark(self, ranges: Ranges, fault: Fault | None) -> None:
        """`ranges` were left wrong by `fault`, or with None are good again."""
        self._fault = fault or self._fault
        self._spoiled.assign(ranges, fault)

    def fault_in(self, ranges: Ranges) -> Fault | None:
        return self._fault if any(self._spoiled.overlapping(*each) for each in ranges) else None
