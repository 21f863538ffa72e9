"""Which calls make the host wait for the current stream. The answers are read from the vendors' source."""

from operator import setitem
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from tests.frontends.torch.programs import stall
from tests.frontends.torch.support import findings, kinds, lines, needs_cuda


def inputs(device):
    on_host = {
        "x": torch.arange(1.0, 5),
        "square": torch.eye(4) + 0.1,
        "number": torch.tensor(2.0),
        "mask": torch.tensor([True, False, True, False]),
        "rows": torch.tensor([0, 2]),
        "nothing": torch.zeros(0),
        "no_rows": torch.zeros(0, dtype=torch.long),
        "many": torch.arange(2049.0),
    }
    on_device = {name: tensor.to(device) for name, tensor in on_host.items()}
    return SimpleNamespace(**on_device, host=SimpleNamespace(**on_host), device=device)


def differentiate(function, leaf):
    function(leaf.requires_grad_()).sum().backward()


def ctc_loss(t):
    return functional.ctc_loss(t.square[:, None].log_softmax(2), t.rows[None, 1:], [4], [1])


def fake_quantize(t, zero_point):
    return torch.fake_quantize_per_channel_affine(
        t.x, t.x, torch.zeros_like(t.x, dtype=zero_point), 0, 0, 255
    )


