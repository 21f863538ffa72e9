"""An option that is one of NumPy's numbers means the same as Python's."""

import asyncio

import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import forever, identity, in_virtual_time, note, now, run_once, settle, single

UPTIME = 2**23  # seconds. From here on, a float32 counts only whole ones
SHORT = np.float32(0.25)


async def time_out():
    with pytest.raises(TimeoutError):
        await run_once(single(forever, timeout=SHORT))


async def wait_for_a_batch():
    await run_once(single(identity, 1, batch=ag.Batch(2, SHORT)))


async def stall():
    async def count():
        for number in range(3):
            yield number

    g = ag.GraphBuilder()
    g.call(forever, g.produce(count, buffer=1, max_pause=SHORT))
    with pytest.raises(ag.StalledError):
        await run_once(g.build())


async def drain():
    async with ag.Session() as session:
        run = asyncio.create_task(session.call(forever))
        await settle()
        await session.drain(SHORT)
        with pytest.raises(ag.StateError):
            await run


async def wait_for_the_device():
    async with ag.Device(wait_timeout=SHORT) as device:
        device.default_stream.callback(forever)
        with pytest.raises(ag.DeadlockError):
            await device.synchronize()


@pytest.mark.parametrize("wait", [time_out, wait_for_a_batch, stall, drain, wait_for_the_device])
@in_virtual_time
async def test_seconds_are_not_rounded_on_a_host_that_has_been_up_for_long(wait):
    asyncio.get_running_loop().now = float(UPTIME)
    await wait()
    assert float(now()) == UPTIME + 0.25


async def test_unsigned_priorities_keep_their_order():
    log = []
    async with ag.Session() as session:
        async with session.critical_section("a"):
            calls = [session.options(keys=["a"], priority=np.uint8(n)).call(note, log, n) for n in range(3)]
            runs = asyncio.gather(*calls)
            await settle()
        await runs
    assert log == [2, 1, 0]


async def test_a_profile_neither_rounds_the_clock_nor_overflows():
    profile = ag.DeviceProfile(copy_bandwidth=np.float32(16), memory=np.uint32(2**20))
    async with ag.Device(profile) as device:
        device.default_stream.launch(None, duration=10**9)
        device.default_stream.copy(np.zeros(4, "float32"), device.alloc(4))
        await device.synchronize()
        assert float(device.now) == 10**9 + 1
