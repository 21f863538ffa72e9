"""Runs that fail, time out, are cancelled and fault at random: `python -m tests.soak.runs COUNT`."""

import asyncio
import gc
import logging
import random
import sys
import threading
from collections import Counter

import numpy as np

import asyncgert as ag
from tests.helpers import assert_nothing_left, every_task, settle

CLIENTS = 32
FATES = ["fine"] * 6 + ["fails", "fails once", "times out", "faults", "cancelled", "deadline"]


class Planted(Exception):
    pass


class Request:
    """Decides what goes wrong in one run, and sees what the run did."""

    def __init__(self, number, rng):
        self.number, self.fate = number, rng.choice(FATES)
        self.keys = [f"row {rng.randrange(50)}", f"request {number}"]
        self.uses_thread, self.uses_device = rng.random() < 0.1, self.fate == "faults" or rng.random() < 0.1
        self.turns = rng.randrange(25)
        self.attempts = self.open_handles = 0
        self.is_over = False

    def touch(self):
        assert not self.is_over, "a kernel ran after its run had returned"


class Service:
    def __init__(self):
        self.holders = set()

    async def acquire(self, request):
        request.open_handles += 1
        return request

    async def release(self, request):
        await asyncio.sleep(0)
        request.touch()
        request.open_handles -= 1

    async def work(self, request):
        request.touch()
        request.attempts += 1
        assert self.holders.isdisjoint(request.keys), "two hold one key"
        self.holders.update(request.keys)
        try:
            await asyncio.sleep(0)
            if request.fate == "fails" or (request.fate == "fails once" and request.attempts == 1):
                raise Planted
            return request.number
        finally:
            self.holders.difference_update(request.keys)

    async def optional(self, request):
        if request.fate == "times out":
            await asyncio.Event().wait()
        return 1

    def build(self):
        def read(attribute):
            return g.call(getattr, request, attribute, runs_on="loop")

        def on_device():
            stream = g.call("LeaseStreams", g.device(), 1)
            buffer = g.call("AllocMemory", stream, 4, "int64")
            g.guard(buffer, "FreeMemory")
            return g.call(double_on_device, stream, buffer, request, value, keys=[ag.LAUNCH])

        g = ag.GraphBuilder("soak")
        request = g.call(self.acquire, g.feed("request"))
        g.guard(request, self.release, keys=["pool"])
        value = g.call(self.work, request, keys=["db", read("keys")], retry=ag.Retry(2, Planted, backoff=0))
        value = g.cond(read("uses_thread"), lambda: g.call(int, value), lambda: value)
        doubled = g.cond(
            read("uses_device"), on_device, lambda: g.call(int.__mul__, value, 2, runs_on="loop")
        )
        bonus = g.call(self.optional, request, timeout=1e-9, fallback=ag.Kernel(lambda *_: 0, runs_on="loop"))
        return g.build({"out": g.call(sum, [doubled, bonus], runs_on="loop")})


async def double_on_device(stream, buffer, request, value):
    def kernel(out):
        request.touch()
        if request.fate == "faults":
            raise Planted
        out.fill(2 * value)

    result = np.zeros(4, "int64")
    stream.launch(kernel, writes=[buffer])
    stream.copy(buffer, result)
    await stream.synchronize()
    return int(result[0])


async def serve(executor, request):
    async def run():
        async with asyncio.timeout(None) as deadline:
            deadlines.append(deadline)
            return await executor.run({"request": request}, priority=request.number % 2)

    deadlines = []
    task = asyncio.create_task(run())
    if request.fate in ("cancelled", "deadline"):
        await settle(1 + request.turns)
        if not task.done():
            task.cancel() if request.fate == "cancelled" else deadlines[0].reschedule(0)
    try:
        result = await task
    except (Planted, ag.DeviceError, asyncio.CancelledError, TimeoutError) as error:
        expected = {"fails": Planted, "faults": ag.DeviceError, "cancelled": asyncio.CancelledError}
        assert type(error) is expected.get(request.fate, TimeoutError if request.fate == "deadline" else None)
        outcome = type(error).__name__
    else:
        assert request.fate not in ("fails", "faults")
        assert result == {"out": 2 * request.number + (request.fate != "times out")}
        outcome = "answered"
    request.is_over = True
    assert request.open_handles == 0
    return outcome


async def soak(count, rounds=10, report=lambda line: None):
    """Returns the outcomes, and the number of objects alive after each round."""
    rng, outcomes, objects = random.Random(0), Counter(), []
    tasks, threads = every_task(), set(threading.enumerate())
    device = ag.Device(ag.DeviceProfile(max_streams=4))

    async def client(numbers):
        for number in numbers:
            outcome = await serve(executor, Request(number, rng))
            outcomes[outcome] += 1

    async with ag.Session(device=device, limits={"db": 8, "pool": 8}, threads=4) as session:
        executor = await session.load(Service().build())
        for start in range(0, count, count // rounds):
            numbers = iter(range(start, start + count // rounds))
            await asyncio.gather(*[client(numbers) for _ in range(CLIENTS)])
            assert_nothing_left(session)
            usage = device.usage()
            assert (usage.streams, usage.events, usage.memory.allocated) == (1, 0, 0)
            gc.collect()
            objects.append(sys.getallocatedblocks())
            report(f"{outcomes.total():9,} runs, {objects[-1]:,} objects: {dict(outcomes)}")
    assert every_task() == tasks
    assert set(threading.enumerate()) <= threads
    return outcomes, objects


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    _, objects = asyncio.run(soak(int(sys.argv[1]), report=lambda line: print(line, flush=True)))
    assert objects[-1] - objects[0] < 2000, "memory is not flat"
