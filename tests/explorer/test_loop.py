"""What the deterministic loop keeps of asyncio's behaviour, and what it varies."""

import asyncio
import contextlib
import gc
import itertools
import signal
import sys
import threading
import weakref

import anyio
import pytest

import asyncgert as ag
from asyncgert.explorer import watchdog


def outcomes(program, schedules=3000, strategy="exhaustive"):
    """Everything that `program(log)` logs under some schedule."""
    seen = set()

    async def scenario(device):
        log = []
        await program(log)
        seen.add("".join(log))

    report = ag.explore(scenario, schedules, strategy=strategy)
    assert not report.findings, str(report)
    assert report.exhausted or strategy != "exhaustive"
    return seen


async def after(seconds, log, name):
    await asyncio.sleep(seconds)
    log.append(name)


def test_callbacks_and_first_steps_keep_their_order_and_no_wake_up_passes_them():
    async def program(log):
        async def start(name):
            log.append(name)

        loop = asyncio.get_running_loop()
        loop.call_soon(log.append, "1")
        task = asyncio.create_task(start("2"))
        loop.call_soon(log.append, "3")
        loop.call_soon(log.append, "never").cancel()
        await after(0, log, "4")
        await task

    assert outcomes(program) == {"1234"}


@pytest.mark.parametrize("seconds", [(0, 0, 0), (0, 1, 3600)])
def test_wake_ups_come_in_any_order_however_long_the_sleeps(seconds):
    async def program(log):
        await asyncio.gather(*(after(each, log, name) for each, name in zip(seconds, "abc", strict=True)))

    assert outcomes(program, 150, "pct") == set(map("".join, itertools.permutations("abc")))


def test_the_default_schedule_is_asyncios_own():
    async def program(log):
        lock, queue = asyncio.Lock(), asyncio.Queue(1)

        async def worker(name):
            for _ in range(3):
                async with lock:
                    await after(0, log, name)
                await queue.put(name.upper())

        async with asyncio.TaskGroup() as group:
            for name in "abc":
                group.create_task(worker(name))
            for _ in range(9):
                log.append(await queue.get())

    asyncio.run(program(log := []))
    assert outcomes(program, 1, "pct") == {"".join(log)}


def test_timers_never_fire_early_and_no_delay_makes_a_timeout_fire():
    async def scenario(device):
        loop = asyncio.get_running_loop()

        async def sleeper(seconds):
            start = loop.time()
            await asyncio.sleep(seconds)
            assert loop.time() >= start + seconds

        async def hurried():
            async with asyncio.timeout(10):
                await asyncio.gather(sleeper(1), asyncio.to_thread(int))
                device.default_stream.launch(None, duration=1e9)
                await device.synchronize()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(sleeper(5), 2)

        await asyncio.gather(sleeper(9.9), sleeper(86400), hurried())

    assert not ag.explore(scenario).findings


@pytest.mark.parametrize("strategy", ["pct", "random"])
def test_code_that_spins_starves_no_task_timer_thread_or_stream(strategy):
    async def scenario(device):
        done = []
        device.default_stream.launch(None)
        device.default_stream.callback(lambda: done.append("stream"))
        others = asyncio.gather(after(5, done, "timer"), asyncio.to_thread(done.append, "thread"))
        while len(done) < 3 or not others.done():
            await asyncio.sleep(0)

    assert not ag.explore(scenario, 12, strategy=strategy).findings


def test_anyio_scopes_cancel_in_one_order_and_do_not_freeze_the_clock():
    async def program(log):
        async def child(name):
            try:
                with anyio.CancelScope():
                    await anyio.sleep_forever()
            finally:
                log.append(name)
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(5)

        with anyio.move_on_after(1):
            async with anyio.create_task_group() as group:
                for name in "abcdef":
                    group.start_soon(child, name)

    assert set.union(*(outcomes(program, 1, "pct") for _ in range(10))) == {"abcdef"}
    assert len(outcomes(program, 20, "random")) > 5


def test_failures_in_callbacks_and_in_tasks_that_nobody_awaits_are_findings():
    async def scenario(device):
        async def background():
            raise KeyError("unheard")

        task = asyncio.create_task(background())
        asyncio.get_running_loop().call_soon(lambda: 1 / 0)
        await asyncio.wait([task])

    assert {finding.ops for finding in ag.explore(scenario, 3).findings} == {
        ("KeyError",),
        ("ZeroDivisionError",),
    }


