"""The checker against PyTorch's stream sanitizer, and how its cost grows."""

import asyncio
import gc
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from torch.cuda._sanitizer import EventHandler

import asyncgert as ag
from benchmarks.bench_device import crowd_growth
from benchmarks.harness import Figure, cpu_growth, growth_without_collector, interleave, ratio, timed

STREAMS = 4
LAUNCHES = 4000
PER_STAGE = 4  # launches on one stream before the next takes over
SYNC_EVERY = 1000  # operations
LAYERS = 8
RANK_STEPS = 160  # training steps, added up over the ranks


def stages() -> Iterator[tuple[int, range]]:
    """A relay: each launch reads the previous one's output and shared weights, and writes the next buffer."""
    for stage, first in enumerate(range(0, LAUNCHES, PER_STAGE)):
        yield stage % STREAMS, range(first, first + PER_STAGE)


async def relay_on_device(check: bool) -> None:
    async with ag.Device(check=check) as device:
        streams, event = [device.stream() for _ in range(STREAMS)], device.event()
        weights, buffers = device.alloc(64), [device.alloc(64) for _ in range(8)]
        streams[0].record(event)
        for number, launches in stages():
            stream = streams[number]
            stream.wait(event)
            for i in launches:
                stream.launch(None, reads=[buffers[i % 8], weights], writes=[buffers[(i + 1) % 8]])
            stream.record(event)
            if launches.stop % SYNC_EVERY == 0:
                await device.synchronize()
    assert not check or not device.findings


async def relay_on_sanitizer() -> None:
    """Its analysis alone, without the dispatch mode that feeds it. It walks the stack, so this is as deep."""
    handler, event, weights = EventHandler(), 1, 8
    aliases = {buffer: ["argument"] for buffer in range(9)}
    for stream in range(1, STREAMS):
        handler._handle_stream_creation(stream)
    for buffer in aliases:
        handler._handle_memory_allocation(buffer)
    handler._handle_event_creation(event)
    handler._handle_event_record(event, 0)
    for stream, launches in stages():
        handler._handle_event_wait(event, stream)
        for i in launches:
            errors = handler._handle_kernel_launch(
                stream, {i % 8, weights}, {(i + 1) % 8}, set(), "op", aliases
            )
            assert not errors
        handler._handle_event_record(event, stream)
        if launches.stop % SYNC_EVERY == 0:
            handler._handle_device_synchronization()


def against_sanitizer() -> Iterator[Figure]:
    samples = interleave(
        {
            "checked": timed(lambda: asyncio.run(relay_on_device(True)), time.process_time),
            "unchecked": timed(lambda: asyncio.run(relay_on_device(False)), time.process_time),
            "sanitizer": timed(lambda: asyncio.run(relay_on_sanitizer()), time.process_time),
        },
        rounds=11,
    )
    samples["checking"] = [a - b for a, b in zip(samples["checked"], samples["unchecked"], strict=True)]
    gain = ratio(samples, "sanitizer", "checking")
    yield Figure("checking a launch: faster than PyTorch's sanitizer", gain, at_least=12)
    yield Figure("the same, with simulating it too", ratio(samples, "sanitizer", "checked"))
    yield Figure("a checked launch", 1e6 * min(samples["checked"]) / LAUNCHES, "us")


async def train_on_peers(devices: int, check: bool) -> None:
    """Data-parallel steps, as many operations in all for any number of devices.

    Each layer's gradient is reduced on a second stream while the next is computed, and then all are applied.
    """
    async with ag.Device(check=check) as first:
        group = ag.Communicator([first, *(first.add_peer() for _ in range(devices - 1))])
        ranks = [
            (each.stream(), each.stream(), each.alloc((LAYERS, 64)), each.alloc((LAYERS, 64)), each.alloc(64))
            for each in group.devices
        ]
        for _ in range(RANK_STEPS // devices):
            for compute, network, weights, gradients, activation in ranks:
                for layer in range(LAYERS):
                    compute.launch(None, reads=[weights[layer]], writes=[activation])
                    compute.launch(None, reads=[activation], writes=[gradients[layer]])
                    network.wait_stream(compute)
                    group.all_reduce(network, gradients[layer])
                compute.wait_stream(network)
                compute.launch(None, reads=[gradients], writes=[weights])
            for compute, *_ in ranks:
                await compute.synchronize()
    assert not check or not first.findings


def on_peers() -> Iterator[Figure]:
    def train(devices: int, check: bool) -> Callable[[], float]:
        return timed(lambda: asyncio.run(train_on_peers(devices, check)), time.process_time)

    samples = interleave({f"{n} {check}": train(n, check) for n in (1, 8) for check in (True, False)}, 11)
    for n in 1, 8:
        samples[str(n)] = [a - b for a, b in zip(samples[f"{n} True"], samples[f"{n} False"], strict=True)]
    yield Figure("checking an operation on 8 devices / on one", ratio(samples, "8", "1"), at_most=2)
    yield Figure("simulating and checking it on 8 devices / on one", ratio(samples, "8 True", "1 True"))


async def hand_over(device: ag.Device, operations: int, sliced: bool) -> None:
    """Rounds of six operations: one stream writes, another reads, and each waits for the other."""
    a, b, written, read = device.stream(), device.stream(), device.event(), device.event()
    whole = device.alloc(1 << 20)
    for i in range(operations // 6):
        part = whole[2 * i : 2 * i + 1] if sliced else whole
        a.launch(None, writes=[part])
        a.record(written)
        b.wait(written)
        b.launch(None, reads=[part])
        b.record(read)
        a.wait(read)
        if i % (SYNC_EVERY // 6) == 0:
            await a.synchronize()


async def lease_ahead(device: ag.Device, leases: int) -> None:
    """Each short-lived stream forks from one stream and joins another, and the host never waits."""
    first, last = device.stream(), device.stream()
    weights, results = device.alloc(64), device.alloc(leases)
    for i in range(leases):
        with await device.lease(streams=1) as lease:
            [stream] = lease.streams
            scratch = device.alloc(64, stream=stream)
            stream.wait_stream(first)
            stream.launch(None, reads=[weights], writes=[scratch])
            stream.launch(None, reads=[scratch], writes=[results[i : i + 1]])
            device.free(scratch)
            last.wait_stream(stream)


def run_checked(
    program: Callable[..., Awaitable[None]], size: int, at_the_end: Callable[[], int] = int
) -> int:
    async def main() -> int:
        async with ag.Device(check=True) as device:
            await program(device, size)
            await device.synchronize()
            assert not device.findings
            return at_the_end()

    return asyncio.run(main())


def live_blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def figures() -> Iterator[Figure]:
    yield from against_sanitizer()
    yield from on_peers()
    yield from crowd_growth(check=True)
    for what, sliced in ("whole buffer", False), ("a new slice each time", True):
        title = f"1,000,000 operations / 100,000, {what}"
        small, large = (partial(run_checked, partial(hand_over, sliced=sliced), n) for n in (10**5, 10**6))
        yield cpu_growth(title, small, large, rounds=1)
        # What is kept between two sweeps comes to some thousands of blocks. A leak would be 150,000 or more.
        yield Figure(f"{title}: more memory", large(live_blocks) - small(live_blocks), "blocks", at_most=5000)
    title = "5,000 leases / 500, the host running ahead"
    small, large = (partial(run_checked, lease_ahead, size) for size in (500, 5000))
    yield cpu_growth(title, small, large, rounds=7)
    yield growth_without_collector(title, small, large)
