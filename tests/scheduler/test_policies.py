"""Timeouts, retries, fallbacks, run-time keys and priorities."""

import asyncio
import concurrent.futures
import pickle

import pytest

import asyncgert as ag
from asyncgert.scheduler.parking import Parking
from tests.helpers import (
    Gate,
    ThreadGate,
    assert_nothing_left,
    cancel,
    fail,
    forever,
    identity,
    note,
    release,
    run_once,
    settle,
    single,
)

AT_ONCE = 1e-9  # a timeout that expires as soon as the kernel suspends


def failing(*errors):
    errors = list(errors)

    async def kernel(value):
        if errors:
            raise errors.pop(0)
        return value

    return kernel


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, which take no time."""
    pauses, retry_after = [], Parking.retry_after
    monkeypatch.setattr(
        Parking, "retry_after", lambda self, s, attempt: pauses.append(s) or retry_after(self, 0, attempt)
    )
    return pauses


@pytest.fixture
def timeouts(monkeypatch):
    """The attempts' timeouts, for the test to expire."""
    timeouts, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: timeouts.append(timeout(seconds)) or timeouts[-1])
    return timeouts


@pytest.mark.interpreted
async def test_the_pause_doubles_until_an_attempt_succeeds(pauses):
    graph = single(failing(OSError(), OSError(), OSError()), 7, retry=ag.Retry(4))
    assert await run_once(graph) == {"out": 7}
    assert pauses == [0.5, 1, 2]


@pytest.mark.interpreted
async def test_the_last_error_is_raised_and_says_what_came_before(pauses):
    last = OSError("second")
    with pytest.raises(OSError, match="in attempt 2, after OSError: first") as caught:
        await run_once(single(failing(OSError("first"), last), 7, retry=ag.Retry(2)))
    assert caught.value is last
    assert pauses == [0.5]


@pytest.mark.parametrize("error", [KeyError(), ag.EndOfSequence()], ids=type)
async def test_only_the_listed_errors_are_retried(error):
    with pytest.raises(type(error)):
        await run_once(single(failing(error), 7, retry=ag.Retry(on=(OSError, ag.Error), backoff=0)))


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_fallback_gets_the_error_and_the_arguments(is_async):
    def fallback(error, first, *, second):
        return type(error), first, second

    async def async_fallback(*args, **kwargs):
        return fallback(*args, **kwargs)

    @ag.kernel(
        timeout=AT_ONCE, retry=ag.Retry(2, backoff=0), fallback=async_fallback if is_async else fallback
    )
    async def hangs(first, *, second):
        log.append("attempt")
        await forever()

    g, log = ag.GraphBuilder(), []
    outputs = g.call(hangs, [g.const(1)], kwargs={"second": 2}, keys=[g.const("k")], outputs=3)
    assert await run_once(g.build({"out": g.call(tuple, outputs)})) == {"out": (TimeoutError, [1], 2)}
    assert log == ["attempt"] * 2


async def test_a_failing_fallback_keeps_both_errors():
    with pytest.raises(ZeroDivisionError, match="in the fallback, after KeyError: 'first'"):
        await run_once(single(fail, KeyError("first"), fallback=lambda *_: 1 / 0))


async def test_the_timeout_starts_when_the_keys_are_held():
    async with ag.Session() as session:
        async with session.critical_section("k"):
            task = asyncio.create_task(session.run(single(identity, 1, keys=["k"], timeout=AT_ONCE)))
            await settle()
        assert await task == {"out": 1}
        with pytest.raises(TimeoutError, match=r"(?s)timeout of 1e-09 s.*node 'slow'"):
            await session.run(single(forever, timeout=AT_ONCE, name="slow"))


async def test_keys_are_free_during_the_pause_and_cancellation_ends_it():
    log = []
    options = {"keys": ["k"], "retry": ag.Retry(backoff=3600), "fallback": log.append}
    async with ag.Session() as session:
        task = asyncio.create_task(session.run(single(lambda: 1 / 0, runs_on="loop", **options)))
        await settle()
        await session.run(single(note, log, "meanwhile", keys=["k"]))
        await cancel(task)
        assert_nothing_left(session)
    assert log == ["meanwhile"]


