import asyncio
import inspect

import asyncgert as ag


def small(**limits):
    return ag.DeviceProfile.named("ascend", **limits)


def fill(value):
    return lambda out: out.fill(value)


def assign(src, dst):
    dst[...] = src


def boom(*arrays):
    raise ZeroDivisionError("boom")


async def read(device, buffer):
    """The buffer's contents once everything queued has ended."""
    await device.synchronize()
    host = device.alloc_host(buffer.shape, buffer.dtype)
    device.default_stream.copy(buffer, host)
    await device.synchronize()
    return host.read()


async def idle():
    """Let the loop turn until whatever can happen without outside help has."""
    for _ in range(60):
        await asyncio.sleep(0)


def line():
    return inspect.currentframe().f_back.f_lineno
