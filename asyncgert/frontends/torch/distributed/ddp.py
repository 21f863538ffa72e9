"""DDP's reducer, which is C++ and takes the model for one on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from asyncgert.frontends.torch.devices import accelerator
from asyncgert.frontends.torch.distributed.futures import wait_as_reducer
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import no_function_mode
from asyncgert.frontends.torch.shadows import Place
from asyncgert.frontends.torch.simulation import Simulation

Original = Callable[..., Any]


class _BucketsOn(TorchDispatchMode):
    """The reducer's new float tensors are its buckets. Its integer ones are the host's bookkeeping."""

    def __init__(self, simulation: Simulation, place: Place | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._thread, self._place = simulation.thread, place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtype: Any = (kwargs or {}).get("dtype")
        if (
            func is torch.ops.aten.empty.memory_format
            and dtype
            and (dtype.is_floating_point or dtype.is_complex)
        ):
            self._thread.target = self._place
        try:
            with no_function_mode():
                return func(*args, **kwargs or {})
        finally:
            self._thread.target = None


def install(patches: Patches, simulation: Simulation, for_callbacks: Callable[[], Any]) -> None:
    # By reducer: its device and its group, and under `join` the count of working ranks.
    made: WeakKeyDictionary[Any, tuple[Place | None, Any]] = WeakKeyDictionary()
    counts: WeakKeyDictionary[Any, list[torch.Tensor]] = WeakKeyDictionary()

    def init(
        init: Original, reducer: Any, parameters: Any, indices: Any, limits: Any, group: Any, *rest: Any
    ) -> None:
        with no_function_mode():
            place = simulation.shadows.first_device(parameters)
        with _BucketsOn(simulation, place):
            init(reducer, parameters, indices, limits, group, *rest)
        made[reducer] = place, group

    def rebuild(rebuild: Original, reducer: Any) -> Any:
        with _BucketsOn(simulation, made[reducer][0] if reducer in made else None):
            return rebuild(reducer)

    def register(register: Original, reducer: Any, state: Any, comm_hook: Original) -> None:
        def hook(state: Any, bucket: Any) -> Any:
            backward, name = simulation.thread.backward, getattr(comm_hook, "__name__", None)
            with (
                for_callbacks(),
                mock.patch.object(backward, "hook_name", name) if backward else nullcontext(),
            ):
                future = comm_hook(state, bucket)
            wait_as_reducer(future)
            return future

        register(reducer, state, hook)

    def register_built_in(register: Original, reducer: Any, kind: Any) -> None:
        """Those in C++ chain their futures where we cannot see it, so they give way to their Python twins."""
        compresses = kind == dist.BuiltinCommHookType.FP16_COMPRESS
        hook = default_hooks.fp16_compress_hook if compresses else default_hooks.allreduce_hook
        dist._register_comm_hook(reducer, made[reducer][1], hook)  # noqa: SLF001

    def run_all_reduce(run: Original, reducer: Any, bucket: Any) -> Any:
        """Its future would be one of C++, whose `wait` we miss."""
        return dist.all_reduce(bucket.buffer(), group=made[reducer][1], async_op=True).get_future()

    def note_join(note: Original, reducer: Any, work: Any, divides_by_all: bool) -> None:
        """The backward pass reads the count of working ranks from this Work, which does not keep it alive."""
        counts[reducer] = work.result()
        note(reducer, work, divides_by_all)

    def used_map(get: Original, reducer: Any) -> Any:
        """A rank that has run out of inputs reduces this from Python, so it must be on the device."""
        place, used = made[reducer][0], get(reducer)
        if place is None:
            return used
        return used.pin_memory().to(accelerator(simulation, place.device), non_blocking=True)

    def check_hook(check: Original, *args: Any) -> None:
        """It refuses the hooks for bfloat16 unless torch was built for CUDA."""
        with mock.patch.object(torch.version, "cuda", torch.version.cuda or "12.8"):
            check(*args)

    patches.wrap(DistributedDataParallel, "_check_comm_hook", check_hook)
    patches.wrap(dist.Reducer, "_set_forward_pass_work_handle", note_join)
    patches.wrap(dist.Reducer, "_run_allreduce_hook", run_all_reduce)
    patches.wrap(dist.Reducer, "_get_local_used_map", used_map)
    patches.wrap(dist.Reducer, "__init__", init)
    patches.wrap(dist.Reducer, "_rebuild_buckets", rebuild)
    patches.wrap(dist, "_register_comm_hook", register)
    patches.wrap(dist, "_register_builtin_comm_hook", register_built_in)
