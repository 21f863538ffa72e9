import asyncio
import concurrent.futures
import subprocess
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import (
    Gate,
    add,
    cancel,
    fail,
    forever,
    identity,
    note,
    release,
    run_once,
    settle,
    single,
)


def with_lifecycle(log, kernel=identity, name="graph"):
    g = ag.GraphBuilder(name)
    with g.init():
        g.guard(g.call(note, log, f"init {name}"), release, log)
    with g.deinit():
        g.call(note, log, f"deinit {name}", g.call(settle))
    return g.build({"out": g.call(kernel)})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"missing \['x'\]; it takes \['x', 'y'\]"),
        ({"x": 1, "z": 2}, r"unknown \['z'\]; it takes \['x', 'y'\]"),
        ([1], "must be a dict"),
    ],
)
async def test_wrong_feeds_are_refused_before_any_kernel(feeds, message):
    g, log = ag.GraphBuilder(), []
    g.call(note, log, "ran")
    g.feed("x"), g.feed("y", default=None)
    with pytest.raises(ag.FeedError, match=message):
        await run_once(g.build(), feeds)
    assert not log


async def test_an_error_in_convert_names_its_feed():
    g = ag.GraphBuilder()
    with pytest.raises(ValueError, match="converting the feed 'count'"):
        await run_once(g.build({"out": g.feed("count", convert=int)}), {"count": "many"})


async def test_const_data_is_given_per_load():
    g = ag.GraphBuilder()
    graph = g.build({"out": g.call(add, g.const_data("bias"), 1)})
    async with ag.Session() as session:
        executors = [await session.load(graph, {"bias": bias}) for bias in (10, 20)]
        assert [await executor.run() for executor in executors] == [{"out": 11}, {"out": 21}]
        with pytest.raises(ag.FeedError, match=r"const data.*missing \['bias'\]"):
            await session.load(graph)


async def test_outputs_go_into_the_callers_arrays():
    g = ag.GraphBuilder()
    x = g.feed("x")
    direct = g.call(np.negative, x, kwargs={"out": g.output_data("direct")})
    graph = g.build({"copied": g.call(np.square, x), "same": x, "direct": direct})
    feeds, out = {"x": np.arange(3.0)}, {name: np.full(3, 9.0) for name in ("copied", "direct")}
    async with ag.Session() as session:
        for wrong, message in [
            ({"copied": out["copied"]}, r"missing \['direct'\]"),
            (out["copied"], "out arrays must be a dict"),
            ({**out, "nope": np.zeros(3)}, r"unknown \['nope'\]"),
            ({**out, "same": np.broadcast_to(0.0, 3)}, "read-only"),
            ({**out, "same": [0, 0, 0]}, "must be a NumPy array"),
            ({**out, "same": np.zeros(3, "float32")}, r"float32\[3\], but the output is float64\[3\]"),
        ]:
            with pytest.raises(ag.FeedError, match=message):
                await session.run(graph, feeds, out=wrong)
            assert out["copied"].tolist() == [9, 9, 9]
        result = await session.run(graph, feeds, out=out)
    assert result["copied"] is out["copied"] and result["direct"] is out["direct"]
    assert (out["copied"].tolist(), out["direct"].tolist()) == ([0, 1, 4], [0, -1, -2])


async def test_concurrent_first_runs_load_once():
    log = []
    graph = with_lifecycle(log)
    async with ag.Session() as session:
        await asyncio.gather(*[session.run(graph) for _ in range(5)])
    assert log == ["init graph", "deinit graph", "release init graph"]


async def test_graphs_built_per_request_do_not_pile_up():
    alive = weakref.WeakSet()
    async with ag.Session() as session:
        for number in range(300):
            alive.add(graph := single(identity, number))
            assert await session.run(graph) == {"out": number}
        assert len(alive) < 150


async def test_unload_waits_for_runs_and_runs_deinit_once():
    log, gate = [], Gate()
    async with ag.Session() as session:
        executor = await session.load(with_lifecycle(log, gate.wait))
        run = asyncio.create_task(executor.run())
        await gate.entered.wait()
        unloads = [asyncio.create_task(executor.unload()) for _ in range(3)]
        await settle()
        await cancel(unloads.pop())
        assert log == ["init graph"]
        with pytest.raises(ag.StateError, match="unloaded"):
            await executor.run()
        gate.open()
        await asyncio.gather(*unloads)
        assert log == ["init graph", "deinit graph", "release init graph"]
        assert await run == {"out": None}
    await executor.unload()
    assert len(log) == 3


