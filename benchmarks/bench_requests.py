"""Request-sized work, beside the same written by hand with `gather`, a Semaphore and `asyncio.timeout`."""

import asyncio
import time
from collections.abc import Iterator

import uvloop

import asyncgert as ag
from benchmarks.bench_scheduler import open_session
from benchmarks.harness import Figure, interleave, ratio

SLOTS, TIMEOUT, ATTEMPTS = 8, 30, 3
REQUESTS = 200  # in a sample
# How many kernels run at once in each stage of a request. Each gets all the results of the stage before.
SHAPES = {"3 kernels": (2, 1), "6 kernels": (1, 4, 1), "10 kernels": (1, 4, 4, 1)}
POLICY = {"keys": ["db"], "timeout": TIMEOUT, "retry": ag.Retry(ATTEMPTS)}
OPTIONS = {"plain": {}, "a key": {"keys": ["db"]}, "a key, a timeout and a retry": POLICY}


async def query(*inputs: int) -> int:
    """The cheapest kernel that suspends. Any real wait would add the same time to both sides."""
    await asyncio.sleep(0)
    return sum(inputs) + 1


def guarded(options: dict):
    """`query`, as one would write those options by hand."""
    slots = asyncio.Semaphore(SLOTS)

    async def with_key(*inputs):
        async with slots:
            return await query(*inputs)

    async def with_policy(*inputs):
        for attempt in range(ATTEMPTS):
            try:
                async with slots, asyncio.timeout(TIMEOUT):
                    return await query(*inputs)
            except Exception:
                if attempt == ATTEMPTS - 1:
                    raise
            await asyncio.sleep(0.5 * 2**attempt)
        return None

    return with_policy if "timeout" in options else with_key if options else query


def by_hand(stages: tuple[int, ...], options: dict):
    call = guarded(options)

    async def request(feeds):
        values = [feeds["x"]]
        for width in stages:
            if width == 1:
                values = [await call(*values)]
            else:
                values = await asyncio.gather(*[call(*values) for _ in range(width)])
        return {"out": values[0]}

    return request


def graph_of(stages: tuple[int, ...], options: dict) -> ag.ExecuteGraph:
    g = ag.GraphBuilder("request")
    values = [g.feed("x")]
    for width in stages:
        values = [g.call(query, *values, **options) for _ in range(width)]
    return g.build({"out": values[0]})


def served(request, clients: int):
    """Each client sends one request after another."""

    async def client(first):
        return [await request({"x": x}) for x in range(first, REQUESTS, clients)]

    async def job():
        return await asyncio.gather(*map(client, range(clients)))

    return job


def each_by_hand(request):
    async def job():
        source, results = ({"x": x} for x in range(REQUESTS)), asyncio.Queue(1)

        async def lane():
            for feeds in source:
                await results.put((feeds, await request(feeds)))

        async with asyncio.TaskGroup() as group:
            for _ in range(50):
                group.create_task(lane())
            return sum([(await results.get())[1]["out"] for _ in range(REQUESTS)])

    return job


def each(executor: ag.Executor):
    async def job():
        async with executor.each(({"x": x} for x in range(REQUESTS)), limit=50) as results:
            return sum([outputs["out"] async for _, outputs in results])

    return job


def compare(runner: asyncio.Runner, what: str, ours, theirs, at_most: float | None = None) -> Figure:
    answer = runner.run(theirs())

    async def sample(job):
        start = time.process_time()
        result = await job()
        seconds = time.process_time() - start
        assert result == answer
        return seconds

    engines = {"ours": lambda: runner.run(sample(ours)), "theirs": lambda: runner.run(sample(theirs))}
    return Figure(what, ratio(interleave(engines, 15), "ours", "theirs"), at_most=at_most)


def figures() -> Iterator[Figure]:
    for loop, factory in ("asyncio", asyncio.new_event_loop), ("uvloop", uvloop.new_event_loop):
        with (
            asyncio.Runner(loop_factory=factory) as runner,
            open_session(runner, limits={"db": SLOTS}) as session,
        ):
            for kind, options in OPTIONS.items():
                target = 1.25 if loop == "asyncio" and "timeout" not in options else None
                for shape, stages in SHAPES.items():
                    executor = runner.run(session.load(graph_of(stages, options)))
                    for clients in 1, 50:
                        jobs = served(executor.run, clients), served(by_hand(stages, options), clients)
                        yield compare(runner, f"{loop}, {kind}: {shape}, {clients} at a time", *jobs, target)
                    if len(stages) == 3:
                        jobs = each(executor), each_by_hand(by_hand(stages, options))
                        yield compare(runner, f"{loop}, {kind}: executor.each, {shape}", *jobs)
                kernel, call = ag.Kernel(query, **options), guarded(options)
                for clients in 1, 50:
                    ours = served(lambda feeds, kernel=kernel: session.call(kernel, feeds["x"]), clients)
                    theirs = served(lambda feeds, call=call: call(feeds["x"]), clients)
                    yield compare(runner, f"{loop}, {kind}: session.call, {clients} at a time", ours, theirs)
