import asyncio
import itertools

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.device.faults import tainted_by
from tests.device.support import boom, idle, line, small


async def test_a_fault_shows_at_the_next_synchronise_with_its_cause_and_line():
    device, log = ag.Device(), []
    stream = device.stream("a")
    at, _ = line(), stream.launch(boom, name="divide")
    stream.launch(lambda: [][0])
    stream.launch(lambda: log.append("went on"))
    assert device.first_error is None
    with pytest.raises(ag.DeviceError, match="launch 'divide' on stream 'a'") as caught:
        await stream.synchronize()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert f"{__file__}:{at}: at, _ = line()" in str(caught.value)
    await device.synchronize()
    assert (log, device.healthy, str(device.first_error)) == (["went on"], True, str(caught.value))


async def test_every_wait_that_was_going_on_hears_of_the_fault():
    device = ag.Device()
    a, b = device.stream(), device.stream()
    a.launch(boom), a.launch(None, duration=9), b.launch(None, duration=2)
    outcomes = await asyncio.gather(a.synchronize(), b.synchronize(), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [ag.DeviceError] * 2


@pytest.mark.parametrize("profile", ["cuda", small(on_fault="stop")], ids=["sticky", "stop"])
async def test_a_fatal_fault_ends_the_work_of_every_stream(profile):
    async with ag.Device(profile, wait_timeout=None) as device:
        a, b, c, log = device.stream(), device.stream(), device.stream(), []
        a.launch(boom, duration=2)
        b.launch(lambda: log.append("early")), b.launch(lambda: log.append("late"), duration=5)
        c.wait(device.notify()), c.callback(lambda: log.append("callback"))
        with pytest.raises(ag.DeviceError, match="boom"):
            await device.synchronize()
        if profile == "cuda":
            b.launch(lambda: log.append("afterwards"))
        else:
            for _ in range(2):
                with pytest.raises(ag.DeviceError, match="boom"):
                    b.launch(None)
        with pytest.raises(ag.DeviceError, match="make a new Device"):
            await b.synchronize()
        with pytest.raises(ag.DeviceError, match="boom"):
            b.query()
    assert (log, device.healthy) == (["early"], False)


async def test_closing_raises_a_fault_that_nobody_has_seen_but_never_hides_another_error():
    with pytest.raises(ag.DeviceError, match="boom"):
        async with ag.Device() as device:
            device.default_stream.launch(boom)
    with pytest.raises(KeyError) as caught:
        async with ag.Device() as device:
            device.default_stream.launch(boom)
            raise KeyError
    assert "boom" in caught.value.__notes__[0]


def test_an_interrupt_passes_through_and_leaves_the_stream_in_order():
    def interrupted():
        raise KeyboardInterrupt

    device = ag.Device()
    stream = device.stream()
    stream.launch(interrupted), stream.launch(None)
    with pytest.raises(KeyboardInterrupt):
        stream.query()
    with pytest.raises(ag.DeviceError, match="KeyboardInterrupt"):
        asyncio.run(stream.synchronize())
    assert device.now == 2


@pytest.mark.parametrize("body", [idle, lambda: (yield)], ids=["coroutine", "generator"])
async def test_launching_a_function_whose_call_runs_nothing_is_a_fault_and_not_silence(body):
    device = ag.Device()
    device.default_stream.launch(body)
    with pytest.raises(ag.DeviceError, match="plain function"):
        await device.synchronize()


async def test_a_generator_as_a_callback_is_a_fault_and_not_silence():
    device = ag.Device()
    device.default_stream.callback(lambda: (yield))
    with pytest.raises(ag.DeviceError, match="remove its `yield`"):
        await device.synchronize()


async def test_an_injected_launch_failure_strikes_once():
    device, log = ag.Device(), []
    device.inject.launch_failure("step", skip=1, error=OSError("ecc"))
    for number, name in enumerate(["step", "other", "step", "step"]):
        device.default_stream.launch(lambda number=number: log.append(number), name=name)
    with pytest.raises(ag.DeviceError, match="OSError: ecc"):
        await device.synchronize()
    assert log == [0, 1, 3]
    device.inject.launch_failure()
    device.default_stream.launch(None)
    with pytest.raises(ag.DeviceError, match="injected"):
        await device.synchronize()


def test_an_injected_allocation_failure_strikes_once():
    device = ag.Device()
    device.inject.alloc_failure(skip=1)
    device.alloc(1)
    with pytest.raises(ag.ExhaustedError, match="injected"):
        device.alloc(1)
    device.alloc(1)
    assert device.usage().memory.live_buffers == 2


async def test_a_stalled_stream_goes_on_from_when_it_is_released():
    device = ag.Device()
    a, b = device.stream(), device.stream()
    stall = device.inject.stall(a)
    a.launch(None, duration=2), b.launch(None, duration=30)
    waiting = asyncio.create_task(a.synchronize())
    await b.synchronize()
    await idle()
    assert not waiting.done()
    stall.release()
    await waiting
    assert device.now == 32


class Configured:
    """A function object that looks its attributes up in a dict, so that a missing one is a KeyError."""

    def __getattr__(self, name):
        return {"scale": 2}[name]

    def __call__(self):
        raise ZeroDivisionError("boom")


class Unprintable(Exception):
    def __str__(self):
        return self.never_set


def unprintable():
    raise Unprintable


@pytest.mark.parametrize("check", [False, True], ids=["plain", "checked"])
@pytest.mark.parametrize("enqueue", [ag.Stream.launch, ag.Stream.callback])
@pytest.mark.parametrize(
    ("body", "cause"), [(Configured, ZeroDivisionError), (lambda: unprintable, Unprintable)]
)
async def test_a_fault_that_is_hard_to_describe_is_reported_and_the_stream_goes_on(
    body, cause, enqueue, check
):
    device, log = ag.Device(check=check), []
    enqueue(device.default_stream, body())
    device.default_stream.launch(lambda: log.append("went on"))
    waiting = asyncio.create_task(device.synchronize())
    await idle()
    assert log == ["went on"]
    with pytest.raises(ag.DeviceError, match=cause.__name__) as caught:
        await waiting
    assert type(caught.value.__cause__) is cause


async def test_a_failure_can_be_injected_into_any_function_object():
    device = ag.Device()
    device.inject.launch_failure()
    device.default_stream.launch(Configured())
    with pytest.raises(ag.DeviceError, match="injected"):
        await device.synchronize()


async def test_a_deadlock_is_reported_when_a_name_in_it_is_not_a_string():
    device = ag.Device(wait_timeout=0)
    device.default_stream.callback(asyncio.Event().wait, name=7)
    waiting = asyncio.create_task(device.synchronize())
    await idle()
    assert waiting.done()
    with pytest.raises(ag.DeadlockError, match="callback '7'"):
        await waiting


def test_a_launch_on_more_memory_than_the_machine_has_is_a_fault():
    device = ag.Device(small(memory=None))
    stream = device.stream()
    stream.launch(lambda out: None, writes=[device.alloc(1 << 60, "uint8")]), stream.launch(None)
    assert [stream.query() for _ in range(3)] == [False, False, True]
    assert isinstance(device.first_error.__cause__, MemoryError)


@pytest.mark.parametrize("seed", range(5))
def test_tainted_bytes_against_a_mask(seed):
    rng, fault, device = np.random.default_rng(seed), object(), ag.Device()
    buffer, mask = device.alloc(12, "uint8"), np.zeros(12, bool)
    for _ in range(100):
        start, stop = sorted(rng.choice(13, 2, replace=False).tolist())
        mask[start:stop] = is_tainted = rng.random() < 0.5
        device.state.faults.taint([buffer[start:stop]], fault if is_tainted else None)
        for start, stop in itertools.combinations(range(13), 2):
            assert tainted_by([buffer[start:stop]]) is (fault if mask[start:stop].any() else None)
