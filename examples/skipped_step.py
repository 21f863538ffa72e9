"""Training that hangs on a cluster, because one rank skips a batch. Find out why, with no GPU:

asyncgert check --ranks 2 examples/skipped_step.py
asyncgert check --ranks 2 examples/skipped_step.py --fixed
"""

import os
import sys

import torch
import torch.distributed as dist

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=rank)
weight = torch.ones(1, device="cuda", requires_grad=True)

for value in [1.0, float("nan") if rank == 1 else 2.0, 3.0]:
    loss = (weight * value).square().sum()
    is_bad = loss.isnan()
    if "--fixed" in sys.argv:
        dist.all_reduce(is_bad, dist.ReduceOp.MAX)
    if is_bad:
        continue
    loss.backward()
    dist.all_reduce(weight.grad)
    with torch.no_grad():
        weight -= 0.01 * weight.grad
    weight.grad = None

loss = loss.detach()
dist.all_reduce(loss)
print(f"loss {loss.item():.2f}")
dist.destroy_process_group()
