"""Every public name of `torch.cuda` and `torch.accelerator`, called in a check.

A name that torch gains fails the first test, until it has a sample in one of the four tables. A sample gets
what the name stands for during the check. Those of `WORKS` return whether it did its job.
"""

import importlib
import os
import pkgutil
from functools import partial
from types import ModuleType

import pytest
import torch

import asyncgert as ag
from tests.frontends.torch.support import clean

pytestmark = [
    pytest.mark.filterwarnings(f"ignore{kind}")
    for kind in ("::FutureWarning", "::DeprecationWarning", ":TypedStorage", ":.*torch.backends.cuda")
]
cuda, backend = torch.cuda, torch.backends.cuda
MB = 1 << 20


def public_names():
    """Each with the modules that have it. Those of `torch.cuda`'s main modules have no prefix."""
    found = {}
    for package in cuda, torch.accelerator, backend:
        below = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for path in [package.__name__, *(each.name for each in below if "._" not in each.name)]:
            module = importlib.import_module(path)
            parts = path.split(".")[2 if package is cuda else 1 :]
            is_main = not parts or parts[0] in ("memory", "random", "streams", "graphs", "green_contexts")
            for name, value in vars(module).items():
                is_own = callable(value) and getattr(value, "__module__", "").startswith(path)
                is_public = name in getattr(module, "__all__", ()) or (is_own and name[0] != "_")
                if is_public and not isinstance(value, ModuleType):
                    found.setdefault(name if is_main else f"{parts[0]}.{name}", []).append(module)
    return found


def ones(device=0):
    return torch.ones(4, device=device)


def pair():
    return [ones(0), ones(1)]


def gives(expected, *args):
    return lambda call: call(*args) == expected


def inside(context, ask):
    with context:
        return ask()


def changes(ask, *args):
    def sample(call):
        before = ask()
        call(*args)
        return ask() != before

    return sample


def counts(call):
    before = call()  # all of which the cycle collector may free meanwhile
    kept = torch.empty(before + 64 * MB, dtype=torch.uint8, device=0)
    return call() - before >= 64 * MB and kept is not None


def stat(name):
    return lambda: cuda.memory_stats()[name]


def host_stat(name):
    return lambda: cuda.host_memory_stats()[name]


def lowers(ask):
    def sample(call):
        torch.empty(4 * MB, device=0), torch.empty(MB, pin_memory=True)
        before = ask()
        call()
        return ask() < before

    return sample


def waits(call):
    ones(), (done := cuda.Event()).record()
    call()
    return done.query()


def seeds(call):
    return len({(call(7), torch.rand(1, device=0).item())[1] for _ in range(2)}) == 1


def restores(get, restore):
    state, first = get(), torch.rand(1, device=0).item()
    restore(state)
    return torch.rand(1, device=0).item() == first


def switches(call):
    call(stream := cuda.Stream())
    return cuda.current_stream() == stream


def replays(graph, context):
    x = ones()
    cuda.synchronize()
    with cuda.stream(cuda.Stream()), context(graph):
        x += 1
    graph.replay(), graph.replay()
    return x.tolist() == [3] * 4


def product_dtype():
    return (ones() @ ones()).dtype


def in_custom_function(around_forward, around_backward):
    seen = []

    class Twice(torch.autograd.Function):
        forward = staticmethod(around_forward(lambda ctx, x: x * 2))
        backward = staticmethod(
            around_backward(lambda ctx, gradient: seen.append(product_dtype()) or gradient)
        )

    inside(torch.autocast("cuda"), lambda: Twice.apply(ones().requires_grad_())).sum().backward()
    return seen == [torch.float16]


def raises(error, call, *args):
    with pytest.raises(error):
        call(*args)
    return True


def is_kept(setter, getter, value):
    """Two samples, for a setting that is only remembered."""

    def find(name):
        module, _, last = name.partition(".")
        return getattr(backend if module == "backends" else getattr(cuda, module), last)

    def sample(_):
        before = find(getter)()
        find(setter)(value)
        after = find(getter)()
        find(setter)(before)
        return after == value != before

    return {setter: sample, getter: sample}


