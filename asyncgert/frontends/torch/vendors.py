"""Where torch's CUDA backend and torch_npu differ."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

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
    backend: str  # of its process groups
    blocking_collectives_use_current_stream: bool
    # What keeps the memory of an asynchronous collective or, given True, of a send or a receive.
    collective_memory: Callable[[bool], Literal["references", "mark", "erased mark"]]
    barrier_waits_for_device: bool  # and not only for the current stream
    timeout_blocks: bool  # `work.wait(timeout)` makes the host wait
    blocking_wait_flags: tuple[str, ...]  # environment variables under which every `work.wait()` does
    batch_refuses_repeats: bool  # two sends, or two receives, for one peer


def _hccl_memory(is_transfer: bool) -> Literal["references", "mark", "erased mark"]:
    mode = os.environ.get("MULTI_STREAM_MEMORY_REUSE")
    return "mark" if mode == "0" else "references" if mode == "2" else "erased mark"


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
    backend="nccl",
    blocking_collectives_use_current_stream=True,
    collective_memory=lambda is_transfer: "mark" if is_transfer else "references",
    barrier_waits_for_device=False,
    timeout_blocks=True,
    blocking_wait_flags=("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"),
    batch_refuses_repeats=False,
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
    backend="hccl",
    blocking_collectives_use_current_stream=False,
    collective_memory=_hccl_memory,
    barrier_waits_for_device=True,
    timeout_blocks=False,
    blocking_wait_flags=("HCCL_BLOCKING_WAIT",),
    batch_refuses_repeats=True,
)


def vendor_of(profile: DeviceProfile) -> Vendor | None:
    """A profile that was written from scratch may tell by its name alone, or not at all."""
    return {"cuda": CUDA, "ascend": NPU}.get(profile.vendor or profile.name)
