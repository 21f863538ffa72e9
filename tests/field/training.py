"""A tiny training job for the distributed cases, and the same job in one process to compare it with."""

import os

import torch
import torch.distributed as dist
from torch import nn

WIDTH, BATCH, STEPS, RATE = 16, 16, 3, 0.1
TOLERANCE = 1e-5


def join_ranks():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)))


def loss_of(output):
    return (output.float() - 1).square().mean()


def batches():
    return torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(1))


def own_batches(accumulation=1):
    """For each step, this rank's share of the batch in micro-batches, on the device."""
    shares = batches().chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    return [share.chunk(accumulation) for share in shares.cuda()]


def sgd(parameters):
    return torch.optim.SGD(parameters, RATE, momentum=0.5)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model(batch)).backward()
        optimizer.step()


def trained_alone(model=None, optimizer=sgd):
    """The parameters after training on all the data, on the CPU."""
    model = model or new_model()
    train(model, optimizer(model.parameters()), batches())
    return list(model.parameters())


def assert_equal(actual, expected, tolerance=TOLERANCE):
    actual, expected = ([tensor.detach().float().cpu() for tensor in side] for side in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
