"""Loaders that upload the next batch on a side stream."""

import torch

from tests.field import SLEEP, Edit, case
from tests.field import training as job
from tests.field.plugins.vision_operators import declare_operators
from tests.field.uses import STALL, assert_consumed_in_order, pinned_batches

CUDA = torch.device("cuda")
UNSCALED = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
OLD_SETUPTOOLS = ("setuptools==80.9.0",)  # torchtnt imports pkg_resources
VISION = {"beside": ("torchvision==0.28.0",), "prepare": declare_operators}


@case("timm==1.0.15", name="timm_1_0_15", **VISION, finds=("use-after-free", "loader.py"), stall=STALL)
@case("timm==1.0.32", **VISION, plant=Edit("timm.data.loader", "self.stream.wait_stream(consumer_stream)"))
def timm():
    from timm.data.loader import PrefetchLoader

    loader = PrefetchLoader([(batch, batch) for batch in pinned_batches(dtype=torch.uint8)], **UNSCALED)
    assert_consumed_in_order(images for images, _ in loader)


@case(
    "timm==1.0.32",
    **VISION,
    plant=Edit("timm.data.naflex_loader", "consumer_stream.wait_stream(self.stream)"),
)
def timm_patches():
    from timm.data.naflex_loader import NaFlexPrefetchLoader

    loader = NaFlexPrefetchLoader(
        [({"patches": batch}, batch) for batch in pinned_batches((2, 4, 12))], **UNSCALED
    )
    assert_consumed_in_order(inputs["patches"] for inputs, _ in loader)


@case(
    "effdet==0.4.1",
    **VISION,
    finds=("use-after-free", "loader.py"),
    fix=Edit(
        "effdet.data.loader",
        "with torch.cuda.stream(stream):",
        "with torch.cuda.stream(stream.wait_stream(torch.cuda.current_stream()) or stream):",
    ),
    stall=STALL,
)
def effdet():
    from effdet.data.loader import PrefetchLoader

    loader = PrefetchLoader([(batch, {}) for batch in pinned_batches(dtype=torch.uint8)], **UNSCALED)
    assert_consumed_in_order(images for images, _ in loader)


@case(
    "torch-geometric==2.8.1",
    finds=("use-after-free", "prefetch.py"),
    fix=Edit(
        "torch_geometric.loader.prefetch",
        "            batch = next_batch\n",
        "            batch = next_batch; batch.record_stream(torch.cuda.current_stream())\n",
    ),
    stall=STALL,
)
def torch_geometric():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader, PrefetchLoader

    graphs = DataLoader([Data(x=nodes) for nodes in pinned_batches((16, 4))])
    assert_consumed_in_order(graph.x for graph in PrefetchLoader(graphs, CUDA))


@case(
    "torchtnt==0.2.4",
    beside=OLD_SETUPTOOLS,
    finds=("use-after-free", "data_prefetcher.py"),
    fix=Edit(
        "torchtnt.utils.data.data_prefetcher",
        "batch = self._batches.pop(0)",
        "batch = self._batches.pop(0); batch.record_stream(torch.cuda.current_stream())",
    ),
    stall=STALL,
)
def torchtnt_prefetcher():
    from torchtnt.utils.data import CudaDataPrefetcher

    assert_consumed_in_order(CudaDataPrefetcher(pinned_batches(), CUDA))


@case(
    "torchtnt==0.2.4",
    beside=OLD_SETUPTOOLS,
    plant=Edit(
        "torchtnt.framework.auto_unit", "torch.cuda.current_stream().wait_stream(self._prefetch_stream)"
    ),
)
def torchtnt_training():
    from torchtnt.framework.auto_unit import AutoUnit
    from torchtnt.framework.train import train

    class Unit(AutoUnit):
        def compute_loss(self, state, data):
            return job.loss_of(self.module(data)), None

        def configure_optimizers_and_lr_scheduler(self, module):
            return job.sgd(module.parameters()), None

    unit = Unit(module=job.new_model(), device=CUDA)
    train(unit, list(job.batches().pin_memory()), max_epochs=1)
    job.assert_equal(unit.module.parameters(), job.trained_alone())


RLLIB = "ray.rllib.utils.torch_utils"
UPLOAD = "with torch.cuda.stream(stream):\n                    "


@case(
    "ray==2.61.0",
    finds=("race", "torch_utils.py"),
    fix=Edit(RLLIB, "stream = torch.cuda.Stream()", "stream = torch.cuda.current_stream(device)"),
    stall=Edit(RLLIB, UPLOAD, f"{UPLOAD}{SLEEP}; "),
)
def rllib():
    from ray.rllib.policy.sample_batch import SampleBatch

    batch = SampleBatch(rewards=torch.ones(64).numpy()).to_device(CUDA, pin_memory=True, use_stream=True)
    assert batch["rewards"].sum().item() == 64
