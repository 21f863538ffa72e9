"""Captured graphs: their values against the same work done directly, and their bugs beside correct twins."""

import contextlib
import gc
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import asyncgert as ag
from tests.frontends.torch.support import checked, clean, findings, kinds, lines, small_llama

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def with_bare_calls(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        result = work()
        graph.capture_end()
    return graph, result


def with_the_accelerator(work):
    graph = torch.accelerator.Graph()
    with torch.Stream(), graph:
        result = work()
    return graph, result


def on_the_npu(work):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(npu_graph=graph, pool=torch.npu.graph_pool_handle()):
        result = work()
    return graph, result


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("capture", [captured, with_bare_calls, with_the_accelerator, on_the_npu])
def test_a_capture_runs_nothing_and_a_replay_reads_what_is_there_by_then(capture, device):
    def program():
        module = torch.get_device_module()
        module.set_device(device)
        x, count = torch.ones(2, device=device), torch.zeros(2, device=device)

        def work():
            assert module.is_current_stream_capturing() and module.current_stream().is_capturing()
            return (x * 2)[1:] + count.add_(1)[:1]

        graph, y = capture(work)
        assert not module.is_current_stream_capturing()
        assert count.tolist() == [0, 0] and y.isnan().item()
        for step, value in enumerate([3, 5], 1):
            x.fill_(value)
            with module.device(0):
                graph.replay()
            assert y.item() == 2 * value + step

    clean(program, profile="ascend" if capture is on_the_npu else "cuda", devices=2)


# Values


def seeded(make):
    torch.manual_seed(0)
    return make()


def own_generator(x):
    generator = torch.Generator(x.device).manual_seed(1)
    return lambda: torch.poisson(x.abs(), generator) + torch.rand(4, generator=generator, device=x.device)


def batch_norm(x):
    norm = nn.BatchNorm1d(4).to(x.device)
    return lambda: [norm(x), *norm.buffers()]


def autocast(x):
    layer = nn.Linear(4, 4).to(x.device)
    return torch.autocast(x.device.type, torch.bfloat16)(lambda: layer(x))


def gradients(make, run=lambda model, x: model(x)):
    def prepare(x):
        model = make().to(x.device)
        return lambda: torch.autograd.grad(run(model, x).square().sum(), list(model.parameters()))

    return prepare


def dropping():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4), nn.Dropout())


def custom_kernel(x):
    out = torch.empty_like(x)

    def work():
        ag.torch_launch(lambda source, target: target.copy_(source * 2 + 1), [x], [out])
        return ag.torch_launch(lambda: out.cumsum(0), [out]), out

    return work


def grown(x):
    def work():
        longer = x.flatten().clone().resize_(40)
        longer[32:] = 1
        return torch.add(longer, 1, out=torch.empty(0, device=x.device))

    return work


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: lambda: nn.functional.dropout(x) + torch.randn(4, device=x.device),
        own_generator,
        batch_norm,
        autocast,
        custom_kernel,
        grown,
        lambda x: lambda: (x.T[::2].sort(), x.max(0), x.double().cumsum(1), x.cfloat().conj() * 1j),
        lambda x: lambda: x.masked_fill(x > 0, 2) * torch.tensor(3.0) + torch.arange(4, device=x.device),
        lambda x: lambda: x.clone().index_put_((x[:, 0].argsort()[:2],), x[:2] * 2),
        lambda x: lambda: nn.functional.one_hot(x.argmax(1), 4),
        gradients(dropping),
        gradients(dropping, lambda model, x: model(checkpoint(model, x, use_reentrant=False))),
        gradients(lambda: nn.LSTM(4, 4), lambda model, x: model(x)[0]),
        gradients(lambda: nn.TransformerEncoderLayer(4, 2, 8)),
        gradients(lambda: nn.Conv1d(8, 2, 3)),
    ],
)
def test_replays_give_the_values_of_direct_calls(prepare):
    def results(device):
        torch.manual_seed(0)
        inputs, x = torch.randn(3, 8, 4), torch.empty(8, 4, device=device)
        work, seen = prepare(x), []
        if device == "cuda":
            state = torch.get_rng_state()
            graph, outputs = captured(work)
            assert torch.equal(torch.get_rng_state(), state)
        for values in inputs:
            x.copy_(values)
            if device == "cuda":
                graph.replay()
            else:
                outputs = work()
            seen.append([each.detach().cpu().clone() for each in torch.utils._pytree.tree_leaves(outputs)])
        return seen

    assert_close(clean(results, "cuda"), results("cpu"))


