"""Megatron Core, with its own PyTorch layers in place of Transformer Engine's.

0.16.1 is the last release that installs on Python 3.11.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

from tests.field import SLEEP, Edit, case
from tests.field import training as job

RELEASE = "megatron-core==0.16.1"
BUFFERS = "megatron.core.distributed.param_and_grad_buffer"
FSDP_BUFFERS = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"
HYBRID = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"
COPIES = "megatron.core.resharding.copy_services.nccl_copy_service"
FULL_GRAPH = "megatron.core.full_cuda_graph"
OFFLOAD = "megatron.core.pipeline_parallel.fine_grained_activation_offload"
SHARED_EXPERTS = "megatron.core.transformer.moe.shared_experts"
CURRENT = "torch.cuda.current_stream()"


def start(**parallelism):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    job.join_ranks()
    parallel_state.initialize_model_parallel(**parallelism)
    model_parallel_cuda_manual_seed(0)


def config_of(**options):
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": 4, "hidden_size": job.WIDTH, "num_attention_heads": 2}
    return TransformerConfig(**sizes, hidden_dropout=0, attention_dropout=0, **options)


def train_data_parallel(instances=1, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    start(num_distributed_optimizer_instances=instances)
    overlap = DistributedDataParallelConfig(
        overlap_grad_reduce=True, bucket_size=300, num_distributed_optimizer_instances=instances, **options
    )
    model = DistributedDataParallel(config_of(), overlap, job.new_model().cuda())
    settings = OptimizerConfig(lr=0.01, adam_eps=1e-3, weight_decay=0, clip_grad=0, **options)
    optimizer = get_megatron_optimizer(settings, [model])
    for first, second in job.own_batches(2):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        with model.no_sync():
            (job.loss_of(model(first)) / 2).backward()
        (job.loss_of(model(second)) / 2).backward()
        model.finish_grad_sync()
        optimizer.step()
    if overlap.overlap_param_gather:
        model.disable_forward_pre_hook()
    alone = job.trained_alone(optimizer=lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3))
    job.assert_equal(model.parameters(), alone)


@case(RELEASE, ranks=(2, 4), plant=Edit(BUFFERS, "self.grad_reduce_handle.wait()"))
def ddp():
    train_data_parallel()


@case(RELEASE, ranks=(2, 4), plant=Edit(BUFFERS, "self.param_gather_handle.wait()", count=2))
def distributed_optimizer():
    train_data_parallel(use_distributed_optimizer=True, overlap_param_gather=True)


@case(
    RELEASE,
    ranks=(4,),
    plant=Edit(BUFFERS, "torch.cuda.default_stream().wait_stream(self.communication_stream)"),
)
def two_distributed_optimizers():
    train_data_parallel(2, use_distributed_optimizer=True)


class Layers(nn.Module):
    """A part of the job's model, with what Megatron's schedules ask of one."""

    def __init__(self, layers, config=None, vp_stage=None):
        super().__init__()
        self.layers, self.config, self.vp_stage = nn.ModuleList(layers).cuda(), config, vp_stage
        self.model_type = self.received = None

    def set_input_tensor(self, tensors):
        [self.received] = tensors

    def forward(self, batch):
        hidden = batch if self.received is None else self.received
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden + 0  # the schedule frees the output, which tanh would need


def train_fsdp(is_hybrid=False, **options):
    from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard

    job.join_ranks()
    model, alone = Layers(job.new_model()), job.new_model()
    if is_hybrid:
        mesh = dist.init_device_mesh("cuda", (2, 2, 1), mesh_dim_names=("outer", "dp", "tp"))
        options |= {"dp_outer_dim": "outer", "hybrid_fsdp_group": mesh["outer", "dp"]._flatten().get_group()}
    else:
        mesh = dist.init_device_mesh("cuda", (2, 1), mesh_dim_names=("dp", "tp"))
    options |= {"dp_shard_dim": "dp", "tp_dim": "tp", "fsdp_unit_modules": [nn.Sequential]}
    model, optimizer = fully_shard(model, job.sgd(model.parameters()), mesh, **options)
    job.train(model, optimizer, [batch for (batch,) in job.own_batches()])
    job.trained_alone(alone)
    job.assert_equal([model(job.batches().cuda())], [alone(job.batches())])


@case(RELEASE, ranks=(2,), plant=Edit(FSDP_BUFFERS, "reduce_scatter_stream.wait_stream(current_stream)"))
def fsdp():
    train_fsdp()


@case(
    RELEASE,
    ranks=(4,),
    plant=Edit(FSDP_BUFFERS, "self.outer_fsdp_group_grad_reduce_stream.wait_stream(reduce_scatter_stream)"),
)
def hybrid_fsdp():
    train_fsdp(is_hybrid=True, outer_dp_sharding_strategy="optim")


IDLE = "if (buf_group_id, bucket_offset) in self.idle_buffer"


@case(
    RELEASE,
    ranks=(2,),
    finds=("race", "param_and_grad_buffer.py"),
    fix=Edit(FSDP_BUFFERS, IDLE, f"{IDLE} and (buf_group_id == fsdp_unit_id % 2 or 'grad' in self.name)"),
    stall=Edit(FSDP_BUFFERS, "param_gather_event.wait()", f"param_gather_event.wait(); {SLEEP}"),
    is_always_wrong=True,
)
def double_buffered_fsdp():
    train_fsdp(fsdp_double_buffer=True)


@case(
    RELEASE,
    ranks=(2,),
    plant=Edit("megatron.core.pipeline_parallel.schedules", "recv_prev_wait_handle.wait()", count=3),
)
def interleaved_pipeline():
    from megatron.core.pipeline_parallel import get_forward_backward_func

    sizes = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    start(**sizes)
    overlap = {"overlap_p2p_comm": True, "batch_p2p_comm": False, "deallocate_pipeline_outputs": True}
    config = config_of(**sizes, **overlap, pipeline_dtype=torch.float32)
    own, batch, alone = slice(dist.get_rank(), None, 2), job.batches()[0], job.new_model()
    chunks = [Layers([layer], config, stage) for stage, layer in enumerate(job.new_model()[own])]
    get_forward_backward_func()(
        forward_step_func=lambda data, chunk: (chunk(next(data)), lambda output: (job.loss_of(output), {})),
        data_iterator=[iter(batch.view(4, 4, 1, -1).cuda()) for _ in chunks],
        model=chunks,
        num_microbatches=4,
        seq_length=4,
        micro_batch_size=1,
    )
    job.loss_of(alone(batch)).backward()
    job.assert_equal(gradients(nn.ModuleList(chunks)), gradients(alone[own]))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def gpt_gradients(**options):
    """Those of a tiny GPT, summed over two steps of Megatron's schedule."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.pipeline_parallel import get_forward_backward_func

    config = config_of(**options, use_cpu_initialization=True)
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(config.num_moe_experts), 32, 8).cuda()
    tokens = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(dist.get_rank())).cuda()
    positions = torch.arange(8, device="cuda").expand(2, 8)
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool, device="cuda").triu(1)

    def forward(_, model):
        return model(tokens, positions, mask, labels=tokens), lambda losses: (losses.mean(), {})

    sizes = {"num_microbatches": 1, "seq_length": 8, "micro_batch_size": 2}
    for _ in range(2):
        get_forward_backward_func()(forward_step_func=forward, data_iterator=None, model=model, **sizes)
    return gradients(model)


