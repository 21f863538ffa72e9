import asyncio
import gc
import itertools
import random
import re

import pytest

import asyncgert as ag
from tests.helpers import Gate, cancel, fail, forever, identity, settle, single
from tests.trace.support import everything, names, random_program, serving


def every_path(follows, step):
    yield (step,)
    for earlier in follows[step]:
        for path in every_path(follows, earlier):
            yield (*path, step)


def row(summary, table, name):
    [line] = re.findall(rf"(?m)^  {name}  .*", summary.split(table)[1].split("\n\n")[0])
    return re.split(r"  +", line.strip())[1:]


async def test_the_critical_path_is_a_longest_path_of_random_device_programs():
    for seed in range(400):
        trace = ag.Trace()
        durations, follows = await random_program(random.Random(seed), trace)
        paths = {
            tuple(step for step in path if step in durations)
            for last in follows
            for path in every_path(follows, last)
        }
        length = {path: sum(map(durations.get, path)) for path in paths}
        found = trace.critical_path()
        assert length.get(tuple(names(found)), -1 if found else 0) == max(length.values(), default=0), seed
        assert all(a.end == b.start for a, b in itertools.pairwise(found)), seed


async def test_stream_use_and_overlap_equal_a_count_of_busy_instants():
    for seed in range(60):
        trace = ag.Trace()
        await random_program(random.Random(seed), trace)
        busy = {span.track: set() for span in trace.spans}
        for span in trace.spans:
            if span.kind == "launch":
                busy[span.track].update(range(int(span.start * 4), int(span.end * 4)))
        for stream, own in busy.items():
            if own:
                others = set().union(*[ticks for name, ticks in busy.items() if name != stream])
                shares = len(own) / len(own | others), len(own & others) / len(own)
                figures = row(trace.summary(), "Streams", stream)[1:4]
                assert figures == [f"{len(own) / 4:g} us", *[f"{share:.0%}" for share in shares]], seed


async def test_a_stream_is_compared_only_with_those_of_its_own_device():
    trace = ag.Trace()
    for duration in 10, 40:
        async with ag.Device(trace=trace) as device:
            device.stream("s").launch(None, duration=duration)
    for stream in "s", r"s \(device 2\)":
        assert row(trace.summary(), "Streams", stream)[2:4] == ["100%", "0%"]


async def test_each_clock_has_its_own_path():
    trace = await everything()
    assert names(trace.critical_path()) == ["upload", "produce", "consume"]
    assert names(trace.critical_path("req-42", "wall")) == ["holder", "waiter", "use_streams", "nest"]
    assert names(trace.critical_path("req-43")) == ["fail"]
    assert trace.critical_path(trace.runs[-1], "virtual") == ag.Trace().critical_path() == []


async def test_one_request_among_many_has_its_own_path():
    g, gate, trace = ag.GraphBuilder(), Gate(), ag.Trace()
    g.call(
        identity, g.call(gate.wait, g.call(identity, name="parse"), keys=["db"], name="query"), name="reply"
    )
    async with ag.Session(trace=trace) as session:
        executor = await session.load(g.build())
        runs = asyncio.gather(*[executor.run(label=f"req-{number}") for number in range(1000)])
        await settle()
        gate.open()
        await runs
    served = [span.run for span in trace.spans if span.name == "query"]
    own = trace.critical_path(served[700].label)
    assert names(own) == ["parse", "query waits for db", "query", "reply"]
    assert {span.run for span in own} == {served[700]} and own[1].blocked_by.run == served[699]
    *whole, reply = trace.critical_path()
    assert [span.run for span in whole[1:]] == served[: served.index(reply.run) + 1]
    summary = trace.summary()
    assert row(summary, "Contention by key", "db")[:2] == ["query", "999"]
    assert row(summary, "Time by kernel", "reply")[0] == "1,000"
    assert trace.summary("req-500").startswith("req-500: 4 spans in 1 run")


async def test_a_runs_device_path_passes_over_other_runs_work():
    async def launch(device, name):
        for half in "12":
            device.default_stream.launch(None, duration=5, name=name + half)
            await settle()

    g, trace = ag.GraphBuilder(), ag.Trace()
    g.call(launch, g.device(), g.feed("name"))
    async with ag.Session(device=ag.Device(), trace=trace) as session:
        executor = await session.load(g.build())
        await asyncio.gather(*[executor.run({"name": name}, label=name) for name in "ab"])
    assert names(trace.critical_path()) == ["a1", "b1", "a2", "b2"]
    assert [(span.name, span.start) for span in trace.critical_path("b")] == [("b1", 5), ("b2", 15)]


