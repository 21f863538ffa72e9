"""The calls of `torch.cuda` that a check cannot follow. Each is listed, and most are refused too."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.cuda.gds
import torch.cuda.nccl

from asyncgert.frontends.torch.namespaces import memory
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.simulation import active

_LEAVE_OUT = "Leave it out for the check."
_USE_LAUNCH = "For the check, describe the kernel with `ag.torch_launch`."


def refusal(what: str, remedy: str = _LEAVE_OUT) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        active().refuse(what, remedy)

    return refuse


def _listing(what: str, answer: object = None) -> Callable[..., Any]:
    def skip(*args: Any, **kwargs: Any) -> object:
        active().skip(what)
        return answer

    return skip


def _refused_class(original: type, what: str, *static_methods: str) -> type:
    names = dict.fromkeys(["__init__", *static_methods], staticmethod(refusal(what)))
    return type(original.__name__, (), {"__module__": original.__module__, **names})


def _record_history(enabled: Any = "all", *args: Any, **kwargs: Any) -> None:
    if enabled:
        active().skip("the history of memory, which snapshots will lack")


def _register_hook(register: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    active().skip("a hook for graphs, which was not called")
    return register(*args, **kwargs)


def _snapshot(options: Any) -> dict[str, Any]:
    return {"segments": memory.snapshot(), "device_traces": [[] for _ in active().devices]}


def stand_ins() -> dict[Any, Any]:
    """By their originals."""
    cuda = torch.cuda
    sparse = [kind for name, kind in vars(cuda.sparse).items() if name.endswith("Tensor")]
    nccl = "all_reduce reduce broadcast all_gather reduce_scatter unique_id init_rank"
    handles = cuda.current_blas_handle, cuda.current_solver_handle
    buffers = cuda.gds.gds_register_buffer, cuda.gds.gds_deregister_buffer
    tuning = cuda.tunable.tune_gemm_in_file, cuda.tunable.mgpu_tune_gemm_in_file
    of_graphs = vars(cuda.graphs).items()  # torch 2.14 has hooks for all graphs
    hooks = [function for name, function in of_graphs if name.startswith("register_graph_")]
    exports = [function for name, function in of_graphs if name.startswith("export_")]
    return {
        **{register: partial(_register_hook, register) for register in hooks},
        **dict.fromkeys(exports, _listing("the export of a graph, which wrote no file", lambda graph: None)),
        # Whatever has no stand-in ends up here, as torch first tries to start CUDA.
        cuda._lazy_init: refusal(
            "a use of CUDA that is not modelled, or that comes from a thread older than the check",
            "Leave it out for the check, or start the thread inside the checked code.",
        ),
        **dict.fromkeys(
            handles, refusal("a handle of cuBLAS or cuSOLVER, as they are not modelled", _USE_LAUNCH)
        ),
        cuda._compile_kernel: refusal("a kernel in CUDA C++", _USE_LAUNCH),
        cuda.change_current_allocator: refusal("another allocator"),
        cuda.CUDAPluggableAllocator: _refused_class(cuda.CUDAPluggableAllocator, "another allocator"),
        cuda.GreenContext: _refused_class(
            cuda.GreenContext, "a `GreenContext`", "create", "max_workqueue_concurrency"
        ),
        cuda.gds.GdsFile: _refused_class(cuda.gds.GdsFile, "GPUDirect Storage"),
        **dict.fromkeys(buffers, refusal("GPUDirect Storage")),
        **{kind: _refused_class(kind, "a sparse tensor of an old type") for kind in sparse},
        **{
            getattr(cuda.nccl, name): refusal(
                f"`torch.cuda.nccl.{name}`", "Use `torch.distributed` or `torch.cuda.comm`."
            )
            for name in nccl.split()
        },
        **dict.fromkeys(tuning, _listing("the tuning of matrix products, which wrote no results")),
        cuda.tunable.read_file: _listing("a file of tuning results, which was not read", False),
        cuda.memory._record_memory_history: _record_history,
    }


def install(patches: Patches) -> None:
    patches.add(
        torch._C, "_cuda_jiterator_compile_and_launch_kernel", refusal("a jiterator kernel", _USE_LAUNCH)
    )
    patches.add(torch._C, "_cuda_memorySnapshot", _snapshot)