@case(
    RELEASE,
    ranks=(2,),
    plant=Edit(SHARED_EXPERTS, f"{CURRENT}.wait_stream(self.stream)"),
    workaround="defines a name that the router lacks without Transformer Engine",
)
def overlapped_shared_experts():
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None
    start(expert_model_parallel_size=2)
    experts = {
        "num_moe_experts": 4,
        "expert_model_parallel_size": 2,
        "add_bias_linear": False,
        "moe_token_dispatcher_type": "alltoall",
        "moe_shared_expert_intermediate_size": job.WIDTH,
    }
    job.assert_equal(gpt_gradients(**experts, moe_shared_expert_overlap=True), gpt_gradients(**experts))


RELOAD = "tensor = self.reload(tensor)"


@case(
    RELEASE,
    ranks=(1,),
    finds=("race", "fine_grained_activation_offload.py"),
    fix=Edit(OFFLOAD, RELOAD, f"{CURRENT}.wait_stream(self.d2h_stream); {RELOAD}"),
    stall=Edit(OFFLOAD, "cpu_backup.copy_(", f"{SLEEP}; cpu_backup.copy_("),
    workaround="stands in for a flag of Transformer Engine's",
)
def offloaded_activations():
    from megatron.core.extensions import transformer_engine

    transformer_engine.cpu_offload = SimpleNamespace()
    start()
    offloaded = gpt_gradients(
        fine_grained_activation_offloading=True,
        offload_modules=["qkv_linear", "core_attn", "attn_proj"],
        min_offloaded_tensor_size=1,
    )
    job.assert_equal(offloaded, gpt_gradients())


