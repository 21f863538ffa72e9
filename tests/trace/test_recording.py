import asyncio
import gc
import time
import weakref
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.hooks import Execution, RunInfo
from tests.helpers import Gate, cancel, fail, forever, identity, settle, single
from tests.trace.support import everything, named, names, use_streams


async def test_a_session_traces_init_nested_and_failed_runs():
    trace = await everything()
    init, outer, inner, _ = trace.runs
    assert [(run.graph, run.part, run.label, run.outcome, run.parent) for run in trace.runs] == [
        ("outer", "init", None, "ok", None),
        ("outer", "main", "req-42", "ok", None),
        ("inner", "main", None, "ok", outer),
        ("broken", "main", "req-43", "failed", None),
    ]
    assert (named(trace, "setup").run, named(trace, "fail").outcome) == (init, "failed")
    for span in trace.spans:
        assert (
            span.clock == "virtual" or span.run.start <= span.ready <= span.start <= span.end <= span.run.end
        )
    assert {
        (str(span), span.track.split()[0], span.outcome) for span in trace.spans if span.run == inner
    } == {
        ("item[0]", "thread", "ok"),
        ("item[1]", "thread", "ok"),
        ("flaky", "event", "failed"),
        ("flaky (attempt 2)", "event", "failed"),
        ("flaky (attempt 3)", "event", "ok"),
    }
    assert named(trace, "enqueue").details == {"inside": "use_streams"}


async def test_a_key_wait_names_its_holder():
    trace = await everything()
    holder, wait, waiter = (named(trace, name) for name in ("holder", "waiter waits for db", "waiter"))
    assert (wait.kind, wait.blocked_by, waiter.after) == ("key-wait", holder, wait)
    assert wait.details["holders"] == ["holder of req-42"]
    assert wait.start < holder.end <= wait.end == waiter.ready


async def test_waits_of_critical_sections_and_for_one_of_several_keys():
    trace = ag.Trace()

    async def section():
        async with session.critical_section("a"):
            pass

    async with ag.Session(trace=trace) as session:
        async with session.critical_section("a"):
            run = asyncio.create_task(session.run(single(identity, keys=["a", "b"], name="both")))
            outside = asyncio.create_task(section())
            await settle()
            await cancel(outside)
        await run
    wait, given_up = named(trace, "both waits for a"), named(trace, "a critical section waits for a")
    assert wait.blocked_by is None
    assert wait.details["released_by"].startswith("the critical section at test_recording.py:")  # no folder
    assert (given_up.run, given_up.outcome) == (None, "cancelled")


async def test_an_event_wait_is_linked_to_the_very_record():
    trace = ag.Trace()
    async with ag.Device(trace=trace) as device:
        a, b, c = map(device.stream, "abc")
        event, notify = device.event("e"), device.notify("n")
        c.wait(notify)
        a.launch(None, duration=2, name="first")
        a.record(event)
        a.launch(None, duration=3, name="second")
        a.record(event)
        b.wait(event)
        a.launch(None, duration=4, name="third")
        a.record(event)
        a.record(notify)
    found = [
        (wait.blocked_by.name, wait.track, wait.end) for wait in trace.spans if wait.kind == "event-wait"
    ]
    assert found == [("third", "c", 9), ("second", "b", 5)]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_run_traces_only_its_own_work_and_then_leaves_the_device_alone(streamed):
    async def launch(device, name):
        await settle()
        device.default_stream.launch(None, name=name)
        await ag.current_session().run(single(identity, name=f"nested {name}"))

    g, trace = ag.GraphBuilder(), ag.Trace()
    graph = g.build({"out": g.call(launch, g.device(), g.feed("name"), name="launch")})
    async with ag.Session(device=ag.Device()) as session:
        executor = await session.load(graph)
        other = asyncio.create_task(executor.run({"name": "theirs"}))
        if streamed:
            async with executor.stream({"name": "mine"}, trace=trace) as outputs:
                assert [name async for name, _ in outputs] == ["out"]
        else:
            await executor.run({"name": "mine"}, trace=trace)
        await other
        assert session.device.state.engine.observers.members == ()
        await executor.run({"name": "again"}, trace=trace)
    assert {span.name for span in trace.spans} - {"NetOutput_out", "launch"} == {
        *["mine", "nested mine", "again", "nested again"]
    }
    assert {span.track for span in trace.spans if span.kind == "launch"} == {"default"}


