import asyncio
import contextvars
import dataclasses
import errno

import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import (
    Gate,
    ThreadGate,
    assert_nothing_left,
    cancel,
    identity,
    in_virtual_time,
    now,
    release,
    settle,
    single,
    text_of,
)

start = asyncio.ensure_future


class Model:
    """Doubles each item, once its gate is open."""

    def __init__(self, is_open=True):
        self.batches, self.gate = [], Gate()
        if is_open:
            self.gate.open()

    async def double(self, items):
        self.batches.append(list(items))
        await self.gate.wait()
        return [item if isinstance(item, Exception) else 2 * item for item in items]


def graph_of(kernel, title="graph", **options):
    g = ag.GraphBuilder(title)
    return g.build({"out": g.call(kernel, g.feed("x"), **options)})


async def run(session, graph, x, **options):
    return (await session.run(graph, {"x": x}, **options))["out"]


async def start_each(session, graph, items, **options):
    tasks = []
    for item in items:
        tasks.append(start(run(session, graph, item, **options)))
        await settle()
    return tasks


async def test_a_batch_fills_while_its_key_is_busy():
    model = Model(is_open=False)
    graph = graph_of(model.double, batch=ag.Batch(3), keys=["model"])
    async with ag.Session() as session:
        tasks = await start_each(session, graph, range(6))
        assert [each.reason for each in session.snapshot().waiting] == ["its batch"] * 6
        assert session.stats().runs == 6
        model.gate.open()
        assert await asyncio.gather(*tasks) == [0, 2, 4, 6, 8, 10]
        assert model.batches == [[0], [1, 2, 3], [4, 5]]
        assert_nothing_left(session)


@in_virtual_time
async def test_it_waits_for_its_first_member_or_until_it_is_full():
    async def when(items):
        return [(now(), len(items))] * len(items)

    async def later(seconds):
        await asyncio.sleep(seconds)
        return await run(session, graph, 0)

    graph = graph_of(when, batch=ag.Batch(3, wait=10))
    async with ag.Session() as session:
        assert await asyncio.gather(*map(later, [0, 1, 2, 3, 8])) == [(2, 3)] * 3 + [(13, 2)] * 2


async def test_maps_graphs_and_calls_merge_even_with_one_worker():
    sizes = []

    @ag.kernel(batch=ag.Batch(6, wait=100))
    def scale(values, *, by):
        sizes.append(len(values))
        return np.multiply(values, by)

    g = ag.GraphBuilder()
    mapped = g.build({"out": g.map(lambda x: g.call(scale, x, kwargs={"by": 2}), [1, 2, 3, 4])})
    async with ag.Session() as session:
        executor = await session.load(mapped, max_concurrency=1)
        results = await asyncio.gather(
            executor.run(), session.run(single(scale, 5, kwargs={"by": 3})), session.call(scale, 6, by=4)
        )
    assert (results, sizes) == ([{"out": [2, 4, 6, 8]}, {"out": 15}, 24], [6])


async def test_calls_that_differ_do_not_merge():
    batch, first, second = ag.Batch(10), Model(), Model()
    options = [{}, {}, {"keys": ["a"]}, {"timeout": 50}, {"batch": ag.Batch(10)}]
    graphs = [graph_of(first.double, **{"batch": batch, **each}) for each in options]
    graphs.append(graph_of(second.double, batch=batch))

    async def under_a_key():
        async with session.critical_section("mine"):
            return await executors[0].run({"x": 9})

    async with ag.Session() as session:
        executors = [await session.load(graph) for graph in graphs]
        await asyncio.gather(*[each.run({"x": x}) for x, each in enumerate(executors)], under_a_key())
    assert (first.batches, second.batches) == ([[0, 1], [2], [3], [4], [9]], [[5]])


class Picky(OSError):
    __slots__ = ("tag",)

    def __init__(self, tag, extra):
        super().__init__(errno.ENOENT, "gone", "file")
        self.tag, self.extra = tag, extra


