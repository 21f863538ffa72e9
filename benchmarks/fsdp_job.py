"""A small FSDP2 job, for `bench_ranks.py`. It trains on the GPUs if it sees any, and else on the CPU."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH, STEPS = 4, 64, 10

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = dist.init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(LAYERS))
)
for module in *model, model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())

data = torch.Generator().manual_seed(dist.get_rank())
for _ in range(STEPS):
    inputs, targets = torch.randn(2, 8, 16, WIDTH, generator=data).to(device)
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(f"loss on {device}: {loss.item()}")
dist.destroy_process_group()
