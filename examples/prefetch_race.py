"""A prefetching training loop with a bug that shows only now and then on a GPU, and never on a CPU.

asyncgert check examples/prefetch_race.py           # finds it
asyncgert check examples/prefetch_race.py --fixed
"""

import argparse

import torch


def prefetch(loader, fixed):
    """Upload each batch on a side stream, while the one before it is in use."""
    copier, compute = torch.cuda.Stream(), torch.cuda.current_stream()
    ready = None
    for (pinned,) in loader:
        with torch.cuda.stream(copier):
            batch = pinned.cuda(non_blocking=True)
        if fixed:
            batch.record_stream(compute)  # or the next upload may take its memory too early
        if ready is not None:
            yield ready
        compute.wait_stream(copier)
        ready = batch
    yield ready


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true")
    fixed = parser.parse_args().fixed

    torch.manual_seed(0)
    examples = torch.utils.data.TensorDataset(torch.randn(256, 16))
    loader = torch.utils.data.DataLoader(examples, batch_size=32, pin_memory=True)
    model = torch.nn.Linear(16, 16).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in prefetch(loader, fixed):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
