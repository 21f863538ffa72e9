"""DeepSpeed, with torch's optimisers in place of its compiled ones."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.field import SLEEP, Edit, case
from tests.field import training as job

RELEASE = "deepspeed==0.20.4"
STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2"
STAGE_3 = "deepspeed.runtime.zero.stage3"
COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"
ACTIVATIONS = "deepspeed.runtime.activation_checkpointing.offload_activations"
FPDT = "deepspeed.sequence.fpdt_layer"
ON_CPU = {"device": "cpu", "pin_memory": True}
CURRENT = "get_accelerator().current_stream()"


def new_engine(model, **config):
    import deepspeed

    config |= {
        "train_batch_size": job.BATCH,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    return deepspeed.initialize(model=model, optimizer=job.sgd(model.parameters()), config=config)[0]


def train_zero(**zero):
    """The buckets are small, so that one is reduced while the next fills."""
    import deepspeed

    job.join_ranks()
    zero |= {"overlap_comm": True, "reduce_bucket_size": 300}
    engine = new_engine(job.new_model(), zero_optimization=zero)
    for micro_batches in job.own_batches(2):
        for batch in micro_batches:
            engine.backward(job.loss_of(engine(batch)))
            engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        job.assert_equal(engine.parameters(), job.trained_alone())


@case(RELEASE, ranks=(2, 4), plant=Edit(STAGE_2, "stream.wait_stream(producer_stream)"))
def zero_1():
    train_zero(stage=1)


@case(
    RELEASE,
    ranks=(2, 4),
    plant=Edit(
        STAGE_2, "get_accelerator().synchronize()\n            # It is safe", "pass\n            #", 2
    ),
)
def zero_2():
    train_zero(stage=2)


@case(
    RELEASE,
    ranks=(2, 4),
    plant=Edit(STAGE_2, "self.ipg_buckets[communication_data_type].ready_events.values()", "()"),
)
def zero_2_offloaded():
    train_zero(stage=2, offload_optimizer=ON_CPU)


@case(RELEASE, ranks=(2, 4), plant=Edit(COORDINATOR, f"{CURRENT}.wait_stream(self.__allgather_stream)"))
def zero_3():
    train_zero(stage=3, stage3_param_persistence_threshold=job.WIDTH)  # only the biases stay whole


@case(RELEASE, ranks=(2, 4), plant=Edit(STAGE_3, f"self.reduce_and_partition_stream.wait_stream({CURRENT})"))
def zero_3_offloaded():
    train_zero(stage=3, stage3_param_persistence_threshold=0, offload_optimizer=ON_CPU, offload_param=ON_CPU)


@case(
    RELEASE,
    ranks=(2,),
    finds=("race", "__allgather_stream"),
    fix=Edit(STAGE_3, "#Gathering persisting parameters", f"{CURRENT}.synchronize()"),
    stall=Edit(STAGE_3, "#apply the optimizer step on the sub group and copy fp32 parameters to fp16", SLEEP),
)
def zero_3_with_nothing_persistent():
    train_zero(stage=3, stage3_param_persistence_threshold=0)


@case(RELEASE, ranks=(1,), plant=Edit(ACTIVATIONS, "self.s1.wait_stream(self.compute_stream)"))
def activations_on_the_cpu():
    from deepspeed import checkpointing, init_distributed

    job.join_ranks()
    init_distributed()
    checkpointing.configure(None, checkpoint_in_cpu=True)
    model = job.new_model().cuda()

    def forward(hidden):
        for layer in model:
            hidden = checkpointing.checkpoint(layer, hidden.requires_grad_())
        return hidden

    job.train(forward, job.sgd(model.parameters()), [batch.cuda() for batch in job.batches()])
    job.assert_equal(model.parameters(), job.trained_alone())


@case(
    RELEASE,
    ranks=(2,),
    plant=Edit(
        "deepspeed.runtime.pipe.p2p", "return dist.recv(tensor, src_rank)", "dist.irecv(tensor, src_rank)"
    ),
)
def pipeline():
    import deepspeed

    job.join_ranks()
    deepspeed.init_distributed()
    layers = list(job.new_model())
    engine = new_engine(deepspeed.PipelineModule(layers, 2, loss_fn=lambda output, _: job.loss_of(output)))
    for batch in job.batches():
        engine.train_batch((half, half) for half in batch.chunk(2))
    job.assert_equal(engine.parameters(), job.trained_alone()[4 * dist.get_rank() :][:4])


@case(
    RELEASE, ranks=(2,), plant=Edit("deepspeed.sequence.layer", "self.overlap_handles[type + '_work'].wait()")
)
def ulysses_overlapped():
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    def attend_whole(*heads):
        heads = (tensor.transpose(1, 2) for tensor in heads)
        return torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).contiguous()

    job.join_ranks()
    deepspeed.init_distributed()
    whole = job.batches().view(1, 8, 4, -1).requires_grad_()
    own = whole.detach().chunk(2, dim=1)[dist.get_rank()].cuda().requires_grad_()
    attention = DistributedAttention(attend_whole, dist.group.WORLD, 2, 1, sp_stream=torch.cuda.Stream())
    attention(own / 2, own / 3, own / 4, 0).square().sum().backward()
    attend_whole(whole / 2, whole / 3, whole / 4).square().sum().backward()
    job.assert_equal([own.grad], [whole.grad.chunk(2, dim=1)[dist.get_rank()]])


def attend(q, k, v, _dropout, scale, causal, **_):
    """FlashAttention's forward call, which also gives the logarithm of each softmax's sum."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), scores.logsumexp(-1), None, None


