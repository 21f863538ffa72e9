"""FairScale: its sharded data parallelism, its pipeline over two devices, and its offloading."""

import torch
from torch import nn

from tests.field import SLEEP, Edit, case
from tests.field import training as job

RELEASE = "fairscale==0.4.13"
FSDP = "fairscale.nn.data_parallel.fully_sharded_data_parallel"
OFFLOAD = "fairscale.experimental.nn.offload"


def train_fsdp(model, tolerance=job.TOLERANCE, **options):
    from fairscale.nn import FullyShardedDataParallel

    inner = [FullyShardedDataParallel(layer, **options) for layer in model[:-1]]
    model = FullyShardedDataParallel(nn.Sequential(*inner, model[-1]), **options)
    job.train(model, job.sgd(model.parameters()), [batch for (batch,) in job.own_batches()])
    job.assert_equal(model.state_dict().values(), job.trained_alone(), tolerance)


@case(
    RELEASE,
    ranks=(2,),
    plant=Edit(FSDP, 'self._streams["post_backward"].wait_stream(torch.cuda.current_stream())'),
)
def fsdp():
    job.join_ranks()
    train_fsdp(job.new_model().cuda())


@case(RELEASE, ranks=(2,), plant=Edit(FSDP, "torch.cuda.current_stream().synchronize()"))
def fsdp_offloaded():
    job.join_ranks()
    train_fsdp(job.new_model(), 0.01, mixed_precision=True, move_params_to_cpu=True)


@case(
    RELEASE,
    options={"devices": 2},
    plant=Edit("fairscale.nn.pipe.stream", "as_cuda(source).wait_stream(as_cuda(target))"),
)
def pipeline():
    from fairscale.nn import Pipe

    model = Pipe(job.new_model(), balance=[2, 2], devices=[0, 1], chunks=4)
    job.train(model, job.sgd(model.parameters()), job.batches().cuda())
    job.assert_equal(model.parameters(), job.trained_alone())


@case(
    RELEASE,
    finds=("race", "offload.py"),
    fix=(
        Edit(OFFLOAD, "torch.cuda.Stream(device=self.device)", "torch.cuda.current_stream(self.device)", 2),
        Edit(OFFLOAD, "self.offload_device, non_blocking=non_blocking", "self.offload_device", 2),
    ),
    stall=Edit(OFFLOAD, "# Restore all the parameter buffers", SLEEP),
)
def offload_model():
    from fairscale.experimental.nn.offload import OffloadModel

    model = OffloadModel(job.new_model(), torch.device("cuda"), num_slices=2, checkpoint_activation=True)
    job.train(model, job.sgd(model.parameters()), job.batches().cuda())
    job.assert_equal(model.parameters(), job.trained_alone())
