import asyncio
import math
from types import SimpleNamespace

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import fill, idle, line, read, small


def kit():
    device = ag.Device()
    return SimpleNamespace(
        device=device, s=device.stream("s"), x=device.alloc(4, name="x"), e=device.event("e")
    )


REFUSED = [
    (lambda a, b: a.s.wait_stream(b.s), "Stream 's'> belongs to another device"),
    (lambda a, b: a.device.alloc(1, stream=b.s), "Stream 's'> belongs to another device"),
    (lambda a, b: a.x.record_stream(b.s), "Stream 's'> belongs to another device"),
    (lambda a, b: a.s.launch(None, reads=[b.x]), "Buffer 'x' .* belongs to another device"),
    (lambda a, b: a.s.copy(a.x, b.x), "Buffer 'x' .* belongs to another device"),
    (lambda a, b: a.s.wait(b.e), "Event 'e'> belongs to another device"),
    (lambda a, b: a.e.elapsed_time(b.e), "of the same device"),
    (lambda a, b: a.device.free(b.x), "'x' .* is not a buffer of this device"),
    (lambda a, b: a.device.free(a.x[1:]), "only a part"),
    *[
        (lambda a, b, d=d: a.s.launch(None, duration=d), "duration")
        for d in (-1, math.nan, math.inf, 10**400, 1e100, "3", None)
    ],
    (lambda a, b: a.s.launch("kernel"), "plain function"),
    (lambda a, b: a.s.launch(None, reads=a.x), r"write `reads=\[buffer\]`"),
    (lambda a, b: a.s.launch(None, writes=[3]), "not on a int"),
    (lambda a, b: a.s.copy(a.x, np.broadcast_to(np.float32(0), 4)), "read-only"),
    (lambda a, b: a.s.copy(a.x, np.zeros(4)), r"'x' \(float32\[4\], 16 bytes\) to an array .*32 bytes"),
    (lambda a, b: a.s.wait(a.s), "use `wait_stream`"),
    (lambda a, b: a.s.callback(None), "must be a function"),
    (lambda a, b: a.device.alloc(-1), "negative"),
    (lambda a, b: a.device.alloc(1.5), "cannot allocate"),
    (lambda a, b: a.device.alloc(1, "float33"), "float33"),
    (lambda a, b: a.device.alloc(1, [("x", "f4"), ("x", "f4")]), "cannot allocate"),
    (lambda a, b: a.device.alloc(1, "f4,(2"), "cannot allocate"),
    (lambda a, b: a.device.alloc(1, object), "plain bytes"),
    (lambda a, b: a.device.alloc_host(2).write([1, 2, 3]), "cannot hold"),
    (lambda a, b: a.x.reshape(3), "cannot take the shape"),
    (lambda a, b: np.asarray(a.x), "not an array"),
    (lambda a, b: a.device.event(kind="odd"), "'strict'"),
    (lambda a, b: a.device.default_stream.close(), "default stream"),
    (lambda a, b: a.device.inject.launch_failure(2), "use `skip`"),
    (lambda a, b: a.device.inject.launch_failure(error=OSError), r"such as OSError\(\)"),
    (lambda a, b: a.device.inject.alloc_failure(skip="1"), "`skip` must be an integer"),
    (lambda a, b: ag.Device("tpu"), "'ascend', 'cuda'"),
    (lambda a, b: ag.Device(seed="1"), "seed"),
    (lambda a, b: ag.Device(wait_timeout=math.nan), "wait_timeout"),
    (lambda a, b: ag.DeviceProfile(copy_bandwidth=0), "copy_bandwidth"),
    (lambda a, b: ag.DeviceProfile(max_streams=0), "max_streams"),
    (lambda a, b: ag.DeviceProfile(on_fault="retry"), "on_fault"),
    (lambda a, b: ag.Session(device="cuda"), r"ag.Device\(\)"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
async def test_a_refused_call_changes_nothing(call, message):
    ours = kit()
    with pytest.raises(ag.DeviceArgumentError, match=message):
        call(ours, kit())
    ours.s.launch(fill(1), writes=[ours.x])
    await ours.device.synchronize()
    assert ours.device.now == 1
    assert (await read(ours.device, ours.x) == 1).all()


def test_a_double_free_names_the_first():
    ours = kit()
    at, _ = line(), ours.device.free(ours.x)
    with pytest.raises(ag.DeviceArgumentError, match=rf"'x' .* freed twice: .*:{at}"):
        ours.device.free(ours.x)
    assert ours.device.usage().memory.allocated == 0


CALLS = [
    lambda a: a.s.launch(None),
    lambda a: a.s.record(a.e),
    lambda a: a.s.query(),
    lambda a: a.device.stream(),
    lambda a: a.device.alloc(1),
    lambda a: a.device.free(a.x),
]


@pytest.mark.parametrize("call", [*CALLS, lambda a: a.device.synchronize()])
async def test_a_closed_device_says_so(call):
    ours = kit()
    await ours.device.aclose()
    with pytest.raises(ag.StateError, match="the device is closed"):
        call(ours)


@pytest.mark.parametrize("call", [*CALLS, lambda a: asyncio.run(a.device.synchronize())])
async def test_calls_from_another_thread_are_refused(call):
    with pytest.raises(ag.StateError, match="another thread"):
        await asyncio.to_thread(call, kit())


@pytest.mark.parametrize(
    ("plural", "make"),
    [
        ("streams", lambda device, name: device.stream(name)),
        ("events", lambda device, name: device.event(name, kind="flag")),
        ("notifies", lambda device, name: device.notify(name)),
    ],
)
def test_exhaustion_names_the_object_the_limit_and_the_holders(plural, make):
    device = ag.Device(small(**{f"max_{plural}": 3}))
    held = [make(device, f"old{number}") for number in range(3 - (plural == "streams"))]
    with pytest.raises(ag.ExhaustedError, match=rf"(?s)'new'.* 3 {plural}.*'old1', made at {__file__}"):
        make(device, "new")
    held[0].close()
    assert make(device, "new").name == "new"


def test_a_record_is_refused_when_flags_hold_every_slot():
    device = ag.Device(small(max_events=1))
    device.event("flag", kind="flag")
    with pytest.raises(ag.ExhaustedError, match=r"(?s)record 'e'.*'flag'"):
        device.default_stream.record(device.event("e"))


async def test_leases_are_granted_whole_and_in_order():
    device = ag.Device(small(max_streams=5, max_events=2))
    first = await device.lease(3, 1)
    large, abandoned, little = (asyncio.create_task(device.lease(count, 1)) for count in (2, 4, 1))
    await idle()
    assert (large.done(), little.done(), device.usage().streams) == (False, False, 4)
    first.release()
    await idle()
    assert (large.done(), little.done()) == (True, False)
    abandoned.cancel()
    with await large, await little:
        assert (device.usage().streams, device.usage().events) == (4, 2)
        with pytest.raises(ag.ExhaustedError, match="can never be granted"):
            await device.lease(5)
    assert (device.usage().streams, device.usage().events) == (1, 0)
    with pytest.raises(ag.StateError, match="lease is over"):
        first.streams[0].launch(None)