def test_a_hang_names_the_lines_that_wait_even_inside_a_kernel():
    async def scenario(device):
        async def kernel():
            await asyncio.Event().wait()

        g = ag.GraphBuilder()
        g.call(kernel)
        async with ag.Session(device) as session:
            await session.run(g.build({}))

    [finding] = ag.explore(scenario, 5).findings
    assert finding.kind == "deadlock"
    assert "await asyncio.Event().wait()" in finding.message and "await session.run" in finding.message


@pytest.mark.parametrize("how", ["async for", "async with", "anext"])
def test_a_hang_inside_an_async_generator_is_cited_at_its_line(how):
    async def stuck():
        await asyncio.Event().wait()
        yield

    async def scenario(device):
        if how == "async for":
            async for _ in stuck():
                pass
        elif how == "async with":
            async with contextlib.asynccontextmanager(stuck)():
                pass
        else:
            await anext(stuck(), None)

    [finding] = ag.explore(scenario, 2).findings
    assert finding.sites == ((__file__, stuck.__code__.co_firstlineno + 1),)
    assert "await asyncio.Event().wait()" in finding.message


def test_a_device_wait_is_a_deadlock_only_once_nothing_can_end_it():
    async def scenario(device, records=True):
        a, b, notify = device.stream(), device.stream(), device.notify()
        a.wait(notify)
        waiting = asyncio.ensure_future(a.synchronize())
        await asyncio.sleep(3600)
        if records:
            b.record(notify)
        await waiting

    assert not ag.explore(scenario, 20).findings
    [finding] = ag.explore(lambda device: scenario(device, False), 20).findings
    assert (finding.kind, finding.ops) == ("deadlock", ("wait notify1",))


def test_nothing_is_left_behind(caplog):
    devices, ended = weakref.WeakSet(), []

    async def generator():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            ended.append("generator")

    async def stubborn():
        while True:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                ended.append("task")

    async def scenario(device):
        devices.add(device)
        kept.append(generator())
        await anext(kept[-1])
        kept.append(asyncio.create_task(stubborn()))
        kept.append(asyncio.ensure_future(asyncio.to_thread(threading.Event().wait)))
        await asyncio.sleep(0)
        kept.append(asyncio.create_task(asyncio.sleep(1)))

    kept, before = [], (threading.enumerate(), sys.get_asyncgen_hooks(), signal.getsignal(signal.SIGINT))
    assert not ag.explore(scenario, 10).findings
    kept.clear()
    gc.collect()
    assert (threading.enumerate(), sys.get_asyncgen_hooks(), signal.getsignal(signal.SIGINT)) == before
    assert sorted(ended) == ["generator"] * 10 + ["task"] * 10
    assert not devices and not caplog.records


async def test_it_works_inside_a_running_loop():
    loop, task = asyncio.get_running_loop(), asyncio.current_task()

    async def program(log):
        assert asyncio.get_running_loop() is not loop
        await asyncio.gather(after(0, log, "a"), after(0, log, "b"))

    assert outcomes(program) == {"ab", "ba"}
    await asyncio.sleep(0)
    assert (asyncio.get_running_loop(), asyncio.current_task()) == (loop, task)


async def sleeps_for_ever(device):
    while True:
        await asyncio.sleep(1)


async def launches_for_ever(device):
    while True:
        device.default_stream.launch(None)


async def polls_for_ever(device):
    device.default_stream.wait(device.notify())
    while not device.default_stream.query():
        pass


async def blocks_for_ever(device):
    threading.Event().wait()


async def spins_for_ever(device):
    while True:
        pass


@pytest.mark.parametrize("scenario", [sleeps_for_ever, launches_for_ever, polls_for_ever])
def test_a_scenario_that_never_ends_is_refused(scenario):
    with pytest.raises(ag.ScenarioError, match=r"never ends.*1,000 steps.*max_steps"):
        ag.explore(scenario, max_steps=1000)


@pytest.mark.parametrize("scenario", [blocks_for_ever, spins_for_ever])
@pytest.mark.timeout(30, method="thread")  # the usual method takes the alarm that the explorer needs
def test_a_scenario_that_keeps_the_loop_is_refused(scenario, monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "BUSY_SECONDS", 0.1)
    with pytest.raises(ag.ScenarioError, match=f"(?s)blocks the event loop.*{scenario.__name__}"):
        ag.explore(scenario)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_real_io_is_refused_even_if_the_scenario_swallows_the_error():
    async def scenario(device):
        try:
            await asyncio.start_server(print, "127.0.0.1", 0)
        except Exception:
            return

    with pytest.raises(ag.ScenarioError, match=r"real I/O \(`loop.create_server`\)"):
        ag.explore(scenario)
