"""Where torch's CUDA backend and torch_npu differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from asyncgert.device import DeviceProfile
from asyncgert.frontends.torch import waits


@dataclass(frozen=True, kw_only=True)
class Vendor:
    device_type: str
    operator_waits: Mapping[str, waits.Wait]
    priorities: int  # each has its own pool of streams
    copies_any_dense_layout: bool  # in one piece, if both ends share it; otherwise only a contiguous one
    pageable_copy_waits: bool  # in spite of `non_blocking=True`
    peer_copy_waits: bool  # the host waits for both devices' current streams
    elapsed_time_waits: bool
    empty_cache_waits: bool
    assigns_numbers_from_host: bool  # in `x[i] = 1`, the 1 is a CPU tensor
    fills_empty_unasked: bool  # in deterministic mode, if `fill_uninitialized_memory` was never set


CUDA = Vendor(
    device_type="cuda",
    operator_waits=waits.ON_CUDA,
    priorities=4,
    copies_any_dense_layout=True,
    pageable_copy_waits=False,
    peer_copy_waits=False,
    elapsed_time_waits=False,
    empty_cache_waits=False,
    assigns_numbers_from_host=True,
    fills_empty_unasked=True,
)
NPU = Vendor(
    device_type="npu",
    operator_waits=waits.ON_NPU,
    priorities=2,
    copies_any_dense_layout=False,
    pageable_copy_waits=True,
    peer_copy_waits=True,
    elapsed_time_waits=True,
    empty_cache_waits=True,
    assigns_numbers_from_host=False,
    fills_empty_unasked=False,
)


def vendor_of(profile: DeviceProfile) -> Vendor | None:
    """A profile that was written from scratch may tell by its name alone, or not at all."""
    return {"cuda": CUDA, "ascend": NPU}.get(profile.vendor or profile.name)
