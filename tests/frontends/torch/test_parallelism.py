"""torch's kinds of parallelism, unmodified: no false alarm, the right parameters, and a removed wait found.

Starting the ranks costs more than a program does, so each check runs a family of programs, one after another.
"""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.frontends.torch import parallel_programs as programs
from tests.frontends.torch.parallel_programs import alone, ddp, ddp_with_hook, fsdp1, fsdp2, pipeline, resumed
from tests.frontends.torch.ranked import on_ranks
from tests.frontends.torch.support import clean, kinds

ROUNDED = 1e-3  # for 16-bit floats. Leaving out one rank's data moves a parameter by over 1e-2.
ANOTHER_THREAD = "device work on another thread is judged only in the order that the threads ran"


class Case(NamedTuple):
    program: Callable
    reference: Callable = alone
    tolerance: float = 1e-6


def case_of(program, make, **options):
    return Case(partial(program, make, **options), partial(alone, make))


def clipped(program, **options):
    return Case(partial(program, clips=True, **options), partial(alone, clips=True))


def uneven(ranks, **options):
    program = partial(programs.ddp_with_uneven_inputs, **options)
    return Case(program, partial(programs.alone_with_uneven_inputs, ranks))


def scheduled(name, stages_each=1):
    return Case(partial(pipeline, name, stages_each), partial(alone, programs.deep_model))


SYNC_BATCH_NORM = Case(programs.ddp_with_sync_batch_norm, partial(alone, programs.model_with_batch_norm))
FAMILIES = {
    ("DDP", 2): [
        Case(ddp),
        Case(partial(ddp, accumulates=True, gradient_as_bucket_view=True)),
        case_of(ddp, programs.model_with_a_spare, find_unused_parameters=True),
        case_of(ddp, programs.model_with_a_spare, static_graph=True),
        Case(programs.ddp_with_buffers, partial(alone, programs.model_with_frozen_norm)),
        SYNC_BATCH_NORM,
        uneven(2, find_unused_parameters=True),
        Case(programs.ddp_with_zero),
        Case(programs.ddp_with_scaler, tolerance=ROUNDED),
    ],
    ("DDP's hooks", 2): [
        *(Case(partial(ddp_with_hook, name)) for name in ("allreduce", "side_stream", "gathering")),
        *(
            Case(partial(ddp_with_hook, name), tolerance=ROUNDED)
            for name in ("bf16_compress", "FP16_COMPRESS")
        ),
        Case(partial(programs.ddp_with_power_sgd, is_mended=True)),
    ],
    ("DDP", 4): [Case(partial(ddp_with_hook, "allreduce")), SYNC_BATCH_NORM, uneven(4)],
    ("FSDP1", 2): [
        Case(fsdp1),
        Case(partial(fsdp1, "SHARD_GRAD_OP", accumulates=True, limit_all_gathers=False)),
        clipped(fsdp1, use_orig_params=True, forward_prefetch=True),
        Case(partial(fsdp1, offloads=True, dtype=torch.bfloat16), tolerance=ROUNDED),
    ],
    ("FSDP1", 4): [Case(partial(fsdp1, "HYBRID_SHARD"))],
    ("FSDP2", 2): [
        Case(partial(fsdp2, offloads=True)),
        Case(
            partial(fsdp2, dtype=torch.bfloat16, reshard_after_forward=False, accumulates=True),
            tolerance=ROUNDED,
        ),
        clipped(fsdp2, recomputes=True),
        Case(programs.fsdp2_from_meta),
    ],
    ("FSDP2", 4): [
        Case(partial(fsdp2, offloads=True)),
        Case(partial(fsdp2, hybrid=True)),
    ],
    ("tensor parallelism", 2): [
        Case(programs.tensor_parallel),
        Case(partial(programs.tensor_parallel, by_sequence=True, by_class=True)),
    ],
    ("tensor parallelism", 4): [Case(programs.tensor_parallel), Case(programs.tensor_parallel_with_fsdp2)],
    ("pipelines", 2): [scheduled("ScheduleGPipe"), scheduled("ScheduleInterleaved1F1B", 2)],
    ("pipelines", 4): [scheduled("Schedule1F1B")],
    ("checkpoints", 2): [Case(partial(resumed, "async_save"))],
    ("checkpoints", 4): [Case(partial(resumed, reshards=True))],
    ("accelerate", 2): [
        Case(partial(programs.accelerated, shards), programs.llama_alone) for shards in (False, True)
    ],
}


def run_each(me, folder, programs):
    warnings.simplefilter("ignore")  # torch's own, about deprecated strategies and the like
    for number, program in enumerate(programs):
        (own := folder / str(number)).mkdir(exist_ok=True)
        os.chdir(own)
        torch.save({name: value.cpu() for name, value in program().items()}, f"{me.rank}.pt")


def checked_against_one_process(folder, ranks, cases):
    report = on_ranks(run_each, folder, [case.program for case in cases], ranks=ranks)
    for number, case in enumerate(cases):
        expected, names = case.reference(), set()
        for rank in range(ranks):
            trained = torch.load(folder / str(number) / f"{rank}.pt")
            names |= trained.keys()
            torch.testing.assert_close(
                trained,
                {name: expected[name] for name in trained},
                atol=case.tolerance,
                rtol=0,
                msg=lambda text, case=case: f"{case.program}: {text}",
            )
        assert names == expected.keys()
    return report


