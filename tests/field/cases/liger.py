"""Liger's Triton kernels, forward and backward on a side stream, against torch's own operators.

Liger uses no streams itself, so the planted bug takes the wait out of the use.
"""

import torch
from torch.nn import functional

from tests.field.declaring import Edit, case

LIGER = "liger-kernel==0.8.7"
NO_WAIT = Edit(__name__, "side.wait_stream(torch.cuda.current_stream())", count=2)  # this line has it too


def agrees(fused, plain, *shapes, dtype=torch.float32, tolerance=1e-4):
    torch.manual_seed(0)
    on_host = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    inputs = [(each.detach().cuda() * 1).requires_grad_() for each in on_host]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results = with_gradients(fused, inputs)
    side.synchronize()
    expected = with_gradients(plain, on_host)
    torch.testing.assert_close([each.cpu() for each in results], expected, rtol=tolerance, atol=tolerance)


def with_gradients(function, inputs):
    output = function(*inputs)
    kept = output.detach().clone()
    return [kept, *torch.autograd.grad(output.square().sum(), inputs)]


def labels(like):
    return torch.arange(4, device=like.device) * 3


@case(LIGER, plant=NO_WAIT)
def softmax():
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    agrees(LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), (4, 24))


@case(LIGER, plant=NO_WAIT)
def swiglu_in_bfloat16():
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    shapes = (4, 24), (4, 24)
    agrees(
        LigerSiLUMulFunction.apply,
        lambda a, b: functional.silu(a) * b,
        *shapes,
        dtype=torch.bfloat16,
        tolerance=3e-2,
    )


@case(LIGER, plant=NO_WAIT)
def geglu():
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    agrees(
        LigerGELUMulFunction.apply, lambda a, b: functional.gelu(a, approximate="tanh") * b, (4, 24), (4, 24)
    )


@case(LIGER, plant=NO_WAIT)
def rms_norm():
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    agrees(
        lambda x, weight: LigerRMSNormFunction.apply(x, weight, 1e-6),
        lambda x, weight: functional.rms_norm(x, (24,), weight, 1e-6),
        (4, 24),
        (24,),
    )


@case(LIGER, plant=NO_WAIT)
def layer_norm():
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    agrees(
        lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, 1e-6),
        lambda x, weight, bias: functional.layer_norm(x, (24,), weight, bias, 1e-6),
        (4, 24),
        (24,),
        (24,),
    )


@case(LIGER, plant=NO_WAIT)
def fused_linear_cross_entropy():
    from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

    agrees(
        lambda x, weight: LigerFusedLinearCrossEntropyLoss()(weight, x, labels(x)),
        lambda x, weight: functional.cross_entropy(x @ weight.T, labels(x)),
        (4, 8),
        (24, 8),
    )
