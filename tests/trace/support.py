"""Traced programs that several test files look at."""

import asyncio
from contextlib import suppress

import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import Gate, fail, identity, settle

HOSTILE = '</script><img src=x onerror=alert(1)> "q" \\ [red]&amp; $data \n\x1b[2J\u2028\ud800'
PATIENCE = 180_000  # milliseconds for a browser, on a busy machine


def named(trace, name):
    [span] = [span for span in trace.spans if span.name == name]
    return span


def names(spans):
    return [span.name for span in spans]


def links(trace):
    parents = [run.parent and run.parent.id for run in trace.runs]
    return parents, [
        (span.after and span.after.id, span.blocked_by and span.blocked_by.id) for span in trace.spans
    ]


def assert_same(a, b):
    assert (a._recording(), links(a), a.summary()) == (b._recording(), links(b), b.summary())


async def use_streams(device):
    a, b, ready = device.stream("a"), device.stream("b"), device.event("ready")
    x = device.alloc(1000, stream=a)
    with ag.span("enqueue"):
        a.copy(np.ones(1000, "float32"), x, name="upload")
        a.launch(None, duration=30, name="produce")
        a.record(ready)
        b.launch(None, duration=10, name="prepare")
        b.wait(ready)
        b.launch(None, duration=20, name="consume")
    await b.synchronize()
    device.free(x)


async def race(device, is_ordered=False):
    """Of two operations that are far thinner than a pixel, among others like them."""
    a, b, x = device.stream("a"), device.stream("b"), device.alloc(4, name="x")
    for stream in a, b:
        stream.launch(None, duration=5000, name="before")
        stream.launch(None, duration=0.001, name="neighbour")
    a.launch(None, writes=[x], duration=0.001, name="fill")
    if is_ordered:
        b.wait_stream(a)
    b.launch(None, reads=[x], duration=0, name="use")
    b.launch(None, duration=5000, name="after")
    await device.synchronize()


async def everything():
    """A trace with every kind of span, outcome of a run and link."""
    trace, gate = ag.Trace(), Gate()
    inner = ag.GraphBuilder("inner")
    inner.map(lambda item: inner.call(str, item, name="item"), [1, 2])
    inner.call(fail, KeyError(), name="flaky", retry=ag.Retry(2, backoff=0), fallback=identity)
    inner = inner.build()

    async def nest():
        await ag.current_session().run(inner)

    g = ag.GraphBuilder("outer")
    with g.init():
        g.call(identity, name="setup")
    holder = g.call(gate.wait, keys=["db"], name="holder")
    waiter = g.call(identity, keys=["db"], name="waiter")
    enqueued = g.call(use_streams, g.device(), after=[holder, waiter], name="use_streams")
    g.call(nest, after=[enqueued], name="nest")
    broken = ag.GraphBuilder("broken")
    broken.call(fail, ValueError(), name="fail")
    async with ag.Session(device=ag.Device(), trace=trace) as session:
        run = asyncio.create_task(session.run(g.build(), label="req-42"))
        await gate.entered.wait()
        await settle()
        gate.open()
        await run
        with suppress(ValueError):
            await session.run(broken.build(), label="req-43")
    return trace


async def training(trace, steps=2):
    """Three ranks replay a graph with a branch, and then sum. Rank 1 is the slowest, and rank 2 the next."""
    async with ag.Device(trace=trace) as first:
        devices = [first, first.add_peer(), first.add_peer()]
        group, ranks = ag.Communicator(devices, name="dp"), []
        for device, duration in zip(devices, [10, 40, 25], strict=True):
            main, side = device.stream("main"), device.stream("side")
            with main.capture(name="step") as graph:
                main.launch(None, duration=5, name="embed")
                side.wait_stream(main)
                side.launch(None, duration=duration, name="attend")
                main.launch(None, duration=4, name="bias")
                main.wait_stream(side)
            ranks.append((main, graph, device.alloc(100_000 * (device.index + 1))[:100_000]))
        for _ in range(steps):
            for main, graph, gradient in ranks:
                main.replay(graph)
                group.all_reduce(main, gradient)
                main.launch(None, duration=3, name="update")
    return trace


async def hang(trace):
    """Rank 2 never calls the collective."""
    with pytest.raises(ag.DeadlockError):
        async with ag.Device(trace=trace, wait_timeout=0.001) as first:
            devices = [first, first.add_peer(), first.add_peer()]
            group = ag.Communicator(devices, name="dp")
            for device in devices:
                device.default_stream.launch(None, duration=10 * (device.index + 1), name="work")
            for device in devices[:2]:
                group.all_reduce(device.default_stream, device.alloc(8))
                device.default_stream.launch(None, name="update")
            await first.synchronize()
    return trace


