"""The rules of torch's CUDA backend and of torch_npu: copies, new memory, accumulators, events and pools."""

from dataclasses import replace

import pytest
import torch

import asyncgert as ag
from tests.frontends.torch.programs import N, holds, settled, stall
from tests.frontends.torch.support import clean, findings, kinds, lines, needs_cuda

# Each returns whether its values were right, and also runs on a GPU.
RACY = {}


def racy(kind):
    def register(program):
        RACY[program] = kind
        return program

    return register


def pinned(value, size=N, **options):
    return torch.full((size,), float(value), **options).pin_memory()


@racy("race")
def strided_source_is_gathered_during_the_call(fixed):
    host, (x,) = pinned(0), settled(1)
    stall()
    host.copy_(x, non_blocking=True)
    back = (host[: N // 2] if fixed else host[::2]).cuda(non_blocking=True)
    return holds(back, 1)


@racy("race")
def broadcast_source_is_gathered_during_the_call(fixed):
    host, (x, back) = pinned(0), settled(1, 0)
    stall()
    host.copy_(x, non_blocking=True)
    back.copy_(host if fixed else host[:1], non_blocking=True)
    return holds(back, 1)


@racy("race")
def non_blocking_upload_converts_on_the_device(fixed):
    host = pinned(1)
    stall()
    x = host.to("cuda", torch.float16, non_blocking=not fixed)
    host.fill_(2)
    return holds(x, 1)


@racy("race")
def non_blocking_download_converts_on_the_device(fixed):
    (x,) = settled(0)
    stall()
    host = x.fill_(1).to("cpu", torch.float16, non_blocking=not fixed)
    is_right = bool((host == 1).all())
    torch.cuda.synchronize()
    host.zero_()
    return is_right


@racy("race")
def empty_is_filled_in_deterministic_mode(fixed):
    compute, side = torch.cuda.current_stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    stall()
    torch.use_deterministic_algorithms(True)
    try:
        received = torch.empty(N, device="cuda")
    finally:
        torch.use_deterministic_algorithms(False)
    if fixed:
        side.wait_stream(compute)
    with torch.cuda.stream(side):
        received.fill_(1)
    return holds(received, 1)


@racy("race")
def accumulator_keeps_its_first_stream(fixed):
    weight, gradient, bucket = settled(1, 0, 0)
    weight.requires_grad_().grad = gradient
    side, reducer = torch.cuda.Stream(), torch.cuda.Stream()

    def reduce(*gradients):
        reducer.wait_stream(side)
        with torch.cuda.stream(reducer):
            bucket.copy_(gradient)

    with torch.cuda.stream(side if fixed else None):
        accumulator = weight.expand_as(weight).grad_fn.next_functions[0][0]
    accumulator.register_hook(reduce)
    stall()
    with torch.cuda.stream(side):
        (weight * 2).sum().backward()
    return holds(bucket, 2)


@pytest.mark.parametrize("program", RACY)
def test_each_bug_is_found_and_its_twin_is_clean(program):
    assert set(kinds(program, fixed=False)) == {RACY[program]}
    assert clean(program, fixed=True)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("program", RACY)
def test_on_cuda_each_bug_can_give_a_wrong_value_and_its_twin_cannot(program):
    assert all(program(fixed=True) for _ in range(10))
    assert not all(program(fixed=False) for _ in range(10))


def read_on_another_stream(make):
    x = make()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum()


def square():
    return torch.ones(4, 4)


def on_device(*shape):
    return torch.empty(shape, device="cuda")


@pytest.mark.parametrize(
    ("upload", "is_pending"),
    [
        (lambda: square().to("cuda", torch.bfloat16), False),
        (lambda: square().to(on_device(1).half()), False),
        (lambda: square().type("torch.cuda.HalfTensor"), False),
        (lambda: torch.as_tensor(square(), dtype=torch.half, device="cuda"), False),
        (lambda: square().cuda().bfloat16(), True),
        (lambda: square()[:, ::2].cuda(), False),
        (lambda: square().T.cuda(), False),
        (lambda: square().T.to("cuda", torch.bfloat16), True),
        (lambda: on_device(4, 4).copy_(square().T), False),
        (lambda: on_device(4, 4).T.copy_(square()), True),
        (lambda: on_device(4, 8)[:, :4].copy_(square()), True),
        (lambda: torch.ones(2, 2, 2, 2).to("cuda", memory_format=torch.channels_last), True),
        (lambda: square().cfloat().conj().cuda(), False),
        (lambda: on_device(4, 4).cfloat().copy_(square().cfloat().conj()), True),
    ],
)
def test_a_blocking_upload_ends_with_a_kernel_only_if_its_target_needs_one(upload, is_pending):
    assert kinds(read_on_another_stream, upload) == ["race"] * is_pending


def test_a_download_into_a_strided_tensor_waits():
    def program(part):
        host = pinned(0, size=8)
        host[part].copy_(torch.ones(4, device="cuda"), non_blocking=True)
        return host.tolist()

    assert clean(program, slice(0, 8, 2)) == [1, 0] * 4
    assert kinds(program, slice(4)) == ["race"]


def test_a_gathered_source_may_be_rewritten_at_once():
    def program(part):
        host = pinned(1, size=8)
        host[part].cuda(non_blocking=True)
        host.zero_()

    assert [kinds(program, part) for part in (slice(0, 8, 2), slice(4))] == [[], ["race"]]


@pytest.mark.parametrize("options", [{"dtype": torch.float64}, {"memory_format": torch.contiguous_format}])
def test_a_converting_move_gives_the_values_layout_and_gradient_of_a_plain_one(options):
    def program(device):
        leaf = torch.arange(6.0).view(2, 3).requires_grad_()
        moved = leaf.T.to(device, copy=True, **options)
        moved.square().sum().backward()
        return moved.tolist(), moved.dtype, moved.stride(), leaf.grad.tolist(), leaf.grad.dtype

    assert clean(program, "cuda") == program("cpu")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    "make",
    [
        lambda: on_device(4),
        lambda: torch.empty_like(*settled(0)),
        lambda: settled(0)[0].new_empty(4),
        lambda: torch.empty_strided((2, 2), (1, 2), device="cuda"),
        lambda: on_device(0).resize_(4),
    ],
)
def test_deterministic_mode_fills_new_memory_unless_told_not_to(make):
    assert kinds(read_on_another_stream, make) == ["race"]
    torch.utils.deterministic.fill_uninitialized_memory = False
    assert not kinds(read_on_another_stream, make)


@pytest.mark.usefixtures("deterministic")
def test_the_wait_for_a_fill_is_not_called_redundant():
    def program():
        x, side = on_device(4), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.fill_(1)

    report = ag.check_torch(program)
    assert (report.findings, report.warnings) == ([], [])


@pytest.mark.usefixtures("deterministic")
def test_an_npu_fills_only_when_asked_to():
    def program(asks):
        if asks:
            torch.utils.deterministic.fill_uninitialized_memory = True
        read_on_another_stream(lambda: torch.empty(4, device="npu"))

    assert [kinds(program, asks, profile="ascend") for asks in (False, True)] == [[], ["race"]]


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)


