import asyncio
from contextlib import suppress

import asyncgert as ag


def on_new_loop(coroutine):
    """For work that is too long to repeat on each kind of loop. It leaves the thread's current loop alone."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


async def checked(scenario, **options):
    """The closed device, after one run of a scenario that may assert or deadlock."""
    device = ag.Device(check=True, **options)
    with suppress(AssertionError, ag.DeadlockError):
        async with device:
            await scenario(device)
    return device


def listed(findings):
    return [(finding.kind, *finding.ops) for finding in findings]
