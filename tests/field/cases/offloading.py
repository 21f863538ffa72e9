"""Training with activations, weights or the optimiser's state on the host."""

from functools import partial

import torch

from tests.field import Edit, case
from tests.field import training as job
from tests.field.plugins.vision_operators import declare_operators
from tests.field.uses import STALL, stall_here

TRL = "trl.models.activation_offloading"
ON_A_SIDE_STREAM = ("race", "activation_offloading.py")


def assert_trains_under(manager):
    model = job.new_model().cuda()
    optimizer = job.sgd(model.parameters())
    for batch in job.batches().cuda():
        optimizer.zero_grad()
        stall_here()
        with manager:
            loss = job.loss_of(model(batch))
        loss.backward()
        optimizer.step()
    job.assert_equal(model.parameters(), job.trained_alone())


@case("trl==1.20.0", plant=Edit(TRL, "self.s0.wait_stream(self.s1)"))
def trl():
    from accelerate import PartialState
    from trl.models.activation_offloading import OffloadActivations

    PartialState()
    assert_trains_under(OffloadActivations(max_fwd_stash_size=2))


@case("trl==1.13.0", name="trl_1_13_on_a_side_stream", finds=ON_A_SIDE_STREAM, stall=STALL)
@case("trl==1.20.0", plant=Edit(TRL, "self.s1.wait_stream(self.s0)"))
def trl_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        trl()


TORCHTUNE = {
    "release": "torchtune==0.6.1",
    "beside": ("torchao==0.11.0", "torchvision==0.28.0"),
    "prepare": declare_operators,
}
TUNE = "torchtune.training._activation_offloading"


@case(**TORCHTUNE, plant=Edit(TUNE, "self.s1.wait_stream(self.s0)"))
def torchtune():
    from torchtune.training import OffloadActivations

    assert_trains_under(OffloadActivations(max_fwd_stash_size=2))


@case(
    **TORCHTUNE,
    finds=ON_A_SIDE_STREAM,
    fix=Edit(TUNE, "torch.cuda.default_stream()", "torch.cuda.current_stream()"),
    stall=STALL,
)
def torchtune_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torchtune()


def assert_optimizes(offloaded):
    model, sgd = job.new_model().cuda(), {"lr": job.RATE, "momentum": 0.5}
    job.train(model, offloaded(model.parameters(), torch.optim.SGD, **sgd), job.batches().cuda())
    job.assert_equal(model.parameters(), job.trained_alone())


@case("torchao==0.18.0", plant=Edit("torchao.optim.cpu_offload", "p_device.grad.record_stream(self.stream)"))
def torchao_optimizer():
    from torchao.optim import CPUOffloadOptimizer

    assert_optimizes(partial(CPUOffloadOptimizer, offload_gradients=True, minimal_size=job.WIDTH + 1))


@case(
    "pytorch-optimizer==4.1.1",
    plant=Edit(
        "pytorch_optimizer.optimizer.utils.offload", "torch.cuda.current_stream().wait_stream(self.stream)"
    ),
)
def pytorch_optimizer():
    from pytorch_optimizer import CPUOffloadOptimizer

    assert_optimizes(CPUOffloadOptimizer)


@case(
    "ramtorch==1.11.0",
    plant=Edit("ramtorch.modules.linear", "transfer_stream.wait_event(compute_forward_start_event)"),
)
def ramtorch_linear():
    from ramtorch.helpers import replace_linear_with_ramtorch

    model = replace_linear_with_ramtorch(job.new_model(), device="cuda")
    model.load_state_dict(job.new_model().state_dict())
    optimizer = job.sgd(model.parameters())
    for batch in job.batches().cuda():
        optimizer.zero_grad()
        job.loss_of(model(batch)).backward()
        torch.cuda.synchronize()  # the gradients are still on their way to the host
        optimizer.step()
    job.assert_equal(model.parameters(), job.trained_alone())


@case(
    "monai==1.6.2",
    plant=Edit(
        "monai.apps.generation.maisi.networks.autoencoderkl_maisi",
        "outputs[k + 1].cpu()",
        "outputs[k + 1].to('cpu', non_blocking=True)",
    ),
)
@torch.no_grad()
def monai_convolution():
    """Pieces that are 500 long or more are joined on the host."""
    from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiConvolution

    layer, volume = (
        MaisiConvolution(3, 1, 1, num_splits=2, dim_split=0, print_info=False),
        torch.randn(1, 1, 8, 500, 2),
    )
    expected = layer(volume)
    job.assert_equal([layer.cuda()(volume.cuda())], [expected], 1e-2)


@case(
    "torchgpipe==0.0.7",
    options={"devices": 2},
    plant=Edit("torchgpipe.copy", "wait_stream(next_stream, prev_stream)"),
)
def torchgpipe():
    from torchgpipe import GPipe

    model = GPipe(job.new_model(), balance=[2, 2], chunks=2)
    job.train(model, job.sgd(model.parameters()), job.batches().cuda())
    job.assert_equal(model.parameters(), job.trained_alone())