async def serving():
    """Two requests share a batch and a cached call, and two more hit the cache. Each then streams tokens."""

    async def embed(texts):
        await settle()
        return [len(text) for text in texts]

    async def tokens(count):
        for token in range(count):
            yield token

    async def show(tokens):
        async for _ in tokens:
            await settle()

    async def search(vector):
        await settle()
        return vector

    g, trace = ag.GraphBuilder("answer"), ag.Trace()
    text = g.call(identity, g.feed("text"), name="parse")
    vector = g.call(embed, text, batch=ag.Batch(2, wait=60), name="embed")
    hits = g.call(search, vector, cache=ag.Cache({}, name="search"), name="search")
    g.call(show, g.produce(tokens, hits, buffer=1, name="tokens"), name="show")
    async with ag.Session(trace=trace) as session:
        executor = await session.load(g.build())
        for numbers in (1, 2), (3, 4):
            await asyncio.gather(*[executor.run({"text": "abc"}, label=f"req-{each}") for each in numbers])
    return trace


async def hostile():
    """Every name that a user can choose is HOSTILE."""
    trace = ag.Trace()

    async def kernel(device):
        with ag.span(HOSTILE):
            device.stream(HOSTILE).launch(None, name=HOSTILE)
            await settle()

    g = ag.GraphBuilder(HOSTILE)
    for name in HOSTILE, HOSTILE + "2":
        g.call(kernel, g.device(), keys=[HOSTILE], name=name)
    async with ag.Session(device=ag.Device()) as session:
        await session.run(g.build(), trace=trace, label=HOSTILE)
    trace.add_finding([], HOSTILE)
    return trace


async def random_program(rng, trace):
    """Runs one, and returns its launches' durations and the graph of what each call follows directly."""
    durations, follows = {}, {}
    async with ag.Device(trace=trace) as device:
        streams = [device.stream(f"s{number}") for number in range(rng.randint(1, 4))]
        events = [device.event() for _ in range(2)]
        latest, host = {}, []
        for step in map(str, range(rng.randint(1, 18))):
            stream, event, other = rng.choice(streams), rng.choice(events), rng.choice(streams)
            action = rng.choice(["launch"] * 5 + ["record", "wait"] * 2 + ["wait_stream", "synchronize"])
            if action == "synchronize":
                await stream.synchronize()
                host = [*host, latest.get(stream)]
                continue
            before = [latest.get(stream), *host]
            if action == "launch":
                durations[step] = rng.choice([0, 1, 2, 3, 5, 8, 0.25])
                stream.launch(None, duration=durations[step], name=step)
            elif action == "record":
                stream.record(event)
                latest[event] = step
            elif action == "wait":
                stream.wait(event)
                before.append(latest.get(event))
            else:
                stream.wait_stream(other)
                before += [latest.get(other)]
            follows[step], latest[stream] = set(filter(None, before)), step
    return durations, follows


async def random_peers(rng, trace, seed=None):
    """Returns how long it took."""
    async with ag.Device(trace=trace, seed=seed) as first:
        devices = [first, *(first.add_peer() for _ in range(rng.randint(1, 3)))]
        groups = [ag.Communicator(each, name="same") for each in (devices, devices[:2])]
        streams = {device: [device.stream(), device.stream()] for device in devices}
        every = [stream for own in streams.values() for stream in own]
        for _ in range(rng.randint(1, 20)):
            action, group = rng.choice("lllwcbrs"), rng.choice(groups)
            stream = rng.choice(every)
            if action == "l":
                stream.launch(None, duration=rng.choice([0, 1, 3, 8]))
            elif action == "w":
                stream.wait_stream(rng.choice(every))
            elif action == "s":
                await stream.synchronize()
            elif action == "r":
                side = stream.device.stream()
                with stream.capture() as graph:
                    side.wait_stream(stream)
                    for each in stream, side:
                        each.launch(None, duration=rng.choice([1, 5]))
                    stream.wait_stream(side)
                stream.replay(graph)
            for rank, device in enumerate(group.devices if action in "cb" else ()):
                stream, size = rng.choice(streams[device]), len(group.devices)
                if action == "c":
                    group.all_reduce(stream, device.alloc(25_000))
                    continue
                with group.batch():
                    group.send(stream, device.alloc(25_000), (rank + 1) % size)
                    group.recv(stream, device.alloc(25_000), (rank - 1) % size)
    return first.now
