"""One small model, trained by each of torch's kinds of parallelism as its tutorial would.

Each program runs on every rank and returns the whole parameters, or those that the rank has, by name.
`alone` trains on all the data in one process, on the CPU. The libraries are imported where they are used,
since each rank imports this module afresh.
"""

from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

STEPS, BATCH, LENGTH, WIDTH = 3, 8, 4, 8
RATE, MAX_NORM = 0.1, 0.05


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def new_model(blocks=2):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(blocks)), nn.Linear(WIDTH, WIDTH))


def loss_of(output, labels):
    return cross_entropy(output.flatten(0, 1).float(), labels.flatten())


def batches(device, share=0, shares=1):
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, LENGTH, WIDTH, generator=generator)
        labels = torch.randint(WIDTH, (BATCH, LENGTH), generator=generator)
        batch = [each.chunk(shares)[share] for each in (inputs, labels)]
        # A blocking upload would make the host wait at each step, which hides many missing waits.
        yield [each if device == "cpu" else each.pin_memory().to(device, non_blocking=True) for each in batch]


def sgd(model):
    return torch.optim.SGD(model.parameters(), RATE, momentum=0.5)


def train(model, data, optimizer=None, clip=None, unsynced=None):
    """With `unsynced`, each batch is two halves, and the first runs in that context."""
    optimizer = optimizer or sgd(model)
    for inputs, labels in data:
        optimizer.zero_grad()
        contexts = [unsynced, nullcontext] if unsynced else [nullcontext]
        for context, x, y in zip(
            contexts, inputs.chunk(len(contexts)), labels.chunk(len(contexts)), strict=True
        ):
            with context():
                (loss_of(model(x), y) / len(contexts)).backward()
        if clip:
            clip(MAX_NORM)
        optimizer.step()
    return optimizer


def clipper(model):
    return lambda norm: nn.utils.clip_grad_norm_(model.parameters(), norm)


def alone(make=new_model, clips=False):
    model = make()
    train(model, batches("cpu"), clip=clipper(model) if clips else None)
    return model.state_dict()


def own_batches(mesh=None):
    share = (mesh.get_local_rank(), mesh.size()) if mesh else (dist.get_rank(), dist.get_world_size())
    return batches("cuda", *share)


def whole(model):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def mesh_of(**sizes):
    return dist.init_device_mesh("cuda", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


# DDP


def model_with_a_spare():
    model = new_model()
    model[0].spare = nn.Linear(2, 2)
    return model


def model_with_batch_norm():
    model = new_model()
    return nn.Sequential(*model[:1], nn.BatchNorm1d(LENGTH), *model[1:])


def model_with_frozen_norm():
    return model_with_batch_norm().eval()


def wrapped(make=new_model, **options):
    """With several buckets, from the second step on."""
    return nn.parallel.DistributedDataParallel(
        make().cuda(), device_ids=[torch.cuda.current_device()], bucket_cap_mb=0.0005, **options
    )


def ddp(make=new_model, accumulates=False, **options):
    model = wrapped(make, **options)
    train(model, own_batches(), unsynced=model.no_sync if accumulates else None)
    return model.module.state_dict()


def ddp_with_hook(name):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model, hooks = wrapped(), {**vars(default_hooks), **globals()}
    if name.isupper():
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, name))
    else:
        model.register_comm_hook(None, hooks[f"{name}_hook"])
    train(model, own_batches())
    return model.module.state_dict()


def side_stream_hook(state, bucket):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG)
        future = torch.futures.Future(devices=[bucket.buffer().device])
        future.set_result(bucket.buffer())
    return future


def gathering_hook(state, bucket):
    """It reads the future as torch's quantising hooks do."""
    ranks, own = dist.get_world_size(), bucket.buffer()
    future = dist.all_gather([torch.empty_like(own) for _ in range(ranks)], own, async_op=True).get_future()
    return future.then(lambda done: sum(done.value()[0][rank] for rank in range(ranks)) / ranks)


def failing_hook(state, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: 1 / 0).then(lambda done: done.value())


def ddp_with_mixed_precision(is_mended):
    from torch.nn.parallel.distributed import _MixedPrecision

    model = wrapped(mixed_precision=_MixedPrecision(*[torch.bfloat16] * 3), gradient_as_bucket_view=True)
    if is_mended:
        model.register_forward_pre_hook(lambda *_: model._mp_stream.wait_stream(torch.cuda.current_stream()))
    train(model, own_batches())
    return model.module.state_dict()


