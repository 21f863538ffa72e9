import asyncio
import contextlib
import io
import logging.handlers
import pdb
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, ThreadPoolExecutor

import anyio
import pytest

import asyncgert as ag
from asyncgert.explorer import watchdog
from tests.explorer.test_loop import outcomes


def in_threads(*functions):
    return asyncio.gather(*map(asyncio.to_thread, functions))


def test_threads_run_in_either_order_and_overlap_where_they_sleep():
    async def program(log):
        def work(name):
            log.append(name)
            time.sleep(0)
            log.append(name.upper())

        await in_threads(lambda: work("a"), lambda: work("b"))

    assert outcomes(program, 80, "random") == {"aAbB", "abAB", "abBA", "baAB", "baBA", "bBaA"}


def test_a_pool_starts_its_jobs_in_order_and_within_its_size():
    async def program(log):
        with ThreadPoolExecutor(1) as pool:
            run = asyncio.get_running_loop().run_in_executor
            await asyncio.gather(*(run(pool, log.append, name) for name in "abc"))

    assert outcomes(program, 20, "random") == {"abc"}


def test_threads_may_wait_for_each_other_and_for_the_loop():
    async def program(log):
        loop, items, barrier, flag = asyncio.get_running_loop(), queue.Queue(1), threading.Barrier(2), []

        def produce():
            barrier.wait(30)
            for item in "xy":
                items.put(asyncio.run_coroutine_threadsafe(asyncio.sleep(60, item), loop).result())
            while not flag:
                time.sleep(0)

        def consume():
            barrier.wait(30)
            log.extend([items.get(), items.get()])
            assert not threading.Event().wait(1e-6)
            flag.append(True)

        await in_threads(produce, consume)

    assert outcomes(program, 10, "pct") == {"xy"}


@pytest.mark.parametrize("kind", ["Lock", "RLock", "from before the run"])
def test_threads_that_sleep_under_a_lock_exclude_each_other(kind):
    older = threading.Lock()

    async def program(log):
        lock = getattr(threading, kind, lambda: older)()

        def work():
            with lock:
                try:
                    log.append("(")
                    time.sleep(0)
                finally:
                    log.append(")")

        await in_threads(work, work)

    assert outcomes(program, 20, "random") == {"()()"}


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_thread_may_wait_while_it_holds_a_lock_of_the_scenarios(kind):
    async def program(log):
        lock, loop = getattr(threading, kind)(), asyncio.get_running_loop()
        changed = threading.Condition(lock)

        def work(name):
            with lock:
                log.append(asyncio.run_coroutine_threadsafe(asyncio.sleep(1, name), loop).result())
            with changed:
                changed.notify_all()
                changed.wait_for(lambda: len(log) == 2)

        await in_threads(lambda: work("a"), lambda: work("b"))

    assert outcomes(program, 20, "random") == {"ab", "ba"}


def test_a_cancellation_comes_before_during_or_after_a_thread():
    async def program(log):
        def work():
            log.append("(")
            time.sleep(0)
            log.append(")")

        task = asyncio.create_task(asyncio.to_thread(work))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        log.append("x")
        await asyncio.sleep(1)

    assert {"x", "(x)", "()x"} <= outcomes(program, 150, "random")


def test_pool_kernels_and_to_thread_are_explored_without_the_pool():
    async def program(log):
        async def offload():
            await ag.to_thread(log.append, "t")

        g = ag.GraphBuilder()
        g.call(log.append, "p", runs_on="pool"), g.call(offload)
        async with ag.Session(pool=Executor()) as session:
            await session.run(g.build({}))

    assert outcomes(program, 20, "random") == {"pt", "tp"}


def test_threads_that_wait_for_each_other_for_ever_are_a_deadlock():
    async def scenario(device):
        first, second = threading.Event(), threading.Event()
        await in_threads(lambda: first.wait() and second.set(), lambda: second.wait() and first.set())

    before = threading.enumerate()
    [finding] = ag.explore(scenario, 5).findings
    assert finding.kind == "deadlock" and "2 threads wait at" in finding.message
    assert threading.enumerate() == before


def test_a_wait_that_cannot_be_seen_is_refused(monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "BUSY_SECONDS", 0.2)
    lock = threading.Lock()

    def blocked():
        with lock:
            pass

    with lock, pytest.raises(ag.ScenarioError, match=r"(?s)neither ends nor waits.*with lock"):
        ag.explore(lambda device: asyncio.to_thread(blocked))


