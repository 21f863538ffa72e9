"""Colossal-AI's two kinds of ZeRO."""

import sys
from unittest import mock

import torch

from tests.field import SLEEP, Edit, case
from tests.field import training as job

RELEASE = "colossalai==0.5.0"
CHUNK = "colossalai.zero.gemini.chunk.chunk"
WORKAROUND = "mocks stand in for its compiled optimisers and for PEFT"
MOCKED = ["colossalai.nn.optimizer", "peft", "peft.utils", "peft.utils.other", "peft.utils.save_and_load"]


def mock_imports():
    sys.modules.update({name: mock.MagicMock() for name in MOCKED})


def train(model, optimizer):
    for (batch,) in job.own_batches():
        optimizer.zero_grad()
        optimizer.backward(job.loss_of(model(batch)))
        optimizer.step()


@case(
    RELEASE,
    ranks=(2,),
    plant=Edit("colossalai.zero.low_level.low_level_optim", "flat_grads.record_stream(stream)"),
    prepare=mock_imports,
    workaround=WORKAROUND,
)
def zero_2():
    from colossalai.zero import LowLevelZeroOptimizer

    job.join_ranks()
    model = job.new_model().cuda()
    options = {"partition_grad": True, "overlap_communication": True, "reduce_bucket_size": 300}
    train(model, LowLevelZeroOptimizer(job.sgd(model.parameters()), **options))
    job.assert_equal(model.parameters(), job.trained_alone())


class ScaledSGD(torch.optim.SGD):
    def step(self, div_scale):
        assert div_scale == -1  # bf16 needs no scaling
        super().step()


REDUCE = "self.grad_reduce_work = dist.reduce_scatter_tensor("
REDUCED = "self.cuda_global_chunk, group=self.torch_pg, async_op=async_op\n            )"
KEEP = "self.cuda_global_chunk.record_stream(torch.cuda.current_stream())"


@case(
    RELEASE,
    ranks=(2,),
    finds=("use-after-free", "chunk.py"),
    fix=Edit(CHUNK, REDUCED, f"{REDUCED}; self.wait_async_reduce(); {KEEP}"),
    stall=Edit(CHUNK, REDUCE, f"{SLEEP}; {REDUCE}"),
    prepare=mock_imports,
    workaround=WORKAROUND,
)
def gemini():
    from colossalai.zero.gemini import GeminiDDP, gemini_optimizer

    job.join_ranks()
    gemini_optimizer._AVAIL_OPTIM_LIST = {ScaledSGD}
    chunks = {2: {"chunk_size": 288, "keep_gathered": False}}
    model = GeminiDDP(job.new_model(), chunk_config_dict=chunks, mixed_precision=torch.bfloat16)
    train(model, gemini_optimizer.GeminiOptimizer(ScaledSGD(model.parameters(), job.RATE, 0.5), model))
    job.assert_equal(model.state_dict(only_rank_0=False).values(), job.trained_alone(), 0.005)
