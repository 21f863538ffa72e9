"""The spellings, the limits, and what is left of a check afterwards."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.cuda import Stream as ImportedStream
from torch.cuda import current_stream as imported_current_stream

import asyncgert as ag
from tests.frontends.torch import programs
from tests.frontends.torch.support import checked, clean, findings


def ones():
    return torch.ones(4, device="cuda")


def poll(what):
    while not what.query():
        pass


def by_generic_event(producer, consumer):
    event = torch.Event()
    event.record(producer)
    event.wait(consumer)


@pytest.mark.parametrize(
    ("order", "is_enough"),
    [
        (lambda producer, consumer: None, False),
        (lambda producer, consumer: producer.wait_stream(consumer), False),
        (lambda producer, consumer: consumer.synchronize(), False),
        (lambda producer, consumer: torch.cuda.Event().synchronize(), False),
        (lambda producer, consumer: consumer.wait_stream(producer), True),
        (lambda producer, consumer: consumer.wait_event(producer.record_event()), True),
        (by_generic_event, True),
        (lambda producer, consumer: producer.synchronize(), True),
        (lambda producer, consumer: producer.record_event().synchronize(), True),
        (lambda producer, consumer: poll(producer), True),
        (lambda producer, consumer: poll(producer.record_event()), True),
        (lambda producer, consumer: torch.cuda.synchronize(), True),
        (lambda producer, consumer: torch.accelerator.synchronize(), True),
    ],
)
def test_what_orders_two_streams(order, is_enough):
    def program():
        device = torch.accelerator.current_accelerator()
        producer, consumer = torch.Stream(device), torch.accelerator.current_stream()
        torch.accelerator.set_stream(producer)
        x = torch.ones(4, device=device)
        torch.cuda.set_stream(consumer)
        order(producer, consumer)
        x.sum()

    assert len(findings(program)) == (0 if is_enough else 1)


def test_what_a_script_asks_of_the_device():
    def program():
        assert torch.cuda.is_available() and torch.accelerator.is_available()
        assert (torch.cuda.device_count(), torch.cuda.current_device()) == (1, 0)
        assert torch.get_device_module() is torch.cuda and torch.cuda.get_device_capability() == (8, 0)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.device(0), torch.cuda.nvtx.range("work"), torch.cuda.stream(None):
            start.record()
            x = ones()
            end.record()
        assert not end.query()
        end.synchronize()
        assert start.elapsed_time(end) > 0 and torch.cuda.memory_allocated() == 512
        del x
        assert torch.cuda.memory_allocated() == 0
        with ImportedStream() as side:
            assert imported_current_stream() == side != torch.cuda.default_stream()
            assert isinstance(side, torch.Stream) and isinstance(side, torch.cuda.Stream)

    clean(program)


def test_the_npu_spellings():
    def program(fixed):
        import torch_npu

        assert torch_npu.npu.is_available() and not torch.cuda.is_available()
        device = torch.device("npu:0")
        model, side = torch.nn.Linear(2, 2).to(device), torch.npu.Stream()
        x = torch.ones(2).npu() + torch.ones(2, device="npu")
        assert x.device == device and x.device.type == "npu" and x.is_npu and not x.is_cuda
        if fixed:
            side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            model.npu()(x).sum().backward()
            torch.optim.Adam(model.parameters()).step()
        torch.npu.synchronize()
        return model.bias.grad.tolist()

    assert (
        "`side.wait_stream(torch.npu.default_stream())`" in findings(program, False, profile="ascend")[0].fix
    )
    assert clean(program, True, profile="ascend") == [1, 1]


def test_a_stream_that_a_library_keeps_serves_the_next_check():
    kept = []

    def program():
        kept[:] = kept or [torch.cuda.Stream(), torch.cuda.Event()]
        x = ones()
        kept[1].record()
        with torch.cuda.stream(kept[0]):
            x.sum()

    assert [len(findings(program)) for _ in range(2)] == [1, 1]
    with pytest.raises(ag.StateError, match="outlived its check"):
        kept[0].synchronize()


def test_a_kept_stream_is_still_the_same_stream_in_the_next_check():
    kept = []
    ag.check_torch(
        lambda: kept.extend([torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()])
    )

    def program():
        assert kept[0] == torch.cuda.current_stream()
        with torch.cuda.stream(kept[2]):
            assert torch.cuda.current_stream() in {kept[2]} and torch.cuda.current_stream() != kept[1]

    ag.check_torch(program)


def test_a_launch_calls_a_body_that_is_falsy():
    x = torch.ones(2)
    assert ag.torch_launch(torch.nn.Sequential(), reads=[x]) is x


async def test_it_works_inside_a_running_loop():
    assert len(findings(programs.missing_wait, fixed=False)) == 1


def test_the_program_may_run_a_loop_of_its_own():
    async def main():
        await asyncio.sleep(0)
        return programs.missing_wait(fixed=False)

    assert len(findings(lambda: asyncio.run(main()))) == 1


def state_of_torch():
    import torch._dynamo

    owners = [torch, torch._C, torch._C._autograd, torch.cuda, torch.cuda.streams, torch.cuda.nvtx]
    owners += [
        torch.accelerator,
        torch.autograd,
        torch.serialization,
        torch._dynamo.eval_frame,
        torch.autocast,
    ]
    owners += [torch.Tensor, torch.UntypedStorage, torch.nn.Module, torch.cuda.CUDAGraph, threading.Thread]
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    names = [dict(vars(owner)) for owner in owners]
    return names, modes, torch.get_default_device(), ImportedStream, "torch_npu" in sys.modules


@pytest.mark.parametrize("profile", ["cuda", "ascend"])
def test_torch_is_put_back_after_an_exception_which_keeps_the_findings(profile):
    def program():
        programs.missing_wait(fixed=False)
        torch.set_default_device("cuda")
        torch.cuda.set_stream(torch.cuda.Stream())
        assert not torch.ones(1).is_cpu
        raise KeyError("mine")

    ag.check_torch(ones)
    before = state_of_torch()
    with pytest.raises(KeyError, match="mine") as raised:
        ag.check_torch(program, profile)
    assert state_of_torch() == before
    assert "found a race" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: torch.ones(1, device="cuda:1"), "second device"),
        (lambda: ones().to(1), "second device"),
        (lambda: torch.cuda.set_device(1), "second device"),
        (lambda: torch.cuda.Stream(device=1), "second device"),
        (lambda: torch.cuda.ExternalStream(1), "outside torch"),
        (lambda: torch.cuda.CUDAGraph().raw_cuda_graph(), "graph"),
        (lambda: torch.ones(1, device="npu"), 'profile "ascend"'),
        (lambda: torch.cuda.current_blas_handle(), "not modelled"),
    ],
)
def test_what_cannot_go_on_is_refused_and_stays_listed_if_caught(program, message):
    def catching():
        ones()
        with pytest.raises(ag.UnsupportedError, match=message):
            program()

    [entry] = ag.check_torch(catching).unchecked
    assert __file__ in entry


@torch.library.custom_op("asyncgert_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def all_reduce():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=torch.distributed.HashStore())
    try:
        torch.distributed.all_reduce(ones())
    finally:
        torch.distributed.destroy_process_group()


def on_a_thread():
    thread = threading.Thread(target=ones().zero_)
    thread.start()
    thread.join()


def download_under_an_array():
    pinned = torch.zeros(4, pin_memory=True)
    array = pinned.numpy()
    pinned.copy_(ones(), non_blocking=True)
    return array


@pytest.mark.parametrize(
    ("program", "entry"),
    [
        (lambda: torch.ones(4).sum(), "never put work"),
        (lambda: double(ones()), "custom operator `asyncgert_tests::double`"),
        (lambda: torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(ones()), "torch.compile"),
        (lambda: ones().data_ptr(), "data_ptr"),
        (lambda: (ones(), torch.cuda.current_stream().cuda_stream), "stream's handle"),
        (lambda: ones().to_sparse(), "layout"),
        (lambda: ones() + torch.ones(4), "mixes device tensors"),
        (all_reduce, "collective"),
        (lambda: torch.cond(ones().sum() > 0, torch.sin, torch.cos, (ones(),)), "inside `cond`"),
        (on_a_thread, "another thread"),
        (download_under_an_array, "NumPy"),
    ],
)
def test_what_is_not_modelled_is_listed(program, entry):
    report = ag.check_torch(program)
    assert any(entry in listed for listed in report.unchecked)


def test_a_pool_that_is_older_than_the_check_is_followed():
    def program():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = ones()
        pool.submit(x.sum).result()  # on that thread's own current stream, the default

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        report = ag.check_torch(program)
    assert [finding.ops for finding in report.findings] == [("ones", "sum")]
    assert "another thread" in report.unchecked[0]


def test_a_thread_that_is_older_than_the_check_is_listed():
    started, over = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (started.set(), over.wait()), name="worker")
    thread.start()
    started.wait()
    try:
        [entry] = ag.check_torch(ones).unchecked
    finally:
        over.set()
        thread.join()
    assert "'worker'" in entry


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ag.check_torch(None), ag.DeviceArgumentError, "without calling it"),
        (lambda: ag.check_torch(coroutine), ag.DeviceArgumentError, "asyncio.run"),
        (lambda: ag.check_torch(ones, "tpu"), ag.DeviceArgumentError, "no device profile"),
        (lambda: ag.check_torch(lambda: ag.check_torch(ones)), ag.StateError, "already running"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert clean(ones).tolist() == [1] * 4


def test_a_torch_with_other_internals_is_refused_and_put_back(monkeypatch):
    monkeypatch.delattr(torch.serialization, "location_tag")
    with pytest.raises(ag.UnsupportedError, match=r"location_tag.*Install torch 2\.13"):
        ag.check_torch(ones)
    assert torch.cuda.Stream is ImportedStream and "asyncgert" not in ImportedStream.__module__


def test_torch_is_optional():
    code = "import sys, asyncgert as ag; assert 'torch' not in sys.modules; sys.modules['torch'] = None; "
    run = subprocess.run([sys.executable, "-c", code + "ag.check_torch(int)"], capture_output=True, text=True)
    assert '-m pip install "torch>=' in run.stderr


def test_a_run_that_never_synchronises_keeps_nothing_for_each_step():
    counts = []

    def program():
        x = ones()
        for _ in range(2):
            for _ in range(800):
                x = x + 1
            gc.collect()
            counts.append(len(gc.get_objects()))

    ag.check_torch(program, trace=ag.Trace(max_spans=100))
    assert counts[1] - counts[0] < 800


def test_the_trace_shows_the_finding(tmp_path):
    report, _ = checked(programs.missing_wait, fixed=False)
    report.trace.save(tmp_path / "trace.html")
    assert "nothing orders" in (tmp_path / "trace.html").read_text()
