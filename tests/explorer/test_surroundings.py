"""Clocks, random numbers and SQLite in a scenario, and that all is as before when it ends."""

import asyncio
import contextlib
import queue
import random
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import gauss
from time import monotonic, sleep

import aiosqlite
import pytest

import asyncgert as ag
from tests.explorer.planted import new_database
from tests.explorer.test_promises import assert_holds


class Timer:
    as_attribute = time.monotonic

    def __init__(self, as_default=time.monotonic):
        self.clock = as_default


def closed_over(clock):
    return lambda: clock()


LOCK = threading.Lock()
MADE_EARLY, IN_A_CLOSURE = Timer(), closed_over(time.time)


def clocks():
    aliases = monotonic(), Timer().clock(), Timer().as_attribute(), MADE_EARLY.clock(), IN_A_CLOSURE()
    return time.monotonic(), time.time(), time.monotonic_ns() / 1e9, time.time_ns() / 1e9, *aliases


def sleep_under_a_lock(seconds):
    with LOCK:
        sleep(seconds)


async def block(fn, *args):
    fn(*args)


def wait_for_an_item(items, seconds):
    with pytest.raises(queue.Empty):
        items.get(timeout=seconds)


@pytest.mark.parametrize(
    "pause",
    [
        asyncio.sleep,
        lambda seconds: block(time.sleep, seconds),
        lambda seconds: asyncio.to_thread(time.sleep, seconds),
        lambda seconds: asyncio.to_thread(sleep_under_a_lock, seconds),
        lambda seconds: asyncio.to_thread(threading.Event().wait, seconds),
        lambda seconds: asyncio.to_thread(wait_for_an_item, queue.Queue(), seconds),
        lambda seconds: asyncio.to_thread(wait_for_an_item, queue.SimpleQueue(), seconds),
    ],
)
def test_every_name_of_a_clock_follows_virtual_time(pause):
    async def scenario(device):
        before = clocks()
        await pause(3600)
        passed = [after - start for after, start in zip(await asyncio.to_thread(clocks), before, strict=True)]
        assert passed == pytest.approx([3600] * 9, abs=1e-4)

    assert_holds(scenario, 3)


def test_a_clock_moves_and_no_sleep_looks_too_short():
    async def scenario(device):
        for clock in time.time, time.monotonic:
            for tenths in range(1, 30):
                start = clock()
                await asyncio.sleep(tenths / 10)
                assert start + tenths / 10 - 1e-6 < clock() < clock() and clock() - start >= tenths / 10
            while clock() < start + 3 + 0.001 - 0.1:
                pass

    assert_holds(scenario, 1)


