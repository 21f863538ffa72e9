"""Bugs in ordinary asyncio code, as a newcomer would write them. With `fixed`, each is its correct twin."""

import asyncio
import contextlib
import queue
import random
import sqlite3
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import aiosqlite
import anyio
import httpx
from fastapi import Depends, FastAPI

BUGS = {}  # each with the kind of its finding, and the options that it takes


def planted(kind, **options):
    def add(bug):
        BUGS[bug] = kind, options
        return bug

    return add


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


@contextlib.contextmanager
def new_database(script):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "app.db")
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(f"PRAGMA synchronous = OFF; {script}")
        yield path


@planted("exception")
async def stale_cache(fixed, device):
    app, cache, lock = FastAPI(), {}, asyncio.Lock() if fixed else contextlib.nullcontext()

    def signed_in():
        return "ann"

    @app.get("/price")
    async def get(user=Depends(signed_in)):  # noqa: B008
        async with lock:
            if "price" not in cache:
                async with db.execute("SELECT price FROM items") as cursor:
                    row = await cursor.fetchone()
                cache["price"] = row[0]
            return cache["price"]

    @app.put("/price")
    async def put(price: int, user=Depends(signed_in)):  # noqa: B008
        async with lock:
            await db.execute("UPDATE items SET price = ?", (price,))
            await db.commit()
            cache.pop("price", None)

    async with aiosqlite.connect(":memory:") as db, client_of(app) as client:
        await db.executescript("CREATE TABLE items (price); INSERT INTO items VALUES (1)")
        await asyncio.gather(client.get("/price"), client.put("/price?price=2"))
        assert (await client.get("/price")).json() == 2


@planted("exception")
async def lost_update_in_a_def_route(fixed, device):
    app = FastAPI()

    @app.post("/like")
    def like():
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            if fixed:
                db.execute("BEGIN IMMEDIATE")
            [likes] = db.execute("SELECT likes FROM posts").fetchone()
            db.execute("UPDATE posts SET likes = ?", (likes + 1,))
        return likes + 1

    with new_database("CREATE TABLE posts (likes); INSERT INTO posts VALUES (0)") as path:
        async with client_of(app) as client:
            answers = await asyncio.gather(client.post("/like"), client.post("/like"))
    assert sorted(answer.json() for answer in answers) == [1, 2]


@planted("exception")
async def double_booking(fixed, device):
    async def book(guest):
        async with aiosqlite.connect(path) as db:
            if fixed:
                await db.execute("BEGIN IMMEDIATE")
            if not await db.execute_fetchall("SELECT * FROM seats"):
                await db.execute("INSERT INTO seats VALUES (?)", (guest,))
                await db.commit()
                return True
            return False

    async def book_later(guest):
        await asyncio.sleep(0.01)
        return await book(guest)

    with new_database("CREATE TABLE seats (guest)") as path:
        assert sum(await asyncio.gather(book("ann"), book_later("bob"))) == 1


@planted("deadlock", timeouts=True)
async def semaphore_leaked_by_a_timeout(fixed, device):
    slots = asyncio.Semaphore(1)

    async def fetch():
        await slots.acquire()
        try:
            async with asyncio.timeout(5):
                await asyncio.sleep(0.1)
        except TimeoutError:
            if fixed:
                slots.release()
            raise
        slots.release()

    await asyncio.gather(fetch(), fetch())


@planted("exception", timeouts=True)
async def connection_lost_to_wait_for(fixed, device):
    pool = asyncio.Queue()
    pool.put_nowait("connection")

    async def query():
        connection = await pool.get()
        with contextlib.ExitStack() as stack:
            if fixed:
                stack.callback(pool.put_nowait, connection)
            await asyncio.sleep(0.1)
        if not fixed:
            pool.put_nowait(connection)

    await asyncio.gather(*(asyncio.wait_for(query(), 2) for _ in range(2)), return_exceptions=True)
    await asyncio.wait_for(pool.get(), 60)


@planted("exception", timeouts=True)
async def half_a_transfer(fixed, device):
    accounts = {"ann": 10, "bob": 0}

    async def change(name, amount):
        await anyio.sleep(0.01)
        accounts[name] += amount

    with anyio.move_on_after(1), anyio.CancelScope(shield=fixed):
        await change("ann", -5)
        await change("bob", 5)
    assert sum(accounts.values()) == 10


