"""Weights that diffusers and cache-dit upload on a side stream, just before a layer needs them."""

import tempfile

import torch

from tests.field import SLEEP, Edit, case
from tests.field import training as job

RELEASE = "diffusers==0.43.0"
GROUPS = "diffusers.hooks.group_offloading"
LAYERS = "cache_dit.offload.layerwise"
WAIT_FOR_COMPUTE = Edit(GROUPS, "self._torch_accelerator_module.current_stream().synchronize()", count=2)
RECORD = Edit(GROUPS, "tensor.data.record_stream(default_stream)")
FREED_EARLY = {
    "finds": ("use-after-free", "group_offloading.py"),
    "stall": Edit(GROUPS, "args = send_to_device(args,", f"{SLEEP}; args = send_to_device(args,"),
}


def new_transformer(layers=3):
    from diffusers import PixArtTransformer2DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "cross_attention_dim": 8, "sample_size": 4}
    return PixArtTransformer2DModel(**sizes, out_channels=4, num_layers=layers).eval()


@torch.no_grad()
def denoise(model, device):
    """The first step only learns the order of the layers, and the second prefetches."""
    sample = torch.linspace(0, 1, 64, device=device).view(1, 4, 4, 4)
    text, step = sample.view(1, 8, 8), torch.ones(1, device=device)
    for _ in range(2):
        sample = model(sample, text, step, {"resolution": None, "aspect_ratio": None}).sample
    return [sample]


def assert_denoises(**options):
    model = new_transformer()
    model.enable_group_offload(torch.device("cuda"), use_stream=True, **options)
    job.assert_equal(denoise(model, "cuda"), denoise(new_transformer(), "cpu"), 1e-3)


@case(RELEASE, plant=WAIT_FOR_COMPUTE)
def blocks():
    assert_denoises(offload_type="block_level", num_blocks_per_group=1)


@case(RELEASE, plant=Edit(GROUPS, "self.stream.synchronize()", count=2))
def leaves_pinned_on_demand():
    assert_denoises(offload_type="leaf_level", low_cpu_mem_usage=True)


@case("diffusers==0.35.2", name="recorded_in_0_35", beside=("torchao==0.11.0",), **FREED_EARLY)
@case("diffusers==0.37.1", name="recorded_in_0_37", plant=RECORD)
@case(RELEASE, plant=RECORD)
def recorded():
    assert_denoises(offload_type="block_level", num_blocks_per_group=1, record_stream=True)


@case("diffusers==0.37.1", name="on_disk_in_0_37", **FREED_EARLY)
@case(RELEASE, plant=WAIT_FOR_COMPUTE)
def on_disk():
    with tempfile.TemporaryDirectory() as folder:
        assert_denoises(offload_type="block_level", num_blocks_per_group=1, offload_to_disk_path=folder)


@case(RELEASE, plant=Edit(GROUPS, "self.group.stream.synchronize()", count=2))
@torch.no_grad()
def autoencoder():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).eval()
    latents = torch.randn(1, 4, 4, 4)
    expected = model.decode(latents).sample
    model.enable_group_offload(torch.device("cuda"), num_blocks_per_group=1, use_stream=True)
    job.assert_equal([model.decode(latents.cuda()).sample for _ in range(2)], [expected] * 2, 1e-2)


@torch.no_grad()
def assert_infers(model):
    job.assert_equal([model(batch) for batch in job.batches().cuda()], job.new_model()(job.batches()))


@case(
    RELEASE,
    finds=("race", "group_offloading.py"),
    fix=Edit(
        GROUPS,
        "if self.group.onload_self:\n                self.group.onload_()",
        "if self.group.onload_self:\n                self.group.onload_(); "
        "torch.cuda.current_stream().wait_stream(self.group.stream)",
    ),
    stall=Edit(GROUPS, "moved = source_tensor.to(", f"{SLEEP}; moved = source_tensor.to("),
)
def nothing_but_blocks():
    from diffusers.hooks import apply_group_offloading

    model = job.new_model()
    apply_group_offloading(model, torch.device("cuda"), num_blocks_per_group=1, use_stream=True)
    assert_infers(model)


WRONG_RECORD = Edit(LAYERS, "event.record(copy_stream)", "event.record(torch.cuda.default_stream())", count=2)


@case("cache-dit==1.5.3", options={"queries": "late"}, plant=WRONG_RECORD)
def cache_dit():
    from cache_dit.offload import layerwise_offload

    model = job.new_model().eval()
    layerwise_offload(model, onload_device="cuda", async_transfer=True)
    assert_infers(model)


# It uploads each block again on the current stream, and drops what it has prefetched. So its wait alone
# protects nothing, and the plant also moves that upload to the side stream.
UPLOAD = "cpu_to_gpu({}, self.blocks_of_modules[entry_name])\n\n            {}"


@case(
    "mmgp==3.8.2",
    plant=Edit(
        "mmgp.offload",
        UPLOAD.format("torch.cuda.current_stream()", "torch.cuda.synchronize()"),
        UPLOAD.format("self.transfer_stream", "pass"),
    ),
)
def mmgp():
    from mmgp import offload

    model = new_transformer(layers=6)  # it does not split a shorter stack
    expected = denoise(model, "cpu")
    options = {"pinnedMemory": True, "quantizeTransformer": False, "convertWeightsFloatTo": None}
    offload.all({"transformer": model}, budgets={"*": 0.001}, **options)
    job.assert_equal(denoise(model, "cuda"), expected, 1e-3)
