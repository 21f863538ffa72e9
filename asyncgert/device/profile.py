"""The rules, limits and rates that tell one kind of device from another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

from asyncgert.errors import DeviceArgumentError


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """A kind of device. The defaults are the `"ascend"` profile.

    A limit of None is no limit. Rates are per virtual microsecond. They are round numbers that give
    durations sensible proportions, and predict nothing about any chip. `vendor` says whether
    `check_torch` follows the rules of `torch.npu` or of `torch.cuda`; None leaves that to the program.
    """

    name: str = "custom"
    vendor: Literal["ascend", "cuda"] | None = None
    default_stream_blocks: bool = False
    on_fault: Literal["continue", "stop", "sticky"] = "continue"
    max_streams: int | None = 1984
    max_events: int | None = 65536
    max_notifies: int | None = 8192
    memory: int | None = 32 << 30
    copy_bandwidth: float = 25_000
    memory_bandwidth: float = 1_000_000
    cores: int = 24
    core_flops: float = 1_000_000
    launch_overhead: float = 2

    def __post_init__(self) -> None:
        if self.vendor not in ("ascend", "cuda", None):
            raise self._refuse("vendor", "'ascend', 'cuda' or None")
        if self.on_fault not in ("continue", "stop", "sticky"):
            raise self._refuse("on_fault", "'continue', 'stop' or 'sticky'")
        for field, least in [("max_streams", 1), ("max_events", 0), ("max_notifies", 0), ("memory", 0)]:
            limit = getattr(self, field)
            if limit is not None and not (isinstance(limit, Integral) and int(limit) >= least):
                raise self._refuse(field, f"None or an integer of at least {least}")
        if not (isinstance(self.cores, Integral) and self.cores > 0):
            raise self._refuse("cores", "a positive integer")
        for field in ("copy_bandwidth", "memory_bandwidth", "core_flops"):
            rate = getattr(self, field)
            if not (isinstance(rate, Real) and float(rate) > 0):
                raise self._refuse(field, "a positive number")
        if not (isinstance(self.launch_overhead, Real) and 0 <= self.launch_overhead < math.inf):
            raise self._refuse("launch_overhead", "a finite number of at least 0")

    def _refuse(self, field: str, expected: str) -> DeviceArgumentError:
        return DeviceArgumentError(f"DeviceProfile.{field} must be {expected}, not {getattr(self, field)!r}")

    @staticmethod
    def named(name: str, /, **changes: Any) -> DeviceProfile:
        """A built-in profile, with any fields changed: `DeviceProfile.named("cuda", memory=1 << 20)`."""
        for profile in _BUILT_IN:
            if profile.name == name:
                return replace(profile, **changes) if changes else profile
        raise DeviceArgumentError(
            f"there is no device profile {name!r}; use 'ascend', 'cuda' or a DeviceProfile of your own"
        )


_BUILT_IN = (
    DeviceProfile(name="ascend", vendor="ascend"),
    DeviceProfile(
        name="cuda",
        vendor="cuda",
        default_stream_blocks=True,
        on_fault="sticky",
        max_streams=None,
        max_events=None,
        max_notifies=None,
        cores=96,
        core_flops=250_000,
    ),
)
