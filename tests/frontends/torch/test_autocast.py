import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.out_dtype import out_dtype
from torch._subclasses import FakeTensorMode

from tests.frontends.torch.support import clean, kinds

# Of a matrix in low precision, one in float32, and labels.
CALLS = [
    lambda low, full, labels: full @ full,
    lambda low, full, labels: F.linear(low, full, full.sum(0)),
    lambda low, full, labels: full.double() @ full.double(),
    lambda low, full, labels: torch.einsum("ij,jk", low, full),
    lambda low, full, labels: F.conv1d(full, full.unsqueeze(2)),
    lambda low, full, labels: low.softmax(0),
    lambda low, full, labels: low.softmax(0, torch.float64),
    lambda low, full, labels: low.sum(),
    lambda low, full, labels: labels.sum(),
    lambda low, full, labels: low.cumsum(0),
    lambda low, full, labels: low.mean(),
    lambda low, full, labels: low.exp(),
    lambda low, full, labels: low**2,
    lambda low, full, labels: 2**low,
    lambda low, full, labels: low.norm(),
    lambda low, full, labels: torch.ops.aten.norm.Scalar(low),
    lambda low, full, labels: F.normalize(low),
    lambda low, full, labels: F.layer_norm(low, [4]),
    lambda low, full, labels: F.cross_entropy(low, labels),
    lambda low, full, labels: F.mse_loss(low, low),
    lambda low, full, labels: torch.addcmul(low, low, low),
    lambda low, full, labels: low.index_put((labels,), full),
    lambda low, full, labels: torch.cat([low, low]),
    lambda low, full, labels: low.relu(),
]


def dtypes(device, low):
    square = torch.empty(4, 4, device=device), torch.zeros(4, dtype=torch.long, device=device)
    return [call(square[0].to(low), *square).dtype for call in CALLS]


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("device", "profile"), [("cuda", "cuda"), ("npu", "ascend")])
def test_dtypes_are_those_of_cudas_own_autocast(low, device, profile):
    """Fake tensors go through CUDA's real autocast kernels, even in a CPU build."""
    autocast = torch.autocast("cuda", low, enabled=False)
    autocast._enabled = True
    with FakeTensorMode(), autocast:
        expected = dtypes("cuda", low)
    assert expected[0] == low and expected[5] == torch.float32
    assert clean(lambda: torch.autocast(device, low)(dtypes)(device, low), profile=profile) == expected


def test_each_autocast_casts_only_its_own_tensors():
    def ask():
        x, y = torch.ones(2, 2), torch.ones(2, 2, device="cuda")
        return (x @ x).dtype, (y @ y).dtype, *map(torch.is_autocast_enabled, ("cpu", "cuda"))

    def program():
        with torch.autocast("cuda"):
            assert ask() == (torch.float32, torch.float16, False, True)
            with torch.autocast("cpu"):
                assert ask() == (torch.bfloat16, torch.float16, True, True)
                with torch.autocast("cuda", enabled=False):
                    assert ask() == (torch.bfloat16, torch.float32, True, False)
        assert ask() == (torch.float32, torch.float32, False, False)
        with torch.autocast("cuda", torch.bfloat16), pytest.warns(DeprecationWarning):
            assert torch.get_autocast_gpu_dtype() == torch.bfloat16

    clean(program)
    with torch.autocast("cpu"):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
        assert clean(ask) == (torch.bfloat16, torch.float32, True, False)


@pytest.mark.parametrize(("cache", "expected"), [(True, ["race"]), (False, [])])
def test_another_stream_races_with_the_kept_cast_of_a_weight(cache, expected):
    def program():
        x, weight = torch.ones(2, 2).half().cuda(), torch.ones(2, 2).cuda().requires_grad_()
        with torch.autocast("cuda", cache_enabled=cache):
            first = x @ weight
            with torch.cuda.stream(torch.cuda.Stream()):
                second = x @ weight
            torch.cuda.synchronize()
        return first, second

    assert kinds(program) == expected


def test_recurrent_layers_are_cast_and_an_unsafe_loss_is_refused():
    def program():
        x, lstm = torch.rand(3, 1, 2, device="cuda"), torch.nn.LSTM(2, 2).cuda()
        with torch.autocast("cuda"):
            y, _ = lstm(x)
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(x, x)
        y.sum().backward()
        return y.dtype, lstm.weight_ih_l0.grad.dtype

    assert clean(program) == (torch.float16, torch.float32)


def test_a_product_with_an_out_dtype_is_followed():
    def program():
        x = torch.full((2, 2), 100, dtype=torch.int8, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            product = out_dtype(torch.ops.aten.mm.default, torch.int32, x, x)
            assert product.is_cuda and product.tolist() == [[20_000] * 2] * 2

    assert kinds(program) == ["race"]