async def test_an_error_reaches_each_member_with_only_its_own_notes():
    async def broken(items):
        raise Picky("tag", 2) from KeyError("cause")

    async def same_entry(items):
        return [Picky("tag", 2)] * len(items)

    for kernel in broken, same_entry:
        batch, names = ag.Batch(3, wait=100), ["alpha", "beta", "gamma"]
        async with ag.Session() as session:
            runs = [
                run(session, graph_of(kernel, name, name=f"{name}_node", batch=batch), 0) for name in names
            ]
            errors = await asyncio.gather(*runs, return_exceptions=True)
        for name, error in zip(names, errors, strict=True):
            assert (type(error), error.tag, error.extra, str(error)) == (Picky, "tag", 2, str(Picky(0, 0)))
            assert [other for other in names if other in text_of(error)] == [name]
            assert isinstance(error.__cause__, KeyError) == (kernel is broken)


async def test_retry_is_for_the_batch_and_the_fallback_for_each_member():
    calls = []

    async def flaky(items):
        calls.append(list(items))
        if len(calls) == 1:
            raise OSError
        return [ValueError() if item == 2 else item for item in items]

    options = {"batch": ag.Batch(3, wait=100), "retry": ag.Retry(backoff=0), "keys": ["model"]}
    graph = graph_of(flaky, **options, fallback=lambda error, item: (type(error), item))
    async with ag.Session() as session:
        assert await asyncio.gather(*[run(session, graph, x) for x in (1, 2, 3)]) == [1, (ValueError, 2), 3]
    assert calls == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("result", "got"), [([1], "1 result"), (None, "a NoneType"), ("ab", "a str"), ({1: 1, 2: 2}, "a dict")]
)
async def test_the_wrong_number_of_results_fails_every_member(result, got):
    graph = graph_of(lambda items: result, name="embed", batch=ag.Batch(2, wait=100))
    async with ag.Session() as session:
        for error in await asyncio.gather(*[run(session, graph, x) for x in "xy"], return_exceptions=True):
            assert isinstance(error, ag.KernelError)
            assert f"returned {got} for a batch of 2; it must" in str(error)


async def test_a_cancelled_member_leaves_only_a_batch_that_has_not_started():
    model = Model(is_open=False)
    graph = graph_of(model.double, batch=ag.Batch(2, wait=100), keys=["model"])
    async with ag.Session() as session:
        started, other, waiting, staying = await start_each(session, graph, range(4))
        await cancel(waiting)
        started.cancel()
        await settle()
        assert not started.done()
        model.gate.open()
        assert await asyncio.gather(other, staying) == [2, 6]
        assert started.cancelled() and model.batches == [[0, 1], [3]]


async def test_it_is_cancelled_when_all_its_members_are():
    model = Model(is_open=False)
    graph = graph_of(model.double, batch=ag.Batch(2), keys=["model"])
    async with ag.Session() as session:
        for task in reversed(await start_each(session, graph, range(4))):
            await cancel(task)
        assert model.batches == [[0]]
        assert_nothing_left(session)
        assert not session._state.scopes and not session._state.resources.sharing.joinable


@pytest.mark.parametrize("ending", ["cancelled", "timed out"])
async def test_late_results_are_released(ending):
    gate, log, calls = ThreadGate(), [], []

    def acquire(names):
        calls.append(gate.wait() if not calls else None)
        return [f"{name}{len(calls)}" for name in names]

    policy = {"timeout": 1e-9, "retry": ag.Retry(2, backoff=0)} if ending == "timed out" else {}
    g = ag.GraphBuilder()
    g.guard(g.call(acquire, g.feed("x"), batch=ag.Batch(2, wait=100), **policy), release, log)
    graph = g.build()
    async with ag.Session() as session:
        tasks = [start(session.run(graph, {"x": x})) for x in "ab"]
        await asyncio.wait([entered := start(gate.entered.wait()), *tasks], return_when="FIRST_COMPLETED")
        for task in [entered, *tasks] if ending == "cancelled" else [entered]:
            task.cancel()
        await settle()
        gate.open()
        await asyncio.gather(*tasks, return_exceptions=True)
    assert sorted(log) == [f"release {name}{n + 1}" for name in "ab" for n in range(len(calls))]


