"""What the device's parts promise each other, beyond what a program can ask for."""

import functools

import asyncgert as ag
from tests.device.support import line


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