IS_BOUND_TO_CPP = pytest.mark.xfail(torch.__version__ >= "2.14", reason="a limit", strict=True)


@pytest.mark.parametrize(
    "use",
    [
        torch.sum,
        lambda weight: Double.apply(weight),
        pytest.param(Double.apply, marks=IS_BOUND_TO_CPP),
        torch.nn.Softsign(),
        lambda weight: weight.cpu(),
    ],
)
def test_an_accumulator_lives_as_long_as_an_earlier_graph(use):
    def program(keeps):
        (weight,) = settled(1)
        earlier = [use(weight.requires_grad_())]
        if not keeps:
            earlier.clear()
        streams = []
        weight.register_post_accumulate_grad_hook(lambda _: streams.append(torch.cuda.current_stream()))
        with torch.cuda.stream(torch.cuda.Stream()):
            weight.sum().backward()
        return streams == [torch.cuda.default_stream()]

    assert [clean(program, keeps) for keeps in (True, False)] == [True, False]


def dropped_under_a_kernel(then=lambda: None, next_size=N):
    (x,) = settled(0)
    host = pinned(1)
    ag.torch_launch(None, reads=[host], writes=[x])
    then()
    del host
    pinned(2, next_size)


def test_only_a_copy_protects_pinned_memory_that_is_dropped():
    [reuse] = findings(dropped_under_a_kernel)
    assert reuse.kind == "use-after-free" and lines(reuse)[1] == "del host"
    assert "`torch.cuda.default_stream().synchronize()`" in reuse.fix and "record_stream" not in reuse.fix
    assert not findings(dropped_under_a_kernel, lambda: torch.cuda.synchronize())
    assert not findings(dropped_under_a_kernel, next_size=4 * N)


def test_a_copy_protects_pinned_memory_on_its_own_stream_alone():
    def program(same_stream):
        host = pinned(1)
        ag.torch_launch(None, reads=[host])
        with torch.cuda.stream(None if same_stream else torch.cuda.Stream()):
            host.cuda(non_blocking=True)
        del host
        pinned(2)

    assert [kinds(program, same) for same in (True, False)] == [[], ["use-after-free"]]


