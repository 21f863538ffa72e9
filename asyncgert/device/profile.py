"""The rules, limits and rates that tell one kind of device from another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from asyncgert.arguments import is_count, plain
from asyncgert.errors import DeviceArgumentError


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """A kind of device. The defaults are the `"ascend"` profile.

    A limit of None is no limit. Rates are per virtual microsecond. They are round numbers that give
    durations sensible proportions, and predict nothing about any chip. `vendor` says whether
    `check_torch` follows the rules of `torch.npu` or of `torch.cuda`; None leaves that to the program.
    """

    name: str = "custom"
    """What its devices and saved schedules call it."""
    vendor: Literal["ascend", "cuda"] | None = None
    """Whose rules `check_torch` follows."""
    default_stream_blocks: bool = False
    """Whether the default stream and the `blocking` streams wait for each other."""
    on_fault: Literal["continue", "stop", "sticky"] = "continue"
    """After a fault, `"sticky"` skips all further work, and `"stop"` also refuses new work."""
    max_streams: int | None = 1984
    """How many streams may be open, the default one included."""
    max_events: int | None = 65536
    """How many event slots there are."""
    max_notifies: int | None = 8192
    """How many notifies may be open."""
    memory: int | None = 32 << 30
    """Bytes of device memory."""
    copy_bandwidth: float = 25_000
    """Bytes a microsecond, to or from the host."""
    memory_bandwidth: float = 1_000_000
    """Bytes a microsecond, within the device."""
    link_bandwidth: float = 100_000
    """Bytes a microsecond, between peers."""
    cores: int = 24
    """How many cores tiling may spread an operator over."""
    core_flops: float = 1_000_000
    """Arithmetic operations a microsecond, on one core."""
    launch_overhead: float = 2
    """Microseconds that an operator's launch takes besides its work."""

    def __post_init__(self) -> None:
        if self.vendor not in ("ascend", "cuda", None):
            raise self._refuse("vendor", "'ascend', 'cuda' or None")
        if self.on_fault not in ("continue", "stop", "sticky"):
            raise self._refuse("on_fault", "'continue', 'stop' or 'sticky'")
        for field, least in [("max_streams", 1), ("max_events", 0), ("max_notifies", 0), ("memory", 0)]:
            limit = getattr(self, field)
            if limit is not None and not is_count(limit, least):
                raise self._refuse(field, f"None or an integer of at least {least}")
        if not is_count(self.cores):
            raise self._refuse("cores", "a positive integer")
        for field in ("copy_bandwidth", "memory_bandwidth", "link_bandwidth", "core_flops"):
            rate = getattr(self, field)
            if not (isinstance(rate, Real) and float(rate) > 0):
                raise self._refuse(field, "a positive number")
        if not (isinstance(self.launch_overhead, Real) and 0 <= self.launch_overhead < math.inf):
            raise self._refuse("launch_overhead", "a finite number of at least 0")
        for field, value in vars(self).items():
            object.__setattr__(self, field, plain(value))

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
