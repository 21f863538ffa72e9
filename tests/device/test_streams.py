import asyncio
import gc
import weakref
from unittest import mock

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.device.core.operation import Operation
from tests.device.support import assign, fill, idle, read


async def test_work_is_queued_and_runs_later_in_order():
    device, log = ag.Device(), []
    stream = device.stream()
    for number, duration in enumerate([5, 0, 2.5]):
        stream.launch(lambda number=number: log.append((number, device.now)), duration=duration)
    await idle()
    assert (log, device.now) == ([], 0)
    await stream.synchronize()
    assert log == [(0, 5), (1, 5), (2, 7.5)]


async def test_the_clock_moves_no_further_than_the_wait_needs():
    device, log = ag.Device(), []
    a, b = device.stream(), device.stream()
    a.launch(None, duration=3)
    b.launch(lambda: log.append("b"), duration=10)
    await a.synchronize()
    await idle()
    assert (device.now, log) == (3, [])
    a.launch(None, duration=8)  # starts when it is enqueued, while b is part way through
    await device.synchronize()
    assert (device.now, log) == (11, ["b"])


async def test_synchronize_covers_only_the_work_queued_at_the_call():
    device = ag.Device()
    stream = device.stream()
    stream.launch(None, duration=2)
    waiting = asyncio.create_task(stream.synchronize())
    stream.launch(None, duration=50)
    await waiting
    assert device.now == 2


async def test_a_woken_task_enqueues_at_the_time_it_woke_while_another_waits():
    device = ag.Device()

    async def steps(count, duration):
        stream = device.stream()
        for _ in range(count):
            stream.launch(None, duration=duration)
            await asyncio.gather(stream.synchronize())
        return device.now

    assert await asyncio.gather(steps(1, 100), steps(7, 3), steps(4, 5)) == [100, 21, 20]


async def test_cancelling_a_wait_leaves_the_work_and_stops_the_clock():
    device, log = ag.Device(), []
    stream = device.stream()
    stream.launch(lambda: log.append("ran"), duration=4)
    waiting = asyncio.create_task(stream.synchronize())
    await asyncio.sleep(0)
    waiting.cancel()
    await idle()
    assert (waiting.cancelled(), device.now, log) == (True, 0, [])
    await stream.synchronize()
    assert (device.now, log) == (4, ["ran"])


@pytest.mark.parametrize(("body", "count"), [(None, 20_000), (lambda: None, 200)])
async def test_a_long_drain_lets_other_tasks_run(body, count):
    device, seen = ag.Device(), set()
    for _ in range(count):
        device.default_stream.launch(body)
    draining = asyncio.create_task(device.synchronize())
    while not draining.done():
        seen.add(device.now)
        await asyncio.sleep(0)
    assert len(seen) >= 20


def test_polling_ends_without_an_event_loop_and_sees_streams_end_in_order():
    device = ag.Device()
    slow, fast = device.stream(), device.stream()
    slow.launch(None, duration=9)
    fast.launch(None, duration=4)
    assert not slow.query()
    assert (fast.query(), device.now) == (True, 4)
    assert [slow.query(), slow.query(), device.now] == [False, True, 9]


def test_a_device_can_be_filled_outside_a_loop_and_drained_by_successive_loops():
    device = ag.Device()
    for end in 2, 4:
        device.default_stream.launch(None, duration=2)
        asyncio.run(device.synchronize())
        assert device.now == end


async def test_wait_stream_follows_the_work_queued_so_far():
    device = ag.Device()
    a, b = device.stream(), device.stream()
    a.launch(None, duration=5)
    b.wait_stream(a)
    a.launch(None, duration=100)
    b.launch(None, duration=1)
    await b.synchronize()
    assert device.now == 6


async def test_reads_are_read_only_and_come_before_writes():
    device, seen = ag.Device(), []
    x, y, out = device.alloc(2, "int32"), device.alloc((2, 3)), np.zeros(4)
    record = lambda *arrays: seen.extend((array.shape, array.flags.writeable) for array in arrays)  # noqa: E731
    device.default_stream.launch(record, reads=[x, out], writes=[y, out])
    await device.synchronize()
    assert seen == [((2,), False), ((4,), False), ((2, 3), True), ((4,), True)]