async def test_a_pause_takes_no_worker():
    g, gate = ag.GraphBuilder(), Gate()
    g.call(fail, OSError(), retry=ag.Retry(backoff=3600))
    g.call(gate.wait)
    task = asyncio.create_task(run_once(g.build(), max_concurrency=1))
    await gate.entered.wait()
    await cancel(task)


async def test_a_thread_that_fails_after_its_timeout_has_timed_out(timeouts):
    gate = ThreadGate()
    task = asyncio.create_task(run_once(single(lambda: 1 / gate.wait(0), timeout=3600)))
    await gate.entered.wait()
    timeouts[0].reschedule(0)
    await settle()
    gate.open()
    with pytest.raises(TimeoutError) as caught:
        await task
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("runs_on", ["thread", "pool"])
async def test_a_guarder_that_times_out_in_the_queue_still_runs(runs_on):
    g, gate, log = ag.GraphBuilder(), ThreadGate(), []
    g.guard(g.call(identity, "released"), log.append, timeout=AT_ONCE, runs_on=runs_on)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        async with ag.Session(threads=1, pool=pool) as session:
            blocker = asyncio.create_task(session.run(single(gate.wait, runs_on=runs_on)))
            await gate.entered.wait()
            queued = asyncio.create_task(session.run(g.build()))
            await settle()
            gate.open()
            await asyncio.gather(blocker, queued, return_exceptions=True)
    assert log == ["released"]


async def test_a_cancelled_run_is_never_retried_even_if_its_kernel_raises_something_else():
    async def converts():
        log.append("attempt")
        try:
            await gate.wait()
        except asyncio.CancelledError:
            raise ConnectionError from None

    log, gate = [], Gate()
    graph = single(converts, retry=ag.Retry(on=BaseException, backoff=0), fallback=log.append)
    task = asyncio.create_task(run_once(graph))
    await gate.entered.wait()
    await cancel(task)
    assert log == ["attempt"]


@pytest.mark.parametrize("runs_on", ["thread", "pool"])
@pytest.mark.parametrize("has_fallback", [False, True])
async def test_a_timed_out_thread_keeps_its_keys_and_its_late_result_is_released(
    timeouts, runs_on, has_fallback
):
    g, gate, log = ag.GraphBuilder(), ThreadGate(), []
    fallback = (lambda *_: log.append("fallback") or "spare") if has_fallback else None
    g.guard(
        g.call(gate.wait, "late", keys=["k"], runs_on=runs_on, timeout=3600, fallback=fallback), release, log
    )
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        async with ag.Session(pool=pool) as session:
            task = asyncio.create_task(session.run(g.build()))
            await gate.entered.wait()
            timeouts[0].reschedule(0)
            other = asyncio.create_task(session.run(single(identity, keys=["k"])))
            await settle()
            assert not (log or other.done() or task.done())
            gate.open()
            await asyncio.wait([task, other])
    assert isinstance(task.exception(), type(None) if has_fallback else TimeoutError)
    assert log == ["release late", "fallback", "release spare"][: 3 if has_fallback else 1]


async def test_a_guarder_is_retried_even_while_its_run_fails():
    g, log = ag.GraphBuilder(), []
    flaky = failing(OSError())

    async def close(resource):
        log.append(await flaky(resource))

    resource = g.call(identity, "closed")
    g.guard(resource, close, retry=ag.Retry(backoff=0))
    g.call(fail, KeyError(), resource)
    with pytest.raises(KeyError):
        await run_once(g.build())
    assert log == ["closed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": 0}, "timeout must be a positive"),
        ({"timeout": float("nan")}, "timeout must be a positive"),
        ({"retry": 3}, "must be an ag.Retry"),
        ({"retry": ag.Retry(attempts=0)}, "attempts must be a positive"),
        ({"retry": ag.Retry(backoff=-1)}, "backoff must be"),
        ({"retry": ag.Retry(on=[OSError])}, "exception class or a tuple"),
        ({"fallback": lambda: 0}, r"fallback\(error, \*args"),
        ({"fallback": 0}, "must be a callable"),
    ],
)
def test_bad_options_name_the_node(options, message):
    with pytest.raises(ag.GraphError, match=f"node 'fetch'.*{message}"):
        single(identity, 1, name="fetch", **options)