@pytest.mark.parametrize(("family", "ranks"), FAMILIES)
def test_it_is_clean_and_trains_as_one_process_would(family, ranks, tmp_path):
    if family == "accelerate":
        pytest.importorskip("accelerate")
    report = checked_against_one_process(tmp_path, ranks, FAMILIES[family, ranks])
    assert not report.findings and not report.unchecked, str(report)


def without_wait(function, wait, program):
    """The calls of `wait` that the library's `function` makes do nothing."""
    owners = {
        "wait_stream": [torch.Stream],
        "wait_event": [torch.Stream],
        "synchronize": [torch.Stream, torch.Event],
        "wait": [torch.futures.Future, *dist.Work.__subclasses__()],
        "wait_tensor": [torch.distributed._functional_collectives],
    }[wait]

    def unless_called_there(original):
        def call(first, *args):
            return first if sys._getframe(1).f_code.co_name == function else original(first, *args)

        return call

    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(mock.patch.object(owner, wait, unless_called_there(getattr(owner, wait))))
        return program()


def power_sgd_without_wait():
    """This one goes on to use the future's tensors, so they are taken without waiting."""
    with mock.patch.object(torch.futures.Future, "wait", wait_unless_in_hook(torch.futures.Future.wait)):
        return programs.ddp_with_power_sgd(is_mended=True)


def wait_unless_in_hook(wait):
    return lambda future: future.value() if sys._getframe(1).f_code.co_name == "compute_qs" else wait(future)


# With the start of an operation's name that a race must cite.
REMOVED_WAITS = {
    "a hook of the user's": (
        "side_stream_hook",
        "wait_stream",
        partial(ddp_with_hook, "side_stream"),
        "all_reduce",
    ),
    "FSDP1": ("_pre_backward_hook", "wait_stream", fsdp1, "all_gather"),
    "FSDP2": ("foreach_reduce", "wait_stream", fsdp2, "reduce_scatter"),
    "FSDP2 with offload": (
        "finalize_backward",
        "synchronize",
        partial(fsdp2, offloads=True),
        "copy to the host",
    ),
    "tensor parallelism": ("wait", "wait_tensor", programs.tensor_parallel, "all_reduce"),
    "a pipeline": ("_wait_batch_p2p", "wait", partial(pipeline, "Schedule1F1B"), "recv"),
    "a checkpoint": ("_finish", "synchronize", resumed, "copy to the host"),
}


def races_with(name, report):
    return [each for each in report.findings if each.kind == "race" and name in each.ops]


@pytest.mark.parametrize("library", REMOVED_WAITS)
def test_a_removed_wait_is_found(library, tmp_path):
    *removal, operation = REMOVED_WAITS[library]
    report = on_ranks(run_each, tmp_path, [partial(without_wait, *removal)])
    assert races_with(operation, report), str(report)


def test_a_wait_removed_from_one_of_torchs_hooks_is_found(tmp_path):
    report = on_ranks(run_each, tmp_path, [power_sgd_without_wait])
    assert races_with("all_reduce", report), str(report)


def test_power_sgd_drops_its_copy_of_a_bucket_while_a_callback_reads_it(tmp_path):
    """A bug of torch 2.13. Its mended twin is among the clean hooks."""
    report = checked_against_one_process(tmp_path, 2, [Case(programs.ddp_with_power_sgd)])
    assert {(each.kind, each.ops[0]) for each in report.findings} == {
        ("use-after-free", "sub in powerSGD_hook")
    }


def test_an_error_in_a_hooks_callback_reaches_the_program(tmp_path):
    with pytest.raises(ZeroDivisionError):
        on_ranks(run_each, tmp_path, [partial(ddp_with_hook, "failing")])


@pytest.mark.parametrize("is_mended", [False, True])
def test_ddps_mixed_precision_does_not_wait_for_the_optimiser(is_mended, tmp_path):
    """A bug of torch 2.13."""
    report = on_ranks(run_each, tmp_path, [partial(programs.ddp_with_mixed_precision, is_mended)])
    assert not report.unchecked
    assert not report.findings if is_mended else races_with("_foreach_add_", report), str(report)


@pytest.mark.parametrize("is_mended", [False, True])
def test_the_default_stager_does_not_wait_for_the_optimiser(is_mended, tmp_path):
    """A bug of torch 2.13."""
    program = partial(resumed, "async_save", stager=partial(programs.default_stager, is_mended))
    report = checked_against_one_process(tmp_path, 2, [Case(program)])
    assert report.unchecked == [ANOTHER_THREAD]
    if is_mended:
        assert not report.findings, str(report)
    else:
        assert any("_foreach_add_" in each.ops for each in races_with("copy to the host", report))


def download_to_registered_memory(waits):
    host, cudart = torch.zeros(4), torch.cuda.cudart()
    assert cudart.cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 0 and host.is_pinned()
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    total = host.sum().item()
    torch.cuda.synchronize()
    address = host.untyped_storage().data_ptr()
    assert cudart.cudaHostRegister(address, host.nbytes, 0) != 0
    assert cudart.cudaHostUnregister(address) == 0 and not host.is_pinned()
    assert cudart.cudaHostUnregister(address) != 0
    return total


def test_registered_memory_is_pinned():
    assert kinds(download_to_registered_memory, waits=False) == ["race"]
    assert clean(download_to_registered_memory, waits=True) == 4
