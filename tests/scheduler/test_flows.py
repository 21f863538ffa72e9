import asyncio
import contextvars
import itertools
import sqlite3
import threading

import pytest

import asyncgert as ag
from tests.helpers import (
    Gate,
    assert_nothing_left,
    cancel,
    identity,
    in_virtual_time,
    note,
    now,
    release,
    run_once,
    settle,
)

start = asyncio.ensure_future


class Source:
    """Counts, and notes how far it has got and whether it was closed."""

    def __init__(self, count=None):
        self.count, self.made, self.is_closed = count, 0, False

    def plain(self, *_):
        try:
            for number in itertools.islice(itertools.count(), self.count):
                self.made += 1
                yield number
        finally:
            self.is_closed = True

    async def numbers(self, *_):
        try:
            for number in itertools.islice(itertools.count(), self.count):
                self.made += 1
                yield number
        finally:
            await asyncio.sleep(0)
            self.is_closed = True


async def collect(flow, *_):
    return [item async for item in flow]


async def first(flow):
    return await anext(flow)


async def doubled(flow):
    async for item in flow:
        yield 2 * item


def halved(flow):
    return (yield from (item / 2 for item in flow))


@pytest.mark.parametrize("kind", ["numbers", "plain"])
@pytest.mark.parametrize("workers", [1, None])
async def test_every_reader_gets_every_item(kind, workers):
    g = ag.GraphBuilder()
    flow = g.produce(getattr(Source(40), kind), buffer=2, keys=["k"])
    outputs = {
        "flow": flow,
        "async": g.call(collect, flow),
        "plain": g.call(list, flow),
        "same key": g.call(collect, flow, keys=["k"]),
        "afterwards": g.call(collect, flow, after=[flow]),
        "chained": g.produce(halved, g.produce(doubled, flow, buffer=1), buffer=1),
        "twice": g.call(lambda flows: [a for a, b in zip(*flows, strict=True) if a == b], [flow, flow]),
    }
    with g.last():
        outputs["last"] = g.call(collect, flow)
    results = await run_once(g.build(outputs), max_concurrency=workers, threads=1)
    assert results == {name: list(range(40)) for name in outputs}


async def test_a_started_reader_holds_the_generator_back():
    source, gate = Source(50), Gate()

    async def slow(flow):
        await gate.wait(await anext(flow))
        return await collect(flow)

    g = ag.GraphBuilder()
    graph = g.build({"rest": g.call(slow, g.produce(source.numbers, buffer=4, keys=["k"], name="count"))})
    async with ag.Session() as session:
        run = start(session.run(graph))
        await settle()
        assert source.made == 5
        assert "count has run for" in str(session.snapshot())
        assert "holding k, and waits for its readers" in str(session.snapshot())
        gate.open()
        assert await run == {"rest": list(range(1, 50))}


@pytest.mark.parametrize("kind", ["numbers", "plain"])
async def test_it_is_closed_when_its_readers_have_left_and_keeps_its_inputs_until_then(kind):
    source, log = Source(), []
    g = ag.GraphBuilder()
    resource = g.call(identity, "it")
    g.guard(resource, lambda _: log.append(source.is_closed))
    flow = g.produce(getattr(source, kind), resource)
    assert await run_once(g.build({"a": g.call(first, flow), "b": g.call(next, flow)})) == {"a": 0, "b": 0}
    assert log == [True]


async def test_a_waiting_generator_is_cancelled_once_when_its_reader_leaves():
    log, closing = [], Gate()

    async def stuck():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            log.append(await closing.wait("closed"))

    g = ag.GraphBuilder()
    g.call(first, g.produce(stuck))
    async with ag.Session() as session:
        run = start(session.run(g.build()))
        await closing.entered.wait()
        run.cancel()
        await settle()
        closing.open()
        await asyncio.wait([run])
    assert log == ["closed"]


async def test_one_without_readers_runs_to_its_end_and_lets_the_loop_turn():
    source, endless = Source(100), Source()
    g = ag.GraphBuilder()
    g.produce(source.numbers)
    await run_once(g.build())
    g.produce(endless.numbers)
    run = start(run_once(g.build()))
    await settle()
    await cancel(run)
    assert source.made >= 100 and endless.is_closed