async def test_run_time_keys_are_taken_with_the_others_and_then_forgotten():
    g, log = ag.GraphBuilder(), []
    names = g.feed("names")
    graph = g.build({"out": g.call(note, log, names, keys=["db", names])})
    async with ag.Session(limits={"db": 3}) as session:
        async with session.critical_section("bob"):
            blocked = asyncio.create_task(session.run(graph, {"names": ["al", "bob", "al"]}))
            await settle()
            for free in "cy", [], {"di"}:
                await session.run(graph, {"names": free})
            assert not blocked.done()
        await blocked
        assert_nothing_left(session)
    assert log == ["cy", [], {"di"}, ["al", "bob", "al"]]


@pytest.mark.parametrize("key", [7, None, ["a", 7], b"bytes"])
async def test_a_run_time_key_that_is_no_string_names_the_node_and_is_not_retried(key):
    g = ag.GraphBuilder()
    g.call(identity, keys=[g.feed("key")], name="lock", fallback=identity)
    with pytest.raises(ag.KernelError, match=r"^a key of node 'lock'.*must be a string"):
        await run_once(g.build(), {"key": key})


async def test_a_higher_priority_goes_first_at_every_key_and_nested_work_inherits_it():
    async def section(name):
        async with session.critical_section("a"):
            log.append(name)

    g, log = ag.GraphBuilder(), []
    g.call(note, log, g.feed("name"), keys=["a", "b"])
    graph = g.build()
    async with ag.Session() as session:
        runs = [
            session.run(graph, {"name": "background"}, priority=-1),
            *[session.run(graph, {"name": f"batch {number}"}) for number in range(3)],
            session.run(graph, {"name": "interactive"}, priority=5),
            session.run(single(session.run, graph, {"name": "nested"}), priority=2),
            session.run(single(section, "section"), priority=1),
        ]
        holder = Gate()
        tasks = [asyncio.create_task(session.run(single(holder.wait, keys=["a"])))]
        await holder.entered.wait()
        for run in runs:
            tasks.append(asyncio.create_task(run))
            await settle()
        holder.open()
        await asyncio.gather(*tasks)
        with pytest.raises(ValueError, match="priority must be a number"):
            await session.run(graph, {"name": ""}, priority="high")
    assert log == ["interactive", "nested", "section", "batch 0", "batch 1", "batch 2", "background"]


@pytest.mark.parametrize("sibling_first", [False, True])
async def test_a_retry_with_no_pause_lets_the_other_ready_nodes_run(sibling_first):
    g, log = ag.GraphBuilder(), []

    async def poll():
        log.append("poll")
        if "start" not in log:
            raise OSError

    calls = [lambda: g.call(poll, retry=ag.Retry(100, backoff=0)), lambda: g.call(note, log, "start")]
    for call in reversed(calls) if sibling_first else calls:
        call()
    await run_once(g.build())
    assert log == (["start", "poll"] if sibling_first else ["poll", "poll", "start", "poll"])


async def test_an_exception_that_many_runs_share_keeps_few_notes():
    shared = OSError("down")
    for number in range(50):
        shared.add_note(f"the user's note {number}")
    async with ag.Session() as session:
        for number in range(200):
            with pytest.raises(OSError):
                await session.run(single(fail, shared, name=f"query{number}", retry=ag.Retry(2, backoff=0)))
    assert shared.__notes__[:51] == [
        *[f"the user's note {number}" for number in range(50)],
        "in attempt 2, after OSError: down",
    ]
    assert len(shared.__notes__) == 50 + 32 and "'query199'" in shared.__notes__[-1]
    assert {type(each) for each in pickle.loads(pickle.dumps(shared)).__notes__} == {str}