async def test_a_kernel_cannot_wait_for_its_own_unload_or_close():
    async with ag.Session() as session:
        executor = await session.load(single(lambda: executor.unload()))
        with pytest.raises(ag.DeadlockError, match="this very run"):
            await executor.run()
        with pytest.raises(ag.StateError, match="cannot close its own session"):
            await session.run(single(session.__aexit__, None, None, None))


async def test_a_failed_load_releases_what_init_made():
    g, log = ag.GraphBuilder(), []
    with g.init():
        made, broken = g.call(identity, "made"), g.call(identity, OSError("stuck"))
        g.guard(made, release, log)
        g.guard(broken, fail)
        g.guard(g.call(fail, KeyError("init"), made, broken), release, log)
    with g.deinit():
        g.call(note, log, "deinit")
    with pytest.raises(KeyError, match="also failed: OSError: stuck"):
        await run_once(g.build())
    assert log == ["release made"]


@pytest.mark.parametrize("turns", range(10))
async def test_a_cancelled_load_releases_what_init_made(turns):
    log = []
    async with ag.Session() as session:
        loading = asyncio.create_task(session.load(with_lifecycle(log)))
        await settle(turns)
        loading.cancel()
        await asyncio.wait([loading])
        assert log in (
            [[], ["init graph", "release init graph"]] if loading.cancelled() else [["init graph"]]
        )


async def test_leaving_a_session_ends_its_runs_then_unloads_the_newest_first():
    log = []
    async with ag.Session() as session:
        await session.load(with_lifecycle(log, name="old"))
        executor = await session.load(with_lifecycle(log, forever, name="new"))
        run = asyncio.create_task(executor.run())
        await session.run(single(int))
    assert log[2:] == ["deinit new", "release init new", "deinit old", "release init old"]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("asyncgert")]
    with pytest.raises(ag.StateError, match="closed while"):
        await run
    with pytest.raises(ag.StateError, match="is closed"):
        await executor.run()


async def test_clean_up_may_use_the_session_while_it_closes():
    async def flush(resource):
        async with ag.current_session().critical_section("k"):
            await ag.current_session().run(with_lifecycle(log, settle, name="flush"))
        log.append("flushed")

    g, log = ag.GraphBuilder(), []
    resource = g.call(identity)
    g.guard(resource, flush)
    g.call(forever, resource)
    async with ag.Session() as session:
        run = asyncio.create_task(session.run(g.build()))
        await settle()
    assert log == ["init flush", "flushed", "deinit flush", "release init flush"]
    assert isinstance(run.exception(), ag.StateError)


async def test_a_cancelled_scope_still_unloads():
    log = []
    with anyio.CancelScope() as scope:
        async with ag.Session() as session:
            await session.load(with_lifecycle(log))
            scope.cancel()
            await forever()
    assert log == ["init graph", "deinit graph", "release init graph"]


async def test_a_failing_deinit_is_raised_but_hides_nothing():
    g, log = ag.GraphBuilder(), []
    with g.deinit():
        g.call(fail, OSError("flush"))
    with pytest.raises(OSError, match="flush"):
        async with ag.Session() as session:
            await session.load(with_lifecycle(log))
            await session.load(g.build())
    assert log[-1] == "release init graph"
    with pytest.raises(KeyError, match="also failed: OSError: flush"):
        async with ag.Session() as session:
            await session.load(g.build())
            raise KeyError


async def test_a_session_may_be_entered_in_one_task_and_left_in_another():
    session, log = ag.Session(), []
    await asyncio.create_task(session.__aenter__())
    await session.run(with_lifecycle(log))
    await asyncio.create_task(session.__aexit__(None, None, None))
    assert len(log) == 3


def test_one_graph_serves_successive_and_simultaneous_loops():
    g = ag.GraphBuilder()
    graph = g.build({str(i): g.call(asyncio.sleep, 0, i, keys=["K"]) for i in range(2)})
    for _ in range(2):
        assert asyncio.run(run_once(graph)) == {"0": 0, "1": 1}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(asyncio.run, [run_once(graph), run_once(graph)])) == [{"0": 0, "1": 1}] * 2


async def test_a_second_loop_is_refused_but_may_have_its_own_session():
    async with ag.Session() as session:
        with pytest.raises(ag.StateError, match="another event loop"):
            await session.run(single(lambda: asyncio.run(session.run(single(identity)))))
        inner = single(identity, 5, keys=["k"])
        assert await session.run(single(lambda: asyncio.run(run_once(inner)), keys=["k"])) == {
            "out": {"out": 5}
        }


