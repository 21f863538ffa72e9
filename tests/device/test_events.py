"""The rules for the kinds of events and for notifies. Those shared with CUDA are in test_cuda_rules.py."""

import asyncio

import pytest

import asyncgert as ag
from tests.device.support import idle, line, small


@pytest.fixture
def device():
    return ag.Device(wait_timeout=None)


@pytest.mark.parametrize(("kind", "answer"), [("default", True), ("strict", False), ("flag", False)])
async def test_an_event_that_was_never_recorded(device, kind, answer):
    event = device.event(kind=kind)
    device.default_stream.launch(None)
    await event.synchronize()
    assert (event.query(), device.now) == (answer, 0)


async def test_a_strict_event_refuses_a_wait_until_it_is_recorded(device):
    a, b, event = device.stream(), device.stream(), device.event("e", kind="strict")
    with pytest.raises(ag.DeviceArgumentError, match="'e', which was never recorded"):
        b.wait(event)
    a.launch(None, duration=4), a.record(event), b.wait(event)
    a.launch(None, duration=50), a.record(event)
    await b.synchronize()
    assert device.now == 4


async def test_a_flag_blocks_every_waiter_until_a_record_and_again_after_a_reset(device):
    a, b, c, flag = device.stream(), device.stream(), device.stream(), device.event(kind="flag")
    b.wait(flag), c.wait(flag)
    a.launch(None, duration=4), a.record(flag)
    await asyncio.gather(b.synchronize(), c.synchronize())
    b.wait(flag), b.reset(flag), b.wait(flag)
    waiting = asyncio.create_task(b.synchronize())
    await idle()
    assert (waiting.done(), device.now) == (False, 4)
    a.launch(None, duration=3), a.record(flag)
    await waiting
    assert device.now == 7


@pytest.mark.parametrize("kind", ["default", "strict"])
def test_only_a_flag_can_be_reset(device, kind):
    with pytest.raises(ag.DeviceArgumentError, match="cannot be reset"):
        device.default_stream.reset(device.event(kind=kind))


async def test_elapsed_time_is_in_milliseconds_and_needs_two_finished_records(device):
    stream, start, end = device.stream(), device.event("start"), device.event("end")
    stream.launch(None, duration=7), stream.record(start), stream.launch(None, duration=2500)
    await start.synchronize()
    with pytest.raises(ag.DeviceArgumentError, match="'end' was never recorded"):
        start.elapsed_time(end)
    stream.record(end)
    with pytest.raises(ag.StateError, match="'end' has not been reached"):
        start.elapsed_time(end)
    await end.synchronize()
    assert (start.elapsed_time(end), end.elapsed_time(start)) == (2.5, -2.5)


async def test_closing_a_pending_event_leaves_its_waits_working(device):
    a, b, flag = device.stream(), device.stream(), device.event(kind="flag")
    a.launch(None, duration=4), a.record(flag), b.wait(flag)
    flag.close()
    await b.synchronize()
    assert (device.now, device.usage().events) == (4, 0)


async def test_one_record_of_a_notify_releases_one_wait(device):
    a, b, c, notify, log = device.stream(), device.stream(), device.stream(), device.notify(), []
    for stream in b, c:
        stream.wait(notify)
        stream.launch(lambda: log.append(device.now))
    for _ in range(2):
        a.launch(None, duration=10), a.record(notify)
    await device.synchronize()
    assert log == [11, 21]


async def test_unrelated_work_does_not_move_the_clock_for_a_wait_that_only_the_host_can_end(device):
    a, b, c, notify = device.stream(), device.stream(), device.stream(), device.notify()
    a.wait(notify), a.launch(None, duration=1)
    b.launch(None, duration=100)
    waiting = asyncio.create_task(a.synchronize())
    await idle()
    assert not a.query()
    c.record(notify)
    await waiting
    assert device.now == 1


@pytest.mark.parametrize("kind", ["flag", "notify"])
@pytest.mark.parametrize("ordered", [False, True])
async def test_two_records_before_a_wait_merge_and_the_report_names_the_lost_one(kind, ordered):
    device = ag.Device(wait_timeout=0)
    a, b = device.stream("a"), device.stream("b")
    signal = device.notify("s") if kind == "notify" else device.event("s", kind="flag")
    consume = (lambda: a.reset(signal)) if kind == "flag" else lambda: None
    a.launch(None, duration=9), a.wait(signal), consume(), b.record(signal)
    if ordered:
        b.wait_stream(a)
    second_wait, _, _ = line(), a.wait(signal), consume()
    absorbed, _ = line(), b.record(signal)
    if ordered:
        await device.synchronize()
        assert device.now == 9
    else:
        with pytest.raises(
            ag.DeadlockError, match=rf"(?s)'a', at wait s .*:{second_wait}\).*:{absorbed} .*absorbed"
        ):
            await device.synchronize()


async def test_a_record_without_a_slot_waits_for_one():
    device = ag.Device(small(max_events=4))
    stalled, other, last = device.stream(), device.stream(), device.event()
    stall = device.inject.stall(stalled)
    stalled.launch(None, duration=6)
    for _ in range(4):
        stalled.record(device.event())
    other.record(last)
    waiting = asyncio.create_task(last.synchronize())
    await idle()
    assert (waiting.done(), device.usage().events) == (False, 4)
    stall.release()
    await waiting
    assert (device.now, device.usage().events) == (6, 0)


async def test_a_record_is_reported_if_nothing_frees_a_slot():
    device = ag.Device(small(max_events=4), wait_timeout=0)
    stalled, other = device.stream("stalled"), device.stream()
    device.inject.stall(stalled)
    for stream in [stalled] * 4 + [other]:
        stream.record(device.event())
    with pytest.raises(
        ag.DeadlockError, match="limit is 4, held by 4 unfinished records on stream 'stalled'"
    ):
        await other.synchronize()


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
async def test_many_records_pass_through_few_slots(seed):
    device, log = ag.Device(small(max_events=1), seed=seed), []
    streams, event = [device.stream() for _ in range(3)], device.event()
    for number in range(30):
        stream = streams[number % 3]
        stream.wait(event), stream.launch(lambda number=number: log.append(number)), stream.record(event)
    await device.synchronize()
    assert log == list(range(30))