async def test_a_plain_generator_stays_on_one_thread_and_in_its_context():
    variable = contextvars.ContextVar("variable")

    def rows():
        variable.set(0)
        db = sqlite3.connect(":memory:")
        try:
            for (number,) in db.execute("select 1 union select 2 union select 3"):
                yield number + variable.get(), threading.get_ident()
        finally:
            db.close()

    g = ag.GraphBuilder()
    results = await run_once(g.build({name: g.produce(rows, buffer=1) for name in "abcd"}))
    for items in results.values():
        assert [number for number, _ in items] == [1, 2, 3] and len({thread for _, thread in items}) == 1


@pytest.mark.parametrize("reader", ["async", "plain"])
async def test_a_flow_that_fails_never_looks_complete(reader):
    log = []

    async def broken():
        yield 1
        await asyncio.sleep(0)
        raise OSError("upstream")

    async def read(flow):
        log.append(await collect(flow))

    g = ag.GraphBuilder()
    g.call(read if reader == "async" else lambda flow: log.append(list(flow)), g.produce(broken))
    with pytest.raises(OSError, match="upstream"):
        await run_once(g.build())
    assert not log


async def test_a_stream_yields_each_item_and_holds_the_generator_back():
    source = Source(30)
    g = ag.GraphBuilder()
    flow = g.produce(source.numbers, buffer=3, keys=["k"])
    graph = g.build({"n": flow, "total": g.call(sum, flow)})
    async with ag.Session() as session:
        executor, seen = await session.load(graph), []
        async with executor.stream() as outputs:
            async for output in outputs:
                seen.append(output)
                await settle(5)
                assert source.made <= len(seen) + 3
        assert seen == [*(("n", number) for number in range(30)), ("total", 435)]
        source.is_closed = False
        async with executor.stream() as outputs:
            await anext(outputs)
        assert source.is_closed
        assert_nothing_left(session)


@in_virtual_time
async def test_a_stalled_client_cannot_keep_the_key():
    g = ag.GraphBuilder()
    graph = g.build(
        {"n": g.produce(Source().numbers, buffer=2, max_pause=5, keys=["k"], timeout=1, name="ask")}
    )
    async with ag.Session() as session, (await session.load(graph)).stream() as outputs:
        await anext(outputs)
        async with session.critical_section("k"):  # no deadlock, as the pause will end
            assert now() == 5
        with pytest.raises(TimeoutError, match=r"'ask'.*max_pause of 5 s"):
            await collect(outputs)


@in_virtual_time
async def test_the_timeout_is_for_each_item_without_pauses():
    async def ticks(gaps):
        for gap in gaps:
            await asyncio.sleep(gap)
            yield gap

    async def slow(flow):
        return [await asyncio.sleep(10, item) async for item in flow]

    g = ag.GraphBuilder()
    graph = g.build({"out": g.call(slow, g.produce(ticks, g.feed("gaps"), timeout=2, buffer=1))})
    assert await run_once(graph, {"gaps": [1.5] * 5}) == {"out": [1.5] * 5}
    with pytest.raises(TimeoutError, match="timeout of 2 s"):
        await run_once(graph, {"gaps": [1, 1, 3]})


@pytest.mark.parametrize("reader_keys", [[], ["k"]])
async def test_retry_and_fallback_apply_only_until_the_first_item(reader_keys):
    async def flaky(script):
        for item in script.pop(0):
            if item == "fail":
                raise OSError
            yield item

    g = ag.GraphBuilder()
    options = {"retry": ag.Retry(2, backoff=0), "fallback": lambda error, script: ["sorry"], "keys": ["k"]}
    graph = g.build({"out": g.call(collect, g.produce(flaky, g.feed("script"), **options), keys=reader_keys)})
    assert await run_once(graph, {"script": [["fail"], "ab"]}) == {"out": ["a", "b"]}
    assert await run_once(graph, {"script": [["fail"], ["fail"]]}) == {"out": ["sorry"]}
    assert await run_once(graph, {"script": [[]]}) == {"out": []}
    with pytest.raises(OSError):
        await run_once(graph, {"script": [["a", "fail"], "ab"]})


async def test_a_plain_readers_timeout_reaches_it_while_it_waits():
    async def silent():
        yield await asyncio.Event().wait()

    g = ag.GraphBuilder()
    read = g.call(list, g.produce(silent), timeout=0.001, fallback=lambda error, flow: type(error))
    assert await run_once(g.build({"out": read})) == {"out": TimeoutError}


async def in_turn(a, b):
    return await collect(a) + await collect(b)


async def together(a, b):
    async def slowly(flow):
        return [await asyncio.sleep(0, item) async for item in flow]

    task = start(slowly(b))
    return await collect(a) + await task