def test_a_session_under_trio_says_so():
    with pytest.raises(ag.StateError, match="does not run under trio"):
        anyio.run(run_once, single(identity), backend="trio")


async def test_misuse_is_named():
    with pytest.raises(ag.StateError, match="never entered"):
        await ag.Session().run(single(identity))
    with pytest.raises(ag.StateError, match="outside a kernel"):
        ag.current_session()
    with pytest.raises(ValueError, match=r"limits\['db'\] must be a positive"):
        ag.Session(limits={"db": 0})
    with pytest.raises(ValueError, match="threads must be a positive"):
        ag.Session(threads=0)
    g = ag.GraphBuilder()
    g.device()
    async with ag.Session() as session:
        with pytest.raises(ag.StateError, match="only once"):
            await session.__aenter__()
        with pytest.raises(ag.GraphError, match="not GraphBuilder"):
            await session.load(g)
        with pytest.raises(ag.GraphError, match="needs a device"):
            await session.load(g.build())
        with pytest.raises(ag.ArgumentError, match=r"unknown options \['user'\]"):
            await session.run(single(identity), user=7)
        with pytest.raises(ag.ArgumentError, match=r"options of `session\.load`"):
            await session.run(single(identity), max_concurrency=2)
        with pytest.raises(ag.ArgumentError, match="max_concurrency"):
            await session.load(single(identity), max_concurrency=0)
        with pytest.raises(ag.GraphError, match="key must be a string"):
            session.critical_section(["a", "b"])


class Quiet(ag.Subscriber):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limits": 4}, "limits must be a dict"),
        ({"limits": ["db"]}, "limits must be a dict"),
        ({"pool": 4}, "pool must be an executor"),
        ({"pool": concurrent.futures.ThreadPoolExecutor}, "pool must be an executor"),
        ({"subscribers": Quiet()}, "subscribers must be a list"),
        ({"subscribers": [Quiet]}, "must be an instance"),
        ({"subscribers": [print]}, "must be an instance"),
        ({"subscribers": [ag.Trace()]}, "goes in `trace=`"),
    ],
)
def test_a_session_refuses_options_of_the_wrong_kind(options, message):
    with pytest.raises(ag.ArgumentError, match=message):
        ag.Session(**options)


def test_importing_the_package_imports_no_extra():
    program = "import sys, asyncgert; print(*{name.split('.')[0] for name in sys.modules})"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"onnx", "torch", "dask", "opentelemetry", "typer", "rich"} & set(imported.stdout.split())


async def test_a_deinit_that_fails_while_unload_is_cancelled_is_logged(caplog):
    g, gate = ag.GraphBuilder("store"), Gate()
    with g.deinit():
        g.call(fail, OSError("flush"), g.call(gate.wait))
    async with ag.Session() as session:
        unloading = asyncio.create_task((await session.load(g.build())).unload())
        await gate.entered.wait()
        gate.open()
        await cancel(unloading)
    [record] = caplog.records
    assert (record.name, record.exc_info[0]) == ("asyncgert", OSError) and "'store'" in record.message


async def test_an_unload_that_is_cancelled_with_every_other_task_still_ends():
    log, before = [], asyncio.all_tasks()
    async with ag.Session() as session:
        executor = await session.load(with_lifecycle(log))
        unloading = asyncio.create_task(executor.unload())
        await settle(1)
        for task in asyncio.all_tasks() - before:  # as a signal handler does
            task.cancel()
        await asyncio.wait([unloading])
        assert log == ["init graph", "deinit graph", "release init graph"]
    assert unloading.cancelled() and len(log) == 3


async def test_a_run_that_is_cancelled_as_its_session_closes_names_both(caplog):
    g, gate = ag.GraphBuilder(), Gate()
    resource = g.call(identity)
    g.guard(resource, gate.wait)
    g.call(forever, resource)
    session = await ag.Session().__aenter__()
    run = asyncio.create_task(session.run(g.build()))
    await settle()
    closing = asyncio.create_task(session.__aexit__(None, None, None))
    await gate.entered.wait()
    gate.open()
    await cancel(run)
    await closing
    assert "the scheduler failed as a run" in caplog.text and "session was closed" in caplog.text


async def test_closing_stops_a_nested_run_that_outlives_its_parent():
    nested = []

    async def start_and_leave():
        nested.append(asyncio.create_task(session.run(single(forever))))
        await forever()

    async with ag.Session() as session:
        outer = asyncio.create_task(session.run(single(start_and_leave)))
        await settle()
    errors = await asyncio.gather(outer, *nested, return_exceptions=True)
    assert [type(error) for error in errors] == [ag.StateError, ag.StateError]