def test_a_thread_at_a_breakpoint_is_waited_for(monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "BUSY_SECONDS", 0)
    has_expired, at_prompt, answers = watchdog.Watchdog.has_expired, threading.Event(), queue.SimpleQueue()

    def look(timer):
        if not at_prompt.is_set():
            return False
        verdict = has_expired(timer)
        at_prompt.clear()
        answers.put("continue")
        return verdict

    class Keyboard:
        def readline(self):
            at_prompt.set()
            return answers.get()

    def stops():
        pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False).runcall(lambda: None)

    monkeypatch.setattr(watchdog.Watchdog, "has_expired", look)
    assert not ag.explore(lambda device: asyncio.to_thread(stops), 1).findings


def test_a_thread_that_polls_for_ever_is_refused(monkeypatch):
    monkeypatch.setattr(watchdog, "BUSY_SECONDS", 0)

    def poll():
        while True:
            time.sleep(0)

    with pytest.raises(ag.ScenarioError, match="neither ends nor waits"):
        ag.explore(lambda device: asyncio.to_thread(poll))


def test_anyios_threads_take_turns_and_may_call_the_loop():
    async def program(log):
        def work(name):
            log.append(name)
            log.append(anyio.from_thread.run(asyncio.sleep, 60, name.upper()))

        await asyncio.gather(*(anyio.to_thread.run_sync(work, name) for name in "ab"))

    before = threading.enumerate()
    assert outcomes(program, 120, "random") == {"aAbB", "abAB", "abBA", "baAB", "baBA", "bBaA"}
    assert threading.enumerate() == before


def test_a_task_may_block_the_loop_to_wait_for_its_threads():
    async def program(log):
        def work(name):
            time.sleep(60)
            log.append(name)

        asyncio.get_running_loop().call_soon(log.append, "|")
        threads = [threading.Thread(target=work, args=name) for name in "ab"]
        for thread in threads:
            thread.start()
        threads[0].join(1)
        assert threads[0].is_alive()
        for thread in threads:
            thread.join()
            assert not thread.is_alive()
        with ThreadPoolExecutor(2) as pool:
            assert pool.submit(abs, -1).result() == 1
            pool.submit(work, "c")
        await asyncio.sleep(0)

    assert outcomes(program, 20, "random") == {"abc|", "bac|"}


def test_joining_a_thread_that_needs_the_loop_is_a_deadlock():
    async def scenario(device):
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=lambda: asyncio.run_coroutine_threadsafe(go.wait(), loop).result())
        go = asyncio.Event()
        thread.start()
        thread.join()

    [finding] = ag.explore(scenario, 3).findings
    assert finding.kind == "deadlock" and "thread.join()" in finding.message and "to_thread" in finding.fix


def test_an_error_that_ends_a_thread_is_a_finding():
    async def scenario(device):
        timer = threading.Timer(3600, lambda: 1 / 0)
        timer.start()
        await asyncio.to_thread(timer.join)

    assert [finding.ops for finding in ag.explore(scenario, 3).findings] == [("ZeroDivisionError",)]


def test_a_pools_thread_keeps_its_local_values_and_the_pool_stays_usable():
    local = threading.local()

    async def scenario(device):
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(pool, lambda: local.calls.append(1))
        assert await asyncio.wrap_future(pool.submit(lambda: local.calls)) == [1]

    with ThreadPoolExecutor(1, initializer=lambda: setattr(local, "calls", [])) as pool:
        assert not ag.explore(scenario, 5).findings
        assert pool.submit(lambda: local.calls).result() == []


def test_a_thread_from_before_the_scenario_is_refused_if_it_calls_the_loop():
    jobs = queue.Queue()
    thread = threading.Thread(target=lambda: jobs.get()(), name="early")
    thread.start()

    async def scenario(device):
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        jobs.put(lambda: loop.call_soon_threadsafe(done.set))
        thread.join()
        await done.wait()

    with pytest.raises(ag.ScenarioError, match=r"'early'.*start the thread inside the scenario"):
        ag.explore(scenario)


def test_a_librarys_daemon_is_left_alone():
    records = queue.Queue()
    listener = logging.handlers.QueueListener(records)

    async def scenario(device):
        listener.start()

    ag.explore(scenario, 1)
    records.put(logging.makeLogRecord({}))
    records.join()  # it still serves
    listener.stop()


def test_a_thread_that_swallows_its_end_is_parked(monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 3600)  # nobody may wait for it
    rounds = []

    def stubborn():
        while True:
            with contextlib.suppress(BaseException):
                rounds.append(None)
                time.sleep(10)

    async def scenario(device):
        threading.Thread(target=stubborn).start()
        await asyncio.sleep(1)

    assert not ag.explore(scenario, 1).findings and len(rounds) < 200


def test_a_wait_for_a_real_process_takes_real_time():
    async def scenario(device):
        await asyncio.to_thread(subprocess.run, [sys.executable, "-S", "-c", ""], timeout=60)
        assert asyncio.get_running_loop().time() == 0

    assert not ag.explore(scenario, 3).findings
