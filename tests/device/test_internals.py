"""What the device's parts promise each other, beyond what a program can ask for."""

import asyncio
import functools

import numpy as np

import asyncgert as ag
from asyncgert.device.checking import Checking
from asyncgert.device.core.driver import Driver
from asyncgert.device.state import DeviceState
from asyncgert.device.sync import synchronize
from tests.device.support import boom, line


def two_devices():
    driver = Driver(None, wait_timeout=None)
    devices = [DeviceState(None, ag.DeviceProfile(), driver) for _ in range(2)]
    return driver.engine, devices, [ag.Stream(each, None, each.host_call("create")) for each in devices]


async def test_two_devices_share_one_queue_and_clock():
    (engine, (first, second), (a, b)), log = two_devices(), []
    for stream, duration in (a, 3), (b, 2), (a, 3), (b, 2), (b, 9):
        stream.launch(lambda stream=stream: log.append((stream, engine.now)), duration=duration)
    await synchronize(first, None, "the first", first.last_operations)
    assert log == [(b, 2), (a, 3), (b, 4), (a, 6)]
    await synchronize(second, None, "the second", second.last_operations)
    assert log[4:] == [(b, 13)]


async def test_devices_on_one_queue_keep_their_own_faults_and_limits():
    _, (first, second), (a, b) = two_devices()
    a.launch(boom), b.launch(None, duration=2)
    failed, fine = await asyncio.gather(a.synchronize(), b.synchronize(), return_exceptions=True)
    assert (type(failed), fine, second.faults.first) == (ag.DeviceError, None, None)
    a.close()
    assert (first.stream_quota.in_use, second.stream_quota.in_use) == (0, 1)


async def test_one_checker_sees_a_race_between_two_devices():
    engine, _, streams = two_devices()
    engine.observers.replace([checking := Checking()])
    shared = np.zeros(1)
    for stream in streams:
        stream.launch(None, writes=[shared])
    assert [finding.kind for finding in checking.checker.findings] == ["race"]


class Capture(ag.Observer):
    def __init__(self):
        self.commands = []

    def submitted(self, op):
        self.commands.append((op.stream, op.command))


async def test_commands_can_be_submitted_again():
    async with ag.Device(check=True) as device:
        a, b, ready, done = device.stream(), device.stream(), device.event(), device.notify()
        x, out, seen = np.zeros(1), np.zeros(1), []
        device.add_observer(capture := Capture())
        a.launch(lambda x: np.add(x, 1, out=x), writes=[x], duration=5)
        a.record(ready), b.wait(ready)
        b.copy(x, out)
        b.callback(lambda: seen.append((out[0], round(device.now))))
        b.record(done), a.wait(done), a.wait_stream(b)
        device.remove_observer(capture)
        await device.synchronize()

        for _ in range(2):  # both replays are queued at once, and each wait must pair with its own record
            for stream, command in capture.commands:
                device.state.submit(stream, *command)
        await device.synchronize()
        assert seen == [(1, 5), (2, 10), (3, 15)]
        assert (device.findings, device.usage().events) == ([], 0)


def hidden_wrapper(stream, **options):
    __tracebackhide__ = True
    stream.launch(None, **options)


async def test_a_race_cites_the_line_that_called_a_wrapper():
    device = ag.Device(check=True)
    a, b, x = device.stream(), device.stream(), device.alloc(1)
    launch = functools.partial(b.launch, None)
    first, _ = line(), hidden_wrapper(a, writes=[x])
    second, _ = line(), launch(writes=[x])
    third, _ = line(), hidden_wrapper(a, writes=[x])
    assert [[at for _, at in race.sites] for race in device.findings] == [[first, second], [second, third]]
