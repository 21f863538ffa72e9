"""Runs that do anything at all to one device, and are cancelled at any moment, still leave it in order."""

import asyncio
import random

import pytest

import asyncgert as ag
from tests.device.support import boom, fill, small


async def misbehave(device, rng, shared, log):
    own = [*(await device.lease(2, 1)).streams]
    markers = [device.event(), device.notify(), device.event(kind="flag"), shared]
    buffers = []

    async def slow_callback():
        for _ in range(rng.randrange(12)):
            await asyncio.sleep(0)
        log.append("callback")

    for _ in range(rng.randrange(25)):
        stream, marker = rng.choice([*own, device.default_stream]), rng.choice(markers)
        match rng.randrange(12):
            case 0 | 1:
                stream.launch(lambda *_: log.append("launch"), reads=buffers, duration=rng.randrange(9))
            case 2:
                buffers.append(await device.alloc_when_ready(rng.choice([1, 900]), stream=stream))
                stream.launch(fill(1), writes=buffers[-1:])
            case 3 if buffers:
                buffers[-1].record_stream(stream), device.free(buffers.pop())
            case 4 | 5:
                stream.record(marker)
            case 6:
                stream.wait(marker)
            case 7:
                stream.wait_stream(rng.choice(own))
            case 8:
                stream.callback(slow_callback)
            case 9:
                await stream.synchronize()
            case 10:
                stream.query()
            case 11 if rng.random() < 0.2:
                stream.launch(boom, writes=buffers)
    for thing in markers[1:3]:
        thing.close()
    for buffer in buffers:
        device.free(buffer)


@pytest.mark.parametrize(
    ("on_fault", "retry"),
    [("continue", None), ("continue", ag.Retry(backoff=0)), ("sticky", None), ("stop", None)],
)
async def test_whatever_runs_do_only_the_librarys_errors_come_out_and_everything_comes_back(on_fault, retry):
    loop_errors, outcomes = [], set()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
    g = ag.GraphBuilder("chaos")
    g.call(misbehave, g.device(), g.feed("rng"), g.feed("shared"), g.feed("log"), retry=retry)
    graph = g.build({})

    for seed in range(60):
        rng = random.Random(seed)
        profile = small(max_streams=6, max_events=7, memory=8192, on_fault=on_fault)
        device = ag.Device(profile, seed=seed if seed % 2 else None, wait_timeout=0)
        async with ag.Session(device=device) as session:
            executor, shared, lengths = await session.load(graph), device.notify(), []

            async def run(number, executor=executor, shared=shared, lengths=lengths, seed=seed):
                log = []
                try:
                    await executor.run(
                        {"rng": random.Random(f"{seed}/{number}"), "shared": shared, "log": log}
                    )
                finally:
                    lengths.append((log, len(log)))

            runs = [asyncio.create_task(run(number)) for number in range(4)]
            for _ in range(rng.randrange(60)):
                await asyncio.sleep(0)
            rng.choice(runs).cancel()
            for outcome in await asyncio.gather(*runs, return_exceptions=True):
                assert isinstance(outcome, ag.Error | asyncio.CancelledError | None), seed
                outcomes.add(type(outcome))
            await asyncio.gather(device.synchronize(), return_exceptions=True)
            usage = device.usage()
            assert (usage.streams, usage.events, usage.notifies, usage.memory.allocated) == (1, 0, 1, 0), seed
            assert usage.memory.awaiting_streams == 0, seed
        assert all(len(log) == length for log, length in lengths), f"work ran after its run, with seed {seed}"
    assert loop_errors == []
    assert outcomes >= {type(None), ag.DeviceError, ag.DeadlockError, asyncio.CancelledError}