async def test_one_trace_given_three_times_records_once():
    g, trace = ag.GraphBuilder(), ag.Trace()
    g.call(use_streams, g.device())
    async with ag.Session(device=ag.Device(trace=trace), trace=trace) as session:
        await session.run(g.build(), trace=trace)
    assert Counter(span.kind for span in trace.spans) == {
        "kernel": 1,
        "user": 1,
        "copy": 1,
        "launch": 3,
        "event-wait": 1,
    }
    assert "at most 4,000 bytes of device memory" in trace.summary()


@pytest.mark.parametrize("max_spans", [None, 3])
async def test_a_trace_read_midway_has_the_unfinished_spans(max_spans):
    async def stuck(device):
        device.default_stream.launch(None, name="queued")
        await forever()

    g, trace = ag.GraphBuilder(), ag.Trace(max_spans)
    g.call(stuck, g.device(), keys=["k"], name="stuck")
    g.call(identity, keys=["k"], name="next")
    async with ag.Session(device=ag.Device(), trace=trace) as session:
        run = asyncio.create_task(session.run(g.build()))
        await settle()
        if max_spans:  # newer spans do not push these out
            for _ in range(5):
                await session.run(single(identity))
        assert [(span.name, span.outcome) for span in trace.spans] == [
            (name, "unfinished") for name in ("stuck", "next waits for k", "queued")
        ]
        assert [run.outcome for run in trace.runs] == ["unfinished"]
        await cancel(run)
    assert [span.outcome for span in trace.spans] == ["cancelled", "cancelled", "ok"]
    assert [run.outcome for run in trace.runs] == ["cancelled"]


async def test_a_bounded_trace_stays_bounded_in_every_part():
    async def work(device):
        with await device.lease(streams=2, events=1) as lease:
            (a, b), [event] = lease.streams, lease.events
            device.free(device.alloc(8, stream=a))
            with ag.span("launch"):
                a.launch(None)
            a.record(event)
            b.wait(event)
            await b.synchronize()

    def size():
        gc.collect()
        kinds = Counter(type(each).__name__ for each in gc.get_objects())
        return [kinds[name] for name in (RunInfo.__name__, Execution.__name__, "RunRecord", "DeviceRecord")]

    g, trace = ag.GraphBuilder(), ag.Trace(max_spans=12)
    for _ in range(2):
        g.call(work, g.device(), keys=["k"])
    graph, sizes = g.build(), []
    async with ag.Session(device=ag.Device(), trace=trace) as session:
        for number in range(120):
            await session.run(graph, label=f"r{number}")
            if number in (30, 119):
                sizes.append(size())
    # Not equal, since any of the runs may have blocked the loop, which is kept apart under the same bound.
    assert all(later <= earlier + 12 for earlier, later in zip(*sizes, strict=True)), sizes
    assert len(trace.spans) == len(trace._recording().memory) == 12
    assert [run.label for run in trace.runs] == ["r118", "r119"]


async def test_a_trace_holds_no_values_or_exceptions():
    class Failure(Exception):
        pass

    watched = []

    def watch(thing):
        watched.append(weakref.ref(thing))
        return thing

    async def launch(device, value):
        device.default_stream.launch(lambda _: None, [value])
        with ag.span("failing"):
            raise watch(Failure(value))

    g, trace = ag.GraphBuilder(), ag.Trace()
    value = g.call(lambda: watch(np.ones(3)))
    g.call(launch, g.device(), g.call(launch, g.device(), value, fallback=lambda *_: watch(np.ones(3))))
    async with ag.Session(device=ag.Device(), trace=trace) as session:
        with suppress(Failure):
            await session.run(g.build())
    del session
    await settle()
    gc.collect()
    assert [ref() for ref in watched] == [None] * 4
    assert names(trace.spans).count("failing") == 2