def each(names, sample, prefix=""):
    return {prefix + name: sample for name in names.split()}


def attention():
    return backend.SDPAParams(*[torch.ones(1, 1, 4, 8, device=0)] * 3, None, 0.0, False, False)


ELEMENTS = "Bool Byte Char Short Int Long Half BFloat16 Float Double"
DEVICES_AND_MEMORY = {  # in both namespaces
    "is_available": gives(True),
    "device_count": gives(2),
    "current_stream": lambda call: call(1) == cuda.default_stream(1),
    "set_stream": switches,
    "synchronize": waits,
    "empty_cache": lowers(stat("reserved_bytes.all.current")),
    **each("memory_allocated max_memory_allocated memory_reserved max_memory_reserved", counts),
    "memory_stats": lambda call: counts(lambda: call()["allocated_bytes.all.current"]),
    "reset_peak_memory_stats": lowers(stat("allocated_bytes.all.peak")),
    "reset_accumulated_memory_stats": lowers(stat("allocation.all.freed")),
}
WORKS = {
    **DEVICES_AND_MEMORY,
    **{f"accelerator.{name}": sample for name, sample in DEVICES_AND_MEMORY.items()},
    "is_initialized": gives(True),
    **each("current_device accelerator.current_device_index accelerator.current_device_idx", gives(0)),
    **each(
        "set_device accelerator.set_device_index accelerator.set_device_idx",
        changes(lambda: cuda.current_device(), 1),
    ),
    **each("device accelerator.device_index", lambda kind: inside(kind(1), cuda.current_device) == 1),
    "device_of": lambda kind: inside(kind(ones(1)), cuda.current_device) == 1,
    "can_device_access_peer": gives(True, 0, 1),
    "accelerator.current_accelerator": gives(torch.device("cuda")),
    "Stream": lambda kind: kind() != cuda.current_stream(),
    "Event": lambda kind: kind().query(),
    "default_stream": lambda call: call() == cuda.current_stream(),
    **each("stream StreamContext", lambda kind: inside(kind(s := cuda.Stream()), cuda.current_stream) == s),
    **each(
        "ExternalStream get_stream_from_external", lambda call: call((s := cuda.Stream()).cuda_stream) == s
    ),
    "set_sync_debug_mode": lambda call: (call("error"), raises(RuntimeError, ones().tolist), call(0))[1],
    "get_sync_debug_mode": gives(0),
    **each("CUDAGraph graph", lambda _: replays(cuda.CUDAGraph(), cuda.graph)),
    "accelerator.Graph": lambda kind: replays(kind(), lambda graph: graph),
    "graph_pool_handle": lambda call: call() != call(),
    "is_current_stream_capturing": gives(False),
    "make_graphed_callables": lambda call: call(torch.neg, (ones().requires_grad_(),))(ones()).sum() == -4,
    **each("memory_cached max_memory_cached device_memory_used", counts),
    **each("mem_get_info accelerator.get_memory_info", lambda call: counts(lambda: call()[1] - call()[0])),
    "memory_stats_as_nested_dict": lambda call: counts(lambda: call()["active_bytes"]["all"]["current"]),
    "memory_snapshot": lambda call: counts(lambda: sum(part["allocated_size"] for part in call())),
    "memory_summary": lambda call: "512 B" in (ones(), call())[1],
    "list_gpu_processes": lambda call: str(os.getpid()) in call(),
    **each("reset_max_memory_allocated reset_max_memory_cached", lowers(stat("allocated_bytes.all.peak"))),
    "host_memory_stats": lambda call: changes(call)(lambda: torch.empty(1, pin_memory=True)),
    "host_memory_stats_as_nested_dict": lambda call: changes(call)(lambda: torch.empty(1, pin_memory=True)),
    "reset_peak_host_memory_stats": lowers(host_stat("active_bytes.peak")),
    "reset_accumulated_host_memory_stats": lowers(host_stat("active_bytes.freed")),
    "accelerator.empty_host_cache": lowers(host_stat("allocated_bytes.current")),
    "set_per_process_memory_fraction": lambda call: (
        call(0.001),
        raises(torch.OutOfMemoryError, ones().repeat, 16 * MB),
        call(1.0),
    )[1],
    "get_per_process_memory_fraction": gives(1.0),
    "caching_allocator_delete": lambda call: raises(RuntimeError, call, 512),
    "MemPool": lambda kind: kind().id != kind().id,
    "use_mem_pool": lambda use: (inside(use(pool := cuda.MemPool()), ones), pool.snapshot())[1] != [],
    "cudart": lambda call: call().cudaMemGetInfo(0) == cuda.mem_get_info(0),
    "check_error": lambda call: call(0) is None and raises(cuda.CudaError, call, 1),
    "CudaError": lambda kind: str(kind(1)) == "invalid argument (1)",
    **each("manual_seed manual_seed_all", seeds),
    **each("seed seed_all", changes(lambda: cuda.initial_seed())),
    "initial_seed": lambda call: (cuda.manual_seed(5), call())[1] == 5,
    "default_generators": lambda generators: seeds(generators[0].manual_seed),
    **each("get_rng_state set_rng_state", lambda _: restores(cuda.get_rng_state, cuda.set_rng_state)),
    **each(
        "get_rng_state_all set_rng_state_all",
        lambda _: restores(cuda.get_rng_state_all, cuda.set_rng_state_all),
    ),
    **{
        f"{element}Tensor": lambda kind: (
            isinstance(x := kind([1, 0]), kind) and x.tolist() == [1, 0] and not x.is_cpu
        )
        for element in ELEMENTS.split()
    },
    **{
        f"{element}Storage": lambda kind: (
            (made := kind(3)).size() == 3 and made.untyped().device.type != "cpu"
        )
        for element in [*ELEMENTS.split(), "ComplexFloat", "ComplexDouble"]
    },
    "amp.autocast": lambda kind: inside(kind(), product_dtype) == torch.float16,
    "amp.GradScaler": lambda kind: kind(init_scale=2.0).scale(ones()).tolist() == [2] * 4,
    "amp.amp_definitely_not_available": gives(False),
    **each(
        "amp.custom_fwd amp.custom_bwd",
        lambda _: in_custom_function(cuda.amp.custom_fwd, cuda.amp.custom_bwd),
    ),
    "comm.broadcast": lambda call: call(ones(), [0, 1])[1].device.index == 1,
    "comm.broadcast_coalesced": lambda call: call([ones()], [0, 1])[1][0].device.index == 1,
    "comm.reduce_add": lambda call: call(pair()).tolist() == [2] * 4,
    "comm.reduce_add_coalesced": lambda call: call([[each] for each in pair()])[0].tolist() == [2] * 4,
    "comm.scatter": lambda call: [len(part) for part in call(ones(), [0, 1])] == [2, 2],
    "comm.gather": lambda call: call(pair()).tolist() == [1] * 8,
}
# These cannot affect the order of any work.
ANSWERS = {
    **each("is_bf16_supported is_tf32_supported", gives(True)),
    **each("init ipc_collect profiler.start profiler.stop", gives(None)),
    **each("has_half has_magma", lambda value: isinstance(value, bool)),
    "cudaStatus": lambda kind: kind.SUCCESS == 0,
    "DeferredCudaCallError": lambda kind: issubclass(kind, Exception),
    "get_device_properties": lambda call: call(0).warp_size == 32 and call(0).uuid != call(1).uuid,
    "get_device_name": lambda call: call().startswith("Simulated"),
    "get_device_capability": gives((8, 0)),
    "accelerator.get_device_capability": lambda call: torch.bfloat16 in call()["supported_dtypes"],
    "get_arch_list": gives(["sm_80"]),
    "get_gencode_flags": lambda call: "sm_80" in call(),
    "get_allocator_backend": gives("native"),
    **each("utilization memory_usage temperature power_draw clock_rate", lambda call: call(1) >= 0),
    **each("range_push range_start mark range_end", lambda call: not call("name"), "nvtx."),
    "nvtx.range_pop": gives(0),
    "nvtx.range": lambda kind: inside(kind("name"), ones).is_cuda,
    "profiler.profile": lambda kind: inside(kind(), ones).is_cuda,
    "nccl.is_available": lambda call: not call(pair()),
    "nccl.version": lambda call: call() > (2,),
    **is_kept("tunable.enable", "tunable.is_enabled", True),
    **is_kept("tunable.tuning_enable", "tunable.tuning_is_enabled", False),
    **is_kept("tunable.record_untuned_enable", "tunable.record_untuned_is_enabled", True),
    **is_kept("tunable.set_max_tuning_duration", "tunable.get_max_tuning_duration", 1),
    **is_kept("tunable.set_max_tuning_iterations", "tunable.get_max_tuning_iterations", 1),
    **is_kept("tunable.set_rotating_buffer_size", "tunable.get_rotating_buffer_size", 1),
    **is_kept("tunable.set_filename", "tunable.get_filename", "results.csv"),
    **each("tunable.get_results tunable.get_validators", gives(())),
    "tunable.set_numerical_check_tolerances": gives(None, True),
    "backends.is_built": gives(backend.is_built()),
    "backends.is_flash_attention_available": gives(backend.is_flash_attention_available()),
    "backends.is_ck_sdpa_available": gives(False),
    **each(
        "can_use_flash_attention can_use_efficient_attention can_use_cudnn_attention",
        lambda call: not call(attention()),
        "backends.",
    ),
    "backends.SDPAParams": lambda kind: isinstance(attention(), kind),
    **{
        name: sample
        for kind in ("flash", "mem_efficient", "math", "cudnn")
        for name, sample in is_kept(
            f"backends.enable_{kind}_sdp", f"backends.{kind}_sdp_enabled", False
        ).items()
    },
    **is_kept(
        "backends.allow_fp16_bf16_reduction_math_sdp", "backends.fp16_bf16_reduction_math_sdp_allowed", True
    ),
    "backends.sdp_kernel": lambda kind: not inside(kind(enable_flash=False), backend.flash_sdp_enabled),
    **each("cublas_workspace_size cublaslt_workspace_size blas_workspace_size", gives(64, 64), "backends."),
    "backends.preferred_linalg_library": lambda call: call("cusolver").name == "Cusolver",
    "backends.preferred_blas_library": lambda call: call("cublaslt").name == "Cublaslt",
    "backends.preferred_rocm_fa_library": lambda call: call() is not None,
    **each("matmul cuBLASModule", lambda _: backend.matmul.allow_tf32 is False, "backends."),
    **each(
        "cufft_plan_cache cuFFTPlanCache cuFFTPlanCacheManager cuFFTPlanCacheAttrContextProp",
        lambda _: backend.cufft_plan_cache.clear() or backend.cufft_plan_cache[1].size == 0,
        "backends.",
    ),
}
LISTED = {
    "caching_allocator_alloc": lambda call: cuda.caching_allocator_delete(call(64)),
    "caching_allocator_enable": lambda call: call(False),
    "caching_allocator_disabled": lambda kind: inside(kind(), ones),
    "tunable.read_file": lambda call: call(),
    "tunable.tune_gemm_in_file": lambda call: call("untuned.csv"),
    "tunable.mgpu_tune_gemm_in_file": lambda call: call("untuned*.csv", 2),
}
REFUSED = {
    **each("current_blas_handle current_solver_handle nccl.unique_id", lambda call: call()),
    **each("all_reduce reduce broadcast", lambda call: call(pair()), "nccl."),
    **each("all_gather reduce_scatter", lambda call: call(pair(), pair()), "nccl."),
    "nccl.init_rank": lambda call: call(2, b"", 0),
    "CUDAPluggableAllocator": lambda kind: kind("allocator.so", "allocate", "free"),
    "change_current_allocator": lambda call: call(None),
    "GreenContext": lambda kind: kind.create(num_sms=8),
    "gds.GdsFile": lambda kind: kind("weights", os.O_RDONLY),
    **each("gds_register_buffer gds_deregister_buffer", lambda call: call(ones().untyped_storage()), "gds."),
    **{f"sparse.{element}Tensor": lambda kind: kind(2, 2) for element in ELEMENTS.split()[1:]},
}