def timed(make_event, enable_timing=True, records=True, waits=True):
    start, end = make_event(enable_timing=enable_timing), make_event(enable_timing=enable_timing)
    start.record()
    stall()
    if records:
        end.record()
    if waits:
        end.synchronize()
    return start.elapsed_time(end)


MISUSES = [
    ({"enable_timing": False}, ValueError, "enable_timing=True"),
    ({"records": False}, ValueError, "must be recorded"),
    ({"waits": False}, RuntimeError, "must be completed"),
]


@pytest.mark.parametrize(("misuse", "error", "message"), MISUSES)
@pytest.mark.parametrize("module", [torch, torch.cuda])
def test_elapsed_time_raises_as_torchs_does(module, misuse, error, message):
    assert clean(lambda: timed(module.Event)) > 0
    with pytest.raises(error, match=message):
        ag.check_torch(lambda: timed(module.Event, **misuse))


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("misuse", "error", "message"), MISUSES)
def test_on_cuda_elapsed_time_raises_the_same(misuse, error, message):
    assert timed(torch.cuda.Event) > 0
    with pytest.raises(error, match=message):
        timed(torch.cuda.Event, **misuse)


def test_elapsed_time_waits_on_an_npu():
    def program(measures):
        pending = torch.ones(4, device="npu").to("cpu", non_blocking=True)
        if measures:
            timed(torch.npu.Event, waits=False)
        pending.tolist()

    assert [kinds(program, measures, profile="ascend") for measures in (True, False)] == [[], ["race"]]


@pytest.mark.parametrize(("profile", "device"), [("cuda", "cuda"), ("ascend", "npu")])
def test_a_guarded_synchronise_runs(profile, device):
    def program():
        pending = torch.ones(1, device=device).to("cpu", non_blocking=True)
        if getattr(torch, device).is_initialized():
            getattr(torch, device).synchronize()
        return pending.tolist(), torch.cuda.is_initialized()

    assert clean(program, profile=profile) == ([1], device == "cuda")
    assert torch.cuda.is_initialized() == torch.cuda._initialized


def test_seeding_and_memory_statistics_do_not_reach_for_a_driver():
    def program():
        torch.manual_seed(0)
        return torch.ones(1, device="cuda").item(), torch.cuda.memory_stats()["allocation.all.allocated"]

    assert clean(program) == (1, 1)


def distinct_streams(module, priority=0):
    torch.ones(1, device=module.current_stream().device)
    return len({module.Stream(priority=priority) for _ in range(100)} | {module.Stream()})


@pytest.mark.parametrize(("profile", "device"), [("cuda", "cuda"), ("ascend", "npu")])
def test_each_priority_has_a_pool_of_32_streams(profile, device):
    def program(priority):
        return distinct_streams(getattr(torch, device), priority)

    assert [clean(program, priority, profile=profile) for priority in (0, -1)] == [32, 33]


@pytest.mark.gpu
@needs_cuda
def test_on_cuda_each_priority_has_a_pool_of_32_streams():
    assert [distinct_streams(torch.cuda, priority) for priority in (0, -1)] == [32, 33]


def test_the_33rd_stream_is_ordered_with_the_first():
    def program(later):
        streams = [torch.cuda.Stream() for _ in range(33)]
        with torch.cuda.stream(streams[0]):
            x = torch.ones(4, device="cuda")
        with torch.cuda.stream(streams[later]):
            x.sum()

    assert [kinds(program, later) for later in (31, 32)] == [["race"], []]


@pytest.mark.parametrize(
    "profile",
    [
        ag.DeviceProfile.named("ascend", memory=1 << 20),
        ag.DeviceProfile.named("ascend", name="small"),
        ag.DeviceProfile(memory=1 << 20),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1, device="npu"),
        lambda: torch.ones(1).npu(),
        lambda: torch.ones(1, device=0 if torch.npu.is_available() else "cpu"),
    ],
)
def test_a_changed_ascend_profile_has_an_npu(profile, make):
    assert clean(lambda: (make().is_npu, torch.cuda.is_available()), profile=profile) == (True, False)


def test_a_profile_without_a_vendor_keeps_cudas_rules_for_cuda_code():
    def program():
        x = torch.ones(1, device="cuda")
        assert torch.cuda.is_available() and x.is_cuda
        assert not torch.npu.is_available()
        torch.empty(1).copy_(x, non_blocking=True).tolist()

    assert kinds(program, profile=ag.DeviceProfile(memory=1 << 20)) == ["race"]


def test_a_renamed_cuda_profile_has_no_npu():
    profile = replace(ag.DeviceProfile.named("cuda"), name="h100")
    assert clean(lambda: (settled(0)[0].is_cuda, hasattr(torch, "npu")), profile=profile) == (True, False)
    with pytest.raises(ag.DeviceArgumentError, match="vendor"):
        replace(profile, vendor="nvidia")
