"""The five operators of `SyncBatchNorm`, for which torch has no kernels on the CPU.

Each rank takes the statistics of its own batch, and after a collective merges everyone's. A statistic has one
value for each channel, which is dimension 1. `invstd` is `1 / sqrt(variance + eps)`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import scoped_library


def install(patches: Patches) -> None:
    library = patches.enter_context(scoped_library("aten", "IMPL"))
    for kernel in _stats, _gather_stats_with_counts, _elemt, _backward_reduce, _backward_elemt:
        library.impl(f"batch_norm{kernel.__name__}", kernel, "CPU")


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = _widened(counts)
    shares = (counts / (total := counts.sum())).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, latest in (running_mean, mean), (running_var, variance * total / (total - 1)):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * latest)
    return mean, (variance + eps).rsqrt()


def _elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    output = (input - _along(input, mean)) * _along(input, invstd if weight is None else invstd * weight)
    return (output if bias is None else output + _along(input, bias)).to(input.dtype)


def _backward_reduce(
    gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *needs: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two sums for the other ranks, and the gradients of the weight and the bias."""
    plain = _widened(gradient).sum(_other_dims(input))
    centred = (gradient * (input - _along(input, mean))).sum(_other_dims(input))
    dtype = plain.dtype if weight is None else weight.dtype
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


def _backward_elemt(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_mean = _along(input, plain_sum / total)
    through_variance = (input - _along(input, mean)) * _along(input, invstd**2 * centred_sum / total)
    scale = _along(input, invstd if weight is None else invstd * weight)
    return ((gradient - through_mean - through_variance) * scale).to(input.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _along(input: Tensor, statistic: Tensor) -> Tensor:
    return statistic.view(-1, *[1] * (input.dim() - 2))
