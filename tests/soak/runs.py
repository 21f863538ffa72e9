"""Runs that fail, time out, are cancelled and fault at random: `python -m tests.soak.runs COUNT [SEED]`.

Those with keys, guarders and the device are here. They share their session with those of `serving.py`.
"""

import asyncio
import gc
import itertools
import logging
import random
import selectors
import sys
import threading
from collections import Counter
from contextlib import AsyncExitStack
from unittest import mock

import numpy as np

import asyncgert as ag
from tests.helpers import assert_nothing_left, every_task, settle
from tests.soak import serving
from tests.soak.serving import TICK, Planted

CLIENTS = 32
FATES = ["fine"] * 6 + ["fails", "fails once", "times out", "faults", "cancelled", "deadline"]


class TickingLoop(asyncio.SelectorEventLoop):
    """Each turn takes one tick, so rates and timers bite alike on any machine. A hang is an error."""

    def __init__(self):
        self.now, loop = 0.0, self

        class Ticking(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += max(timeout or 0, TICK)
                events = super().select(60 if timeout is None else 0)  # only a thread can end that wait
                assert events or timeout is not None, "everything waits, and no timer is set"
                return events

        super().__init__(Ticking())

    def time(self):
        return self.now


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


async def soak(count, rounds=10, report=lambda line: None, seed=0):
    """Returns the outcomes, and the number of objects alive after each round."""
    rng, outcomes, objects = random.Random(seed), Counter(), []
    numbers = itertools.count()
    gc.collect()  # what an earlier soak left behind may still complain
    tasks, threads = every_task(), set(threading.enumerate())
    device = ag.Device(ag.DeviceProfile(max_streams=4))

    async def client(goal):
        while outcomes.total() < goal:
            kind = rng.random()
            if kind < 0.002:
                outcomes.update(await serving.drained(numbers, rng))
            elif kind < 0.05:
                outcomes.update(await service.job(numbers))
            elif kind < 0.5:
                outcomes.update([await service.answer(serving.Question(next(numbers), rng))])
            else:
                outcomes.update([await serve(executor, Request(next(numbers), rng))])

    async with (
        AsyncExitStack() as stack,
        ag.Session(device=device, limits={"db": 8, "pool": 8} | serving.LIMITS, threads=4) as session,
    ):
        # Only this handler gets the log: pytest's would keep each record, and its traceback's values.
        log, complaints = logging.getLogger("asyncgert"), Complaints()
        stack.enter_context(mock.patch.multiple(log, handlers=[complaints], propagate=False))
        executor, service = await session.load(Service().build()), await serving.Service(session, rng).load()
        for done in range(1, rounds + 1):
            await asyncio.gather(*[client(count * done // rounds) for _ in range(CLIENTS)])
            service.check_idle()
            await asyncio.sleep(
                0.002 + serving.BURST / serving.RATE
            )  # a key is kept until its bucket is full
            assert_nothing_left(session)
            usage = device.usage()
            assert (usage.streams, usage.events, usage.memory.allocated) == (1, 0, 0)
            assert not complaints.unexpected, complaints.unexpected[0]
            # The interpreter's cache of attributes slowly fills with the names that `str.format` makes.
            (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
            gc.collect()
            objects.append(sys.getallocatedblocks())
            report(f"{outcomes.total():9,} runs, {objects[-1]:,} objects: {dict(outcomes)}")
    assert every_task() == tasks
    assert set(threading.enumerate()) <= threads
    return outcomes, objects


def run_ticking(work):
    with asyncio.Runner(loop_factory=TickingLoop) as runner:
        return runner.run(work)


class Complaints(logging.Handler):
    """A check that fails in a run that is ending anyway is only logged."""

    def __init__(self):
        super().__init__()
        self.unexpected = []

    def emit(self, record):
        error = record.exc_info[1] if record.exc_info else None
        if not isinstance(
            error,
            Planted
            | ag.OverloadedError
            | ag.StateError
            | ag.StalledError
            | ag.DeadlockError
            | ag.DeviceError,
        ):
            self.unexpected.append(self.format(record))


if __name__ == "__main__":
    count, seed = [*map(int, sys.argv[1:]), 0][:2]
    _, objects = run_ticking(soak(count, report=lambda line: print(line, flush=True), seed=seed))
    assert objects[-1] - objects[0] < 2000, "memory is not flat"