async def test_it_has_the_sessions_context_and_its_members_highest_priority():
    user, order = contextvars.ContextVar("user"), []

    async def who(items):
        order.append("batch")
        return [user.get()] * len(items)

    async def plain(x):
        order.append("plain")

    user.set("session")
    async with ag.Session() as session:
        user.set("caller")
        graph = graph_of(who, batch=ag.Batch(5), keys=["k"])
        async with session.critical_section("k"):
            tasks = await start_each(session, graph_of(plain, keys=["k"]), [0], priority=1, detached=True)
            tasks += await start_each(session, graph, [0], detached=True)
            tasks += await start_each(session, graph, [0], priority=2, detached=True)
        assert await asyncio.gather(*tasks) == [None, "session", "session"]
    assert order == ["batch", "plain"]


async def test_each_member_counts_in_a_queue():
    model = Model(is_open=False)
    graph = graph_of(model.double, batch=ag.Batch(2), keys=["model"])
    async with ag.Session(limits={"model": ag.Limit(max_waiting=3)}) as session:
        *admitted, refused = await start_each(session, graph, range(5))
        with pytest.raises(ag.OverloadedError):
            await refused
        assert (session.stats().keys["model"].waiting, session.stats().keys["model"].refused) == (3, 1)
        model.gate.open()
        assert await asyncio.gather(*admitted) == [0, 2, 4, 6]


@in_virtual_time
async def test_a_cost_is_for_the_whole_batch():
    model = Model()
    graph = graph_of(model.double, batch=ag.Batch(4), keys=["api"], cost={"api": 2})
    async with ag.Session(limits={"api": ag.Limit(rate=1, burst=2)}) as session:
        await asyncio.gather(*await start_each(session, graph, range(6)))
    assert (now(), model.batches) == (4, [[0], [1, 2, 3, 4], [5]])


async def test_a_batch_that_needs_its_callers_key_is_a_deadlock():
    async def nested(items):
        return [await session.options(keys=["k"]).call(identity)]

    async with ag.Session() as session, session.critical_section("k"):
        for graph in graph_of(identity, batch=ag.Batch(2), keys=["k"]), graph_of(nested, batch=ag.Batch(2)):
            with pytest.raises(ag.DeadlockError, match="holds 'k'"):
                await run(session, graph, 0)


async def test_closing_the_session_ends_a_batch():
    model = Model(is_open=False)
    async with ag.Session() as session:
        tasks = await start_each(session, graph_of(model.double, batch=ag.Batch(2), keys=["m"]), range(3))
    assert [type(each) for each in await asyncio.gather(*tasks, return_exceptions=True)] == [
        ag.StateError
    ] * 3


async def test_a_batchs_device_work_ends_before_its_members_and_faults_them_all():
    async def launch(items):
        device.default_stream.launch(lambda: 1 / min(items))
        return items

    device, graph = ag.Device(check=True), graph_of(launch, batch=ag.Batch(2, wait=100))
    async with ag.Session(device) as session:
        outcomes = await asyncio.gather(
            *[run(session, graph, x) for x in (1, 0, 2, 3)], return_exceptions=True
        )
    assert [type(each) for each in outcomes] == [ag.DeviceError, ag.DeviceError, int, int]


