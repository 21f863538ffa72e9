"""Where tensors are, and which of their bytes each call touches."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncgert as ag
from asyncgert.frontends.torch.regions import SELECTORS, selected_ranges, view_ranges
from tests.frontends.torch.programs import settled
from tests.frontends.torch.support import checked, clean, findings, lines


def within(context, make):
    with context:
        return make()


def saved_and_loaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def gradient(leaf, then):
    then(leaf.requires_grad_()).sum().backward()
    return leaf.grad


ON_DEVICE = {
    "factory": lambda: torch.ones(2, device="cuda"),
    "index": lambda: torch.ones(2, device=0),
    "device object": lambda: torch.ones(2).to(torch.device("cuda", 0)),
    "cuda": lambda: torch.ones(2).cuda(),
    "to with a dtype": lambda: torch.ones(2).to("cuda:0", torch.float64, True),
    "to another": lambda: torch.ones(2).to(torch.zeros(1, device="cuda")),
    "type_as": lambda: torch.ones(2).type_as(torch.zeros(1, device="cuda")),
    "type": lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
    "tensor": lambda: torch.tensor([1.0, 1.0], device="cuda", requires_grad=True),
    "as_tensor": lambda: torch.as_tensor(np.ones(2), device="cuda"),
    "new_tensor": lambda: torch.zeros(1, device="cuda").new_tensor([1, 1]),
    "new_ones": lambda: torch.zeros(1, device="cuda").new_ones(2),
    "like": lambda: torch.ones_like(torch.zeros(2), device="cuda"),
    "from a scalar": lambda: torch.ones(2, device="cuda") * torch.tensor(1.0),
    "context": lambda: within(torch.device("cuda"), lambda: torch.ones(2)),
    "inference": lambda: within(torch.inference_mode(), lambda: torch.ones(1, 2).cuda().reshape(2).double()),
    "deepcopy": lambda: copy.deepcopy(torch.ones(2, device="cuda")),
    "load": lambda: saved_and_loaded(torch.ones(2), map_location="cuda"),
    "save": lambda: saved_and_loaded(torch.ones(2, device="cuda")),
    "gradient": lambda: gradient(torch.zeros(2, device="cuda"), lambda leaf: leaf.cpu()),
    "gradient of a slice": lambda: gradient(torch.zeros(2, device="cuda"), lambda leaf: leaf[[0, 1]]),
    "generator": lambda: torch.randint(1, 2, (2,), device="cuda", generator=torch.Generator("cuda")),
    "DataParallel": lambda: torch.nn.DataParallel(torch.nn.Identity())(torch.ones(2)),
    "packed": lambda: torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1, device="cuda"), [2]).data,
    "vmap": lambda: torch.vmap(lambda row: row.sum().to(row.device))(torch.ones(2, 1, device="cuda")),
    "out": lambda: torch.add(*settled(0, 1, size=2), out=torch.empty(0, device="cuda")),
}
ON_HOST = {
    "cpu": lambda: torch.ones(2, device="cuda").cpu(),
    "to": lambda: torch.ones(2, device="cuda").to("cpu", torch.int64),
    "like": lambda: torch.ones_like(torch.zeros(2, device="cuda"), device="cpu"),
    "gradient": lambda: gradient(torch.zeros(2), lambda leaf: leaf.cuda()),
    "load": lambda: saved_and_loaded(torch.ones(2, device="cuda"), map_location="cpu"),
}


@pytest.mark.parametrize(
    ("make", "device"),
    [pytest.param(make, "cuda:0", id=f"device, {name}") for name, make in ON_DEVICE.items()]
    + [pytest.param(make, "cpu", id=f"host, {name}") for name, make in ON_HOST.items()],
)
def test_a_tensor_is_where_cuda_would_put_it(make, device):
    def program():
        tensor = make()
        return tensor.device, tensor.is_cuda, tensor.is_cpu, tensor.tolist()

    assert clean(program) == (torch.device(device), device != "cpu", device == "cpu", [1, 1])


def test_a_move_copies_and_staying_does_not():
    def program():
        host = torch.zeros(2)
        x = host.cuda()
        assert x.cuda() is x and x.to(x.device) is x and host.cpu() is host
        x += 1
        assert host.tolist() == [0, 0]
        assert host.pin_memory().is_pinned() and not host.is_pinned() and not x.cpu().is_pinned()
        assert x.to("cpu", non_blocking=True).is_pinned()
        with pytest.raises(TypeError, match=r"\.cpu\(\)"):
            x.numpy()

    clean(program)


@pytest.mark.parametrize(
    ("between", "orders"),
    [
        (lambda x: x[0].item(), True),
        (lambda x: bool(x[0]), True),
        (lambda x: x.cpu(), True),
        (lambda x: x.tolist(), True),
        (lambda x: repr(x), True),
        (lambda x: f"{x[0]:.1f}", True),
        (lambda x: x.nonzero(), True),
        (lambda x: x[x > 0], True),
        (lambda x: torch.ones(1).cuda(), True),
        (lambda x: torch.tensor([1], device="cuda"), True),
        (lambda x: x.to("cpu", non_blocking=True), False),
        (lambda x: torch.ones(1).cuda(non_blocking=True), False),
        (lambda x: x[torch.zeros(1, dtype=torch.long, device="cuda")], False),
        (lambda x: (x.shape, x.device, x.sum()), False),
        (lambda x: within(torch.cuda.Stream(), lambda: torch.ones(1, device="cuda").item()), False),
    ],
)
def test_implicit_synchronisation(between, orders):
    def program():
        x = torch.ones(4, device="cuda")
        between(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            x.sum()

    assert [finding.kind for finding in findings(program)] == ([] if orders else ["race"])


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.Tensor.numpy, np.asarray, str, torch.sum, lambda x: x[0].item()]
)
@pytest.mark.parametrize("pinned", [True, False])
def test_the_host_must_wait_before_it_reads_a_download(read, pinned):
    def program(waits):
        result = torch.empty(4, pin_memory=pinned).copy_(torch.ones(4, device="cuda"), non_blocking=True)
        if waits:
            torch.cuda.synchronize()
        read(result)

    assert [finding.kind for finding in findings(program, waits=False)] == ["race"]
    assert not findings(program, waits=True)


@pytest.mark.parametrize(
    "use",
    [
        sum,
        str,
        list,
        np.sum,
        lambda a: a.tolist(),
        lambda a: a[1],
        lambda a: a * 2,
        lambda a: np.stack([a, a]),
    ],
)
def test_an_array_may_be_made_before_its_download_ends_but_not_used(use):
    def program(order):
        array = torch.ones(4, device="cuda").to("cpu", non_blocking=True).numpy()
        assert (array.shape, len(array)) == ((4,), 4)
        steps = {"s": torch.cuda.synchronize, "u": lambda: results.append(use(array))}
        for step in order:
            steps[step]()

    results = []
    report = ag.check_torch(lambda: program("su"))
    assert not report.findings
    assert ["compiled code" in entry for entry in report.unchecked] == [True]
    [race] = findings(program, "us")
    assert "use(array)" in lines(race)[1] or "lambda a" in lines(race)[1]
    assert [repr(result) for result in results] == [repr(use(np.ones(4, "float32")))] * 2


def test_a_function_may_keep_a_name_in_its_context():
    class Named(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.name = "mine"
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def program():
        x = ones(1).requires_grad_()
        Named.apply(x).backward()
        return x.grad.item()

    assert clean(program) == 2


def test_the_device_stays_when_a_program_turns_off_its_overrides():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    def program():
        x = ones(2).as_subclass(Refusing)
        with torch._C.DisableTorchFunction():
            y = x + torch.ones(2, device="cuda")
            return x.is_cuda, y.device.type, y.tolist()

    assert clean(program) == (True, "cuda", [2, 2])


def test_pageable_and_dropped_sources_of_an_upload_are_safe():
    def program():
        pageable = torch.ones(4)
        x = pageable.cuda(non_blocking=True)
        pageable.fill_(2)
        for _ in range(3):
            x += torch.ones(4).pin_memory().cuda(non_blocking=True)
        return x.tolist()

    assert clean(program) == [4] * 4


def test_only_the_bytes_that_numpy_changes_count():
    def program(part):
        staging = torch.zeros(8, pin_memory=True)
        staging[:4].cuda(non_blocking=True)
        staging.numpy()[part] = 1

    assert not findings(program, slice(4, 8))
    [race] = findings(program, slice(3, 8))
    assert lines(race)[1] == "staging.numpy()[part] = 1"


def test_a_write_through_numpy_counts_when_it_happened():
    def program(order):
        staging = torch.zeros(8, pin_memory=True)
        array = staging.numpy()
        steps = {"w": lambda: array.fill(array[0] + 1), "s": torch.cuda.synchronize}
        steps["c"] = lambda: staging.cuda(non_blocking=True)
        for step in order:
            steps[step]()

    assert [len(findings(program, order)) for order in ("wcswcs", "cws", "cscws", "cscw")] == [0, 1, 1, 1]


def ones(*shape):
    return torch.ones(shape, device="cuda")


@pytest.mark.parametrize(
    "touch",
    [
        lambda pages, rows: pages[rows],
        lambda pages, rows: pages[rows - 4, 1:],
        lambda pages, rows: pages[rows.tolist()],
        lambda pages, rows: pages.T[:, rows],
        lambda pages, rows: pages[torch.isin(torch.arange(4, device="cuda"), rows)],
        lambda pages, rows: pages.index_select(0, rows),
        lambda pages, rows: torch.nn.functional.embedding(rows, pages),
        lambda pages, rows: pages.gather(0, rows[:, None]),
        lambda pages, rows: pages.__setitem__(rows, 1.0),
        lambda pages, rows: pages.index_put_((rows,), ones(2, 3)),
        lambda pages, rows: pages.index_copy_(0, rows, ones(2, 3)),
        lambda pages, rows: pages.index_add_(0, rows, ones(2, 3)),
        lambda pages, rows: pages.scatter_(0, rows[:, None], 1.0),
    ],
)
def test_an_indexed_access_touches_only_its_rows(touch):
    def program(written):
        pages, rows = ones(4, 3), torch.tensor([3, 1], device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            pages[written].zero_()
        touch(pages, rows)

    assert [len(findings(program, written)) for written in (1, 2)] == [1, 0]


@settings(max_examples=60)
@given(st.data())
def test_ranges_are_the_bytes_that_torch_itself_picks(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    strides = [data.draw(st.integers(0, 9)) for _ in shape]
    view = torch.arange(100, dtype=torch.int16).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    dim = data.draw(st.integers(0, len(shape) - 1))
    index = torch.tensor(data.draw(st.lists(st.integers(0, shape[dim] - 1), max_size=3)), dtype=torch.long)
    selected = selected_ranges(view, SELECTORS["index_select"](view, dim, index))
    for ranges, picked in (view_ranges(view), view), (selected, view.index_select(dim, index)):
        elements = [byte // 2 for start, stop in ranges for byte in range(start, stop, 2)]
        assert elements == sorted(set(picked.flatten().tolist()))


def test_views_templates_and_empty_tensors_are_no_accesses():
    def program():
        x, nothing = ones(4, 4), ones(0)
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            x.view(16)[3:], x.T, x.detach(), x.unsqueeze_(0), torch.zeros_like(x), x.new_empty(3)
            nothing.add_(1)
            x.gather(0, torch.empty(0, 1, 1, 1, dtype=torch.long, device="cuda"))
        x.record_stream(side)

    clean(program)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_its_statistics_only_in_training(training):
    def program():
        norm, x = torch.nn.BatchNorm1d(3).cuda().train(training), ones(4, 3)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            norm.running_mean.sum()
        norm(x)

    assert bool(findings(program)) == training


def test_resizing_a_storage_to_nothing_frees_it():
    def program(marked):
        (shard,) = settled(1)
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            shard.sum()
        if marked:
            shard.record_stream(side)
        shard.untyped_storage().resize_(0)
        ones(4)

    [reuse] = findings(program, marked=False)
    assert lines(reuse)[1] == "shard.untyped_storage().resize_(0)"
    assert not findings(program, marked=True)


def test_a_custom_kernel_touches_what_it_declares():
    def double(source, target):
        target.copy_(source * 2)

    def program(waits):
        x, y = settled(1, 0, size=4)
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            ag.torch_launch(double, reads=[x], writes=[y])
            made = ag.torch_launch(lambda: x + x.sum().item(), reads=[x], name="shift")
        if waits:
            side.synchronize()
        return y.tolist(), made.tolist()

    report, _ = checked(program, waits=False)
    assert [finding.ops for finding in report.findings] == [("double", "tolist"), ("shift", "tolist")]
    assert clean(program, waits=True) == ([2] * 4, [5] * 4)
    assert ag.torch_launch(torch.neg, reads=[torch.ones(1)]).item() == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.torch_launch(None, reads=ones(2)), r"reads=\[tensor\]"),
        (lambda: ag.torch_launch(None, writes=[1]), r"writes=\[tensor\]"),
        (lambda: ag.torch_launch(None, reads=[torch.ones(2)]), "move it to the device"),
        (lambda: ag.torch_launch(3), "needs a function"),
    ],
)
def test_a_bad_launch_is_refused(call, message):
    with pytest.raises(ag.DeviceArgumentError, match=message):
        ag.check_torch(call)
