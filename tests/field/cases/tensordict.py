"""tensordict, and torchrl and torchrec, which are built on it."""

import tempfile

import torch

from tests.field import Edit, case
from tests.field import training as job
from tests.field.uses import STALL, late

TENSORDICT, TORCHREC = "tensordict==0.16.2", "torchrec==1.9.2"
TORCHRL = {"release": "torchrl==0.15.0", "beside": ("tensordict==0.15.2",)}
MOVING = "tensordict._base.device"
LOGGERS, COLLECTORS = "torchrl.record.loggers.common", "torchrl.collectors._single"
EVERY_DEVICE = "[torch.cuda.synchronize(index) for index in range(torch.cuda.device_count())]"


def assert_downloads(device):
    from tensordict import TensorDict

    assert TensorDict(reward=late(1, device), device=device).to("cpu")["reward"].tolist() == [1] * 64


@case(TENSORDICT, plant=Edit(MOVING, "_sync_cuda_transfer()"))
def download():
    assert_downloads("cuda:0")


@case(
    TENSORDICT,
    options={"devices": 2},
    finds=("race", "tolist"),
    fix=Edit(MOVING, "_sync_cuda_transfer()", EVERY_DEVICE),
    stall=STALL,
)
def download_from_another_device():
    assert_downloads("cuda:1")


@case(
    TENSORDICT,
    plant=Edit("tensordict.nn.cudagraphs", "torch.cuda.current_stream().wait_stream(self._warmup_stream)"),
)
@torch.no_grad()
def graphed_module():
    from tensordict import TensorDict
    from tensordict.nn import CudaGraphModule, TensorDictModule

    module = CudaGraphModule(TensorDictModule(job.new_model().cuda(), ["x"], ["y"]))
    batches = job.batches().repeat(2, 1, 1)
    job.assert_equal([module(TensorDict(x=x))["y"] * 1 for x in batches.cuda()], job.new_model()(batches))


def assert_logs(device):
    from torchrl.record import CSVLogger

    with tempfile.TemporaryDirectory() as folder:
        assert CSVLogger("run", folder).log_metrics({"loss": late(1, device)[0]}, step=0) == {"loss": 1}


@case(**TORCHRL, plant=Edit(LOGGERS, "event.synchronize()", count=2))
def metrics():
    assert_logs("cuda:0")


@case(
    **TORCHRL,
    options={"devices": 2},
    finds=("race", "common.py"),
    fix=Edit(LOGGERS, "event.synchronize()", EVERY_DEVICE, count=2),
    stall=STALL,
)
def metrics_from_another_device():
    assert_logs("cuda:1")


def new_collector(action, device, **options):
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import PendulumEnv

    policy = TensorDictModule(lambda angle: action() + 0 * angle, ["th"], ["action"])
    options |= {"policy_device": device, "frames_per_batch": 2, "total_frames": 4}
    return Collector(PendulumEnv(), policy, **options)


def assert_acts(collector):
    assert [batch["action"].flatten().tolist() for batch in collector] == [[1, 1], [1, 1]]


def assert_collects_on_the_host(device):
    assert_acts(new_collector(lambda: late(1, device)[:1], device, env_device="cpu", storing_device="cpu"))


@case(**TORCHRL, plant=Edit(COLLECTORS, "return _cuda_sync_if_initialized", "return _do_nothing"))
def collector():
    assert_collects_on_the_host("cuda:0")


@case(
    **TORCHRL,
    options={"devices": 2},
    finds=("race", "default:1"),
    fix=Edit(
        COLLECTORS,
        "initialized():\n        torch.cuda.synchronize()",
        f"initialized():\n        {EVERY_DEVICE}",
    ),
    stall=STALL,
)
def collector_on_another_device():
    assert_collects_on_the_host("cuda:1")


@case(
    **TORCHRL,
    finds=("race", "_single.py"),
    fix=Edit(
        COLLECTORS,
        "stack.enter_context(torch.cuda.stream(stream))",
        "stream.wait_stream(torch.cuda.current_stream()); stack.enter_context(torch.cuda.stream(stream))",
    ),
    stall=STALL,
)
def collector_with_a_stream():
    weight, devices = torch.zeros(1, device="cuda"), {"env_device": "cuda:0", "storing_device": "cuda:0"}
    collector = new_collector(lambda: weight, "cuda:0", return_same_td=True, **devices)
    weight.copy_(late(1)[:1])
    assert_acts(collector)


@case(TORCHREC, plant=Edit("torchrec.distributed.train_pipeline.utils", "curr_stream.wait_stream(stream)"))
def train_pipeline():
    from torchrec.distributed.train_pipeline import TrainPipelineBase

    class WithLoss(torch.nn.Sequential):
        def forward(self, batch):
            return job.loss_of(super().forward(batch)), None

    model, batches = WithLoss(job.new_model()).cuda(), iter(job.batches().pin_memory())
    pipeline = TrainPipelineBase(model, job.sgd(model.parameters()), torch.device("cuda"))
    for _ in range(job.STEPS):
        pipeline.progress(batches)
    job.assert_equal(model.parameters(), job.trained_alone())


@case(
    TORCHREC,
    finds=("race", "clipping.py"),
    fix=Edit(
        "torchrec.optim.clipping",
        ").to(sharded_grad_norm.device, non_blocking=True)",
        ").to(sharded_grad_norm.device)",
    ),
    stall=STALL,
)
def gradient_norm():
    from torchrec.optim import GradientClippingOptimizer, KeyedOptimizerWrapper

    weight = torch.nn.Parameter(torch.zeros(64, device="cuda"))
    optimizer = GradientClippingOptimizer(KeyedOptimizerWrapper({"weight": weight}, job.sgd))
    weight.grad = late(1)
    assert optimizer.compute_total_grad_norm()[0].item() == 8
