"""Tensor subclasses: wrappers such as DTensor, fake and meta tensors, and plain subclasses."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import asyncgert as ag
from tests.frontends.torch.support import clean, kinds


def join(rank, ranks):
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())


@pytest.fixture(scope="module", autouse=True)
def group():
    join(0, 1)
    yield
    dist.destroy_process_group()


def pair(values):
    return TwoTensor(values, values * 2)


def sharded(values):
    return DTensor.from_local(values, init_device_mesh(values.device.type, (1,)), [Shard(0)])


def inner(wrapper):
    return wrapper.a if isinstance(wrapper, TwoTensor) else wrapper._local_tensor


wrappers = pytest.mark.parametrize("wrap", [pair, sharded])


def launches(trace):
    return [span.name for span in trace.spans if span.kind == "launch"]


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


@wrappers
def test_only_the_inner_operators_are_launched(wrap):
    trace = ag.Trace()
    ag.check_torch(lambda: wrap(torch.ones(4, 7, device="cuda")).sin(), trace=trace)
    assert launches(trace) == (["ones", "mul", "sin", "sin"] if wrap is pair else ["ones", "sin"])


@wrappers
@pytest.mark.parametrize("records", [False, True])
def test_record_stream_holds_back_the_inner_tensors(wrap, records):
    def program():
        x, side = wrap(torch.ones(4, device="cuda")), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.sin()
        if records:
            x.record_stream(side)
        del x
        return y, [torch.zeros(4, device="cuda") for _ in range(2)]

    assert bool(kinds(program)) != records


@wrappers
@pytest.mark.parametrize("waits", [False, True])
def test_a_backward_pass_orders_the_streams_of_wrapped_gradients(wrap, waits):
    def program():
        main, side, reader = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
        weight = wrap(torch.ones(4, device="cuda")).requires_grad_()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            first = weight.sin()
        second = weight.cos()
        main.wait_stream(side)
        (first * second).sum().backward()
        if waits:
            reader.wait_stream(main)
        with torch.cuda.stream(reader):
            weight.grad.abs()
        torch.cuda.synchronize()

    assert set(kinds(program)) == (set() if waits else {"race"})


@wrappers
def test_a_gradient_goes_back_to_where_its_wrapper_came_from(wrap):
    def program():
        weight = wrap(torch.ones(4, device="cuda")).cpu().requires_grad_()
        (weight.cuda().half() * 3).sum().cpu().backward()
        return inner(weight.grad).device.type, inner(weight.grad).tolist()

    assert clean(program) == ("cpu", [3] * 4)


@wrappers
def test_modules_and_swaps_move_wrappers(wrap):
    def program():
        module = nn.ParameterList([wrap(torch.ones(4, device="cuda"))])
        seen = [inner(move()[0]).device.type for move in (module.cpu, module.cuda, module.half)]
        first, second = wrap(torch.ones(4, device="cuda")), wrap(torch.ones(4, device="cuda")).cpu()
        torch.utils.swap_tensors(first, second)
        return [*seen, first.device.type, second.device.type]

    assert clean(program) == ["cpu", "cuda", "cuda", "cpu", "cuda"]


def test_a_wrapper_can_be_pinned_and_given_to_a_kernel():
    def program():
        pinned = pair(torch.ones(2)).pin_memory()
        assert pinned.is_pinned() and pinned.b.is_pinned()
        x = pinned.cuda(non_blocking=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            ag.torch_launch(None, reads=[x])

    assert set(kinds(program)) == {"race"}


class Scaled(torch.Tensor):
    """It does not say what it holds, answers C++ about its device, and names devices by itself."""

    @staticmethod
    def __new__(cls, values):
        options = {"device": values.device, "dispatch_device": True}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, **options)
        self.parts = {"values": values}
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        plain = [each.parts["values"] if isinstance(each, cls) else each for each in args]
        assert plain[0].is_cuda
        result = func(*plain, **kwargs)
        if func is torch.ops.aten.sin.default:
            result = result * torch.full((), 2.0, device="cuda") + torch.zeros(1).to(result.device)
        return cls(result) if isinstance(result, torch.Tensor) else result


def test_code_in_torch_dispatch_sees_and_names_the_device():
    def program():
        x = Scaled(torch.ones(2, device="cuda")).requires_grad_()
        y = x.sin()
        y.sum().backward()
        return str(x.grad.device), y.parts["values"].tolist()

    assert clean(program) == ("cuda:0", (torch.ones(2).sin() * 2).tolist())


def test_a_jagged_tensor_has_gradients():
    def program():
        rows = [torch.ones(length, 3, device="cuda") for length in (1, 2)]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
        (x * 2).values().sum().backward()
        return x.grad.is_cuda, x.grad.values().tolist()

    assert clean(program) == (True, [[2] * 3] * 3)


class Plain(torch.Tensor):
    pass


class Silent(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Redispatching(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return torch.overrides.redispatch_function(func, types, args, kwargs)


class Dispatching(torch.Tensor):
    """It has values of its own, and no mode sees the operators that it runs."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.parametrize("waits", [False, True])
