"""Programs with many streams, waiters or runs. Tests count their work, and benchmarks time it."""

import asyncio

import asyncgert as ag
from tests.ordering.support import on_new_loop

UNLIMITED = ag.DeviceProfile.named("cuda")


async def blocking_streams_take_turns(device, size):
    for stream in [device.stream(blocking=True) for _ in range(size)]:
        stream.launch(None, duration=1)
        device.default_stream.launch(None, duration=1)
    await device.synchronize()
    assert device.now == 2 * size


async def blocking_streams_join(device, size):
    for number in range(size):
        device.stream(blocking=True).launch(None, duration=number + 1)
    for _ in range(size):
        device.default_stream.launch(None, duration=1)
    await device.synchronize()
    assert device.now == 2 * size


async def blocking_streams_share_a_buffer(device, size):
    buffer = device.alloc(1)
    for stream in [device.stream(blocking=True) for _ in range(size)]:
        stream.launch(None, reads=[buffer], duration=1)
        buffer.record_stream(stream)
    device.default_stream.launch(None, writes=[buffer], duration=1)
    device.free(buffer)
    await device.synchronize()
    assert device.now == 2


def _waiters(device, signal, size):
    streams = [device.stream() for _ in range(size)]
    for stream in streams:
        stream.wait(signal)
        stream.launch(None, duration=1)
    return streams


async def waiters_pass_a_notify_on(device, size):
    notify = device.notify()
    for stream in _waiters(device, notify, size):
        stream.record(notify)
    device.default_stream.record(notify)
    await device.synchronize()
    assert device.now == size


async def waiters_answer_a_notify(device, size):
    """Each has a task that waits for it."""
    notify, answer = device.notify(), device.notify()
    streams = _waiters(device, notify, size)
    for stream in streams:
        stream.record(answer)
        device.default_stream.record(notify)
        device.default_stream.wait(answer)
    await asyncio.gather(*[stream.synchronize() for stream in streams])
    assert device.now == size


async def host_lets_waiters_through(device, size):
    """The device stalls after each, while tasks wait for all the others."""
    notify, passed = device.notify(), asyncio.Semaphore(0)

    async def watch(stream):
        await stream.synchronize()
        passed.release()

    async with asyncio.TaskGroup() as group:
        for stream in _waiters(device, notify, size):
            group.create_task(watch(stream))
        for _ in range(size):
            device.default_stream.record(notify)
            await passed.acquire()
    assert device.now == size


async def waiters_on_a_flag(device, size):
    flag, main = device.event(kind="flag"), device.default_stream
    streams = _waiters(device, flag, size)
    main.record(flag)
    for stream in streams:
        main.wait_stream(stream)
    main.reset(flag)
    await device.synchronize()
    assert device.now == 1


CROWDS = [
    blocking_streams_take_turns,
    blocking_streams_join,
    blocking_streams_share_a_buffer,
    waiters_pass_a_notify_on,
    waiters_answer_a_notify,
    host_lets_waiters_through,
    waiters_on_a_flag,
]


def run_crowd(crowd, size, check):
    async def main():
        async with ag.Device(UNLIMITED, check=check) as device:
            await crowd(device, size)
        assert not check or not device.findings

    on_new_loop(main())


def run_with_a_trace_each(size):
    """Overlapping runs on one device. Returns their traces."""

    async def kernel(device):
        device.default_stream.launch(None, name="launch")
        await device.default_stream.synchronize()

    async def main():
        g, traces = ag.GraphBuilder(), [ag.Trace() for _ in range(size)]
        async with ag.Session(device=ag.Device()) as session:
            executor = await session.load(g.build({"out": g.call(kernel, g.device())}))
            await asyncio.gather(*[executor.run(trace=trace) for trace in traces])
        return traces

    return on_new_loop(main())
