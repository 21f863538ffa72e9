"""Stream bugs from public reports, each cut down to a scenario, and each with its corrected twin.

    asyncgert explore examples/stream_bugs.py:missing_wait     one scenario, under many schedules
    python examples/stream_bugs.py                             each of them, once

A scenario ends by asserting its result, so exploring also finds a schedule on which the value is wrong.
"""

import asyncio
from contextlib import suppress

import numpy as np

import asyncgert as ag


def fill(value):
    return lambda out: out.fill(value)


def copy(src, dst):
    np.copyto(dst, src)


async def missing_wait(device, fixed=False):
    """Two streams fill a bucket, and the reducer waits for one of them. DeepSpeed issue 8061."""
    a, b, c = device.stream("a"), device.stream("b"), device.stream("c")
    bucket, result = device.alloc(8, name="bucket"), np.zeros(8, "float32")
    a.launch(fill(1), writes=[bucket[0:4]], duration=5, name="left half")
    b.launch(fill(2), writes=[bucket[4:8]], name="right half")
    c.wait_stream(a)
    if fixed:
        c.wait_stream(b)
    c.launch(copy, reads=[bucket], writes=[result], name="reduce")
    await device.synchronize()
    assert result.sum() == 12


async def early_reuse(device, fixed=False):
    """A block goes back to the allocator while a side stream still reads it. TorchRec pull request 4231."""
    main, side = device.stream("main"), device.stream("side")
    x, stash = device.alloc(8, stream=main, name="x"), np.zeros(8, "float32")
    main.launch(fill(1), writes=[x], name="produce")
    side.wait_stream(main)
    side.copy(x, stash, name="stash")
    if fixed:
        x.record_stream(side)
    device.free(x)
    y = device.alloc(8, stream=main, name="y")
    main.launch(fill(2), writes=[y], name="overwrite")
    await device.synchronize()
    assert stash[0] == 1


async def host_rewrites_upload(device, fixed=False):
    """A copy reads its source when it runs, not when it is queued. vllm-ascend pull request 12071."""
    stream, uploaded = device.stream("stream"), device.event("uploaded")
    staging, steps = device.alloc_host(1, "int32", name="staging"), np.zeros((2, 1), "int32")
    indices = device.alloc((2, 1), "int32", stream, name="indices")
    for step in range(2):
        staging.write(step)
        stream.copy(staging, indices[step], name="upload")
        if fixed:
            stream.record(uploaded)
            await uploaded.synchronize()
    stream.copy(indices, steps)
    await stream.synchronize()
    assert steps.tolist() == [[0], [1]]


async def double_buffer(device, fixed=False):
    """The consumer waits for the producer, but not the reverse. DeepSpeed pull request 5606."""
    producer, consumer = device.stream("producer"), device.stream("consumer")
    slots, seen = device.alloc((2, 1), name="slots"), np.zeros((3, 1), "float32")
    consumed = [device.event(f"consumed{i}") for i in range(3)]
    for i in range(3):
        if fixed and i >= 2:
            producer.wait(consumed[i - 2])
        producer.launch(fill(i), writes=[slots[i % 2]], duration=2, name=f"write {i}")
        consumer.wait_stream(producer)
        consumer.launch(copy, reads=[slots[i % 2]], writes=[seen[i]], name=f"read {i}")
        consumer.record(consumed[i])
    await device.synchronize()
    assert seen.tolist() == [[0], [1], [2]]


async def wait_before_record(device, fixed=False):
    """An event that has not been recorded yet stands for no work. vLLM pull request 37601."""
    a, b, ready = device.stream("a"), device.stream("b"), device.event("ready")
    x, result = device.alloc(1, name="x"), np.zeros(1, "float32")
    recorded = asyncio.Event()

    async def consume():
        if fixed:
            await recorded.wait()
        b.wait(ready)
        b.launch(copy, reads=[x], writes=[result], duration=5, name="consume")

    async def produce():
        a.launch(fill(1), writes=[x], name="produce")
        a.record(ready)
        recorded.set()

    await asyncio.gather(consume(), produce())
    await device.synchronize()
    assert result[0] == 1


async def lost_signal(device, fixed=False):
    """Two records of one bit merge, and the second wait hangs. vllm-ascend pull request 4233."""
    a, b = device.stream("a"), device.stream("b")
    go, taken = device.event("go", kind="flag"), device.event("taken")
    a.launch(None, duration=10, name="slow")
    b.record(go)
    a.wait(go)
    a.reset(go)
    if fixed:
        a.record(taken)
        b.wait(taken)
    b.record(go)
    a.wait(go)
    a.reset(go)
    await device.aclose()


async def callback_needs_key(device, fixed=False):
    """A task holds a key and waits for a stream whose callback needs it. LMCache pull request 2952."""
    stream = device.stream("stream")
    async with ag.Session() as session:

        async def store():
            async with session.critical_section("cache"):
                pass

        async with session.critical_section("cache"):
            stream.callback(store)
            if not fixed:
                await stream.synchronize()
        await stream.synchronize()


async def missing_wait_fixed(device):
    await missing_wait(device, fixed=True)


async def early_reuse_fixed(device):
    await early_reuse(device, fixed=True)


async def host_rewrites_upload_fixed(device):
    await host_rewrites_upload(device, fixed=True)


async def double_buffer_fixed(device):
    await double_buffer(device, fixed=True)


async def wait_before_record_fixed(device):
    await wait_before_record(device, fixed=True)


async def lost_signal_fixed(device):
    await lost_signal(device, fixed=True)


async def callback_needs_key_fixed(device):
    await callback_needs_key(device, fixed=True)


BUGS = {
    missing_wait: missing_wait_fixed,
    early_reuse: early_reuse_fixed,
    host_rewrites_upload: host_rewrites_upload_fixed,
    double_buffer: double_buffer_fixed,
    wait_before_record: wait_before_record_fixed,
    lost_signal: lost_signal_fixed,
    callback_needs_key: callback_needs_key_fixed,
}


async def check_once(scenario):
    device = ag.Device(check=True)
    with suppress(AssertionError, ag.DeadlockError):  # the findings say why
        async with device:
            await scenario(device)
    return ag.Report(device.findings, device.warnings)


async def main():
    for pair in BUGS.items():
        for scenario in pair:
            print(f"== {scenario.__name__}\n{await check_once(scenario)}\n")


if __name__ == "__main__":
    asyncio.run(main())