def test_a_race_on_a_subclass_with_its_own_values_is_found(waits):
    def program():
        x, side = torch.ones(2, device="cuda").as_subclass(Dispatching), torch.cuda.Stream()
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert x.sin().is_cuda
        torch.cuda.synchronize()

    assert kinds(program) == ([] if waits else ["race"])


def test_work_that_a_wrapper_hides_is_listed_as_unchecked():
    def program():
        x = torch.ones(2, device="cuda").as_subclass(Dispatching)
        x.scale = torch.ones(2, device="cuda")
        x.sin()

    [entry] = ag.check_torch(program).unchecked
    assert entry.startswith("`sin` on a tensor subclass that hides its work")


@pytest.mark.parametrize("kind", [Plain, Silent, Redispatching, Dispatching])
def test_a_plain_subclass_moves_as_a_tensor_does(kind):
    def program():
        x = torch.ones(2).as_subclass(kind).requires_grad_()
        y = x.cuda()
        (y * 2).sum().backward()
        return type(y), y.device.type, x.grad.device.type, x.grad.tolist()

    copied = type(torch.ones(2).as_subclass(kind).double())
    assert clean(program) == (copied, "cuda", "cpu", [2, 2])


def test_torch_function_sees_the_programs_calls_and_the_device():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append((func.__name__, kwargs, torch.ones(1, device="cuda").is_cuda))
            return super().__torch_function__(func, types, args, kwargs)

    clean(lambda: torch.ones(2).as_subclass(Watched).to(device="cuda").sin())
    assert seen == [("to", {"device": "cuda"}, True), ("sin", None, True)]


@pytest.mark.parametrize("looks_first", [False, True])
def test_a_function_that_hands_itself_to_the_modes_runs_on_the_device(looks_first):
    def shifted(x):
        if looks_first:
            x.dim()
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(shifted, (x,), x)
        return x + torch.ones(2, device=x.device), x.is_cuda

    def program():
        result, saw_device = shifted(torch.ones(2, device="cuda"))
        return result.is_cuda and (saw_device or looks_first)

    assert clean(program)


def test_fake_tensors_claim_the_device_and_launch_nothing():
    def program():
        real = torch.ones(4, device="cuda")
        with FakeTensorMode() as mode:
            layer = nn.Linear(4, 4).cuda()
            x = torch.tensor([1.0] * 4, device="cuda")
            layer(x + mode.from_tensor(real)).sum().backward()
            results = [x, x[0], layer.weight.grad, x.cpu(), torch.ones(4)]
        assert [each.device.type for each in (*results, x * 2)] == ["cuda"] * 3 + ["cpu"] * 2 + ["cuda"]

    trace = ag.Trace()
    assert ag.check_torch(program, trace=trace).unchecked == []
    assert launches(trace) == ["ones"]


def test_a_model_from_the_meta_device_is_filled_on_the_device():
    def program():
        with torch.device("meta"):
            layer = nn.Linear(4, 4, bias=False)
        layer.weight = nn.Parameter(
            distribute_tensor(layer.weight, init_device_mesh("cuda", (1,)), [Shard(0)])
        )
        assert layer.weight.is_meta
        nn.init.ones_(layer.to_empty(device="cuda").weight)
        assert inner(layer.weight).untyped_storage().is_cuda
        return inner(layer.weight).sum().item(), layer.to("meta").weight.is_meta

    trace, results = ag.Trace(), []
    ag.check_torch(lambda: results.append(program()), trace=trace)
    assert results == [(16, True)]
    assert launches(trace) == ["fill_", "sum", "_local_scalar_dense"]


