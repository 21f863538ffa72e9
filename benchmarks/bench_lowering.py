"""Models on the device: how well streams, events and memory are assigned, and what it costs in wall time."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial

from threadpoolctl import threadpool_limits

import asyncgert as ag
from benchmarks.harness import Figure, cpu_growth, interleave, ratio, timed
from tests import models
from tests.lowering.support import Watcher, random_model, types


def figures() -> Iterator[Figure]:
    with threadpool_limits(1):
        yield from inception()
        minilm = ag.load_onnx(models.minilm_path())
        yield from wall_time("MiniLM 1x16", minilm, models.minilm_feeds(1, 16), rounds=40, target=4)
        yield from wall_time("MiniLM 8x128", minilm, models.minilm_feeds(8, 128), rounds=6, target=1.5)
    yield from lowering_growth()


def inception() -> Iterator[Figure]:
    source = models.inception_v1()
    model, feeds = ag.load_onnx(source), models.image_feeds(source)
    graph = ag.lower(model, "device", streams=4)
    serial_time, serial_peak, serial = asyncio.run(observe(ag.lower(model, "device"), feeds))
    time, peak, watcher = asyncio.run(observe(graph, feeds))
    bound = max(critical_path(model, serial), serial_time / 4)
    yield Figure("Inception v1 on 4 streams: virtual time over its lower bound", time / bound, at_most=1.1)
    yield Figure("Inception v1 on 4 streams: gain over one stream", serial_time / time)
    by_rules = events_by_ge_rules(model, watcher)
    yield Figure(
        "Inception v1 on 4 streams: event waits", types(graph.main)["WaitEvents"], "", at_most=by_rules
    )
    yield Figure("Inception v1 on 4 streams: events", types(graph.main)["SendEvents"], "", at_most=by_rules)
    yield Figure(
        "Inception v1 on 4 streams: memory reserved, over one stream's", peak / serial_peak, at_most=2
    )


async def observe(graph, feeds):
    """One run's virtual time, the memory that it made the allocator reserve, and what the device did."""
    device = ag.Device()
    async with ag.Session(device=device) as session:
        executor = await session.load(graph)
        start, weights, watcher = device.now, device.usage().memory.reserved, Watcher(device)
        await executor.run(feeds)
        return device.now - start, device.usage().memory.peak_reserved - weights, watcher


def critical_path(model, watcher) -> float:
    """From the model's own edges and the measured durations, with the copies in and out."""
    took = {seen.name: seen.end - seen.start for seen in watcher.seen}
    ends = {value: took[f"upload {name}"] for name, value in model.inputs.items()}
    for node in model.nodes:
        end = max((ends.get(value, 0) for value in node.inputs), default=0) + took.get(node.name, 0)
        ends.update(dict.fromkeys(node.outputs, end))
    return max(ends[output.value] + took[f"download {name}"] for name, output in model.outputs.items())


def events_by_ge_rules(model, watcher) -> int:
    """An event for each edge between streams, then GE's two reductions, on the same assignment."""
    launches = watcher.launches()
    position = {name: index for index, name in enumerate(launches)}
    writers, edges = {}, []
    for node in model.nodes:
        sources = [name for value in node.inputs for name in writers.get(value, ())]
        if node.name in launches:
            edges += [(a, node.name) for a in sources if launches[a].stream != launches[node.name].stream]
        writers.update(dict.fromkeys(node.outputs, [node.name] if node.name in launches else sources))
    earliest = {(a, launches[b].stream): (a, b) for a, b in sorted(edges, key=lambda e: -position[e[1]])}
    return len({(launches[a].stream, b) for a, b in earliest.values()})


def wall_time(name, model, feeds, rounds: int, target: float) -> Iterator[Figure]:
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            engines, run = {}, runner.get_loop().run_until_complete
            for placement, device, streams in ("host", None, 1), ("device", ag.Device(), 4):
                session = runner.run(stack.enter_async_context(ag.Session(device=device, threads=1)))
                executor = runner.run(session.load(ag.lower(model, placement, streams=streams)))
                engines[placement] = timed(lambda executor=executor: run(executor.run(feeds)))
            samples = interleave(engines, rounds)
        finally:
            runner.run(stack.aclose())
    yield Figure(
        f"{name} on 4 streams: time over the host's", ratio(samples, "device", "host"), at_most=target
    )


def lowering_growth() -> Iterator[Figure]:
    models = (random_model(0, operators)[0] for operators in (1000, 10_000))
    small, large = (partial(ag.lower, model, "device", streams=4) for model in models)
    yield cpu_growth("Lowering 10,000 operators, over 1,000", small, large, rounds=1)
    yield Figure("Lowering 10,000 operators", timed(large)(), "s")