if torch.__version__ >= (2, 14):
    WORKS |= {
        "accelerator.get_rng_state": lambda call: restores(call, cuda.set_rng_state),
        "accelerator.get_rng_state_all": lambda call: restores(call, cuda.set_rng_state_all),
        "accelerator.initial_seed": WORKS["initial_seed"],
    }
    ANSWERS |= {
        **each("gds.is_available graph_annotations.is_available", gives(False)),
        **each(
            "clear_kernel_annotations get_kernel_annotations", lambda call: not call(), "graph_annotations."
        ),
        "graph_annotations.mark_kernels": lambda kind: inside(kind("name"), ones).is_cuda,
        **is_kept(
            "tunable.set_cublaslt_requested_algo_count", "tunable.get_cublaslt_requested_algo_count", 3
        ),
    }
    LISTED |= {
        **each("export_dot export_graph_data", lambda call: call("graph")(cuda.CUDAGraph())),
        **{
            f"register_graph_{moment}_hook": lambda call: call(print).remove()
            for moment in (
                "capture_start",
                "capture_end",
                "instantiate",
                "replay_start",
                "replay_end",
                "destroy",
            )
        },
    }

NAMES = public_names()


def test_every_public_name_has_one_sample():
    assert NAMES.keys() == {*WORKS, *ANSWERS, *LISTED, *REFUSED}
    assert len(NAMES) == sum(map(len, (WORKS, ANSWERS, LISTED, REFUSED)))


