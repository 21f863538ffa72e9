"""The same graphs in Hamilton, Dask and LangGraph, each built once and then run."""

import asyncio
import os
import sys
import types
from collections.abc import Iterator
from typing import Annotated, TypedDict

from benchmarks.bench_scheduler import checked_engine, open_session, ours
from benchmarks.harness import Figure, interleave, ratio
from benchmarks.shapes import SHAPES, Shape, add, never_suspends, sinks, suspends_once

SIZE = 1000

# Before the peers are imported, so that none of them reports home.
os.environ.update(HAMILTON_TELEMETRY_ENABLED="false", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")


def hamilton(runner: asyncio.Runner, shape: Shape, kernel):
    from hamilton import async_driver

    # Hamilton reads a graph from a module's function signatures.
    module = sys.modules["hamilton_nodes"] = types.ModuleType("hamilton_nodes")
    module._kernel = kernel
    for index, inputs in enumerate(shape):
        parameters = ", ".join(f"n{source}: int" for source in inputs)
        arguments = ", ".join(f"n{source}" for source in inputs)
        exec(f"async def n{index}({parameters}) -> int: return await _kernel({arguments})", vars(module))
    driver = runner.run(async_driver.Builder().with_modules(module).build())
    wanted = [f"n{index}" for index in sinks(shape)]

    async def run():
        result = await driver.execute(wanted)
        return [result[name] for name in wanted]

    return run


def dask(shape: Shape):
    """Its fastest scheduler, the synchronous one. It has no coroutines, so its kernel never suspends."""
    import dask

    graph = {f"n{index}": (add, *[f"n{source}" for source in inputs]) for index, inputs in enumerate(shape)}
    wanted = [f"n{index}" for index in sinks(shape)]

    async def run():
        return list(dask.get(graph, wanted))

    return run


def _merge(known: dict, new: dict) -> dict:
    known.update(new)  # in place, so that the state costs no more than linear time
    return known


class _State(TypedDict):
    values: Annotated[dict, _merge]


def langgraph(shape: Shape, kernel):
    from langgraph.graph import START, StateGraph

    def node(index):
        async def step(state):
            return {"values": {index: await kernel(*[state["values"][source] for source in shape[index]])}}

        return step

    builder = StateGraph(_State)
    for index, inputs in enumerate(shape):
        builder.add_node(f"n{index}", node(index))
        sources = [f"n{source}" for source in inputs] or [START]
        builder.add_edge(sources if len(sources) > 1 else sources[0], f"n{index}")
    graph, wanted = builder.compile(), sinks(shape)

    async def run():
        state = await graph.ainvoke({"values": {}}, {"recursion_limit": 2 * len(shape)})
        return [state["values"][index] for index in wanted]

    return run


def figures() -> Iterator[Figure]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(20 * SIZE)  # Hamilton walks a chain recursively
    with asyncio.Runner() as runner, open_session(runner) as session:
        for kernel in never_suspends, suspends_once:
            for name, make in SHAPES.items():
                shape = make(SIZE)
                peers = {"Hamilton": hamilton(runner, shape, kernel), "LangGraph": langgraph(shape, kernel)}
                peers["Dask"] = dask(shape)
                runs = {"ours": ours(runner, session, shape, kernel), **peers}
                samples = interleave({k: checked_engine(runner, v, shape, 1) for k, v in runs.items()}, 5)
                for peer in peers:
                    what = f"{kernel.__name__.replace('_', ' ')}, {name}: faster than {peer}"
                    yield Figure(what, ratio(samples, peer, "ours"), at_least=1)
    sys.setrecursionlimit(limit)