async def test_flows_that_wait_for_each_other_are_a_deadlock_unless_a_task_reads_each():
    def graph(reader):
        g = ag.GraphBuilder()
        flow = g.produce(Source(20).numbers, buffer=2)
        return g.build({"out": g.call(reader, g.produce(doubled, flow), flow)})

    for reader in in_turn, lambda a, b: [*a, *b]:
        with pytest.raises(ag.DeadlockError, match="is paused"):
            await run_once(graph(reader))
    assert len((await run_once(graph(together)))["out"]) == 40


@pytest.mark.parametrize("count", [3, 50])
async def test_a_reader_that_asks_for_the_generators_key(count):
    async def greedy(flow):
        return [await session.options(keys=["llm"]).call(identity, item) async for item in flow]

    async def in_the_stream():
        async with (await session.load(g.build({"n": flow}))).stream() as outputs:
            return await greedy(outputs)

    g = ag.GraphBuilder()
    flow = g.produce(Source(count).numbers, keys=["llm"])
    async with ag.Session() as session:
        for work in in_the_stream, lambda: session.run(g.build({"out": g.call(greedy, flow)})):
            if count == 3:
                assert await work()
            else:
                with pytest.raises(ag.DeadlockError, match="holds 'llm'"):
                    await work()
        assert_nothing_left(session)


async def test_max_concurrency_holds_again_after_a_flow():
    inside, most = set(), []

    async def counted(name, *_):
        inside.add(name)
        most.append(len(inside))
        await settle(3)
        inside.remove(name)

    g = ag.GraphBuilder()
    flow = g.produce(Source(40).numbers, buffer=1)
    for reader in g.call(collect, flow), g.call(first, flow):
        for _ in range(3):
            g.call(counted, object(), reader)
    await run_once(g.build(), max_concurrency=1)
    assert most == [1] * 6


async def test_flows_in_a_map_and_after_a_failure():
    log = []
    g = ag.GraphBuilder()
    lists = g.map(lambda n: g.call(collect, g.produce(Source(3).numbers, g.call(divmod, 1, n))), g.feed("ns"))
    g.guard(g.call(note, log, "made"), release, log, after=[lists])
    graph = g.build({"lists": lists})
    assert await run_once(graph, {"ns": [1, 2]}) == {"lists": [[0, 1, 2]] * 2}
    with pytest.raises(ZeroDivisionError):
        await run_once(graph, {"ns": [1, 0]})
    assert log == ["made", "release made"] * 2


async def test_misusing_an_iterator():
    async def plain_for(flow):
        return list(flow)

    for build, error, problem in [
        (lambda g, flow: g.call(plain_for, flow), ag.InputError, "async for"),
        (
            lambda g, flow: g.call(collect, g.call(identity, flow)),
            ag.StateError,
            "after its reader had returned",
        ),
    ]:
        g = ag.GraphBuilder()
        build(g, g.produce(Source(3).numbers))
        with pytest.raises(error, match=problem):
            await run_once(g.build())


def test_what_a_flow_cannot_do():
    g, numbers = ag.GraphBuilder(), Source(3).numbers
    flow = g.produce(numbers)
    with g.init():
        at_load = g.produce(numbers)
    for mistake in [
        lambda: g.call(collect, flow, retry=ag.Retry()),
        lambda: g.call(collect, flow, cache=ag.Cache({})),
        lambda: g.call(collect, flow, batch=ag.Batch(2)),
        lambda: g.call(list, flow, runs_on="pool"),
        lambda: g.call(collect, at_load),
        lambda: g.call(identity, keys=[flow]),
        lambda: g.cond(True, lambda: g.call(collect, flow), lambda: 1),
        lambda: g.cond(True, lambda: g.produce(numbers), lambda: 1),
        lambda: g.cond(flow, lambda: 1, lambda: 1),
        lambda: g.map(lambda item: item, flow),
        lambda: g.while_loop(lambda state: state, lambda state: [state], [flow]),
        lambda: g.guard(flow, identity),
        lambda: g.guard(g.call(identity), identity, flow),
        lambda: flow[0],
    ]:
        with pytest.raises(ag.GraphError, match=r"g\.call\(list, flow\)"):
            mistake()
    for options in {"buffer": 0}, {"max_pause": -1}, {"batch": ag.Batch(2)}, {"runs_on": "thread"}:
        with pytest.raises(ag.GraphError, match="'numbers"):
            g.produce(numbers, **options)
    with pytest.raises(ag.GraphError, match="generator function"):
        g.produce(identity)


