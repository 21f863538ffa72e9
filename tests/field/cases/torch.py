"""The parts of torch that use streams on one rank. `make test` runs these too."""

import tempfile

import torch

from tests.field import Edit, case
from tests.field import training as job
from tests.field.uses import STALL, late

RELEASE = "torch==2.13.0"
STAGING = "torch.distributed.checkpoint.staging"
NEW_STAGING = "torch.distributed.checkpoint._experimental.staging"
FILES = "torch.distributed.checkpoint.filesystem"


def assert_stages(stager):
    staged = stager.stage({"weight": late(1)})
    staged = staged if isinstance(staged, dict) else staged.result()
    assert staged["weight"].tolist() == [1] * 64
    stager.close()


@case(
    RELEASE,
    finds=("race", "_staging_stream"),
    fix=Edit(
        STAGING,
        "self._staging_future = self._staging_executor.submit(",
        "self._staging_stream.wait_stream(torch.accelerator.current_stream()); "
        "self._staging_future = self._staging_executor.submit(",
    ),
    stall=STALL,
)
def staging_in_the_background():
    from torch.distributed.checkpoint.staging import DefaultStager

    assert_stages(DefaultStager())


@case(RELEASE, plant=Edit(STAGING, "else torch.accelerator.synchronize()", "else None"))
def staging_at_once():
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    assert_stages(DefaultStager(StagingOptions(use_async_staging=False)))


@case(
    RELEASE,
    finds=("race", "on the host, 'tolist'"),
    fix=Edit(NEW_STAGING, "self._staging_stream.synchronize() if self._staging_stream else ", ""),
    stall=STALL,
)
def experimental_staging():
    from torch.distributed.checkpoint._experimental.staging import DefaultStager

    assert_stages(DefaultStager())


def assert_saves(device):
    import torch.distributed.checkpoint as dcp

    loaded = {"weight": torch.zeros(64)}
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"weight": late(1, device)}, checkpoint_id=folder, no_dist=True)
        dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    assert loaded["weight"].tolist() == [1] * 64


@case(RELEASE, plant=Edit(FILES, "self.stream.synchronize()", count=2))
def saving():
    assert_saves("cuda")


@case(
    RELEASE,
    options={"devices": 2},
    finds=("race", "on the host, 'save'"),
    fix=Edit(FILES, "non_blocking=True", "non_blocking=tensor.device == self.stream.device"),
    stall=STALL,
)
def saving_from_another_device():
    assert_saves("cuda:1")


@case(
    RELEASE,
    plant=Edit(
        "torch.autograd.graph", "return tensor.to(device, non", "return tensor.clone().to(device, non"
    ),
)
def activations_saved_on_the_cpu():
    model = job.new_model().cuda()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        job.train(model, job.sgd(model.parameters()), job.batches().cuda())
    job.assert_equal(model.parameters(), job.trained_alone())
