"""Random programs against independent oracles, and what a seed may and may not do."""

import asyncio
import random
from fractions import Fraction

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import assign, fill, read

STREAMS, EVENTS = 4, 3


def random_program(seed, size=60):
    rng = random.Random(seed)
    kinds = ["launch"] * 6 + ["record", "wait"] * 2 + ["wait_stream", "sync_stream", "sync_event", "callback"]
    return [(rng.choice(kinds), rng.randrange(STREAMS), rng.randrange(12)) for _ in range(size)]


async def play(program, profile="ascend", seed=None):
    """The launches' ends, in the order in which they ran, and the time after each step of the host."""
    ends, clock = {}, []
    async with ag.Device(profile, seed=seed) as device:
        streams = [device.default_stream, *(device.stream(blocking=index < 3) for index in range(1, STREAMS))]
        events = [device.event() for _ in range(EVENTS)]
        for step, (kind, index, value) in enumerate(program):
            stream, event = streams[index], events[value % EVENTS]
            if kind == "launch":
                stream.launch(lambda step=step: ends.update({step: device.now}), duration=value)
            elif kind == "wait_stream":
                stream.wait_stream(streams[value % STREAMS])
            elif kind == "callback":
                stream.callback(lambda: None)
                await stream.synchronize()
            elif kind.startswith("sync"):
                await (stream if kind == "sync_stream" else event).synchronize()
            else:
                getattr(stream, kind)(event)
            clock.append(device.now)
    return ends, [*clock, device.now]


def predict(program, profile):
    """The same by recurrence, with no queue or clock; and for each launch, those that happen before it."""
    nothing = (0, frozenset())
    host, tails, events = nothing, [nothing] * STREAMS, [nothing] * EVENTS
    ends, before, clock = {}, {}, []

    def join(*points):
        return max(time for time, _ in points), frozenset().union(*(past for _, past in points))

    def enqueue(index, *after):
        implied = {0: [1, 2], 1: [0], 2: [0]}.get(index, []) if profile == "cuda" else []
        tails[index] = join(tails[index], host, *after, *(tails[other] for other in implied))
        return tails[index]

    for step, (kind, index, value) in enumerate(program):
        if kind == "launch":
            start, before[step] = enqueue(index)
            ends[step] = start + value
            tails[index] = ends[step], before[step] | {step}
        elif kind == "record":
            events[value % EVENTS] = enqueue(index)
        elif kind == "wait":
            enqueue(index, events[value % EVENTS])
        elif kind == "wait_stream":
            enqueue(index, enqueue(value % STREAMS))
        elif kind == "callback":
            host = enqueue(index)
        else:
            host = join(host, tails[index] if kind == "sync_stream" else events[value % EVENTS])
        clock.append(host[0])
    return ends, [*clock, join(host, *tails)[0]], before


@pytest.mark.parametrize("profile", ["ascend", "cuda"])
async def test_random_programs_keep_the_predicted_times(profile):
    for number in range(150):
        program = random_program(number)
        assert await play(program, profile) == predict(program, profile)[:2], number


@pytest.mark.parametrize("profile", ["ascend", "cuda"])
async def test_a_seed_keeps_every_order_that_the_program_asked_for_and_only_delays(profile):
    for number in range(100):
        program = random_program(number)
        nominal, _, before = predict(program, profile)
        ends, _ = await play(program, profile, seed=number)
        done = set()
        for step, end in ends.items():
            assert before[step] <= done and end >= nominal[step], number
            done.add(step)
        assert done == set(nominal)


def test_the_same_seed_gives_the_same_run_on_the_stock_loop_and_on_uvloop():
    uvloop = pytest.importorskip("uvloop")
    program = random_program(0, size=300)

    def runs(loop_factory):
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            played = [runner.run(play(program, seed=seed)) for seed in range(10)]
        return [(tuple(ends.items()), tuple(clock)) for ends, clock in played]

    stock = runs(asyncio.new_event_loop)
    assert stock == runs(uvloop.new_event_loop)
    assert len(set(stock)) == 10


async def test_a_seed_can_hold_a_quick_operation_behind_many_slow_ones():
    async def position(seed):
        device, log = ag.Device(seed=seed), []
        a, b = device.stream(), device.stream()
        a.launch(None), a.launch(lambda: log.append("quick"))
        for _ in range(100):
            b.launch(lambda: log.append("slow"), duration=1e6)
        await device.synchronize()
        return log.index("quick")

    positions = {await position(seed) for seed in range(40)}
    assert {0, 100} < positions


async def test_a_misordered_program_is_wrong_under_some_seed_and_its_twin_under_none():
    async def is_right(seed, waits):
        device = ag.Device(seed=seed)
        a, b = device.stream(), device.stream()
        x, y = device.alloc(4, stream=a), device.alloc(4, stream=b)
        a.launch(fill(1), writes=[x])
        if waits:
            b.wait_stream(a)
        b.launch(assign, reads=[x], writes=[y], duration=1000)
        return bool(np.all(await read(device, y) == 1))

    assert await is_right(None, waits=False)
    assert {await is_right(seed, waits=False) for seed in range(30)} == {True, False}
    assert {await is_right(seed, waits=True) for seed in range(30)} == {True}


async def test_a_seed_may_let_the_device_run_ahead_of_the_host():
    async def uploaded(seed):
        device = ag.Device(seed=seed)
        host, x = device.alloc_host(1), device.alloc(1)
        host.write(1), device.default_stream.copy(host, x), host.write(2), host.write(3)
        return (await read(device, x))[0]

    assert {await uploaded(seed) for seed in range(60)} == {1, 2, 3}


@pytest.mark.parametrize("duration", [np.uint8(200), np.float16(200), np.array(200), Fraction(200)], ids=repr)
async def test_the_clock_does_not_take_on_the_type_of_a_duration(duration):
    async with ag.Device() as device:
        for _ in range(400):
            device.default_stream.launch(None, duration=duration)
    assert (device.now, type(device.now)) == (80_000, float)