# Each row has a call that waits on CUDA, and its nearest twin that does not.
ON_CUDA = {
    "download": (lambda t: t.x.cpu(), lambda t: t.nothing.cpu()),
    "upload": (lambda t: t.host.x.to(t.device), lambda t: t.host.nothing.to(t.device)),
    "tolist": (lambda t: t.x.tolist(), lambda t: t.x[:0].tolist()),
    "tensor": (lambda t: torch.tensor([1], device=t.device), lambda t: torch.tensor([], device=t.device)),
    "new": (lambda t: t.x.new([1.0]), lambda t: t.x.new(1)),
    "_to_copy": (
        lambda t: torch.ops.aten._to_copy(t.x, device="cpu"),
        lambda t: torch.ops.aten._to_copy(t.x),
    ),
    "template": (lambda t: t.x.to(t.host.x), lambda t: torch.zeros_like(t.x, device="cpu")),
    "equal": (lambda t: t.x.equal(t.x + 1), lambda t: t.x.equal(t.x[:2])),
    "equal to itself": (lambda t: t.square.equal(t.square.T), lambda t: t.x.equal(t.x)),
    "equal and empty": (lambda t: t.x.equal(t.x.clone()), lambda t: t.nothing.equal(t.nothing.clone())),
    "allclose": (lambda t: t.x.allclose(t.x), lambda t: t.x.isclose(t.x)),
    "nonzero": (lambda t: t.x.nonzero(), lambda t: t.x.nonzero_static(size=4)),
    "masked_select": (lambda t: t.x.masked_select(t.mask), lambda t: t.x.masked_scatter(t.mask, t.x)),
    "unravel_index": (
        lambda t: torch.unravel_index(t.rows, (2, 2)),
        lambda t: torch.unravel_index(t.host.rows, (2, 2)),
    ),
    "index by mask": (lambda t: t.x[t.mask], lambda t: t.x[t.host.mask]),
    "index by rows": (lambda t: t.x[t.host.rows], lambda t: t.x[t.rows]),
    "index by no rows": (lambda t: t.square[:, t.host.rows], lambda t: t.x[t.host.no_rows]),
    "index by list": (lambda t: t.x[[0, 2]], lambda t: t.x[::2]),
    "assign by mask": (lambda t: setitem(t.x, t.mask, t.number), lambda t: setitem(t.x, t.mask, 1.0)),
    "assign by rows": (lambda t: setitem(t.x, t.rows, 1.0), lambda t: setitem(t.x, t.rows, t.number)),
    "assign by host rows": (
        lambda t: setitem(t.x, t.host.rows, t.number),
        lambda t: setitem(t.x, t.host.mask, t.number),
    ),
    "assign to an element": (lambda t: setitem(t.x, 0, 1.0), lambda t: setitem(t.x, slice(1), 1.0)),
    "accumulate by mask": (
        lambda t: t.x.index_put((t.mask,), t.number, accumulate=True),
        lambda t: t.x.index_put((t.rows,), t.number, accumulate=True),
    ),
    "masked_fill": (lambda t: t.x.masked_fill(t.mask, t.number), lambda t: t.x.masked_fill(t.mask, 2)),
    "index_fill": (lambda t: t.x.index_fill(0, t.rows, t.number), lambda t: t.x.index_fill(0, t.rows, 2)),
    "where": (lambda t: t.x.where(t.mask, t.host.number), lambda t: torch.where(t.mask, t.x, 2.0)),
    "linspace": (
        lambda t: torch.linspace(0, t.number, 3, device=t.device),
        lambda t: torch.linspace(0, t.host.number, 3, device=t.device),
    ),
    "bincount": (lambda t: t.rows.bincount(), lambda t: t.no_rows.bincount()),
    "histc": (lambda t: t.x.histc(), lambda t: t.x.histc(min=0, max=5)),
    "unique": (lambda t: t.x.unique(), lambda t: t.nothing.unique()),
    "unique_consecutive": (lambda t: t.x.unique_consecutive(), lambda t: t.nothing.unique_consecutive()),
    "isin": (lambda t: torch.isin(t.x, t.many), lambda t: torch.isin(t.many, t.x)),
    "mode": (lambda t: t.many.mode(), lambda t: t.many[1:].mode()),
    "median": (lambda t: t.nothing.median(), lambda t: t.x.median()),
    "normal": (lambda t: torch.normal(t.x, t.x), lambda t: torch.normal(t.x, 1.0)),
    "repeat_interleave": (
        lambda t: t.rows.repeat_interleave(t.rows),
        lambda t: t.rows.repeat_interleave(t.rows, output_size=2),
    ),
    "repeat nothing": (
        lambda t: torch.repeat_interleave(t.rows),
        lambda t: torch.repeat_interleave(t.no_rows),
    ),
    "searchsorted": (
        lambda t: torch.searchsorted(t.x, t.x, sorter=t.x.argsort()),
        lambda t: torch.searchsorted(t.x, t.x),
    ),
    "segment_reduce": (
        lambda t: torch.segment_reduce(t.x[:2], "sum", lengths=t.rows),
        lambda t: torch.segment_reduce(t.x[:2], "sum", lengths=t.rows, unsafe=True),
    ),
    "one_hot": (lambda t: functional.one_hot(t.rows), lambda t: functional.one_hot(t.rows, 3)),
    "quantile": (lambda t: t.x.quantile(0.5).item(), lambda t: t.x.quantile(0.5)),
    "quantiles": (lambda t: t.x.quantile(t.x / 4).tolist(), lambda t: t.x.quantile(t.x / 4)),
    "nanquantiles": (lambda t: t.x.nanquantile(t.x / 4).tolist(), lambda t: torch.nanquantile(t.x, t.x / 4)),
    "ctc_loss": (ctc_loss, lambda t: functional.cross_entropy(t.square[:2], t.rows)),
    "inv": (lambda t: torch.linalg.inv(t.square), lambda t: torch.linalg.inv_ex(t.square)),
    "cholesky": (lambda t: torch.linalg.cholesky(t.square), lambda t: torch.linalg.cholesky_ex(t.square)),
    "cholesky_ex": (
        lambda t: torch.linalg.cholesky_ex(t.square, check_errors=True),
        lambda t: torch.linalg.cholesky_ex(t.square[:0, :0], check_errors=True),
    ),
    "solve": (lambda t: torch.linalg.solve(t.square, t.x), lambda t: torch.linalg.solve_ex(t.square, t.x)),
    "svd": (lambda t: torch.linalg.svdvals(t.square), lambda t: torch.linalg.svdvals(t.square[:0])),
    "eigh": (lambda t: torch.linalg.eigh(t.square), lambda t: torch.linalg.eigh(t.square[:0, :0])),
    "eig": (lambda t: torch.linalg.eigvals(t.square), lambda t: torch.linalg.qr(t.square)),
    "pinv": (lambda t: torch.linalg.pinv(t.square), lambda t: torch.linalg.pinv(t.square[:0])),
    "matrix_exp": (lambda t: t.square.matrix_exp(), lambda t: t.square[:1, :1].matrix_exp()),
    "fake_quantize": (lambda t: fake_quantize(t, torch.int32), lambda t: fake_quantize(t, torch.float32)),
    "prod's derivative": (
        lambda t: differentiate(torch.prod, t.x),
        lambda t: differentiate(torch.prod, t.number),
    ),
    "cumprod's derivative": (
        lambda t: differentiate(lambda x: x.cumprod(-1), t.x),
        lambda t: differentiate(lambda x: x[:, None].cumprod(-1), t.x),
    ),
    "masked_scatter's derivative": (
        lambda t: differentiate(lambda x: t.square[0].masked_scatter(t.mask, x), t.x),
        lambda t: differentiate(lambda x: x.masked_scatter(t.mask, t.square[0]), t.x),
    ),
}
ON_NPU = {
    "pageable download": (
        lambda t: t.host.x.copy_(t.x, non_blocking=True),
        lambda t: t.x.to("cpu", non_blocking=True),
    ),
    "pageable upload": (
        lambda t: t.host.x.npu(non_blocking=True),
        lambda t: t.host.x.pin_memory().npu(non_blocking=True),
    ),
    "strided upload": (
        lambda t: t.host.square.pin_memory().T.npu(non_blocking=True),
        lambda t: t.host.square.pin_memory()[1:].npu(non_blocking=True),
    ),
    "empty_cache": (lambda t: torch.npu.empty_cache(), lambda t: torch.npu.memory_allocated()),
    "index by host mask": (lambda t: t.x[t.host.mask], lambda t: t.x[t.rows]),
    "assign": (lambda t: setitem(t.x, t.mask, t.x[:2] + 1), lambda t: setitem(t.x, t.rows, 1.0)),
    "fill": (lambda t: t.x.index_fill(0, t.rows, t.number), lambda t: t.x.masked_fill(t.mask, t.number)),
    "equal": (lambda t: t.x.equal(t.x[:2]), lambda t: t.x.eq(t.x)),
    "unique": (lambda t: t.x.unique(), lambda t: torch.isin(t.x, t.x)),
}


