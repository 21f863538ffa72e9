"""Pool kernels in other processes: on a real Dask cluster on the loopback address, and on a process pool."""

import asyncio
import concurrent.futures
import multiprocessing.connection
import os
import signal
import threading
import uuid

import pytest

import asyncgert as ag
from tests.helpers import assert_nothing_left, run_once, single


@pytest.fixture
def processes():
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(params=["dask", "processes"])
def pool(request):
    return request.getfixturevalue("dask_pool" if request.param == "dask" else "processes")


def run(graph, pool):
    async def main():
        async with ag.Session(pool=pool) as session:
            try:
                return await session.run(graph)
            finally:
                assert_nothing_left(session)

    return asyncio.run(main())


def increment(path):
    """Fails if another call is here at the same time."""
    lock = path.with_suffix(".lock")
    lock.touch(exist_ok=False)
    path.write_text(str(int(path.read_text()) + 1))
    lock.unlink()
    return os.getpid()


def test_keys_hold_across_processes_and_equal_calls_all_run(pool, tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")
    g = ag.GraphBuilder()
    pids = g.map(lambda _: g.call(increment, counter, keys=["counter"], runs_on="pool"), range(20))
    tokens = g.map(lambda _: g.call(uuid.uuid4, runs_on="pool"), range(20))
    result = run(g.build({"pids": pids, "tokens": tokens}), pool)
    assert counter.read_text() == "20"
    assert os.getpid() not in result["pids"]
    assert len(set(result["tokens"])) == 20


class Awkward(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code} {reason}")


def raises(kind, *args):
    raise kind(*args)


def test_what_cannot_travel_is_named_and_the_pool_lives_on(pool):
    for call, message in [
        ((len, threading.Lock()), "kernel of node 'far'.* or one of its arguments cannot be pickled"),
        ((threading.Lock,), "result of the kernel of node 'far'.* cannot be pickled"),
        ((raises, Awkward, 404, "gone"), "(?s)exception of the kernel of node 'far'.* unpickled.*404 gone"),
    ]:
        with pytest.raises(ag.KernelError, match=message):
            run(single(*call, name="far", keys=["k"], runs_on="pool"), pool)
    with pytest.raises(KeyError, match=r"(?s)in raises.*raised by node 'far'"):
        run(single(raises, KeyError, "k", name="far", runs_on="pool"), pool)


def test_lambdas_travel_to_dask_only(dask_pool, processes):
    graph = single(lambda pair: pair, (len, "not a Dask task"), runs_on="pool")
    assert run(graph, dask_pool) == {"out": (len, "not a Dask task")}
    with pytest.raises(ag.KernelError, match="top level of a module"):
        run(graph, processes)


def dies_the_first_time(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


def test_dask_runs_a_killed_workers_kernel_again(dask_pool, tmp_path):
    graph = single(dies_the_first_time, tmp_path / "died", keys=["k"], runs_on="pool")
    assert run(graph, dask_pool) == {"out": "survived"}
    assert (tmp_path / "died").exists()


def test_a_killed_process_fails_the_run_clearly_and_strands_no_key(processes, tmp_path):
    graph = single(dies_the_first_time, tmp_path / "died", name="doomed", keys=["k"], runs_on="pool")
    for _ in range(2):
        with pytest.raises(concurrent.futures.BrokenExecutor, match=r"(?s)terminated abruptly.*'doomed'"):
            run(graph, processes)


def waits_to_be_told(address):
    with multiprocessing.connection.Client(address) as connection:
        return connection.recv()


def test_a_cancelled_run_keeps_its_keys_until_the_far_kernel_returns(pool):
    async def main(listener):
        async with ag.Session(pool=pool) as session:
            graph = single(waits_to_be_told, listener.address, keys=["k"], runs_on="pool")
            first = asyncio.create_task(session.run(graph))
            with await asyncio.to_thread(listener.accept) as connection:
                first.cancel()
                second = asyncio.create_task(session.run(single(int, keys=["k"])))
                await run_once(single(int, runs_on="pool"), pool=pool)
                assert not first.done() and not second.done()
                connection.send("go")
                assert await second == {"out": 0}
            await asyncio.wait([first])
            assert first.cancelled()

    with multiprocessing.connection.Listener(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))