@pytest.mark.parametrize("bound", [None, 100])
async def test_a_trace_holds_nothing_that_a_graph_or_a_label_was_made_of(bound):
    class Request:
        async def on_loop(self, *args, **kwargs):
            await settle()

        def on_thread(self, *args):
            pass

    g, trace, request = ag.GraphBuilder(), ag.Trace(bound), Request()
    watched = weakref.ref(request)
    g.call(request.on_thread, g.call(request.on_thread, g.call(request.on_loop)))
    for _ in range(2):
        g.call(request.on_loop, kwargs={"constant": request}, keys=["db"])
    g.call(fail, KeyError, fallback=request.on_loop)
    async with ag.Session(trace=trace) as session:
        await session.run(g.build(), label=request)
    label = str(request)
    del session, g, request
    await settle()
    gc.collect()
    assert watched() is None
    assert (len(trace.spans), trace.runs[0].label) == (8, label)


async def test_a_kernel_that_blocks_the_loop_is_named():
    async def hog():
        time.sleep(0.003)

    trace = ag.Trace()
    async with ag.Session() as session:
        await session.run(single(hog, name="hog"), trace=trace)
    assert named(trace, "hog").details["loop_blocked"] >= 3000
    assert "hog" in trace.summary().split("Kernels that blocked the event loop")[1]


async def test_a_subscriber_that_fails_in_a_traced_run_is_disabled_in_all(caplog):
    class Broken(ag.Subscriber):
        def execute_end(self, execution, error):
            raise KeyError("oops")

    gate, traces = Gate(), [ag.Trace(), ag.Trace(), None]
    async with ag.Session(subscribers=[Broken()]) as session:
        runs = asyncio.gather(*[session.run(single(gate.wait, 1), trace=trace) for trace in traces])
        await settle()
        gate.open()
        assert await runs == [{"out": 1}] * 3
        await session.run(single(identity), trace=ag.Trace())
    assert len(caplog.records) == 1
    assert [[span.outcome for span in trace.spans] for trace in traces[:2]] == [["ok"], ["ok"]]


async def test_a_user_span_is_harmless_where_nothing_listens():
    def kernel():
        with ag.span("parse"):
            return 1

    assert kernel() == 1
    trace = ag.Trace()
    async with ag.Session() as session:
        assert await session.run(single(kernel)) == await session.run(single(kernel), trace=trace)
    assert [(span.name, span.kind) for span in trace.spans] == [("kernel", "kernel"), ("parse", "user")]


async def test_bad_arguments():
    with pytest.raises(ag.TraceError, match="positive integer"):
        ag.Trace(max_spans=0)
    with pytest.raises(ag.TraceError, match=r"must be an ag.Trace\(\), not 'run.json'"):
        ag.Session(trace="run.json")
    async with ag.Session() as session:
        with pytest.raises(ag.TraceError, match="not True"):
            await session.run(single(fail, ValueError()), trace=True)
    trace = await everything()
    with pytest.raises(ag.TraceError, match=r"no run 'req-7'.*req-42"):
        trace.critical_path("req-7")
    with pytest.raises(ag.TraceError, match="'wall', 'virtual'"):
        trace.critical_path(clock="device")


async def test_a_full_bounded_trace_keeps_the_stuck_kernel_and_not_the_queue_behind_it():
    gate, trace = Gate(), ag.Trace(max_spans=3)
    async with ag.Session(trace=trace) as session:
        await session.run(single(identity))
        executor = await session.load(single(gate.wait, keys=["db"], name="stuck"))
        runs = asyncio.gather(*[executor.run(label=f"r{number}") for number in range(6)])
        await settle()
        spans, path = trace.spans, trace.critical_path()
        gate.open()
        await runs
    assert [(span.kind, span.run.label) for span in spans] == [
        ("kernel", "r0"),
        ("key-wait", "r1"),
        ("key-wait", "r2"),
    ]
    assert names(path) == ["stuck"]


async def test_a_waits_item_is_shown_with_its_node_and_not_its_key():
    g, trace = ag.GraphBuilder(), ag.Trace()
    g.map(lambda item: g.call(settle, item, keys=["db"], name="fetch"), [30, 30])
    async with ag.Session() as session:
        await session.run(g.build(), trace=trace)
    assert str(named(trace, "fetch waits for db")) == "fetch[1] waits for db"
