"""Stand-ins for `torch.cuda.memory`. torch's own code flattens and formats the figures that these give."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from asyncgert.device import Buffer, Stream
from asyncgert.device.lowlevel import round_up
from asyncgert.frontends.torch import streams
from asyncgert.frontends.torch.accounts import (
    LARGEST_SMALL_BLOCK,
    LARGEST_SMALL_SEGMENT,
    POOLS,
    DeviceAccount,
    Figure,
)
from asyncgert.frontends.torch.devices import index_of
from asyncgert.frontends.torch.graphs import PoolHandle, graph_pool_handle
from asyncgert.frontends.torch.private import unobserved
from asyncgert.frontends.torch.shadows import Place, Space
from asyncgert.frontends.torch.simulation import active
from asyncgert.ordering.reuse import Pool


def _account(device: Any) -> DeviceAccount:
    return active().accounts[index_of(active(), device)]


def _figure(name: str, field: str) -> Callable[..., int]:
    def ask(device: Any = None) -> int:
        with active():
            return int(getattr(_account(device).figures()[name, "all"], field))

    return ask


def _stats(device: Any = None) -> dict[str, Any]:
    with active():
        account, now = _account(device), Counter[tuple[str, str]]()
        for segment in _segments(index_of(active(), device)):
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    name, is_small = "active", block["size"] <= LARGEST_SMALL_BLOCK
                elif len(segment["blocks"]) > 1:
                    name, is_small = "inactive_split", segment["segment_type"] == "small"
                else:
                    continue
                for pool in "all", "small_pool" if is_small else "large_pool":
                    now.update({(name, pool): 1, (f"{name}_bytes", pool): block["size"]})
        figures = account.figures()
        # These four are known only when they are asked for. But all that is allocated is also active.
        for pool in POOLS:
            for name in "active", "active_bytes", "inactive_split", "inactive_split_bytes":
                figures[name, pool].change_by(now[name, pool] - figures[name, pool].current)
            for name, like in ("active", "allocation"), ("active_bytes", "allocated_bytes"):
                figure, other = figures[name, pool], figures[like, pool]
                freed = other.freed - (figure.current - other.current)
                figures[name, pool] = replace(
                    other, current=figure.current, peak=max(figure.peak, other.peak), freed=max(freed, 0)
                )
        return {
            **{name: {pool: asdict(figures[name, pool]) for pool in POOLS} for name, _ in figures},
            **{name: asdict(Figure()) for name in ("oversize_allocations", "oversize_segments")},
            **dict.fromkeys(["num_alloc_retries", "num_sync_all_streams", "num_oom_rejections"], 0),
            "num_ooms": account.failures,
            "num_device_alloc": figures["segment", "all"].allocated,
            "num_device_free": figures["segment", "all"].freed,
            "max_split_size": -1,  # none
        }


def _host_stats() -> dict[str, Any]:
    with active():
        figures = active().pinned_account.figures
        counts = {"alloc": figures["allocations"].allocated, "free": figures["allocations"].freed}
        stats: dict[str, Any] = {name: asdict(figure) for name, figure in figures.items()}
    for kind, count in counts.items():
        stats[f"num_host_{kind}"] = count
        stats[f"host_{kind}_time"] = {"total": 0, "max": 0, "min": 0, "avg": 0, "count": count}
    return stats


def _reset_peaks(figures: Iterable[Figure]) -> None:
    for figure in figures:
        figure.peak = figure.current


def _reset_sums(figures: Iterable[Figure]) -> None:
    for figure in figures:
        figure.allocated = figure.freed = 0


def _reset_peak(device: Any = None) -> None:
    with active():
        _reset_peaks(_account(device).figures().values())


def _reset_accumulated(device: Any = None) -> None:
    with active():
        _reset_sums(_account(device).figures().values())
        _account(device).failures = 0


def _on_host(change: Callable[[Iterable[Figure]], None]) -> Callable[[], None]:
    def reset() -> None:
        with active():
            change(active().pinned_account.figures.values())

    return reset


def _segments(device: int) -> Iterator[dict[str, Any]]:
    """In the form of `memory_snapshot`. Call it `with simulation`."""
    account = active().accounts[device]
    active().spares.free_all()
    for (start, size), allocations in account.controls.segments().items():
        blocks, address = [], start
        for each in allocations:
            state = "active_allocated" if each.freed_at is None else "active_pending_free"
            blocks.append(_block(address, each.address - address, 0, "inactive"))
            blocks.append(_block(each.address, round_up(each.nbytes), each.nbytes, state))
            address = each.address + round_up(each.nbytes)
        blocks.append(_block(address, start + size - address, 0, "inactive"))
        live = [block for block in blocks if block["state"] == "active_allocated"]
        pools = (handle for handle, segments in account.segments_of_pool.items() if start in segments)
        yield {
            "device": device,
            "address": start,
            "total_size": size,
            "allocated_size": sum(block["size"] for block in live),
            "active_size": sum(round_up(each.nbytes) for each in allocations),
            "requested_size": sum(block["requested_size"] for block in live),
            "stream": allocations[0].pool.id if allocations else 0,
            "segment_type": "small" if size <= LARGEST_SMALL_SEGMENT else "large",
            "segment_pool_id": next(pools, (0, 0)),
            "is_expandable": False,
            "frames": [],
            "blocks": [block for block in blocks if block["size"]],
        }


def _block(address: int, size: int, requested: int, state: str) -> dict[str, Any]:
    return {"address": address, "size": size, "requested_size": requested, "state": state, "frames": []}


def snapshot(mempool_id: PoolHandle | None = None, include_traces: bool = True) -> list[dict[str, Any]]:
    with (simulation := active()):
        return [
            segment
            for device, account in enumerate(simulation.accounts)
            for segment in _segments(device)
            if not any(mempool_id or ())
            or segment["address"] in account.segments_of_pool.get(mempool_id or (0, 0), ())
        ]


def _empty_cache() -> None:
    """CUDA waits only if it happens to have a whole segment to give back, which no program can count on."""
    if active().vendor.empty_cache_waits:
        streams.synchronize()
    with (simulation := active()):
        simulation.spares.free_all()
        simulation.catch_up()  # or queued work would keep the freed blocks
        for device in simulation.devices:
            device.empty_cache()


def _empty_host_cache() -> None:
    with active():
        active().pinned_account.empty_cache()


def total_memory() -> int:
    return active().device.profile.memory or 1 << 62


_reserved = _figure("reserved_bytes", "current")


def _free_and_total(device: Any = None) -> tuple[int, int]:
    return total_memory() - _reserved(device), total_memory()


def _processes(device: Any = None) -> str:
    used = _reserved(device) / 2**20
    return f"GPU:{index_of(active(), device)}\nprocess {os.getpid():10} uses {used:12.3f} MB GPU memory"


def _set_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"The fraction must be a float, not {fraction!r}.")
    if not 0 <= fraction <= 1:
        raise ValueError(f"The fraction must be from 0 to 1, not {fraction}.")
    _account(device).fraction = fraction
    _account(device).controls.limit_memory(int(fraction * total_memory()))


def _allocate_raw(size: int, device: Any = None, stream: Any = None) -> int:
    simulation, index = active(), index_of(active(), device)
    if isinstance(stream, int):
        stream = streams.ExternalStream(stream, index)
    simulation.skip_raw_use("what is done with the memory from `caching_allocator_alloc`")
    with streams.StreamContext(stream), simulation, unobserved():
        storage = torch.UntypedStorage(size)  # type: ignore[no-untyped-call]
        simulation.adopt(storage, Place(Space.DEVICE, index))
        simulation.raw_memory[storage.data_ptr()] = storage
        return storage.data_ptr()


def _delete_raw(mem_ptr: int) -> None:
    if active().raw_memory.pop(mem_ptr, None) is None and mem_ptr:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x} is not from `caching_allocator_alloc`")


def _enable_caching(value: bool = True) -> None:
    if not value:
        active().skip("memory without the caching allocator; it is judged as if that were on")


@contextmanager
def _without_caching() -> Iterator[None]:
    _enable_caching(False)
    yield


class MemPool:
    """What is freed here goes only to later tensors of this pool, and of the same stream, and the reverse.

    Only the checker is told so. The bytes come from the device's one allocator, whatever `allocator` is.
    """

    def __init__(self, allocator: Any = None, use_on_oom: bool = False, no_split: bool = False) -> None:
        self.id, self.users = graph_pool_handle(), 0
        self._freed: defaultdict[Stream, Pool] = defaultdict(Pool)

    def use_count(self) -> int:
        return 1 + self.users

    def snapshot(self, include_traces: bool = True) -> list[dict[str, Any]]:
        return snapshot(self.id)

    def add(self, buffer: Buffer, stream: Stream) -> None:
        simulation, segment = active(), buffer.allocation.segment
        if stream.is_capturing or self.id in simulation.graph_pools:
            simulation.skip("the reuse of memory between a `MemPool`'s tensors and a graph's")
        if not stream.is_capturing and segment is not None:
            memory = simulation.controls.checked_memory(buffer)
            memory.private_pool = self._freed[stream]
            simulation.controls.checker.pools.allocate(memory)
            simulation.accounts[stream.device.index].segments_of_pool[self.id].add(segment.address)


@contextmanager
def _use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    thread = active().thread
    outer = thread.mem_pools
    thread.mem_pools = {**outer, index_of(active(), device): pool.add}
    pool.users += 1
    try:
        yield
    finally:
        thread.mem_pools = outer
        pool.users -= 1


STAND_INS: dict[str, Any] = {
    "memory_allocated": _figure("allocated_bytes", "current"),
    "max_memory_allocated": _figure("allocated_bytes", "peak"),
    "memory_reserved": _reserved,
    "max_memory_reserved": _figure("reserved_bytes", "peak"),
    "device_memory_used": _reserved,
    "mem_get_info": _free_and_total,
    "get_memory_info": _free_and_total,
    "list_gpu_processes": _processes,
    "memory_stats": torch.cuda.memory_stats,
    "memory_stats_as_nested_dict": _stats,
    "memory_snapshot": snapshot,
    "reset_peak_memory_stats": _reset_peak,
    "reset_accumulated_memory_stats": _reset_accumulated,
    "host_memory_stats_as_nested_dict": _host_stats,
    "reset_peak_host_memory_stats": _on_host(_reset_peaks),
    "reset_accumulated_host_memory_stats": _on_host(_reset_sums),
    "empty_cache": _empty_cache,
    "empty_host_cache": _empty_host_cache,
    "set_per_process_memory_fraction": _set_fraction,
    "get_per_process_memory_fraction": lambda device=None: _account(device).fraction,
    "get_allocator_backend": lambda: "native",
    "caching_allocator_alloc": _allocate_raw,
    "caching_allocator_delete": _delete_raw,
    "caching_allocator_enable": _enable_caching,
    "caching_allocator_disabled": _without_caching,
    "MemPool": MemPool,
    "use_mem_pool": _use_mem_pool,
}
