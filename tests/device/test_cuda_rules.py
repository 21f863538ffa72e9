"""Scenarios that run both on the "cuda" profile and, where there is one, on a real GPU.

Each fills one cell slowly and then looks at it from elsewhere: 1 means that the look was ordered after the
fill, and 0 that it was not.
"""

import asyncio
import ctypes

import pytest

import asyncgert as ag
from tests.device.support import assign, fill


class Simulated:
    def __init__(self, profile="cuda"):
        self.device = device = ag.Device(profile)
        self.default, self.event = device.default_stream, device.event
        self._cell, self._seen = device.alloc_host(1), device.alloc_host(1)
        self._cell.write(0)

    def stream(self, blocking=False):
        return self.device.stream(blocking=blocking)

    def fill_slowly(self, stream):
        stream.launch(fill(1), writes=[self._cell], duration=1000)

    def look(self, stream):
        stream.launch(assign, reads=[self._cell], writes=[self._seen])
        asyncio.run(self.device.synchronize())
        return int(self._seen.read()[0])

    def record(self, stream, event):
        stream.record(event)

    def wait(self, stream, event):
        stream.wait(event)

    def synchronize(self, thing):
        asyncio.run(thing.synchronize())


class Real:
    def __init__(self, torch):
        self._torch = torch
        self.default, self.event = torch.cuda.default_stream(), torch.cuda.Event
        self._cell, self._seen = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda")
        self.fill_slowly(self.default), self.look(self.default)  # loading a kernel may synchronise
        self._cell.zero_()
        torch.cuda.synchronize()

    def stream(self, blocking=False):
        # PyTorch makes only non-blocking streams.
        handle = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), 0 if blocking else 1) == 0
        return self._torch.cuda.ExternalStream(handle.value)

    def fill_slowly(self, stream):
        with self._torch.cuda.stream(stream):
            self._torch.cuda._sleep(400_000_000)
            self._cell.fill_(1)

    def look(self, stream):
        with self._torch.cuda.stream(stream):
            self._seen.copy_(self._cell)
        self._torch.cuda.synchronize()
        return int(self._seen.item())

    def record(self, stream, event):
        event.record(stream)

    def wait(self, stream, event):
        stream.wait_event(event)

    def synchronize(self, thing):
        thing.synchronize()


def wait_follows_record(gpu):
    a, b, event = gpu.stream(), gpu.stream(), gpu.event()
    gpu.fill_slowly(a), gpu.record(a, event), gpu.wait(b, event)
    return gpu.look(b)


def wait_before_any_record(gpu):
    a, b, event = gpu.stream(), gpu.stream(), gpu.event()
    gpu.wait(b, event), gpu.fill_slowly(a), gpu.record(a, event)
    return gpu.look(b)


def wait_ignores_a_later_slow_record(gpu):
    a, b, event = gpu.stream(), gpu.stream(), gpu.event()
    gpu.record(a, event), gpu.wait(b, event), gpu.fill_slowly(a), gpu.record(a, event)
    return gpu.look(b)


def wait_ignores_a_later_quick_record(gpu):
    a, b, c, event = gpu.stream(), gpu.stream(), gpu.stream(), gpu.event()
    gpu.fill_slowly(a), gpu.record(a, event), gpu.wait(b, event), gpu.record(c, event)
    return gpu.look(b)


def queries(gpu):
    a, event = gpu.stream(), gpu.event()
    gpu.synchronize(event)
    never = event.query()
    gpu.fill_slowly(a), gpu.record(a, event)
    pending = event.query()
    gpu.synchronize(event)
    return never, pending, event.query()


def default_then_stream(gpu, blocking=True):
    stream = gpu.stream(blocking)
    gpu.fill_slowly(gpu.default)
    return gpu.look(stream)


def stream_then_default(gpu, blocking=True):
    gpu.fill_slowly(gpu.stream(blocking))
    return gpu.look(gpu.default)


def two_blocking_streams(gpu, default_between=False):
    a, b = gpu.stream(True), gpu.stream(True)
    gpu.fill_slowly(a)
    if default_between:
        gpu.record(gpu.default, gpu.event())
    return gpu.look(b)


scenarios = pytest.mark.parametrize(
    ("scenario", "options", "documented"),
    [
        (wait_follows_record, {}, 1),
        (wait_before_any_record, {}, 0),
        (wait_ignores_a_later_slow_record, {}, 0),
        (wait_ignores_a_later_quick_record, {}, 1),
        (queries, {}, (True, False, True)),
        (default_then_stream, {}, 1),
        (stream_then_default, {}, 1),
        (default_then_stream, {"blocking": False}, 0),
        (stream_then_default, {"blocking": False}, 0),
        (two_blocking_streams, {}, 0),
        (two_blocking_streams, {"default_between": True}, 1),
    ],
)


@scenarios
def test_the_cuda_profile_gives_the_documented_outcome(scenario, options, documented):
    assert scenario(Simulated(), **options) == documented


@pytest.mark.parametrize("scenario", [default_then_stream, stream_then_default])
def test_ascends_default_stream_orders_nothing(scenario):
    assert scenario(Simulated("ascend")) == 0


@pytest.mark.gpu
@scenarios
def test_a_real_gpu_agrees_with_the_cuda_profile(scenario, options, documented):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    assert scenario(Real(torch), **options) == scenario(Simulated(), **options)
