"""`sys.exit` in a scenario is a finding and hides no other. A signal handler's still ends the process."""

import asyncio
import contextlib
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import anyio
import pytest

import asyncgert as ag
from tests.helpers import run_once, single


async def directly(device, leave):
    leave()


async def in_an_awaited_task(device, leave):
    await asyncio.create_task(directly(device, leave))


async def in_a_forgotten_task(device, leave):
    task = asyncio.create_task(directly(device, leave))
    await asyncio.wait([task])


async def in_a_task_group(device, leave):
    async with asyncio.TaskGroup() as group:
        group.create_task(directly(device, leave))


async def in_an_anyio_task_group(device, leave):
    async with anyio.create_task_group():
        leave()


async def in_a_loop_callback(device, leave):
    asyncio.get_running_loop().call_soon(leave)
    await asyncio.sleep(1)


async def in_a_thread(device, leave):
    await asyncio.to_thread(leave)


async def in_a_kernel(device, leave):
    await run_once(single(directly, None, leave), device=device)


async def in_a_kernel_on_a_thread(device, leave):
    await run_once(single(leave), device=device)


async def in_a_launch(device, leave):
    device.stream().launch(leave)


async def in_a_stream_callback(device, leave):
    device.stream().callback(leave)


async def in_an_async_stream_callback(device, leave):
    device.stream().callback(partial(directly, device, leave))


PLACES = [directly, *(value for name, value in list(globals().items()) if name.startswith("in_"))]


def exit_with(code):
    sys.exit(code)


async def races_then_exits(place, code, device):
    x = device.alloc(1)
    device.stream().launch(None, writes=[x])
    device.stream().launch(None, writes=[x])
    await device.synchronize()
    await place(device, partial(exit_with, code))


def exits_in(report):
    return [finding for finding in report.findings if finding.ops == ("SystemExit",)]


@pytest.mark.parametrize("strategy", ["pct", "exhaustive"])
@pytest.mark.parametrize("place", PLACES)
def test_an_exit_is_a_finding_beside_the_others(place, strategy):
    scenario = partial(races_then_exits, place, 0)
    report = ag.explore(scenario, 6, strategy=strategy)
    assert report.schedules == 6 or report.exhausted
    assert {finding.kind for finding in report.findings} == {"race", "exception"}
    [finding] = exits_in(report)
    assert "sys.exit(code)" in finding.message
    assert exits_in(ag.replay(scenario, finding.schedule)) == [finding]


@pytest.mark.parametrize("code", [None, 3, "no such file"])
def test_the_code_does_not_matter(code):
    report = ag.explore(partial(races_then_exits, directly, code), 2)
    [finding] = exits_in(report)
    assert len(report.findings) == 2 and str(code or "SystemExit") in finding.message


def test_work_that_was_queued_before_the_exit_still_runs():
    async def scenario(device):
        device.stream().launch(lambda: 1 / 0)
        sys.exit(0)

    assert "ZeroDivisionError" in str(ag.explore(scenario, 1))


def test_a_generator_exit_does_not_pass_as_clean():
    async def scenario(device):
        raise GeneratorExit

    assert [finding.ops for finding in ag.explore(scenario, 1).findings] == [("GeneratorExit",)]


def test_an_exit_that_the_scenario_catches_is_no_finding():
    async def scenario(device):
        with contextlib.suppress(SystemExit):
            sys.exit(0)

    assert ag.explore(scenario, 2).findings == []


def test_an_exit_during_clean_up_hides_nothing():
    async def stubborn():
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await asyncio.Event().wait()
        finally:
            sys.exit(0)

    async def exits_when_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            sys.exit(0)

    async def scenario(device):
        await asyncio.gather(stubborn(), exits_when_cancelled())

    assert [finding.kind for finding in ag.explore(scenario, 1).findings] == ["deadlock"]


async def exits_by_chance(device):
    if device.rng.random() < 0.5:  # which the default schedule does not draw
        sys.exit(0)


class ExitsWhenLoaded:
    async def __call__(self, device):
        pass

    def __reduce__(self):
        return exit_with, (0,)


def test_an_exit_in_a_pool_does_not_end_the_caller():
    with ProcessPoolExecutor(1) as pool:
        assert exits_in(ag.explore(exits_by_chance, 20, pool=pool))
        with pytest.raises(ag.ScenarioError, match=r"sys.exit\(0\)` while loading"):
            ag.explore(ExitsWhenLoaded(), 3, pool=pool)


def resets_itself(number, frame):
    signal.signal(number, signal.SIG_IGN)
    exit_with(143)


@pytest.mark.parametrize(
    ("handler", "stop"),
    [
        (resets_itself, SystemExit),
        (lambda *_: sys.exit(143), SystemExit),
        (signal.default_int_handler, KeyboardInterrupt),
    ],
)
@pytest.mark.parametrize("place", [place for place in PLACES if "thread" not in place.__name__])
def test_a_signal_still_stops_the_search(place, handler, stop):
    async def scenario(device):
        await place(device, lambda: signal.raise_signal(signal.SIGTERM))

    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(stop):
            ag.explore(scenario)
    finally:
        signal.signal(signal.SIGTERM, before)