@pytest.mark.parametrize("pinned", [True, False])
async def test_a_copy_reads_its_source_when_it_executes(pinned):
    device = ag.Device()
    source = device.alloc_host(4) if pinned else np.empty(4, "float32")
    write = source.write if pinned else source.fill
    x = device.alloc(4)
    write(1)
    device.default_stream.copy(source, x)
    write(2)
    assert (await read(device, x) == 2).all()


async def test_copies_move_bytes_at_the_profiles_bandwidths():
    device = ag.Device(ag.DeviceProfile(copy_bandwidth=100, memory_bandwidth=400))
    source, back = np.arange(200, dtype="float32"), np.zeros((10, 20), "int32")
    x, y, stream = device.alloc((2, 100)), device.alloc(800, "uint8"), device.default_stream
    stream.copy(source, x)
    stream.copy(x, y)
    stream.copy(y, back)
    await stream.synchronize()
    assert device.now == 8 + 2 + 8
    assert back.tobytes() == source.tobytes()


async def test_a_missing_wait_gives_a_wrong_value():
    for waits in True, False:
        device = ag.Device()
        a, b = device.stream(), device.stream()
        x, y = device.alloc(4, stream=a), device.alloc(4, stream=b)
        a.launch(fill(1), writes=[x], duration=5)
        if waits:
            b.wait_stream(a)
        b.launch(assign, reads=[x], writes=[y])
        np.testing.assert_array_equal(await read(device, y), 1 if waits else np.nan)


async def test_a_closed_stream_still_finishes_its_work():
    device, log = ag.Device(), []
    stream = device.stream("old")
    stream.launch(lambda: log.append("ran"), duration=3)
    stream.close()
    assert (device.usage().streams, log) == (1, [])
    with pytest.raises(ag.StateError, match="'old' takes no more work"):
        stream.launch(None)
    await device.synchronize()
    assert log == ["ran"]


async def test_leaving_the_block_drains_the_device():
    async with ag.Device() as device:
        host = device.alloc_host(2)
        device.stream().launch(fill(7), writes=[host], duration=3)
    assert (device.now, host.read().tolist()) == (3, [7, 7])


async def test_a_cancelled_block_drops_the_work_and_ends_its_callbacks():
    log, entered = [], asyncio.Event()

    async def forever():
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            log.append("callback ended")

    async def use():
        async with ag.Device() as device:
            device.default_stream.callback(forever)
            device.default_stream.launch(lambda: log.append("ran"))
            await device.synchronize()

    task = asyncio.create_task(use())
    await entered.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), log) == (True, ["callback ended"])


async def test_finished_operations_and_their_data_are_not_kept():
    def count():
        return sum(issubclass(type(thing), Operation) for thing in gc.get_objects())

    gc.collect()
    before, device, data = count(), ag.Device(), np.zeros(4)
    a, b, event, notify = device.stream(), device.stream(), device.event(), device.notify()
    for _ in range(500):
        a.record(event), b.wait(event), b.record(notify), a.wait(notify)
        device.free(device.alloc(4, stream=a))
        a.launch(fill(1), writes=[data])
    alive = weakref.ref(data)
    del data
    await device.synchronize()
    assert alive() is None
    assert count() - before < 20


async def test_a_device_made_before_any_loop_belongs_to_the_one_that_enters_it():
    device = await asyncio.to_thread(lambda: ag.Device())
    stream = await asyncio.to_thread(device.stream)
    async with device:
        stream.launch(None, duration=2)
    assert device.now == 2


def test_a_patched_attribute_comes_back():
    device = ag.Device()
    stream, event = device.stream("side"), device.event("done", kind="strict")
    for handle, name, value in (stream, "name", "side"), (event, "name", "done"), (event, "kind", "strict"):
        with mock.patch.object(handle, name, "patched"):
            assert getattr(handle, name) == "patched"
        assert getattr(handle, name) == value