def ran(program):
    """The result of a program whose collectives, on the fake backend, are listed as unchecked."""
    results = []
    report = ag.check_torch(lambda: results.append(program()))
    assert not report.findings, str(report)
    assert all("collective" in entry for entry in report.unchecked), report.unchecked
    return results[0]


def test_tensor_parallel_layers_give_the_values_of_plain_ones():
    def program(is_parallel=True):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(2, 4)
        if is_parallel:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            model, x = parallelize_module(model.cuda(), init_device_mesh("cuda", (1,)), plan), x.cuda()
        model(x).sum().backward()
        gradient = model[0].weight.grad
        return (
            gradient.redistribute(placements=[Replicate()]).full_tensor().cpu() if is_parallel else gradient
        )

    torch.testing.assert_close(ran(program), program(is_parallel=False))


@pytest.mark.parametrize("has_generator", [False, True])
def test_dtensors_draws_depend_on_the_seed_and_not_on_the_hosts_draws(has_generator):
    def program(seed, on_host):
        torch.manual_seed(seed)
        torch.rand(on_host)
        generator = torch.Generator("cuda").manual_seed(seed) if has_generator else None
        x = sharded(torch.empty(4, device="cuda"))
        return [inner(x.normal_(generator=generator)).tolist() for _ in range(2)]

    first, again, other = (ran(partial(program, *each)) for each in [(0, 1), (0, 9), (1, 1)])
    assert first == again != other
    assert first[0] != first[1]


def test_each_rank_draws_its_own_shard_and_the_same_replica():
    def program():
        torch.manual_seed(0)
        mesh = init_device_mesh("cuda", (2,))
        return [inner(dtensor.rand(4, device_mesh=mesh, placements=[each])).tolist() for each in layouts]

    layouts, drawn = (Shard(0), Replicate()), []
    try:
        for rank in range(2):
            join(rank, 2)
            drawn.append(ran(program))
    finally:
        join(0, 1)
    (shard, replica), (other_shard, other_replica) = drawn
    assert shard != other_shard and replica == other_replica


def test_the_devices_random_state_restores_plain_and_distributed_draws():
    def program():
        x = sharded(torch.ones(8, device="cuda"))
        state, drawn = torch.cuda.get_rng_state(), []
        for _ in range(2):
            drawn.append((inner(torch.rand_like(x)).tolist(), torch.rand(2, device="cuda").tolist()))
            torch.cuda.set_rng_state(state)
        return drawn

    first, second = ran(program)
    assert first == second


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_a_dtensors_dropout_mask_again(reentrant):
    def program():
        x = sharded(torch.ones(32, device="cuda")).requires_grad_()
        y = checkpoint(nn.functional.dropout, x, use_reentrant=reentrant)
        y.sum().backward()
        return inner(y).tolist(), inner(x.grad).tolist()

    values, gradient = ran(program)
    assert values == gradient and set(values) == {0, 2}


@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_is_split_by_its_heads(has_mask):
    def attend(x, mask):
        y = nn.functional.scaled_dot_product_attention(x, x, x, mask if has_mask else None)
        return y, *torch.autograd.grad(y, x, y)

    def program():
        mesh = init_device_mesh("cuda", (2,))
        x = DTensor.from_local(heads.cuda(), mesh, [Shard(1)]).requires_grad_()
        results = attend(x, DTensor.from_local(mask.cuda(), mesh))
        assert [each.placements for each in results] == [(Shard(1),)] * 2
        return [inner(each).cpu() for each in results]

    heads, mask = torch.randn(2, 2, 4, 8), torch.randn(2, 1, 4, 4)
    join(0, 2)
    try:
        results = clean(program)
    finally:
        join(0, 1)
    torch.testing.assert_close(results, list(attend(heads.requires_grad_(), mask)))


@wrappers
def test_a_wrapper_moves_under_a_mode_that_lets_it_go_first(wrap):
    class Declining(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return NotImplemented if {TwoTensor, DTensor} & set(types) else func(*args, **kwargs)

    def program():
        x = wrap(torch.ones(2, device="cuda"))
        with Declining():
            on_host = x.cpu()  # which waits, so the other stream may go ahead
            with torch.cuda.stream(torch.cuda.Stream()):
                x.mul_(2)
            return on_host.device.type, on_host.cuda().device.type

    assert clean(program) == ("cpu", "cuda")
