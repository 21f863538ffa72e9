"""Kernels and campaigns in other processes: a Dask cluster on the loopback address, and a process pool."""

import asyncio
import concurrent.futures
import contextvars
import decimal
import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
import uuid
from functools import partial

import pytest

import asyncgert as ag
from examples import stream_bugs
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


def test_a_campaign_gives_the_same_report_on_any_pool(pool):
    alone = ag.explore(stream_bugs.early_reuse, schedules=40)
    assert alone.findings
    assert ag.explore(stream_bugs.early_reuse, schedules=40, pool=pool).to_dict() == alone.to_dict()


async def kills_a_worker_once(marker, caller, device):
    if os.getpid() != caller:
        dies_the_first_time(marker)
    await stream_bugs.early_reuse(device)


def test_a_campaign_survives_a_killed_worker_or_says_why_not(dask_pool, processes, tmp_path):
    scenario = partial(kills_a_worker_once, tmp_path / "died", os.getpid())
    alone = ag.explore(scenario, schedules=40)
    assert ag.explore(scenario, schedules=40, pool=dask_pool).to_dict() == alone.to_dict()
    (tmp_path / "died").unlink()
    with pytest.raises(ag.ScenarioError, match="terminated abruptly"):
        ag.explore(scenario, schedules=40, pool=processes)


def test_the_command_spreads_a_campaign_over_a_cluster(dask_client):
    command = [sys.executable, "-m", "asyncgert", "explore", f"{stream_bugs.__file__}:early_reuse", "--json"]
    alone = subprocess.run(command, capture_output=True, text=True)
    spread = subprocess.run(
        [*command, "--dask", dask_client.scheduler.address], capture_output=True, text=True
    )
    assert (spread.returncode, alone.returncode) == (1, 1), spread.stderr
    assert json.loads(spread.stdout) == json.loads(alone.stdout)


def test_a_kernels_fallback_need_not_cross_to_the_pool(processes):
    kernel = ag.kernel(runs_on="pool", fallback=lambda error, x: 0)(abs)
    assert run(single(kernel, -3), processes) == {"out": 3}


@ag.kernel
def scaled(factor, x):
    return factor * x


class Kernels:
    @staticmethod
    @ag.kernel(runs_on="pool")
    def negated(x):
        return -x


@ag.kernel(runs_on="pool")
def reason(error, *_):
    return str(error)


def test_a_decorated_function_crosses_however_it_is_used(pool):
    g = ag.GraphBuilder()
    outputs = {
        "plain": g.call(scaled, 2, 3, runs_on="pool"),
        "partial": g.call(partial(scaled, 3), 3, runs_on="pool"),
        "with other defaults": g.call(ag.kernel(keys=["k"], runs_on="pool")(scaled), 4, 3),
        "in a class": g.call(Kernels.negated, 3),
        "as a fallback": g.call(raises, OSError, "gone", fallback=reason),
    }
    assert list(run(g.build(outputs), pool).values()) == [6, 9, 12, -3, "gone"]


user = contextvars.ContextVar("user", default=None)


def who(becomes=None):
    seen = user.get(), decimal.getcontext().prec
    user.set(becomes)
    with pytest.raises(ag.StateError):
        ag.current_session()
    return seen


def set_precision():
    decimal.getcontext().prec = 50


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("forked_by", ["a kernel", "the user"])
def test_no_request_leaves_its_context_in_a_forked_pool(forked_by):
    async def request(name):
        user.set(name)
        if forked_by == "the user":
            pool.submit(int).result()
        else:
            decimal.getcontext()  # an initializer would change the inherited one in place
        return (await run_once(single(who, name, runs_on="pool"), pool=pool))["out"]

    with concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("fork"), set_precision
    ) as pool:
        assert [contextvars.Context().run(asyncio.run, request(name)) for name in "ab"] == [(None, 50)] * 2


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_pool_that_was_forked_at_start_up_keeps_what_its_initializer_set():
    def start_up():
        set_precision()
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("fork"), set_precision
        ) as pool:
            pool.submit(int).result()
            return run(single(who, runs_on="pool"), pool)["out"]

    assert contextvars.Context().run(start_up) == (None, 50)


def fails_the_first_time(marker, kind):
    if not marker.exists():
        marker.touch()
        raise kind
    return "second try"


def test_dasks_own_retries_and_rescheduling_work(dask_client, tmp_path):
    from distributed import Reschedule

    for kind, retries in (OSError, 1), (Reschedule, 0):
        graph = single(fails_the_first_time, tmp_path / kind.__name__, kind, runs_on="pool")
        assert run(graph, dask_client.get_executor(retries=retries)) == {"out": "second try"}
    graph = single(fails_the_first_time, tmp_path / "end", ag.EndOfSequence, runs_on="pool")
    with pytest.raises(ag.EndOfSequence):
        run(graph, dask_client.get_executor(retries=1))
    with pytest.raises(KeyError, match="always"):
        run(single(raises, KeyError, "always", runs_on="pool"), dask_client.get_executor(retries=1))