def ddp_with_power_sgd(is_mended=False):
    """Of full rank, so that nothing is lost. Mended, the backward pass waits for the callbacks to end."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    def mended(state, bucket):
        future = powerSGD_hook(state, bucket)
        future.wait()
        return future

    model = wrapped()
    state = PowerSGDState(None, WIDTH, start_powerSGD_iter=2, min_compression_rate=0)
    model.register_comm_hook(state, mended if is_mended else powerSGD_hook)
    train(model, own_batches())
    return model.module.state_dict()


def ddp_with_buffers():
    """Batch norm is frozen, so the batch does not matter, and only rank 0 has the right statistics."""
    model = model_with_frozen_norm()
    model[1].running_mean += dist.get_rank()
    return ddp(lambda: model)


def ddp_with_sync_batch_norm():
    return ddp(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(model_with_batch_norm()))


def ddp_with_uneven_inputs(**options):
    """All but rank 0 stop a step early."""
    model = wrapped(**options)
    with model.join(divide_by_initial_world_size=False):
        train(model, list(own_batches())[: None if dist.get_rank() == 0 else -1])
    return model.module.state_dict()


def alone_with_uneven_inputs(ranks):
    model = new_model()
    train(model, [*list(batches("cpu"))[:-1], list(batches("cpu", 0, ranks))[-1]])
    return model.state_dict()


def ddp_with_zero(**options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = wrapped()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=RATE, momentum=0.5, **options)
    train(model, own_batches(), optimizer).consolidate_state_dict()
    return model.module.state_dict()


def ddp_with_scaler():
    model, scaler = wrapped(), torch.amp.GradScaler(init_scale=64)
    optimizer = sgd(model)
    for inputs, labels in own_batches():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_of(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.module.state_dict()


# FSDP


def fsdp1(strategy="FULL_SHARD", offloads=False, dtype=None, clips=False, accumulates=False, **options):
    from torch.distributed import fsdp
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    if "HYBRID" in strategy:
        options["device_mesh"] = mesh_of(replicate=2, shard=dist.get_world_size() // 2)
    model = fsdp.FullyShardedDataParallel(
        new_model(),
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        cpu_offload=fsdp.CPUOffload(offloads),
        mixed_precision=fsdp.MixedPrecision(dtype, dtype, dtype),
        device_id=torch.cuda.current_device(),
        **options,
    )
    clip, unsynced = model.clip_grad_norm_ if clips else None, model.no_sync if accumulates else None
    train(model, own_batches(), clip=clip, unsynced=unsynced)
    return whole(model)


def sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    for block in model[:-1]:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def fsdp2(
    offloads=False, dtype=None, clips=False, accumulates=False, recomputes=False, hybrid=False, **options
):
    from torch.distributed import fsdp
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = new_model()
    if recomputes:
        model = nn.Sequential(*map(checkpoint_wrapper, model[:-1]), model[-1])
    if offloads:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=True)
    if hybrid:
        options["mesh"] = mesh_of(replicate=2, shard=dist.get_world_size() // 2)
    model = sharded(model, mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32), **options)

    @contextmanager
    def unsynced():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    train(model, own_batches(), clip=clipper(model) if clips else None, unsynced=accumulates and unsynced)
    return whole(model.cuda() if offloads else model)


def fsdp2_from_meta():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    with torch.device("meta"):
        model = new_model()
    sharded(model).to_empty(device="cuda")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else new_model().state_dict(), options=options)
    model[0].set_modules_to_forward_prefetch([model[1]])
    train(model, own_batches())
    return whole(model)


# Tensor parallelism, in which the ranks of one group have the same data


def split(model, mesh, by_sequence=False, by_class=False):
    from torch.distributed.tensor import Replicate, Shard, parallel

    between = Shard(1) if by_sequence else Replicate()
    plan = {
        "up": parallel.ColwiseParallel(input_layouts=between),
        "down": parallel.RowwiseParallel(output_layouts=between),
    }
    if by_sequence:
        plan["norm"] = parallel.SequenceParallel()
    for block in model[:-1]:
        parallel.parallelize_module(block, mesh, plan)
    classes = Shard(-1) if by_class else Replicate()
    head = parallel.ColwiseParallel(
        input_layouts=between, output_layouts=classes, use_local_output=not by_class
    )
    parallel.parallelize_module(model[-1], mesh, head)
    return model


def tensor_parallel(by_sequence=False, by_class=False):
    from torch.distributed.tensor.parallel import loss_parallel

    mesh = mesh_of(tensor=dist.get_world_size())
    model, data = split(new_model().cuda(), mesh, by_sequence, by_class), batches("cuda")
    if by_sequence:
        data = ((inputs.chunk(mesh.size(), 1)[dist.get_rank()], labels) for inputs, labels in data)
    with loss_parallel() if by_class else nullcontext():
        train(model, data, torch.optim.SGD(model.parameters(), RATE, momentum=0.5, foreach=False))
    return whole(model)


def tensor_parallel_with_fsdp2():
    mesh = mesh_of(data=2, tensor=dist.get_world_size() // 2)
    model = sharded(split(new_model().cuda(), mesh["tensor"]), mesh=mesh["data"])
    train(model, own_batches(mesh["data"]), torch.optim.SGD(model.parameters(), RATE, 0.5, foreach=False))
    return whole(model)


# Pipelines


def deep_model():
    return new_model(blocks=7)


def pipeline(name, stages_each=1):
    from torch.distributed import pipelining

    rank, ranks = dist.get_rank(), dist.get_world_size()
    model, count = deep_model(), stages_each * ranks
    size, device = len(model) // count, torch.device("cuda", rank)
    parts = {index: model[index * size : (index + 1) * size].cuda() for index in range(rank, count, ranks)}
    stages = [pipelining.PipelineStage(part, index, count, device) for index, part in parts.items()]
    schedule = getattr(pipelining, name)(stages if stages_each > 1 else stages[0], 4, loss_of)
    optimizer = sgd(nn.ModuleList(parts.values()))
    for inputs, labels in batches("cuda"):
        optimizer.zero_grad()
        schedule.step(*[inputs][: rank == 0], target=labels if rank == ranks - 1 else None)
        optimizer.step()
    return {name: value for part in parts.values() for name, value in part.state_dict().items()}


# Checkpoints


def default_stager(is_mended):
    from torch.distributed.checkpoint.staging import DefaultStager

    class MendedStager(DefaultStager):
        def stage(self, state_dict):
            self._staging_stream.wait_stream(torch.cuda.current_stream())
            return super().stage(state_dict)

    return MendedStager() if is_mended else DefaultStager()


def resumed(save="save", reshards=False, stager=None):
    """Train a step, save, and go on in a new model. With `async_save`, the old model trains on meanwhile."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    first, *rest = own_batches()
    model, folder = sharded(new_model()), "checkpoint"
    optimizer = train(model, [first])
    if save == "save":
        checkpoint.save(state_of(model, optimizer), checkpoint_id=folder)
    else:
        options = {"process_group": dist.new_group(backend="gloo"), "async_stager": stager and stager()}
        saving = checkpoint.async_save(state_of(model, optimizer), checkpoint_id=folder, **options)
        if stager:
            saving.staging_completion.result()
            saving = saving.upload_completion
        train(model, rest[:1], optimizer)
        saving.result()

    model = wrapped() if reshards else sharded(new_model())
    optimizer = sgd(model)
    checkpoint.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(model, rest, optimizer)
    return whole(model)


# A transformers model, through accelerate


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WIDTH, use_cache=False, **sizes))


def texts(ranks):
    return torch.utils.data.DataLoader(torch.cat([labels for _, labels in batches("cpu")]), BATCH // ranks)


def train_llama(model, optimizer, data, backward):
    for tokens in data:
        optimizer.zero_grad()
        backward(model(tokens, labels=tokens).loss)
        optimizer.step()
    return model


def llama_alone():
    model = llama()
    return train_llama(model, sgd(model), texts(1), torch.Tensor.backward).state_dict()


def accelerated(shards):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()  # that of an earlier program in this process
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator, model = Accelerator(fsdp_plugin=plugin if shards else None), llama()
    prepared = accelerator.prepare(model, sgd(model), texts(accelerator.num_processes))
    return whole(train_llama(*prepared, accelerator.backward))