def download_is_read_after(call, device):
    t = inputs(device)
    pending = torch.ones(4, device=device).to("cpu", non_blocking=True)
    call(t)
    pending.tolist()


@pytest.mark.parametrize("name", ON_CUDA)
def test_a_call_that_waits_on_cuda_and_its_twin_that_does_not(name):
    assert [kinds(download_is_read_after, call, "cuda") for call in ON_CUDA[name]] == [[], ["race"]]


@pytest.mark.parametrize("name", ON_NPU)
def test_a_call_that_waits_on_an_npu_and_its_twin_that_does_not(name):
    found = [kinds(download_is_read_after, call, "npu", profile="ascend") for call in ON_NPU[name]]
    assert found == [[], ["race"]]


def test_cuda_has_none_of_the_npus_own_waits():
    def call(t):
        t.host.x.cuda(non_blocking=True)
        torch.cuda.empty_cache()

    assert kinds(download_is_read_after, call, "cuda") == ["race"]


def test_a_wait_in_the_middle_of_an_operator_leaves_its_result_pending():
    def program(call):
        result = call(inputs("cuda"))
        with torch.cuda.stream(torch.cuda.Stream()):
            result.sum()

    [race] = findings(program, lambda t: t.x.masked_fill(t.mask, t.number))
    assert lines(race)[1] == "result.sum()"
    assert not kinds(program, lambda t: torch.linalg.inv(t.square))


def really_waits(call):
    call(inputs("cuda"))  # the first call loads kernels and fills caches, which may wait
    t = inputs("cuda")
    for _ in range(10):
        stall()
    stalled = torch.cuda.current_stream().record_event()
    call(t)
    return stalled.query()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("name", ON_CUDA)
def test_on_cuda_the_same_calls_wait(name):
    assert [really_waits(call) for call in ON_CUDA[name]] == [True, False]