@pytest.mark.parametrize("is_guarded", [False, True])
async def test_a_failed_runs_path_leads_to_the_failure_and_not_to_what_that_cancelled(is_guarded):
    g, trace = ag.GraphBuilder(), ag.Trace()
    g.call(fail, KeyError, fallback=identity, name="recovered")
    resource = g.call(identity, name="open")
    for name in "holder", "waiter":
        g.call(forever, resource, keys=["db"], name=name)
    g.call(fail, ValueError, g.call(settle, name="slow"), name="culprit")
    if is_guarded:
        g.guard(resource, identity)
    async with ag.Session() as session:
        with pytest.raises(ValueError):
            await session.run(g.build(), trace=trace)
    assert [span.outcome for span in trace.spans].count("cancelled") == 2
    path = trace.critical_path()
    assert names(path[:2]) == ["slow", "culprit"] and len(path) == 2 + is_guarded


async def test_a_summary_keeps_no_object_for_each_span():
    """The collector would walk the whole heap for them, so the time would grow faster than the trace."""
    g, trace, counts = ag.GraphBuilder(), ag.Trace(), []
    g.map(lambda item: g.call(identity, item), range(5000))
    async with ag.Session(device=(device := ag.Device()), trace=trace) as session:
        await session.run(g.build())
        for _ in range(5000):
            device.default_stream.launch(None)
    gc.collect()
    before = len(gc.get_objects())
    gc.callbacks.append(lambda *_: counts.append(len(gc.get_objects())))
    try:
        assert trace.summary().startswith("10,000 spans")
    finally:
        gc.callbacks.pop()
    assert max(counts, default=before) - before < 4000


async def test_a_run_is_never_mistaken_for_another():
    trace, other = ag.Trace(), ag.Trace()
    async with ag.Session() as session:
        for label in 2, 42, "third":
            await session.run(single(identity, name=f"of {label}"), trace=trace, label=label)
        await session.run(single(identity), trace=other)
    for wanted, name in ("2", "of 2"), (42, "of 42"), (3, "of third"), (trace.runs[1], "of 42"):
        assert names(trace.critical_path(wanted)) == [name]
    with pytest.raises(ag.TraceError, match="2 is the label of one run and the id of another; pass '2'"):
        trace.critical_path(2)
    with pytest.raises(ag.TraceError, match="is of another trace"):
        trace.summary(other.runs[0])


async def test_the_path_goes_through_a_batch_and_on_to_its_first_member():
    trace = await serving()
    start = [("parse", "kernel"), ("embed waits for its batch", "batch-wait")]
    end = [("search", "shared"), ("tokens", "kernel"), ("show", "kernel")]
    for run, kind in (None, "kernel"), ("req-2", "shared"):
        assert [(span.name, span.kind) for span in trace.critical_path(run)] == [
            *start,
            ("embed", kind),
            *end,
        ]
    summary = trace.summary()
    assert row(summary, "Batches", "embed")[:3] == ["4", "2.0", "2"]
    assert row(trace.summary("req-2"), "Batches", "embed")[:3] == ["1", "2.0", "2"]
    assert row(summary, "Caches", "search")[:4] == ["4", "2", "1", "1"]
    pauses = names(trace.spans).count("tokens waits for its readers")
    assert row(summary, "Waits in flows", "tokens waits for its readers")[0] == str(pauses)
    assert "batch #" not in summary.split("\n\n")[1]  # among the slowest runs


async def test_the_path_goes_through_a_cached_call_and_on_to_the_run_that_missed():
    g, trace = ag.GraphBuilder(), ag.Trace()
    found = g.call(settle, g.call(identity, 30, name="parse"), cache=ag.Cache({}), name="search")
    g.call(identity, found, name="reply")
    async with ag.Session(trace=trace) as session:
        executor = await session.load(g.build())
        await asyncio.gather(*[executor.run(label=label) for label in ("misses", "joins")])
    parse, search, reply = trace.critical_path()
    assert (parse.run.label, search.run.part, reply.name) == ("misses", "cache", "reply")


async def test_a_wait_for_a_rate_is_behind_no_holder():
    graph, trace = single(identity, keys=["llm"]), ag.Trace()
    async with ag.Session(trace=trace, limits={"llm": ag.Limit(rate=0.001)}) as session:
        await session.run(graph)
        run = asyncio.create_task(session.run(graph))
        await settle()
        await cancel(run)
    assert row(trace.summary(), "Contention by key", "llm")[:2] == ["its rate", "1"]
