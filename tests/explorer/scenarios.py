"""Scenarios that other processes import."""

import asyncio

import numpy as np


async def missing_wait(device, waits=False):
    a, b = device.stream("a"), device.stream("b")
    x, result = device.alloc(8, stream=a, name="x"), np.zeros(8, "float32")
    a.launch(lambda out: out.fill(1), writes=[x], name="fill")
    if waits:
        b.wait_stream(a)
    b.launch(None, duration=100)
    b.copy(x, result, name="use")
    await device.synchronize()
    assert result[0] == 1


async def twin(device):
    await missing_wait(device, waits=True)


async def two_delays(device):
    """Among bystanders, it fails only if both of two tasks are overtaken by the one after them."""
    log = []

    async def task(name):
        for _ in range(3):
            await asyncio.sleep(0)
        log.append(name)

    for names in "abx", "cdy":
        await asyncio.gather(*map(task, names))
    assert log.index("a") < log.index("b") or log.index("c") < log.index("d")


async def lucky_number(device):
    assert device.rng.randrange(10) != 7 or device.rng.random() < 0.5


async def slow_work(device):
    done, _ = await asyncio.wait([asyncio.create_task(asyncio.sleep(1))], timeout=5)
    assert done
