import asyncio
import threading

import pytest

import asyncgert as ag
from tests.helpers import Gate, add, forever, identity, release, run_once, settle


async def test_a_call_has_its_kernels_options_and_nests_in_the_callers_trace():
    attempts = []

    @ag.kernel(keys=["tool"], retry=ag.Retry(backoff=0))
    def tool(value, *, kernel):
        attempts.append(threading.current_thread())
        return value + kernel // (len(attempts) - 1)

    async def agent():
        return await ag.current_session().call(tool, 1, kernel=2)

    trace = ag.Trace()
    async with ag.Session(limits={"tool": 1}) as session:
        assert await session.options(trace=trace, label="turn").call(agent) == 3
        assert session.stats().keys["tool"].granted == 2
    assert threading.current_thread() not in attempts
    assert [(run.graph, str(run.parent)) for run in trace.runs] == [("agent", "None"), ("tool", "turn")]


async def test_options_add_to_the_kernels_and_do_not_leak_into_other_calls():
    gate = Gate()
    async with ag.Session() as session:
        assert (
            await session.options(timeout=1e-9, fallback=lambda error: type(error)).call(forever)
            is TimeoutError
        )
        calls = [asyncio.ensure_future(session.options(keys=[key]).call(gate.wait, key)) for key in "aab"]
        await settle()
        assert {name: len(key.waiters) for name, key in session.snapshot().keys.items()} == {"a": 1, "b": 0}
        gate.open()
        assert await asyncio.gather(*calls) == list("aab")


async def test_methods_and_closures_are_never_mixed_up():
    class Tool:
        def __init__(self, number):
            self.number = number

        @ag.kernel(keys=["k"])
        async def get(self):
            return self.number

    async with ag.Session() as session:
        for number in range(300):
            assert await session.call(Tool(number).get) == number
            assert await session.options(runs_on="loop").call(lambda n=number: n) == number


async def test_bad_calls():
    async def generator():
        yield

    async with ag.Session() as session:
        for call, problem in [
            (lambda: session.call(generator), r"g\.produce"),
            (lambda: session.call(add, unknown=1), "wrong arguments"),
            (lambda: session.call(5), "callable"),
            (lambda: session.options(retry=3).call(add), "Retry"),
            (lambda: session.options(runs_on="pool").call(len, ""), "pool"),
            (lambda: session.options(keys=["a"], cost={"b": 1}).call(add), "not among"),
        ]:
            with pytest.raises(ag.GraphError, match=problem):
                await call()
        with pytest.raises(ag.ArgumentError, match="unknown options"):
            session.options(outputs=2)


async def test_items_and_formats_are_nodes_with_readable_names():
    g = ag.GraphBuilder()
    user, index = g.feed("user"), g.feed("index")
    outputs = [
        user["tags"][index],
        user["tags"][1:index],
        g.format("{}/{template}", user["id"], template=index),
    ]
    graph = g.build({str(number): holder for number, holder in enumerate(outputs)})
    results = await run_once(graph, {"user": {"id": 7, "tags": "abcd"}, "index": 3})
    assert list(results.values()) == ["d", "bc", "7/3"]
    assert {"user['tags']", "user['tags'][index]", "format('{}/{template}')"} < {
        node.name for node in graph.nodes
    }
    with pytest.raises(ag.GraphError, match="cannot be unpacked"):
        list(user)


async def test_a_resource_outlives_the_readers_of_its_items():
    async def use(item, log):
        await settle()
        log.append(f"use {item}")

    g, log = ag.GraphBuilder(), []
    resource = g.call(identity, "ab")
    g.guard(resource, release, log)
    g.call(use, resource[0], log)
    await run_once(g.build())
    assert log == ["use a", "release ab"]


async def test_a_kernels_own_cost_must_be_for_a_key_of_the_call():
    costly = ag.Kernel(identity, cost={"llm": 5})
    async with ag.Session() as session:
        assert await session.options(keys=["llm"]).call(costly, 1) == 1
        for caller in session, session.options(keys=["db"]):
            with pytest.raises(ag.GraphError, match="not among the keys"):
                await caller.call(costly, 1)
