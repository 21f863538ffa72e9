"""Backward passes, optimisers and the rest of what training scripts use."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.frontends.torch import programs
from tests.frontends.torch.support import checked, clean, findings


class NoteStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen.append(torch.cuda.current_stream())
        return gradient + torch.zeros(gradient.shape, device=gradient.device), None


def branches(weight, then=lambda x: x):
    """One branch on each of two side streams, joined on the current one."""
    main, left, right = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    shared, results = weight.exp(), []
    for stream, function in (left, torch.sin), (right, torch.cos):
        stream.wait_stream(main)
        shared.record_stream(stream)
        with torch.cuda.stream(stream):
            results.append(then(function(shared)))
        results[-1].record_stream(main)
    main.wait_stream(left)
    main.wait_stream(right)
    return (results[0] + results[1]).sum(), [left, right]


def test_backward_operators_run_on_their_forward_streams():
    def program():
        weight, seen = torch.ones(4, device="cuda", requires_grad=True), []
        loss, streams = branches(weight, lambda x: NoteStream.apply(x, seen))
        loss.backward()
        assert seen == streams[::-1]
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        return weight.grad.tolist()

    report, result = checked(program)
    assert not report.findings and not report.warnings
    tracks = {span.name: span.track for span in report.trace.spans}
    assert tracks["mul in SinBackward0"] == "left"
    assert tracks["mul in CosBackward0"] == "right"
    assert tracks["add of gradients"] == tracks["mul in ExpBackward0"] == "default"
    e = torch.ones(4).exp()
    assert result == pytest.approx(((e.cos() - e.sin()) * e).tolist())


def test_grad_and_double_backward_order_their_caller():
    def program():
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            weight = torch.ones(4, device="cuda", requires_grad=True)
            middle = weight * 2
            loss = middle.pow(3).sum()
        (first,) = torch.autograd.grad(loss, middle, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), weight)
        return first.tolist(), second.tolist()

    assert clean(program) == ([12] * 4, [24] * 4)


def test_a_tensor_saved_for_backward_must_not_be_rewritten_from_another_stream():
    def program():
        weight, x = programs.settled(1, 2)
        (weight.requires_grad_() * x).sum().backward()
        with torch.cuda.stream(torch.cuda.Stream()):
            x.zero_()

    assert [finding.ops for finding in findings(program)] == [("mul in MulBackward0", "zero_")]


def test_hooks_see_the_stream_of_their_node_and_callbacks_that_of_the_caller():
    def program():
        seen, side = [], torch.cuda.Stream()

        def note(*args):
            seen.append(torch.cuda.current_stream())

        with torch.cuda.stream(side):
            y = torch.ones(2, device="cuda", requires_grad=True).exp()
            y.register_hook(note)
            y.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(note))
            loss = y.sum()
        loss.backward()
        return seen == [side, torch.cuda.default_stream()]

    assert clean(program)


class Mixed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.embedding = nn.Embedding(10, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.recurrent = nn.GRU(8, 8, batch_first=True)
        self.convolution = nn.Sequential(
            nn.Conv1d(5, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool1d(2), nn.Flatten()
        )

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(5, device=tokens.device)
        x = checkpoint(self.attention, self.embedding(tokens), mask, use_reentrant=self.reentrant)
        return self.convolution(self.recurrent(x)[0])


@pytest.mark.parametrize(
    ("optimizer", "options", "reentrant"),
    [
        (torch.optim.Adam, {}, False),
        (torch.optim.AdamW, {"fused": True}, True),
        (torch.optim.RMSprop, {}, False),
    ],
)
def test_a_mixed_model_trains_as_on_the_cpu(optimizer, options, reentrant):
    def program(device):
        torch.manual_seed(0)
        model = copy.deepcopy(Mixed(reentrant).to(device))
        batches = [(torch.randint(10, (3, 5), device=device), torch.arange(3).to(device))] * 2
        return programs.train(model, optimizer(model.parameters(), **options), batches)

    assert clean(program, "cuda") == program("cpu")


def test_an_optimiser_takes_its_foreach_path_and_hides_no_race():
    def program():
        model = nn.Linear(2, 2).cuda()
        model(torch.ones(2, device="cuda")).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.optim.SGD(model.parameters()).step()

    assert ("_foreach_mul_", "_foreach_add_") in [finding.ops for finding in findings(program)]


def test_autocast_and_gradient_scaling():
    def program(device):
        model, scaler = programs.classifier(device), torch.amp.GradScaler(device, init_scale=4)
        optimizer = torch.optim.SGD(model.parameters())
        with torch.autocast(device, torch.bfloat16):
            output = model(torch.randn(4, 8, device=device))
            assert torch.is_autocast_enabled(device)
        scaler.scale(output.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return output.dtype, model[0].weight.tolist()

    result = clean(program, "cuda")
    assert result == program("cpu")
    assert result[0] == torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_loader_with_a_worker_and_a_pinning_thread():
    def program():
        batches = list(programs.loader(num_workers=1, pin_memory=True))
        assert all(tensor.is_pinned() for batch in batches for tensor in batch)
        return sum(targets.numel() for _, targets in programs.prefetched(batches))

    assert clean(program) == 24
