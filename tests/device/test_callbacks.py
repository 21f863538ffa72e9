import asyncio
import contextvars

import pytest

import asyncgert as ag
from tests.device.support import boom, idle, line


async def test_a_callback_runs_in_stream_order_without_anyone_waiting():
    device, log, called = ag.Device(), [], asyncio.Event()
    stream = device.stream()
    stream.launch(lambda: log.append("before"), duration=5)
    stream.callback(called.set)
    stream.launch(lambda: log.append("after"), duration=5)
    await called.wait()
    await idle()
    assert (log, device.now) == (["before"], 5)


@pytest.mark.parametrize("turns", [0, 3, 200])
@pytest.mark.parametrize(("wait_for_all", "end"), [(False, 5), (True, 100)])
async def test_a_coroutine_holds_its_stream_and_takes_no_virtual_time(turns, wait_for_all, end):
    device, log = ag.Device(), []
    a, b, start, stop = device.stream(), device.stream(), device.event(), device.event()

    async def slow():
        for _ in range(turns):
            await asyncio.sleep(0)
        log.append("callback")

    a.record(start), a.launch(None, duration=2), a.callback(slow)
    a.launch(lambda: log.append("launch"), duration=3), a.record(stop)
    b.launch(None, duration=100)
    await (device if wait_for_all else a).synchronize()
    assert (log, start.elapsed_time(stop), device.now) == (["callback", "launch"], 0.005, end)


async def test_a_callback_sees_the_context_it_was_enqueued_in():
    device, seen, request = ag.Device(), [], contextvars.ContextVar("request")
    for number in 1, 2:
        request.set(number)
        device.default_stream.callback(lambda: seen.append(request.get()))
    await device.synchronize()
    assert seen == [1, 2]


@pytest.mark.parametrize("how", ["synchronize", "launch", "alloc", "from a coroutine", "from a launch"])
async def test_device_calls_from_queued_functions_are_refused(how):
    device = ag.Device()
    stream = device.stream()

    async def later():
        await asyncio.sleep(0)
        stream.launch(None)

    if how == "from a launch":
        stream.launch(device.stream)
    else:
        calls = {"synchronize": stream.synchronize, "launch": lambda: stream.launch(None)}
        stream.callback((calls | {"alloc": lambda: device.alloc(1), "from a coroutine": later})[how])
    with pytest.raises(ag.DeviceError, match="the device was called from") as caught:
        await stream.synchronize()
    assert isinstance(caught.value.__cause__, ag.StateError)


async def test_the_host_may_call_the_device_while_a_callback_waits():
    device, entered, gate = ag.Device(), asyncio.Event(), asyncio.Event()
    a, b = device.stream(), device.stream()
    a.callback(lambda: entered.set() or gate.wait())
    await entered.wait()
    b.launch(None, duration=4)
    await b.synchronize()
    gate.set()
    await a.synchronize()
    assert device.now == 4


async def test_a_failing_callback_is_a_fault():
    device = ag.Device()

    async def fails():
        boom()

    for callback in boom, fails:
        device.default_stream.callback(callback, name="hook")
        with pytest.raises(ag.DeviceError, match=r"callback 'hook' .* ZeroDivisionError"):
            await device.synchronize()


async def test_a_cycle_of_notifies_is_reported_at_once_and_only_once():
    async with ag.Device(wait_timeout=None) as device:
        a, b, first, second = device.stream("a"), device.stream("b"), device.notify("n1"), device.notify("n2")
        at, _, _ = line(), a.wait(first), a.record(second)
        b.wait(second), b.record(first)
        with pytest.raises(ag.DeadlockError) as caught:
            await device.synchronize()
        device.default_stream.launch(None, duration=2)
        await device.default_stream.synchronize()
    assert {part.split(",")[0] for part in caught.value.cycle} == {
        "stream 'a'",
        "stream 'b'",
        "notify 'n1'",
        "notify 'n2'",
    }
    assert f"{__file__}:{at}" in str(caught.value)


async def test_polling_a_cycle_raises_but_polling_a_wait_that_the_host_could_satisfy_does_not():
    async with ag.Device(wait_timeout=None) as device:
        stream, notify = device.stream(), device.notify("n")
        stream.wait(notify)
        assert [stream.query() for _ in range(3)] == [False] * 3
        stream.record(notify)
        with pytest.raises(ag.DeadlockError, match="notify 'n', whose record is queued"):
            stream.query()


async def test_a_cycle_is_found_while_other_work_keeps_the_device_busy():
    device = ag.Device(wait_timeout=None)
    stuck, busy, notify = device.stream(), device.stream(), device.notify()
    stuck.wait(notify), stuck.record(notify)
    for _ in range(2000):
        busy.launch(lambda: None)
    draining = asyncio.create_task(busy.synchronize())
    with pytest.raises(ag.DeadlockError):
        await stuck.synchronize()
    assert not draining.done()
    await draining


async def test_a_wait_that_the_host_could_satisfy_raises_at_close():
    with pytest.raises(ag.DeadlockError, match="notify 'late', which nothing queued will release"):
        async with ag.Device(wait_timeout=None) as device:
            device.default_stream.wait(device.notify("late"))
            waiting = asyncio.create_task(device.synchronize())
            await idle()
            assert not waiting.done()
    with pytest.raises(ag.DeadlockError, match="closed"):
        await waiting


async def test_a_wait_without_progress_times_out_and_the_device_lives_on():
    async with ag.Device(wait_timeout=0) as device:
        a, b, notify = device.stream(), device.stream(), device.notify()
        a.wait(notify), a.launch(None, duration=2)
        with pytest.raises(ag.DeadlockError, match="wait_timeout"):
            await a.synchronize()
        b.record(notify)
        await a.synchronize()
        assert device.now == 2


@pytest.mark.parametrize("callback_asks_first", [False, True])
@pytest.mark.parametrize("releases_first", [False, True])
async def test_a_cycle_through_a_key_a_stream_and_a_callback(callback_asks_first, releases_first):
    log = []

    async def needs_key():
        async with session.critical_section("K"):
            log.append("callback")

    async def holds_key():
        stream.callback(needs_key)
        if callback_asks_first:
            await idle()
        if not releases_first:
            await stream.synchronize()

    async with ag.Session(device=ag.Device(wait_timeout=None)) as session:
        stream, g = session.device.stream("a"), ag.GraphBuilder("g")
        g.call(holds_key, keys=["K"], name="holder")
        if releases_first:
            await session.run(g.build({}))
            assert log == ["callback"]
        else:
            with pytest.raises(ag.DeadlockError) as caught:
                await session.run(g.build({}))
            cycle = "\n".join(caught.value.cycle)
            for party in "'holder'", "wants 'K'", "stream 'a'", "callback 'needs_key'", "the host":
                assert party in cycle
