"""Programs that use several devices in one process."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import asyncgert as ag
from tests.frontends.torch import support
from tests.frontends.torch.support import lines, small_llama

checked, clean, findings, kinds = (
    partial(each, devices=2) for each in (support.checked, support.clean, support.findings, support.kinds)
)
on_two = pytest.mark.check_torch(devices=2)


@on_two
def test_the_current_device_decides_what_cuda_alone_means():
    def places():
        made = torch.ones(1, device="cuda"), torch.ones(1).cuda(), torch.tensor([1], device="cuda")
        others = torch.cuda.current_device(), torch.accelerator.current_device_index()
        streams = torch.cuda.Stream(), torch.Stream(), torch.cuda.current_stream()
        return {*(each.device.index for each in (*made, *streams)), *others}

    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    x = torch.ones(1, device=1)
    assert (x.device, x.get_device(), (x + 1).device.index) == (torch.device("cuda:1"), 1, 1)
    for context in (
        torch.cuda.device(1),
        torch.cuda.device("cuda:1"),
        torch.cuda.device_of(x),
        torch.accelerator.device_index(1),
        torch.cuda.stream(torch.cuda.Stream(1)),
    ):
        with context:
            assert places() == {1}
        assert places() == {0}
    assert x.cuda().device.index == 0
    torch.cuda.set_device(1)
    with torch.cuda.device(-1), torch.cuda.device_of(torch.ones(1)):
        assert places() == {1}
    torch.accelerator.set_device_index(0)
    assert places() == {0}


@on_two
def test_each_device_has_its_own_streams():
    first, second = torch.cuda.Stream(0), torch.cuda.Stream(1)
    assert torch.cuda.default_stream(0) != torch.cuda.default_stream(1)
    with torch.cuda.stream(first), torch.cuda.stream(second):
        assert [torch.cuda.current_stream(index) for index in (0, 1)] == [first, second]
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.cuda.current_stream).result() == torch.cuda.default_stream(0)
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1)
    with torch.cuda.stream(second):
        torch.cuda.set_stream(first)
    assert torch.cuda.current_stream() == torch.cuda.default_stream(0)
    assert [torch.cuda.Stream(1) for _ in range(32)][-1] == second
    assert torch.cuda.Stream(0) != first
    torch.ones(1, device="cuda")


@on_two
def test_each_device_has_its_own_memory():
    x = torch.ones(1 << 16, device="cuda:1")
    assert [torch.cuda.memory_allocated(index) for index in (0, 1)] == [0, x.nbytes]
    assert torch.cuda.mem_get_info(1)[0] < torch.cuda.mem_get_info(0)[0]
    assert torch.cuda.memory_summary(0) != torch.cuda.memory_summary(1)
    del x
    assert torch.accelerator.memory_allocated(1) == 0
    assert [torch.cuda.max_memory_allocated(index) for index in (0, 1)] == [0, 1 << 18]


@pytest.mark.parametrize(("waited_for", "expected"), [(0, ["race"]), (1, [])])
def test_a_synchronise_waits_for_one_device(waited_for, expected):
    def program():
        host = torch.ones(4, device="cuda:1").to("cpu", non_blocking=True)
        torch.cuda.synchronize(waited_for)
        host.tolist()

    assert kinds(program) == expected


@on_two
def test_an_event_belongs_to_the_device_that_first_records_it():
    first, second = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    host = torch.ones(4, device="cuda:1").to("cpu", non_blocking=True)
    second.record(torch.cuda.current_stream(1))
    assert second.device == torch.device("cuda:1")
    with pytest.raises(RuntimeError, match="does not match"):
        second.record()
    second.wait()
    first.record()
    first.synchronize()
    assert host.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="on one device"):
        first.elapsed_time(second)


@pytest.mark.parametrize("device", [0, 1])
def test_a_wait_before_the_record_is_pointed_out_on_any_device(device):
    def program():
        torch.cuda.set_device(device)
        ready, side = torch.cuda.Event(), torch.cuda.Stream()
        side.wait_event(ready)
        x = torch.ones(4, device="cuda")
        ready.record()
        with side:
            x.sum()

    report, _ = checked(program)
    assert [finding.kind for finding in report.findings] == ["race"]
    assert "'ready'" in str(report)


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="cuda:2"),
        lambda: torch.ones(1).cuda(2),
        lambda: torch.ones(1, device=0).to(2),
        lambda: torch.cuda.set_device(2),
        lambda: torch.cuda.device(2),
        lambda: torch.cuda.Stream(2),
        lambda: torch.cuda.synchronize(2),
        lambda: torch.cuda.memory_allocated(2),
        lambda: torch.cuda.get_device_name(2),
        lambda: torch.accelerator.current_stream(2),
    ],
)
def test_a_device_that_does_not_exist_is_refused_and_the_others_go_on(use):
    def program():
        with pytest.raises(ag.UnsupportedError, match=r"cuda:2.*--devices 3"):
            use()
        assert torch.ones(2, device="cuda").to(1).sum().item() == 2

    report = ag.check_torch(program, devices=2)
    assert not report.findings and "cuda:2" in report.unchecked[0]


@pytest.mark.parametrize("devices", [0, -1, 1.5, "2", None])
def test_a_wrong_count_of_devices_is_refused(devices):
    with pytest.raises(ag.DeviceError, match="`devices`"):
        ag.check_torch(print, devices=devices)


@on_two
def test_an_operator_cannot_mix_devices():
    x, y = torch.ones(2, device=0), torch.ones(2, device=1)
    for mix in torch.add, torch.dot, lambda *both: torch.cat(both):
        with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
            mix(x, y)
    assert (x + y.to(x)).tolist() == [2, 2]


def saved_and_loaded(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def assigned(x):
    target = torch.zeros(2, device=1)
    target[:] = x
    return target


MOVES = [
    lambda x: x.to("cuda:1"),
    lambda x: x.cuda(1, non_blocking=True),
    lambda x: x.to(1, torch.float64).float(),
    lambda x: x.type_as(torch.ones(1, device=1)),
    lambda x: torch.as_tensor(x, device=1),
    lambda x: torch.empty_like(x, device=1).copy_(x),
    assigned,
]


@on_two
@pytest.mark.parametrize("move", MOVES)
def test_a_copy_reaches_the_other_device_and_its_gradient_comes_back(move):
    x = torch.tensor([1.0, 2.0], device=0, requires_grad=True)
    y = move(x * 3)
    (y * y).sum().backward()
    assert (y.device.index, y.tolist()) == (1, [3, 6])
    assert (x.grad.device.index, x.grad.tolist()) == (0, [18, 36])


@on_two
def test_saving_and_copying_keep_the_device():
    x = torch.ones(2, device=1)
    assert copy.deepcopy(x).device == saved_and_loaded(x).device == x.new_zeros(1).device == x.device
    assert saved_and_loaded(x, map_location={"cuda:1": "cuda:0"}).device.index == 0


@pytest.mark.parametrize(("profile", "kind"), [("cuda", "cuda"), ("ascend", "npu")])
@pytest.mark.parametrize("busy", ["source", "target"])
def test_a_copy_follows_only_the_current_streams(profile, kind, busy):
    def program(fixed):
        module = getattr(torch, kind)
        tensors = {"source": torch.zeros(4, device=f"{kind}:0"), "target": torch.zeros(4, device=f"{kind}:1")}
        device = tensors[busy].device
        side = module.Stream(device)
        side.wait_stream(module.current_stream(device))
        with module.stream(side):
            tensors[busy].fill_(1)
        if fixed:
            module.current_stream(device).wait_stream(side)
        tensors["target"].copy_(tensors["source"])
        return tensors["target"].tolist()

    [race] = findings(program, False, profile=profile)
    assert race.ops == ("fill_", "copy to device 1")
    assert clean(program, True, profile=profile) == [float(busy == "source")] * 4


@pytest.mark.parametrize(("profile", "kind", "expected"), [("cuda", "cuda", ["race"]), ("ascend", "npu", [])])
def test_only_on_the_npu_does_the_host_wait_for_a_copy_between_devices(profile, kind, expected):
    def program(fixed):
        module = getattr(torch, kind)
        y, side = torch.ones(4, device=kind).to(1), module.Stream(1)
        if fixed:
            side.wait_stream(module.current_stream(1))
        with module.stream(side):
            y.sum()
        side.synchronize()

    assert kinds(program, False, profile=profile) == expected
    clean(program, True, profile=profile)


def test_a_copy_does_not_hold_back_its_source():
    def program(fixed):
        x, side = torch.ones(4, device=0), torch.cuda.Stream(0)
        side.wait_stream(torch.cuda.current_stream())
        with side:
            x.to(1)
        if fixed:
            x.record_stream(side)
        del x
        torch.zeros(4, device=0)

    assert kinds(program, False) == ["use-after-free"]
    clean(program, True)


def test_a_fix_names_the_default_stream_of_the_right_device():
    def program():
        x, side = torch.ones(4, device=1), torch.cuda.Stream(1)
        with side:
            x.sum()

    [race] = findings(program)
    assert "`side.wait_stream(torch.cuda.default_stream(1))`" in race.fix


def test_workers_on_streams_of_their_own_must_be_waited_for():
    def program(fixed):
        def square(device):
            with torch.cuda.stream(own := torch.cuda.Stream(device)):
                result = torch.full((4,), 3.0).cuda().square()
            if fixed:
                own.synchronize()
            return result

        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(square, [0, 1]))
        assert [(each.device.index, each.tolist()) for each in results] == [(0, [9] * 4), (1, [9] * 4)]

    racy, fixed = (ag.check_torch(partial(program, each), devices=2) for each in (False, True))
    assert {(finding.kind, finding.ops) for finding in racy.findings} == {("race", ("pow", "tolist"))}
    assert not fixed.findings and ["another thread" in each for each in fixed.unchecked] == [True]


@on_two
def test_an_external_stream_of_a_handle_is_that_stream():
    side = torch.cuda.Stream(1)
    with side:
        x = torch.ones(4, device="cuda")
    same = torch.cuda.ExternalStream(side.cuda_stream, device=1)
    assert same == side == torch.cuda.get_stream_from_external(side.cuda_stream)
    with same:
        assert x.tolist() == [1] * 4
    assert torch.cuda.ExternalStream(0, device=1) == torch.cuda.default_stream(1)
    with torch.cuda.device(1):
        assert torch.cuda.ExternalStream(0) == torch.cuda.default_stream(1)


# Backward passes


def test_a_backward_pass_crosses_devices_on_the_forward_streams():
    def program(reads_on_side):
        weight, side = torch.ones(4, device=0, requires_grad=True), torch.cuda.Stream(1)
        shared = weight.exp()
        with side:
            far = shared.to(1)
            loss = (far.sin() + far.cos()).sum().to(0)
        (loss + shared.sum()).backward()
        with torch.cuda.stream(torch.cuda.Stream(0) if reads_on_side else None):
            return weight.grad.tolist()

    report, gradient = checked(program, False)
    assert not report.findings and not report.warnings
    tracks = {span.name: span.track for span in report.trace.spans}
    assert tracks["mul in SinBackward0"] == "side:1"
    assert tracks["mul in ExpBackward0"] == "default"
    e = torch.ones(4).exp()
    assert gradient == pytest.approx(((e.cos() - e.sin() + 1) * e).tolist())
    assert kinds(program, True)[0] == "race"


def test_gradients_for_a_node_on_another_device_are_summed_by_their_producer():
    def program():
        weight, side = torch.ones(4, device=0, requires_grad=True), torch.cuda.Stream(1)
        with side:
            _, far = nn.parallel._functions.Broadcast.apply([0, 1], weight)
            loss = (far * 2).sum() + (far * 3).sum() + (far * 4).sum()
            loss.backward()
        return weight.grad.tolist()

    report, gradient = checked(program)
    assert not report.findings and gradient == [9] * 4
    assert [span.track for span in report.trace.spans if span.name.endswith("of gradients")] == ["side:1"] * 2


def train(model, inputs, place=lambda x: x, steps=2):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        model(place(inputs)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
    return [each.detach().cpu() for each in model.parameters()]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(7, 4)


def test_a_model_on_two_devices_trains_as_on_the_cpu():
    def program():
        model, inputs = network()
        model[0].cuda(0), model[2].cuda(1)
        model[2].register_forward_pre_hook(lambda _, args: args[0].to(1))
        return train(model, inputs, torch.Tensor.cuda)

    assert_close(clean(program), train(*network()))


@pytest.mark.parametrize(
    ("devices", "place", "options"),
    [
        (2, torch.clone, {}),
        (2, lambda x: x.pin_memory(), {"output_device": 1}),
        (3, lambda x: x.cuda().requires_grad_(), {}),
        (3, torch.clone, {"device_ids": [2, 1]}),
        (1, torch.clone, {}),
    ],
)
def test_data_parallel_trains_as_the_cpu_does(devices, place, options):
    def program():
        model, inputs = network()
        model.to(options.get("device_ids", [0])[0])
        return train(nn.DataParallel(model, **options), inputs, place)

    report, parameters = support.checked(program, devices=devices)
    assert not report.findings, str(report)
    assert_close(parameters, train(*network()))
    products = {span.track for span in report.trace.spans if span.name == "mm in AddmmBackward0"}
    assert len(products) == len(options.get("device_ids", range(devices)))


def test_data_parallel_gives_zeros_to_a_parameter_that_is_not_used():
    def program():
        model, inputs = network()
        model.spare = nn.Parameter(torch.ones(3))
        nn.DataParallel(model.cuda())(inputs).sum().backward()
        return model.spare.grad.tolist(), model[2].bias.grad.tolist()

    assert clean(program) == ([0] * 3, [7] * 2)


def test_data_parallel_without_the_wait_for_its_uploads_has_a_race(monkeypatch):
    def program():
        monkeypatch.setattr(torch.Stream, "wait_stream", lambda self, other: None)
        model, inputs = network()
        nn.DataParallel(model.cuda())(inputs)

    races = findings(program)
    assert races and {(race.kind, race.ops) for race in races} == {("race", ("copy to the device", "addmm"))}
    assert "DataParallel" in lines(races[0])[0]


@on_two
def test_the_copies_of_torch_cuda_comm():
    from torch.cuda import comm

    x = torch.arange(6.0, device=0)
    parts = comm.scatter(x, [0, 1], chunk_sizes=[2, 4])
    assert [(each.device.index, each.tolist()) for each in parts] == [(0, [0, 1]), (1, [2, 3, 4, 5])]
    assert comm.gather(parts, destination="cpu").tolist() == x.tolist()
    assert comm.gather(parts, out=torch.empty(6, device=1)).tolist() == x.tolist()
    assert comm.scatter(x, out=[torch.empty(3, device=index) for index in (0, 1)])[1].tolist() == [3, 4, 5]
    assert comm.broadcast(x, out=[torch.empty(6, device=1)])[0].tolist() == x.tolist()
    assert comm.reduce_add(comm.broadcast(x, [0, 1]), 1).tolist() == (2 * x).tolist()
    with pytest.raises(RuntimeError, match="shape"):
        comm.gather([torch.ones(1, 3, device=0), torch.ones(1, 1, device=1)])
    with pytest.raises(RuntimeError, match="sizes"):
        comm.scatter(x, [0, 1], chunk_sizes=[2, 2, 2])
    with pytest.raises(RuntimeError, match="stream"):
        comm.scatter(x, [0, 1], streams=[torch.cuda.Stream(0)] * 2)


BY_LAYER = {f"model.{name}": 0 for name in ("embed_tokens", "rotary_emb", "layers.0")}
BY_LAYER |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)


@pytest.mark.parametrize(
    "options", [{"device_map": BY_LAYER}, {"device_map": "auto", "max_memory": {0: 15_000, 1: 40_000}}]
)
def test_a_device_map_over_two_devices_gives_the_cpus_values(tmp_path, options):
    pytest.importorskip("accelerate")
    original = small_llama()
    original.save_pretrained(tmp_path)

    def use(model):
        tokens = torch.tensor([[1, 5, 9]], device=model.device)
        text = model.generate(tokens, max_new_tokens=2, do_sample=False)
        output = model.train()(tokens, labels=tokens)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return [each.detach().cpu() for each in (text, output.logits, *model.parameters())]

    def program():
        # With a GPU in sight, transformers would download kernels for it.
        model = type(original).from_pretrained(tmp_path, use_kernels=False, **options)
        assert {str(each.device) for each in model.parameters()} == {"cuda:0", "cuda:1"}
        return use(model)

    assert_close(clean(program), use(original))
