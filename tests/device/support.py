import asyncio
import inspect

import numpy as np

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


def peers(first, count):
    return [first, *(first.add_peer() for _ in range(count - 1))]


def filled(stream, values, dtype="float32", name=None):
    """A new buffer, with an upload of `values` queued on `stream`."""
    values = np.array(values, dtype)
    buffer = stream.device.alloc(values.shape, dtype, stream, name)
    stream.copy(values, buffer)
    return buffer


def increment(out):
    out += 1


def kinds(device):
    return [finding.kind for finding in device.findings]


def lines(finding):
    return [number for _, number in finding.sites]
