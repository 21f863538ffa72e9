"""An all-reduce built from sends and receives, in which each rank talks only to its two neighbours."""

import asyncio

import numpy as np

import asyncgert as ag


def ring_all_reduce(group, stream, x):
    """Enqueue one rank's part. `x` has a row for each rank, and ends as the sum of all ranks' `x`."""
    device, size = stream.device, len(group.devices)
    rank, incoming = group.devices.index(device), device.alloc(x.shape[1:], x.dtype, stream)
    # Each row goes round the ring twice: first it gathers the sum, and then it hands that out.
    for step in range(2 * (size - 1)):
        sent, received = x[(rank - step) % size], x[(rank - step - 1) % size]
        is_summing = step < size - 1
        with group.batch():  # without this, every rank waits in its send
            group.send(stream, sent, to=(rank + 1) % size)
            group.recv(stream, incoming if is_summing else received, source=(rank - 1) % size)
        if is_summing:
            stream.launch(np.add, reads=[received, incoming], writes=[received])
    device.free(incoming)


async def add_up(data, seed=None):
    """Give each of `data` to a device. Returns what they all hold afterwards."""
    results = np.empty_like(data)
    async with ag.Device(check=True, seed=seed) as first:
        group = ag.Communicator([first, *(first.add_peer() for _ in data[1:])], "ring")
        for rank, device in enumerate(group.devices):
            stream, x = device.default_stream, device.alloc(data.shape[1:], data.dtype)
            stream.copy(data[rank], x)
            ring_all_reduce(group, stream, x)
            stream.copy(x, results[rank])
    assert not first.findings
    return results


async def main():
    data = np.arange(4 * 4 * 2).reshape(4, 4, 2)
    for rank, result in enumerate(await add_up(data)):
        print(f"rank {rank}: {result.ravel()}")
    print(f"NumPy:  {data.sum(axis=0).ravel()}")


if __name__ == "__main__":
    asyncio.run(main())
