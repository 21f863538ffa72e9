"""A shutdown cancels every task at once, as `asyncio.run` does after `sys.exit` in a signal handler."""

import asyncio
import sys

import pytest

import asyncgert as ag
from tests.helpers import Gate, every_task, fail, forever, identity, settle


def graph_with(clean_up, where):
    g = ag.GraphBuilder()
    if where == "DeInit":
        with g.deinit():
            g.call(clean_up)
    elif where == "a guarder of Init":
        with g.init():
            g.guard(g.call(identity), clean_up)
    elif where == "a guarder's nested run":
        inner = graph_with(clean_up, "a guarder")
        g.guard(g.call(identity), lambda _: ag.current_session().run(inner), runs_on="loop")
    elif where == "the Init that a guarder loads":
        inner = ag.GraphBuilder()
        with inner.init():
            inner.call(clean_up)
        g.guard(
            g.call(identity), lambda _: ag.current_session().run(inner.build(), detached=True), runs_on="loop"
        )
    else:
        resource = g.call(identity)
        g.guard(resource, clean_up, timeout=1000 if where == "a guarder with a timeout" else None)
        if where == "a guarder of a failed run":
            g.call(fail, OSError(), resource)
    return g.build()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "where",
    [
        "a guarder",
        "a guarder with a timeout",
        "a guarder of a failed run",
        "a guarder's nested run",
        "the Init that a guarder loads",
        "DeInit",
        "a guarder of Init",
    ],
)
def test_exiting_does_not_cut_a_clean_up_short(where, streams):
    log = []

    async def clean_up(*_):
        asyncio.get_running_loop().call_soon(sys.exit, 143)
        await settle()
        log.append("ended")

    async def main():
        async with ag.Session() as session:
            executor = await session.load(graph_with(clean_up, where))
            if not streams:
                return await executor.run()
            async with executor.stream() as outputs:
                return [each async for each in outputs]

    with pytest.raises(SystemExit):
        asyncio.run(main())
    assert log == ["ended"]


async def test_cancelling_every_task_still_stops_the_kernels_and_waits_for_the_device():
    gate, before = Gate(), every_task()

    async def enqueue(device):
        device.default_stream.callback(gate.entered.set)
        device.default_stream.launch(lambda: log.append("launched"), duration=5)

    log, g = [], ag.GraphBuilder()
    resource = g.call(identity)
    g.guard(resource, lambda _: log.append("released"))
    g.call(forever, g.call(enqueue, g.device()), resource)

    async def serve():
        async with ag.Session(ag.Device()) as session:
            await session.run(g.build())

    task = asyncio.create_task(serve())
    await gate.entered.wait()
    while not task.done():
        for each in asyncio.all_tasks() - before:
            each.cancel()
        await asyncio.sleep(0)
    assert task.cancelled() and log == ["launched", "released"]
    assert every_task() == before