async def test_each_members_trace_has_its_wait_and_the_shared_span():
    model, whole, own = Model(), ag.Trace(), [ag.Trace(), ag.Trace()]
    g = ag.GraphBuilder()
    doubled = g.call(model.double, g.feed("x"), batch=ag.Batch(2, wait=100))
    graph = g.build({"out": g.call(identity, doubled)})
    async with ag.Session(trace=whole) as session:
        await asyncio.gather(*[run(session, graph, 0, trace=own[n], label=f"member {n}") for n in (0, 1)])
    for number, trace in enumerate(own):
        [wait, kernel, shared, following] = sorted(
            trace.spans, key=lambda span: (span.name != "double waits for its batch", span.name, span.kind)
        )
        assert [span.kind for span in (wait, kernel, shared)] == ["batch-wait", "kernel", "shared"]
        assert kernel.details["batch"] == shared.details["batch"] == 2
        assert (following.after, shared.after, shared.blocked_by) == (shared, wait, kernel)
        assert [run.label for run in trace.runs] == [f"member {number}", None]
    assert [span.name for span in whole.spans if span.kind == "kernel"].count("double") == 1


async def test_the_sessions_trace_shows_whom_a_batch_waited_for():
    model, trace = Model(is_open=False), ag.Trace()
    graph = graph_of(model.double, batch=ag.Batch(2), keys=["model"])
    async with ag.Session(trace=trace) as session:
        tasks = await start_each(session, graph, range(3))
        model.gate.open()
        await asyncio.gather(*tasks)
    [wait] = [span for span in trace.spans if span.kind == "key-wait"]
    assert (wait.name, wait.blocked_by.details["batch"]) == ("a batch of double waits for model", 1)


def test_what_cannot_be_batched():
    async def generator(items):
        yield items

    g = ag.GraphBuilder()
    for mistake, problem in [
        (lambda: ag.Batch(0), "size"),
        (lambda: ag.Batch(1, wait=-1), "wait"),
        (lambda: g.call(identity, batch=4), r"ag\.Batch"),
        (lambda: g.call(generator, 1, batch=ag.Batch(2)), "generator"),
        (lambda: g.guard(g.call(identity), identity, batch=ag.Batch(2)), "guarder"),
        (lambda: g.call(identity, batch=ag.Batch(2), keys=["k"], cost={"k": g.feed("n")}), "number"),
    ]:
        with pytest.raises(ag.GraphError, match=problem):
            mistake()


async def test_each_attempt_gets_lists_of_its_own():
    failures = [OSError()]

    async def shortest_first(texts, *, ends):
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        texts.sort(key=len)
        results = {index: text + ends.pop() for index, text in zip(order, texts, strict=True)}
        if failures:
            raise failures.pop()
        return [results[index] for index in range(len(texts))]

    call = ag.Kernel(shortest_first, batch=ag.Batch(3, wait=60), retry=ag.Retry(backoff=0))
    async with ag.Session() as session:
        results = await asyncio.gather(*[session.call(call, text, ends="!") for text in ["ccc", "a", "bb"]])
    assert results == ["ccc!", "a!", "bb!"]


class Table:
    """As a data frame does, it counts its rows and iterates its columns."""

    def __len__(self):
        return 2

    def __iter__(self):
        return iter(["column"])


class Broken(Table):
    def __iter__(self):
        raise OSError


@pytest.mark.parametrize("kind", [Table, Broken])
async def test_a_result_that_only_looks_like_a_sequence_fails_every_member(kind):
    call = ag.Kernel(lambda _: kind(), batch=ag.Batch(2, wait=60), runs_on="loop")
    async with ag.Session() as session:
        for error in await asyncio.gather(*[session.call(call, n) for n in (1, 2)], return_exceptions=True):
            assert isinstance(error, ag.KernelError) and f"returned a {kind.__name__} for" in str(error)


@pytest.mark.parametrize("cost", ["many", [1]])
async def test_a_bad_cost_leaves_no_batch_behind(cost):
    call = ag.Kernel(Model().double, batch=ag.Batch(2), keys=["k"])
    async with ag.Session() as session:
        for _ in range(2):
            with pytest.raises(ag.InputError, match="cost of"):
                await session.options(cost={"k": cost}).call(call, 1)


async def test_its_retry_may_have_a_predicate_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Always:
        def __call__(self, error):
            return True

    async with ag.Session() as session:
        caller = session.options(batch=ag.Batch(2), retry=ag.Retry(on=Always()))
        assert await caller.call(Model().double, 1) == 2
