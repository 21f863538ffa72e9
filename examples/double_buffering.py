"""Overlap upload, compute and download with two buffers of each kind, and print the gain in virtual time."""

import asyncio

import numpy as np

import asyncgert as ag


def square(src, dst):
    np.square(src, out=dst)


async def process(batches, *, overlap, seed=None):
    """Square every batch on the device. Returns the results, and the virtual microseconds that it took."""
    results = np.empty_like(batches)
    async with ag.Device(seed=seed) as device:
        names = ["upload", "compute", "download"]
        upload, compute, download = map(device.stream, names) if overlap else [device.default_stream] * 3
        inputs = [device.alloc(batches.shape[1:], stream=upload) for _ in range(2)]
        outputs = [device.alloc(batches.shape[1:], stream=compute) for _ in range(2)]
        computed = [device.event() for _ in range(2)]
        downloaded = [device.event() for _ in range(2)]

        for number, batch in enumerate(batches):
            slot = number % 2
            if number >= 2:
                # The easy ones to forget: a buffer is free only when its reader of two batches ago is done.
                upload.wait(computed[slot])
                compute.wait(downloaded[slot])
            upload.copy(batch, inputs[slot])

            compute.wait_stream(upload)
            compute.launch(square, reads=[inputs[slot]], writes=[outputs[slot]], duration=12)
            compute.record(computed[slot])

            download.wait(computed[slot])
            download.copy(outputs[slot], results[number])
            download.record(downloaded[slot])
        await download.synchronize()
        return results, device.now


async def main():
    batches = np.random.default_rng(0).random((16, 62_500), "float32")
    _, serial = await process(batches, overlap=False)
    results, overlapped = await process(batches, overlap=True)
    assert np.array_equal(results, batches**2)
    print(f"one stream:    {serial:4.0f} virtual microseconds")
    print(f"three streams: {overlapped:4.0f} virtual microseconds, a gain of {serial / overlapped:.2f}x")


if __name__ == "__main__":
    asyncio.run(main())