def test_threads_sleep_side_by_side_and_can_be_timed_out():
    async def scenario(device):
        async with asyncio.timeout(15):
            await asyncio.gather(*(asyncio.to_thread(sleep, 10) for _ in range(3)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(sleep, 10), 1)

    assert_holds(scenario, 10)


def test_other_threads_and_other_loops_keep_real_time():
    async def scenario(device):
        await asyncio.sleep(10**6)
        assert await asyncio.to_thread(asyncio.run, read()) < time.time() - 10**5
        asked.set()
        outsider.join()

    async def read():
        return time.time()

    asked, seen = threading.Event(), []
    outsider = threading.Thread(target=lambda: asked.wait() and seen.append(time.time()))
    outsider.start()
    assert_holds(scenario, 1)
    assert seen[0] <= time.time()


def test_a_clock_that_the_user_has_frozen_stays_frozen(monkeypatch):
    async def scenario(device):
        await asyncio.sleep(1)
        assert time.time() == 5

    monkeypatch.setattr(time, "time", lambda: 5)
    assert_holds(scenario, 1)


def test_random_is_seeded_for_each_schedule_and_replays_in_any_pool():
    drawn = set()

    async def scenario(device):
        number = random.random() + gauss(0, 1e-9) + await asyncio.to_thread(random.randint, 0, 1)
        drawn.add(number)
        assert number < 1.5

    report = ag.explore(scenario, 20)
    assert len(drawn) >= 19
    assert ag.replay(scenario, report.findings[0].schedule).findings == report.findings
    with ThreadPoolExecutor(2) as pool:
        assert ag.explore(scenario, 20, pool=pool) == report


def test_a_seed_of_the_scenarios_own_gives_its_usual_numbers():
    async def scenario(device):
        random.seed(7)
        assert random.random() == random.Random(7).random()

    report = ag.explore(scenario, 5, strategy="exhaustive")
    assert report.exhausted and not report.findings


def everything():
    modules = time, random, threading, queue, sqlite3, asyncio, sys.modules[__name__]
    holders = *modules, threading.Thread, ThreadPoolExecutor, Timer, MADE_EARLY
    others = Timer.__init__.__defaults__, IN_A_CLOSURE.__closure__[0].cell_contents, random.getstate()
    return [dict(vars(holder)) for holder in holders], others, threading.enumerate(), sys.gettrace()


async def fail():
    raise ValueError


async def interrupt():
    raise KeyboardInterrupt


async def spin():
    while True:
        await asyncio.sleep(0)


@pytest.mark.parametrize("end", [partial(asyncio.sleep, 0), fail, interrupt, spin, asyncio.Future])
def test_everything_is_put_back_however_a_schedule_ends(end):
    async def scenario(device):
        random.seed(1)
        threading.Thread(target=queue.SimpleQueue().get).start()
        async with aiosqlite.connect(":memory:"):
            await end()

    ag.explore(lambda device: asyncio.sleep(0), 1)
    before = everything()
    with contextlib.suppress(KeyboardInterrupt, ag.ScenarioError):
        ag.explore(scenario, 3, max_steps=500)
    assert everything() == before


def test_a_module_that_a_scenario_imports_gets_the_real_functions_back(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("from time import monotonic\nfrom queue import SimpleQueue")
    monkeypatch.syspath_prepend(tmp_path)

    async def scenario(device):
        import late

        start = late.monotonic()
        await asyncio.sleep(5)
        assert late.monotonic() - start == 5

    assert_holds(scenario, 3)
    late = sys.modules.pop("late")
    assert (late.monotonic, late.SimpleQueue) == (time.monotonic, queue.SimpleQueue)


async def writers(journal, set_up, hold, device):
    async def add(path):
        async with aiosqlite.connect(path) as db:
            await db.executescript(f"PRAGMA synchronous = OFF; {set_up}")
            await db.execute("UPDATE counts SET n = n + 1")
            await db.executemany("UPDATE counts SET n = n + ?", ((n,) for n in (1, 1)))
            await asyncio.sleep(hold)
            await db.commit()
            await db.executescript("BEGIN; UPDATE counts SET n = n + 1; COMMIT")

    def add_in_a_thread(path):
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE counts SET n = n + 1")
            return db.execute("SELECT n FROM counts").fetchone()

    script = f"PRAGMA journal_mode = {journal}; CREATE TABLE counts (n); INSERT INTO counts VALUES (0)"
    with new_database(script) as path:
        await asyncio.gather(add(path), add(path), asyncio.to_thread(add_in_a_thread, path))
        assert add_in_a_thread(path) == (10,)


@pytest.mark.parametrize(("journal", "set_up"), [("DELETE", ""), ("WAL", "PRAGMA busy_timeout = 30000")])
def test_correct_writers_wait_for_each_other(journal, set_up):
    assert_holds(partial(writers, journal, set_up, 1), 15)


def test_a_writer_that_keeps_the_lock_past_the_timeout_is_found():
    [finding] = ag.explore(partial(writers, "DELETE", "", 6), 1).findings
    assert "database is locked" in finding.message


def test_a_lock_on_a_connection_from_before_the_run_is_refused_and_no_finding():
    async def scenario(device):
        await asyncio.gather(*(asyncio.to_thread(db.execute, "BEGIN IMMEDIATE") for db in (first, second)))

    with new_database("") as path:
        first, second = (sqlite3.connect(path, timeout=0.001, check_same_thread=False) for _ in range(2))
        with pytest.raises(ag.ScenarioError, match="open its connections inside the scenario"):
            ag.explore(scenario)
        first.close(), second.close()


def test_a_connection_keeps_the_users_classes_and_outlives_its_run():
    class Logged(sqlite3.Connection):
        def execute(self, sql):
            log.append(sql)
            return super().execute(sql)

    async def scenario(device):
        kept.append(db := sqlite3.connect(":memory:", 7, factory=Logged))
        db.row_factory = sqlite3.Row
        assert isinstance(db, Logged) and db.execute("SELECT 1 AS one").fetchone()["one"] == 1

    log, kept = [], []
    assert_holds(scenario, 1)
    assert log == ["SELECT 1 AS one"] and kept[0].execute("PRAGMA busy_timeout").fetchone()[0] == 7000
    kept[0].close()
