"""What the cases on one rank share."""

import torch

from tests.field import SLEEP, Edit

STALL = Edit(__name__, "pass\n", f"{SLEEP}\n")


def stall_here():
    # `STALL` makes this hold up the current stream.
    pass


def late(value, device="cuda"):
    """A tensor that a stalled stream fills late."""
    tensor = torch.zeros(64, device=device)
    with torch.cuda.device(tensor.device):
        stall_here()
    return tensor.add_(value)


def pinned_batches(shape=(2, 3, 8, 8), dtype=torch.float32):
    """Batch number n is full of n."""
    return [torch.full(shape, n, dtype=dtype).pin_memory() for n in range(8)]


def assert_consumed_in_order(batches):
    """Reads each of `pinned_batches` on the device without waiting, as a training loop does."""
    means = []
    for batch in batches:
        stall_here()
        means.append(batch.float().mean())
    assert torch.stack(means).round().tolist() == list(range(8))