def step_hybrid_optimizer(dtype):
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    weights = [torch.zeros(8, dtype=dtype, device="cuda", requires_grad=True) for _ in range(4)]
    sgd = torch.optim.SGD
    optimizer = HybridDeviceOptimizer(weights, 0.5, sgd, sgd, param_update_in_fp32=True, lr=1)
    for gradient in (1, 2, 4):
        for weight in weights:
            weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    job.assert_equal(weights, [torch.full([8], -7)] * 4)


@case(RELEASE, plant=Edit(HYBRID, "d2h_event.synchronize()"))
def hybrid_optimizer():
    step_hybrid_optimizer(torch.float32)


@case(
    RELEASE,
    finds=("race", "hybrid_optimizer.py"),
    fix=Edit(HYBRID, "# Step the sub-optimizers.", f"{CURRENT}.wait_stream(self._d2h_stream)"),
    stall=Edit(HYBRID, "self._set_sub_optimizer_grads()", f"{SLEEP}; self._set_sub_optimizer_grads()"),
)
def hybrid_optimizer_in_bf16():
    step_hybrid_optimizer(torch.bfloat16)


LOCAL_COPIES = "if local_sends or local_recvs:"


@case(
    RELEASE,
    ranks=(1,),
    finds=("race", "nccl_copy_service.py"),
    fix=Edit(COPIES, LOCAL_COPIES, f"{LOCAL_COPIES}\n            self._copy_stream.wait_stream({CURRENT})"),
    stall=Edit("megatron.core.resharding.execution", "# Submit sends", SLEEP),
)
def resharding():
    from megatron.core.resharding.copy_services.nccl_copy_service import NCCLCopyService
    from megatron.core.resharding.execution import execute_reshard_plan
    from megatron.core.resharding.utils import ReshardPlan, TransferOp

    job.join_ranks()
    source, target = nn.Linear(8, 4, bias=False).cuda(), nn.Linear(4, 4, bias=False).cuda()
    half, whole = (slice(None), slice(4)), (slice(None), slice(None))
    send, receive = (
        TransferOp("weight", 0, True, half, whole, 0),
        TransferOp("weight", 0, False, whole, half, 0),
    )
    execute_reshard_plan(ReshardPlan([send], [receive]), source, target, NCCLCopyService())
    job.assert_equal([target.weight], [source.weight[half]])


LOADING = "assert isinstance(inputs, dict)"
REPLAY = "FullCudaGraphWrapper.cuda_graph[training_str].replay()"


@case(
    RELEASE,
    ranks=(1,),
    finds=("race", "full_cuda_graph.py"),
    fix=Edit(FULL_GRAPH, LOADING, f"self.stream.wait_stream({CURRENT})"),
    stall=Edit(FULL_GRAPH, REPLAY, f"{SLEEP}; {REPLAY}"),
)
def graph_of_an_iteration():
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper

    start()
    total, batches = torch.zeros(job.BATCH, job.WIDTH, device="cuda"), job.batches().pin_memory()
    data = iter({"tokens": batch} for batch in batches)
    iterate = FullCudaGraphWrapper(lambda data_iterator, **_: total.add_(next(data_iterator[0])["tokens"]))
    for _ in batches:
        iterate(model=None, data_iterator=data, num_microbatches=1, seq_length=1, forward_only=True)
    job.assert_equal([total], [batches.sum(0)])