@planted("exception")
async def token_refreshed_twice(fixed, device):
    @dataclass
    class Token:
        issued: float = field(default_factory=time.time)

    token, refreshes, lock = Token(), [], asyncio.Lock()

    async def call(delay):
        nonlocal token
        await asyncio.sleep(delay)
        if time.time() - token.issued > 3600:
            async with lock:
                if not fixed or time.time() - token.issued > 3600:
                    await asyncio.sleep(0.05)
                    refreshes.append(token := Token())

    await asyncio.sleep(3601)
    await asyncio.gather(call(0), call(1))
    assert len(refreshes) == 1


@planted("exception")
async def rate_limit_checked_before_a_sleep(fixed, device):
    last, sent = time.monotonic() - 1, []

    async def send(delay):
        nonlocal last
        await asyncio.sleep(delay)
        while (wait := last + 1 - time.monotonic()) > 0:
            await asyncio.sleep(wait)
            if not fixed:
                break
        sent.append(last := time.monotonic())

    await asyncio.gather(send(0), send(0.5), send(1.5))
    assert all(later - earlier >= 0.999 for earlier, later in zip(sent, sent[1:]))  # noqa: B905, RUF007


@planted("exception")
async def retry_with_jitter_overwrites(fixed, device):
    stored = {"version": 0}

    async def save(version):
        if random.random() < 0.2:  # the first attempt fails
            await asyncio.sleep(random.uniform(0, 1))
        if not fixed or version > stored["version"]:
            stored["version"] = version

    await asyncio.gather(save(1), save(2))
    assert stored["version"] == 2


@planted("deadlock")
async def lost_wake_up(fixed, device):
    items, arrived = [], asyncio.Event()

    async def consume():
        while not items:
            if fixed:
                arrived.clear()
            await asyncio.sleep(0.01)  # reports that it is idle
            if not fixed:
                arrived.clear()
            await arrived.wait()

    async def produce():
        await asyncio.sleep(1)
        items.append("job")
        arrived.set()

    await asyncio.gather(consume(), produce())


@planted("exception")
async def results_paired_by_arrival(fixed, device):
    async def square(number):
        await asyncio.sleep(number / 100)
        return number, number**2

    arrived = [await each for each in asyncio.as_completed([square(number) for number in range(3)])]
    squares = dict(arrived) if fixed else dict(enumerate(value for _, value in arrived))
    assert squares == {0: 0, 1: 1, 2: 4}


@planted("exception")
async def writer_thread_stopped_early(fixed, device):
    lines, written, stop = queue.SimpleQueue(), [], threading.Event()

    def write():
        while not stop.is_set() or (fixed and not lines.empty()):
            with contextlib.suppress(queue.Empty):
                written.append(lines.get(timeout=0.5))

    writer = threading.Thread(target=write)
    writer.start()
    for line in "ab":
        lines.put(line)
        await asyncio.sleep(0.1)
    stop.set()
    writer.join()
    assert written == ["a", "b"]


@planted("exception")
async def loaded_twice_in_a_pool(fixed, device):
    models, loads, lock = {}, [], threading.Lock()

    def load():
        if "model" not in models:
            time.sleep(2)
            models["model"] = loads.append("model")

    def load_once():
        with lock:
            load()

    with ThreadPoolExecutor(2) as pool:
        first = asyncio.wrap_future(pool.submit(load_once if fixed else load))
        await asyncio.sleep(3)
        await asyncio.gather(first, asyncio.wrap_future(pool.submit(load_once if fixed else load)))
    assert len(loads) == 1


@planted("exception")
async def subscribers_change_during_a_broadcast(fixed, device):
    subscribers = {"ann": asyncio.Queue(), "bob": asyncio.Queue()}

    async def broadcast():
        for inbox in list(subscribers.values()) if fixed else subscribers.values():
            await asyncio.sleep(0.001)
            await inbox.put("news")

    async def leave():
        await asyncio.sleep(5)
        del subscribers["bob"]

    async with asyncio.TaskGroup() as group:
        group.create_task(broadcast())
        group.create_task(leave())


@planted("deadlock")
async def threads_lock_accounts_in_opposite_orders(fixed, device):
    locks = {"ann": threading.Lock(), "bob": threading.Lock()}

    def transfer(*names):
        first, second = sorted(names) if fixed else names
        with locks[first], locks[second]:
            pass

    async def refund():
        await asyncio.sleep(1)
        await asyncio.to_thread(transfer, "bob", "ann")

    await asyncio.gather(asyncio.to_thread(transfer, "ann", "bob"), refund())


@planted("deadlock")
async def threads_lock_held_across_an_await(fixed, device):
    lock = threading.Lock()

    async def update(delay):
        await asyncio.sleep(delay)
        with lock:
            if not fixed:
                await asyncio.sleep(0.01)

    await asyncio.gather(update(0), update(1))