def failures(samples):
    """One check serves for all, as starting one takes longer than a sample does."""
    failed = []
    for name, sample, owners in samples:
        for owner in owners:
            module = torch.get_device_module()
            module.set_stream(module.default_stream(0)), module.synchronize(0), module.synchronize(1)
            module.empty_cache(), module.reset_peak_memory_stats()
            try:
                if not sample(getattr(owner, name.rpartition(".")[2])):
                    failed.append(name)
            except Exception as error:
                failed.append(f"{name}: {error!r}")
    return failed


@pytest.mark.parametrize("table", [WORKS, ANSWERS], ids=["modelled", "answered"])
def test_each_does_its_job_and_leaves_nothing_unchecked(table):
    samples = [(name, sample, NAMES[name]) for name, sample in table.items()]
    assert clean(failures, samples, devices=2) == []


def test_the_same_names_work_on_the_npu():
    def program():
        shared = {name: sample for name, sample in (WORKS | ANSWERS).items() if name in torch.npu.__all__}
        assert len(shared) > 80
        return failures([(name, sample, [torch.npu]) for name, sample in shared.items()])

    assert clean(program, profile="ascend", devices=2) == []


def test_the_rest_are_listed_or_refused():
    def program(name, sample):
        ones()
        if name in REFUSED:
            sample = partial(raises, ag.UnsupportedError, sample)
        for module in NAMES[name]:
            sample(getattr(module, name.rpartition(".")[2]))

    for name, sample in (LISTED | REFUSED).items():
        unchecked = ag.check_torch(partial(program, name, sample), devices=2).unchecked
        assert len(unchecked) == 1 and __file__ in unchecked[0], name


def test_a_jiterator_kernel_is_refused():
    def program():
        cuda.jiterator._create_jit_fn("template <typename T> T same(T x) { return x; }")(ones())

    with pytest.raises(ag.UnsupportedError, match="torch_launch"):
        ag.check_torch(program)


def test_the_build_is_not_passed_off_as_cudas():
    assert clean(lambda: (ones().is_cuda, torch.version.cuda)) == (True, torch.version.cuda)
