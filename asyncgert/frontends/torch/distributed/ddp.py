"""DDP's reducer, which is C++ and takes the model for one on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils._python_dispatch import TorchDispatchMode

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
    made: WeakKeyDictionary[Any, tuple[Place | None, Any]] = (
        WeakKeyDictionary()
    )  # each one's device and group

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
            with for_callbacks():
                future = comm_hook(state, bucket)
            wait_as_reducer(future)
            return future

        register(reducer, state, hook)

    def register_built_in(register: Original, reducer: Any, kind: Any) -> None:
        """Those in C++ chain their futures where we cannot see it, so they give way to their Python twins."""
        compresses = kind == dist.BuiltinCommHookType.FP16_COMPRESS
        hook = default_hooks.fp16_compress_hook if compresses else default_hooks.allreduce_hook
        dist._register_comm_hook(reducer, made[reducer][1], hook)  # noqa: SLF001

    patches.wrap(dist.Reducer, "__init__", init)
    patches.wrap(dist.Reducer, "_rebuild_buckets", rebuild)
    patches.wrap(dist, "_register_comm_hook", register)
    patches.wrap(dist, "_register_builtin_comm_hook", register_built_in)