async def test_a_trace_shows_both_kinds_of_wait():
    g, trace = ag.GraphBuilder(), ag.Trace()
    g.call(collect, g.produce(Source(5).numbers, buffer=2))
    await run_once(g.build(), trace=trace)
    waits = {span.name for span in trace.spans if span.kind == "flow-wait"}
    assert waits == {"numbers waits for its readers", "collect waits for numbers"}
    assert [span.details["items"] for span in trace.spans if span.name == "numbers"] == [5]


async def items_of(outputs):
    return [item async for _, item in outputs]


@pytest.mark.parametrize("second", ["stream", "each"])
@pytest.mark.parametrize("order", ["in turn", "the wrong way round"])
async def test_work_that_waits_for_a_paused_streams_key(second, order):
    """It is a deadlock only if the reader waits for that work, and not merely because it has started it."""
    g = ag.GraphBuilder()
    graph = g.build({"n": g.produce(Source(9).numbers, buffer=2, keys=["llm"])})
    async with ag.Session() as session:
        executor = await session.load(graph)
        async with (
            executor.stream() as a,
            executor.stream() if second == "stream" else executor.each([{}]) as b,
        ):
            await settle()
            if order == "in turn":
                assert await items_of(a) == list(range(9))
                assert await items_of(b) == (list(range(9)) if second == "stream" else [{"n": [*range(9)]}])
            else:
                with pytest.raises(ag.DeadlockError, match="holds 'llm'"):
                    await items_of(b)
        assert_nothing_left(session)


async def test_reading_a_stream_whose_key_a_later_one_has_taken_is_a_deadlock():
    g = ag.GraphBuilder()
    graph = g.build(
        {"n": g.produce(Source(9).numbers, g.call(settle, g.feed("turns")), buffer=2, keys=["llm"])}
    )
    async with ag.Session() as session:
        executor = await session.load(graph)
        async with executor.stream({"turns": 9}) as slow, executor.stream({"turns": 0}):
            with pytest.raises(ag.DeadlockError, match="holds 'llm'"):
                await items_of(slow)


async def test_a_task_may_take_over_a_flow_that_is_paused_already():
    async def read(a, b):
        head = [await anext(a), await anext(a)]
        await settle()
        return head + await together(a, b)

    g = ag.GraphBuilder()
    flow = g.produce(Source(20).numbers, buffer=2)
    assert len((await run_once(g.build({"out": g.call(read, g.produce(doubled, flow), flow)})))["out"]) == 40


async def test_a_retry_does_not_lose_its_key_to_a_reader_further_down():
    async def flaky(script):
        await settle(5)
        if script.pop(0) == "fail":
            raise OSError
        yield 1

    g = ag.GraphBuilder()
    flow = g.produce(flaky, ["fail", "work"], keys=["k"], retry=ag.Retry(2, backoff=0))
    assert await run_once(g.build({"out": g.call(collect, g.produce(doubled, flow), keys=["k"])})) == {
        "out": [2]
    }


async def test_a_reader_that_needs_the_lease_of_a_paused_run_is_a_deadlock():
    def lease():
        g = ag.GraphBuilder()
        return g, g.call("LeaseStreams", g.device(), 1)

    g, stream = lease()
    graph = g.build({"n": g.produce(Source().numbers, stream, buffer=2)})
    async with ag.Session(device=ag.Device(ag.DeviceProfile(max_streams=2))) as session:
        executor = await session.load(graph)
        async with executor.stream() as outputs:
            await anext(outputs)
            with pytest.raises(ag.DeadlockError, match="is paused"):
                await session.run(lease()[0].build())


async def test_workers_that_are_too_many_do_not_all_leave_in_one_turn(monkeypatch):
    """Both readers end in a turn whose time slice is used up, and each sees the other's worker."""
    monkeypatch.setattr("asyncgert.scheduler.worker.TIME_SLICE", 0)
    gate, g = Gate(), ag.GraphBuilder()
    flow = g.produce(Source(1).numbers)
    graph = g.build({name: g.call(identity, g.call(gate.wait, name, flow)) for name in "ab"})
    async with ag.Session() as session:
        run = start((await session.load(graph, max_concurrency=1)).run())
        await settle()
        gate.open()
        await settle()
        assert run.result() == {"a": "a", "b": "b"}