@pytest.mark.check_torch
def test_indices_need_not_be_valid_before_the_first_replay():
    table = torch.arange(8.0, device="cuda").view(4, 2)
    indices = torch.empty(2, dtype=torch.long, device="cuda").fill_(1 << 40)
    graph, (rows, quotient) = captured(lambda: (table[indices], 6 // (indices - (1 << 40))))
    indices.copy_(torch.tensor([3, 0]))
    graph.replay()
    assert rows.tolist() == [[6, 7], [0, 1]] and quotient.tolist() == [-1, -1]


def test_copies_of_pinned_memory_happen_in_each_replay():
    def program(waits):
        source, target = torch.ones(2, pin_memory=True), torch.zeros(2, pin_memory=True)
        graph, _ = captured(lambda: target.copy_(source.cuda(non_blocking=True) * 2, non_blocking=True))
        assert target.tolist() == [0, 0]
        for value in 3, 5:
            source.fill_(value)
            graph.replay()
            if waits:
                torch.cuda.synchronize()
            assert target.tolist() == [2 * value] * 2

    clean(program, True)
    assert {race.ops for race in findings(program, False)} == {
        ("copy to the host", "tolist"),
        ("copy to the device", "fill_"),
    }


def test_pinned_memory_outlives_its_tensor_only_if_the_capture_made_it():
    def program(is_older):
        source = [torch.full((2,), 3.0).pin_memory()] if is_older else []
        graph, y = captured(
            lambda: (source[0] if is_older else torch.full((2,), 3.0).pin_memory()).cuda(non_blocking=True)
        )
        source.clear()
        graph.replay()
        return y.tolist()

    assert clean(program, False) == [3, 3]
    assert kinds(program, True) == ["use-after-free"]


@pytest.mark.parametrize("fetch", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu])
def test_a_captured_kernel_that_computes_on_the_host_is_unchecked(fetch):
    def program():
        x = torch.ones((), device="cuda")
        captured(lambda: ag.torch_launch(lambda each: each.fill_(fetch(each) + 1), writes=[x]))

    [entry] = ag.check_torch(program).unchecked
    assert "captured kernel" in entry


def test_a_whole_training_step_equals_the_cpus():
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        batches, x = torch.randn(4, 6, 4), torch.zeros(6, 4, device=device)
        labels = torch.arange(6, device=device) % 3
        optimiser = torch.optim.Adam(model.to(device).parameters(), lr=0.01, capturable=device == "cuda")

        def step():
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimiser.step()
            return loss.detach()

        x.copy_(batches[0])
        step()
        graph, loss = captured(step) if device == "cuda" else (None, None)
        losses = []
        for batch in batches[1:]:
            x.copy_(batch)
            losses.append((graph.replay() or loss if graph else step()).item())
        return losses, {name: value.cpu() for name, value in model.state_dict().items()}

    assert_close(clean(train, "cuda"), train("cpu"), atol=1e-5, rtol=1e-4)


def test_a_decoding_step_with_a_static_cache_equals_the_cpus():
    transformers = pytest.importorskip("transformers")

    @torch.no_grad()
    def decode(device):
        model = small_llama().to(device)
        cache = transformers.StaticCache(model.config, max_cache_len=8)
        token = model(torch.tensor([[1, 5, 9]], device=device), cache=cache).logits[:, -1:].argmax(2)

        def step():
            logits = model(token, cache=cache).logits
            token.copy_(logits.argmax(2))
            return logits

        if device == "cpu":
            return [step() for _ in range(3)]
        graph, logits = captured(step)
        return [graph.replay() or logits.cpu() for _ in range(3)]

    assert_close(clean(decode, "cuda"), decode("cpu"))


def train_in_parts(device, graphed, upload=torch.Tensor.to):
    torch.manual_seed(0)
    parts = [nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Sequential(nn.Linear(8, 8), nn.Dropout())]
    parts.append(nn.Linear(8, 2))
    model, batches = nn.Sequential(*parts).to(device), torch.randn(3, 5, 4)
    if graphed:
        samples = [(torch.ones(5, size, device=device, requires_grad=size == 8),) for size in (4, 8, 8)]
        make = torch.get_device_module().make_graphed_callables
        make(model, samples[0]) if graphed == "whole" else make(tuple(parts), tuple(samples))
    torch.manual_seed(1)  # the warm-up has drawn numbers
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        optimiser.zero_grad()
        model(upload(batch, device)).square().mean().backward()
        optimiser.step()
    return [each.detach().cpu() for each in model.parameters()]


@pytest.mark.parametrize(
    ("profile", "device", "graphed"),
    [("cuda", "cuda", "whole"), ("cuda", "cuda", "parts"), ("ascend", "npu", "parts")],
)
def test_graphed_callables_train_as_the_cpu_does(profile, device, graphed):
    report, parameters = checked(train_in_parts, device, graphed, profile=profile)
    assert not report.findings, str(report)
    assert_close(parameters, train_in_parts("cpu", None))
    assert any("replay" in str(span) for span in report.trace.spans)


def test_graphed_callables_must_wait_for_a_prefetched_batch():
    def upload(fixed, batch, device):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        with side:
            batch = batch.pin_memory().to(device, non_blocking=True)
        if fixed:
            main.wait_stream(side)
        batch.record_stream(main)
        return batch

    assert set(kinds(train_in_parts, "cuda", "parts", partial(upload, False))) == {"race"}
    clean(train_in_parts, "cuda", "parts", partial(upload, True))


@pytest.mark.check_torch
def test_memory_stays_flat_over_many_replays():
    x, side, source = torch.ones(8, device="cuda"), torch.cuda.Stream(), torch.ones(8, pin_memory=True)

    def work():
        side.wait_stream(torch.cuda.current_stream())
        with side:
            x.copy_(source, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        return x.sin() + 1

    graph, _ = captured(work)
    live = []
    for _ in range(2):
        for _ in range(700):  # which is enough to fill the trace
            graph.replay()
        torch.cuda.synchronize()
        gc.collect()
        live.append((sys.getallocatedblocks(), torch.cuda.memory_allocated()))
    assert live[1][0] - live[0][0] < 500 and live[1][1] == live[0][1]


# Bugs in replays


def test_a_replay_needs_its_inputs_alive():
    def program(fixed):
        x = torch.ones(4, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x + 1
        x = x.mul_(5) if fixed else x * 5
        graph.replay()
        return y.tolist()

    [finding] = findings(program, False)
    assert finding.kind == "use-after-free"
    assert "y = x + 1" in str(finding) and "graph.replay()" in str(finding)
    assert clean(program, True) == [6] * 4


def test_a_replay_follows_only_the_current_stream():
    def program(fixed):
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        graph, _ = captured(x.sum)
        with side:
            x.fill_(2)
        if fixed:
            torch.cuda.current_stream().wait_stream(side)
        graph.replay()

    assert [race.ops for race in findings(program, False)] == [("fill_", "sum")]
    clean(program, True)


def test_indices_pick_other_bytes_in_each_replay():
    def program(page):
        cache, side = torch.zeros(4, 8, device="cuda"), torch.cuda.Stream()
        pages = torch.zeros(1, dtype=torch.long, device="cuda")
        graph, _ = captured(lambda: cache[pages])
        for loading, reading in (0, 1), (2, page):
            with side:
                cache[loading].fill_(1)
            pages.fill_(reading)
            graph.replay()

    assert [race.ops for race in findings(program, 2)] == [("fill_", "index")]
    clean(program, 3)


def test_only_the_captured_waits_hold_inside_a_replay():
    def program(fixed):
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()

        def work():
            side.wait_stream(main := torch.cuda.current_stream())
            x.add_(1)
            if fixed:
                side.wait_stream(main)
            with side:
                total = x.sum()
            main.wait_stream(side)
            return total

        graph, total = captured(work)
        graph.replay()
        return total.item()

    assert [race.ops for race in findings(program, False)] == [("add_", "sum")]
    assert clean(program, True) == 8


@pytest.mark.check_torch
def test_a_stream_that_never_joins_runs_once_and_at_once():
    x, y, side = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda"), torch.cuda.Stream()

    def work():
        x.add_(10)
        with side:
            assert not torch.cuda.is_current_stream_capturing()
            y.add_(x + 1)

    graph, _ = captured(work)
    side.synchronize()
    graph.replay(), graph.replay()
    assert (x.item(), y.item()) == (20, 1)


@pytest.mark.parametrize("device", [0, 1])
def test_an_external_event_orders_each_replay_with_other_work(device):
    def program(fixed):
        torch.cuda.set_device(device)
        x, side, filled = torch.zeros(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Event(external=True)
        graph, total = captured(lambda: filled.wait() or x.sum())
        with side:
            x.fill_(2)
            if fixed:
                filled.record()
        graph.replay()
        return total.item()

    assert kinds(program, False, devices=2) == ["race"]
    assert clean(program, True, devices=2) == 8


@pytest.mark.check_torch
def test_external_events_time_a_replay():
    x = torch.ones(4, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph, _ = captured(lambda: (start.record(), x.sum(), end.record()))
    graph.replay()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def two_graphs(shares):
    x = torch.ones(4, device="cuda")
    first, a = captured(lambda: (x * 2).sin())
    second, b = captured(lambda: x + 1, pool=first.pool() if shares else None)
    return (first, second), (a, b, x)


def test_graphs_that_share_a_pool_must_not_overlap():
    def program(shares, waits):
        (first, second), _tensors = two_graphs(shares)
        first.replay()
        with torch.cuda.Stream() as side:
            if waits:
                side.wait_stream(torch.cuda.default_stream())
            second.replay()
        torch.cuda.synchronize()

    assert kinds(program, shares=True, waits=False) == ["race"]
    clean(program, shares=True, waits=True)
    clean(program, shares=False, waits=False)


def test_an_earlier_graph_overwrites_a_later_ones_output():
    def program(shares, order):
        graphs, (_a, b, _x) = two_graphs(shares)
        for index in order:
            graphs[index].replay()
        return b.tolist()

    [finding] = findings(program, True, [1, 0])
    assert finding.kind == "use-after-free" and "clone" in finding.fix
    assert clean(program, True, [0, 1]) == clean(program, False, [1, 0]) == [2] * 4


@pytest.mark.check_torch
@pytest.mark.parametrize("make", [lambda x: x * 2, lambda x: x.to("cuda", torch.float64, copy=True) * 2])
def test_a_graph_may_read_the_dropped_output_of_another_in_its_pool(make):
    x, pool = torch.ones(4, device="cuda"), torch.cuda.graph_pool_handle()
    first, middle = captured(partial(make, x), pool=pool)
    second, y = captured(middle.sum, pool=pool)
    first.replay()
    del middle
    second.replay()
    assert y.item() == 8


def test_a_pool_handle_of_an_earlier_check_is_no_other_graphs_pool():
    old = []
    ag.check_torch(lambda: old.append(torch.cuda.graph_pool_handle()))
    assert clean(lambda: captured(torch.ones(1, device="cuda").sum)[0].pool()) != old[0]


@pytest.mark.check_torch
@pytest.mark.parametrize("drop", [lambda graphs: graphs[0].reset(), list.clear])
def test_a_graphs_memory_comes_back_but_its_output_stays(drop):
    x = torch.ones(1 << 10, device="cuda")
    before = torch.cuda.memory_allocated()
    *graphs, y = captured(lambda: (x * 2).sin() + x)
    graphs[0].replay()
    drop(graphs)
    assert torch.cuda.memory_allocated() == before + y.nbytes
    assert_close(y.cpu(), torch.full((1 << 10,), 2.0).sin() + 1)


# Illegal calls


def unjoined(x, side):
    side.wait_stream(torch.cuda.current_stream())
    with side:
        x.add_(1)


def recorded():
    return torch.cuda.current_stream().record_event()


def nested(x, side):
    torch.cuda.CUDAGraph().capture_begin()


ILLEGAL = {
    "item": lambda x, side: x[0].item(),
    "tolist": lambda x, side: x.tolist(),
    "print": lambda x, side: repr(x),
    "branch": lambda x, side: bool(x.sum() > 0),
    "mask": lambda x, side: x[x > 0],
    "download": lambda x, side: x.cpu(),
    "upload": lambda x, side: torch.ones(4).cuda(non_blocking=True),
    "constant": lambda x, side: torch.tensor([1.0], device="cuda"),
    "blocking pinned copy": lambda x, side: x.copy_(torch.ones(4, pin_memory=True)),
    "device wait": lambda x, side: torch.cuda.synchronize(),
    "stream wait": lambda x, side: torch.cuda.current_stream().synchronize(),
    "stream query": lambda x, side: torch.cuda.current_stream().query(),
    "event wait": lambda x, side: recorded().synchronize(),
    "event query": lambda x, side: recorded().query(),
    "outside work": lambda x, side: torch.cuda.current_stream().wait_stream(side),
    "default stream joins": lambda x, side: torch.cuda.default_stream().wait_event(recorded()),
    "peer copy": lambda x, side: x.to(1),
    "unjoined": unjoined,
    "nested": nested,
    "other stream at the end": lambda x, side: torch.cuda.set_stream(side),
}


@pytest.mark.parametrize("call", ILLEGAL.values(), ids=ILLEGAL)
def test_an_illegal_call_raises_and_is_found_and_the_device_goes_on(call):
    def program():
        x, side, graph = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(graph):
            x.mul_(7)
            call(x, side)
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        with pytest.raises(RuntimeError, match="has failed"):
            graph.replay()
        with torch.cuda.graph(graph):
            x.mul_(2)
        graph.replay()
        assert x.tolist() == [2] * 4

    [finding] = findings(program, devices=2)
    assert finding.kind == "illegal-capture"
    assert all(file == __file__ for file, _ in finding.sites)


def test_an_illegal_call_that_ends_the_program_gives_the_report():
    def program(is_careful):
        counts = torch.tensor([0.0, 4.0], device="cuda")

        def mean():
            if is_careful and torch.cuda.is_current_stream_capturing():
                return counts.sum() / (counts > 0).sum()
            return counts[counts > 0].mean()

        assert mean().item() == 4
        graph, result = captured(mean)
        counts.fill_(3)
        graph.replay()
        return result.item()

    report = ag.check_torch(partial(program, False))
    assert [lines(each) for each in report.findings] == [["return counts[counts > 0].mean()"]]
    assert "the rest of the program" in report.unchecked[0]
    assert clean(program, True) == 3


@pytest.mark.check_torch(expect="illegal-capture")
def test_the_default_stream_cannot_be_captured():
    torch.cuda.CUDAGraph().capture_begin()


@pytest.mark.check_torch(devices=2, expect="illegal-capture")
def test_a_replay_cannot_be_captured():
    graph, _ = captured(torch.ones(1, device="cuda").sum)
    captured(graph.replay)


def test_a_swallowed_error_still_fails_the_capture():
    def work(x):
        with contextlib.suppress(RuntimeError):
            x.item()

    report = ag.check_torch(lambda: captured(partial(work, torch.ones(1, device="cuda"))))
    assert [each.kind for each in report.findings] == ["illegal-capture"] and report.unchecked


@pytest.mark.parametrize("overrides", [False, True])
def test_a_backward_pass_cannot_use_an_accumulator_of_the_default_stream(overrides):
    def program(keeps_loss):
        weight = torch.ones(4, device="cuda", requires_grad=True)
        kept = [weight.square().sum()] * keeps_loss
        graph, _ = captured(lambda: (weight * 3).sum().backward())
        graph.replay()
        assert weight.grad.tolist() == [3] * 4 and len(kept) == keeps_loss

    torch.autograd.graph.set_override_stale_capture_stream(overrides)
    try:
        clean(program, False)
        report = ag.check_torch(partial(program, True))
    finally:
        torch.autograd.graph.set_override_stale_capture_stream(False)
    assert [each.kind for each in report.findings] == ([] if overrides else ["illegal-capture"])


@pytest.mark.parametrize(
    ("mode", "is_listed"), [("global", True), ("thread_local", True), ("relaxed", False)]
)
def test_a_wait_for_other_work_is_unchecked_unless_the_capture_is_relaxed(mode, is_listed):
    def program():
        x, side = torch.ones(1, device="cuda"), torch.cuda.Stream()
        captured(lambda: side.synchronize() or x.sum(), capture_error_mode=mode)

    report = ag.check_torch(program)
    assert not report.findings and ["relaxed" in each for each in report.unchecked] == [True] * is_listed


def test_the_npu_refuses_a_stream_that_is_not_joined():
    def program(fixed):
        x, side = torch.ones(4, device="npu"), torch.npu.Stream()

        def work():
            side.wait_stream(main := torch.npu.current_stream())
            with torch.npu.stream(side):
                x.mul_(2)
            if fixed:
                main.wait_stream(side)

        on_the_npu(work)[0].replay()
        return x.tolist()

    [finding] = ag.check_torch(partial(program, False), "ascend").findings
    assert (finding.kind, lines(finding)[0]) == ("illegal-capture", "x.mul_(2)")
    assert clean(program, True, profile="ascend") == [2] * 4


@pytest.mark.parametrize(("profile", "expected"), [("cuda", []), ("ascend", ["illegal-capture"])])
def test_only_the_npu_refuses_the_default_stream_during_a_capture(profile, expected):
    def work(x):
        x.sum()
        with torch.get_device_module().default_stream():
            x.sum()

    report = ag.check_torch(lambda: with_the_accelerator(partial(work, torch.ones(1, device=0))), profile)
    assert [each.kind for each in report.findings] == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.npu.ExternalEvent(),
        lambda: torch.npu.graph_task_group_begin(torch.npu.current_stream()),
        lambda: torch.npu.graph_task_update_begin(torch.npu.current_stream(), None),
        lambda: torch.npu.NPUGraph().update([]),
    ],
)
def test_changing_an_npu_graph_is_refused(call):
    with pytest.raises(ag.UnsupportedError, match="Cannot check"):
        ag.check_torch(call, "ascend")


@pytest.mark.check_torch
def test_calls_in_the_wrong_order_say_what_to_do():
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    for call in graph.replay, graph.pool, graph.capture_end:
        with pytest.raises(RuntimeError, match=r"not be(en|ing) captured"):
            call()
    with pytest.raises(TypeError, match="Expected a graph"):
        torch.cuda.graph(None)
    with pytest.raises(TypeError, match="graph_pool_handle"):
        graph.capture_begin(pool=graph)
    with pytest.raises(RuntimeError, match="capture_error_mode"):
        graph.capture_begin(capture_error_mode="lax")
    with torch.cuda.graph(graph):
        x.add_(1)
        with pytest.raises(RuntimeError, match="capture_end"):
            graph.reset()
    with pytest.raises(RuntimeError, match="reset"), torch.cuda.graph(graph):
        pass
    graph.reset()
    with pytest.warns(UserWarning, match="empty"), torch.cuda.graph(graph):
        pass
    graph.replay()
    assert x.item() == 1


def test_an_error_of_the_program_passes_through_a_capture():
    def program():
        x = torch.ones(4, device="cuda")
        captured(lambda: x.add_(1) @ x[:3])

    with pytest.raises(RuntimeError, match="size"):
        ag.check_torch(program)


def test_a_capture_that_never_ends_is_unchecked_and_its_graph_is_of_no_use_later():
    graph = clean(lambda: captured(torch.ones(1, device="cuda").sum)[0])
    with pytest.raises(ag.UnsupportedError, match="earlier check"):
        ag.check_torch(graph.replay)

    def program():
        with torch.cuda.Stream():
            torch.cuda.CUDAGraph().capture_begin()
            torch.ones(1, device="cuda")

    assert ag.check_torch(program).unchecked == ["a capture that never ended"]
