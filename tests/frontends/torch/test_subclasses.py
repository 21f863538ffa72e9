"""Tensor subclasses: wrappers such as DTensor, fake and meta tensors, and plain subclasses."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

from tests.frontends.torch.support import clean, kinds


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield
    dist.destroy_process_group()


def pair(values):
    return TwoTensor(values, values * 2)


def sharded(values):
    return DTensor.from_local(values, init_device_mesh(values.device.type, (1,)), [Shard(0)])


def inner(wrapper):
    return wrapper.a if isinstance(wrapper, TwoTensor) else wrapper._local_tensor


wrappers = pytest.mark.parametrize("wrap", [pair, sharded])


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


@wrappers
def test_a_wrapper_is_where_its_inner_tensors_are(wrap):
    def program():
        x = wrap(torch.arange(4.0, device="cuda"))
        on_device = [
            x,
            x * 2,
            x[:2],
            x.half(),
            x.to("cuda", torch.half),
            x.cpu().cuda(),
            nn.Parameter(x),
            x.data,
        ]
        on_device += [torch.ones_like(x), x.new_zeros(4), torch.ones_like(x.cpu(), device="cuda")]
        on_device += [copy.deepcopy(x), saved_and_loaded(x), x.cpu().to(x), x.to("cuda", copy=True)]
        on_host = [x.cpu(), x.to("cpu", torch.half), torch.ones_like(x, device="cpu")]
        on_host += [saved_and_loaded(x, map_location="cpu")]
        for expected, results in ("cuda:0", on_device), ("cpu", on_host):
            places = [(str(each.device), str(inner(each).device), each.is_cpu) for each in results]
            assert places == [(expected, expected, expected == "cpu")] * len(results)
        assert x.cuda() is x and x.is_cuda
        assert "1., 2., 3." in f"{x}"
        return inner(x.cpu().cuda() + 1).tolist()

    assert clean(program) == [1, 2, 3, 4]


@wrappers
@pytest.mark.parametrize("waits", [False, True])
def test_a_race_on_the_inner_tensors_is_found(wrap, waits):
    def program():
        x, side = wrap(torch.ones(4, device="cuda")), torch.cuda.Stream()
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.mul_(2)
        torch.cuda.synchronize()

    assert set(kinds(program)) == (set() if waits else {"race"})


@wrappers
@pytest.mark.parametrize("foreach", [False, True])
def test_training_gives_the_values_of_the_cpu(wrap, foreach):
    def program(device):
        torch.manual_seed(0)
        weights = [nn.Parameter(wrap(torch.randn(4, 4).to(device))) for _ in range(2)]
        optimizer = torch.optim.AdamW(weights, foreach=foreach)
        for _ in range(2):
            (weights[0] @ weights[1] + weights[0])[:, 1:].relu().sum().backward()
            if wrap is sharded:
                nn.utils.clip_grad_norm_(weights, 0.5, foreach=foreach)
            assert inner(weights[0].grad).device.type == device
            optimizer.step()
            optimizer.zero_grad()
        return [inner(weight).tolist() for weight in weights]

    assert clean(program, "cuda") == program("cpu")