def attend_backward(gradient, q, k, v, out, log_sum, dq, dk, dv, _dropout, scale, causal, *_, **__):
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale - log_sum[..., None]).exp()
    weights = weights.tril() if causal else weights
    dv.copy_(torch.einsum("bhqk,bqhd->bkhd", weights, gradient))
    offset = torch.einsum("bqhd,bqhd->bhq", gradient, out)[..., None]
    scores = weights * (torch.einsum("bqhd,bkhd->bhqk", gradient, v) - offset) * scale
    dq.copy_(torch.einsum("bhqk,bkhd->bqhd", scores, k))
    dk.copy_(torch.einsum("bhqk,bqhd->bkhd", scores, q))


@case(
    RELEASE,
    ranks=(1,),
    finds=("use-after-free", "fpdt_layer.py"),
    fix=Edit(
        FPDT, "general_offload_stream = get_accelerator().Stream()", f"general_offload_stream = {CURRENT}", 2
    ),
    stall=Edit(FPDT, "global_o.append(SequenceChunk(", f"{SLEEP}; global_o.append(SequenceChunk("),
    workaround="plain torch stands in for FlashAttention's kernels",
)
def offloaded_attention():
    import deepspeed
    from deepspeed.sequence import fpdt_layer as fpdt

    job.join_ranks()
    deepspeed.init_distributed()
    fpdt._flash_attn_forward, fpdt._flash_attn_backward = attend, attend_backward
    fpdt.flash_attn_version = fpdt.version.parse("2.7.0")
    width, group, gradients = job.WIDTH, dist.group.WORLD, []
    config = SimpleNamespace(
        kv_channels=width // 2,
        num_attention_heads=2,
        num_key_value_heads=2,
        hidden_size=width,
        attention_dropout=0,
    )
    for is_offloading in (True, False):
        torch.manual_seed(0)
        qkv, dense = torch.nn.Linear(width, 3 * width).cuda(), torch.nn.Linear(width, width).cuda()
        layer = fpdt.FPDT_Attention(config, *qkv.parameters(), *dense.parameters(), group, chunk_size=4)
        hidden = torch.nn.functional.layer_norm(job.batches()[0, :, None].cuda().requires_grad_(), [width])
        job.loss_of(layer(hidden, None, None, None, is_offloading)[0]).backward()
        gradients.append(qkv.weight.grad)
    job.assert_equal(gradients[:1], gradients[1:])
