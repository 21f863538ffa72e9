import asyncio
import inspect
import json
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import pytest

import asyncgert as ag
from asyncgert.scheduler.subscribers import Subscribers
from tests.helpers import cancel, forever, identity, settle, single
from tests.trace.support import assert_same, named

SECRET = "the card 4111"


def refuse():
    raise PermissionError(SECRET)


async def refuse_on_the_loop():
    refuse()


async def refuse_in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(refuse_on_the_loop())


def parse():
    return json.loads("{")


async def never_end():
    await asyncio.Event().wait()


def line(fn, offset=1):
    return f"test_failures.py:{inspect.getsourcelines(fn)[1] + offset}"


def why(span_or_run):
    return {
        key: text for key, text in span_or_run.details.items() if key in ("error", "raised_at", "message")
    }


async def failing(trace, graph, **options):
    async with ag.Session(trace=trace, **options) as session:
        with pytest.raises(Exception):  # noqa: B017
            await session.run(graph)
    return trace


@pytest.mark.parametrize("bound", [None, 10])
@pytest.mark.parametrize(
    ("kernel", "options", "error", "where"),
    [
        (refuse, {}, "PermissionError", line(refuse)),
        (refuse_on_the_loop, {}, "PermissionError", line(refuse)),
        (refuse_on_the_loop, {"keys": ["db"]}, "PermissionError", line(refuse)),
        (refuse_in_a_group, {}, "ExceptionGroup", line(refuse_in_a_group)),
        (parse, {}, "JSONDecodeError", line(parse)),
        (never_end, {"timeout": 1e-6}, "TimeoutError", line(never_end)),
    ],
)
async def test_a_kernel_and_its_run_say_why_they_failed(kernel, options, error, where, bound):
    trace = await failing(ag.Trace(bound), single(kernel, name="kernel", **options))
    assert why(named(trace, "kernel")) == why(trace.runs[0]) == {"error": error, "raised_at": where}


async def test_a_kernel_in_another_process_has_its_line():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        trace = await failing(ag.Trace(), single(refuse, name="kernel", runs_on="pool"), pool=pool)
    assert why(named(trace, "kernel")) == {"error": "PermissionError", "raised_at": line(refuse)}


async def test_only_the_trace_that_asks_gets_messages(tmp_path):
    async def kernel(device):
        device.default_stream.launch(refuse, name="launch")
        with suppress(ag.DeviceError):
            await device.synchronize()
        with ag.span("block"):
            refuse()

    g, plain, wordy = ag.GraphBuilder(), ag.Trace(), ag.Trace(messages=True)
    g.call(kernel, g.device(), name="kernel")
    async with ag.Session(device=ag.Device(), trace=plain) as session:
        with pytest.raises(PermissionError):
            await session.run(g.build(), trace=wordy)
    expected = {"error": "PermissionError", "raised_at": line(refuse)}
    for trace, more in (plain, {}), (wordy, {"message": SECRET}):
        assert list(map(why, [*trace.spans, *trace.runs])) == [expected | more] * 4
        for name in "run.html", "run.json":
            trace.save(tmp_path / name)
            assert (SECRET in (tmp_path / name).read_text()) == bool(more)
        assert_same(ag.Trace.load(tmp_path / "run.json"), trace)
    with pytest.raises(ag.TraceError, match="messages must be True or False, not 'no'"):
        ag.Trace(messages="no")


async def test_a_message_that_is_huge_or_cannot_be_made():
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    async def throw(error):
        raise error

    huge = await failing(ag.Trace(messages=True), single(throw, ValueError("x" * 10**6)))
    mute = await failing(ag.Trace(messages=True), single(throw, Mute()))
    assert why(huge.runs[0])["message"] == "x" * 1000 + "..."
    assert why(mute.runs[0]) == {"error": "Mute", "raised_at": line(throw)}


async def test_a_wait_that_is_refused_says_why():
    async def take(first, second):
        async with session.critical_section(first):
            await settle()
            async with session.critical_section(second):
                pass

    async with ag.Session(trace=(trace := ag.Trace())) as session:
        await asyncio.gather(take("a", "b"), take("b", "a"), return_exceptions=True)
    failed = [why(span) for span in trace.spans if span.outcome == "failed"]
    assert failed == [{"error": "DeadlockError", "raised_at": line(take, 3)}]


async def test_what_was_cancelled_or_dropped_says_so_and_has_no_error():
    async def stuck(device):
        device.default_stream.wait(device.notify("never"))
        device.default_stream.launch(None, name="behind")
        await forever()

    g, trace = ag.GraphBuilder(), ag.Trace(messages=True)
    g.call(stuck, g.device(), keys=["k"])
    g.call(identity, keys=["k"])
    async with ag.Session(device=ag.Device(wait_timeout=0.001), trace=trace) as session:
        run = asyncio.create_task(session.run(g.build()))
        await settle()
        await cancel(run)
    assert [(span.kind, span.outcome, why(span)) for span in trace.spans] == [
        (kind, "cancelled", {}) for kind in ("kernel", "key-wait", "event-wait", "launch")
    ]
    assert why(trace.runs[0]) == {}


def test_a_kernel_that_succeeds_costs_a_trace_no_call_at_its_end():
    assert Subscribers([ag.Trace().recorder()]).ends == []


async def test_the_summary_opens_with_the_span_that_failed_each_run():
    g, trace = ag.GraphBuilder(), ag.Trace()
    recovered = g.call(refuse, name="recovered", fallback=identity)
    g.call(refuse, name="culprit", after=[recovered])
    async with ag.Session(device=(device := ag.Device()), trace=trace) as session:
        await session.run(single(refuse, name="flaky", fallback=identity), label="good")
        assert "Trouble" not in trace.summary()
        with pytest.raises(PermissionError):
            await session.run(g.build(), label="bad")
        device.default_stream.launch(parse, name="alone")
        with pytest.raises(ag.DeviceError):
            await device.synchronize()
    head, failures, *others = trace.summary().split("\n\n")
    assert head.endswith("\nTrouble: 1 failed run, 1 failure outside any run")
    assert [text.split() for text in failures.split("\n")[2:]] == [
        ["bad", "culprit", "PermissionError", line(refuse)],
        ["alone", "JSONDecodeError", line(parse)],
    ]
    [survived] = [table for table in others if table.startswith("Failures that did not fail their run")]
    assert survived.split("\n")[2:] == [f"  flaky  PermissionError  {line(refuse)}      1"]
