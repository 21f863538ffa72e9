"""What a finding tells of its schedule, and what a replay's trace shows of it."""

import asyncio
import collections
import contextlib
import io
import pdb
import pickle
import random
import re
import sys
import threading

import anyio
import pytest

import asyncgert as ag
from asyncgert.explorer import story
from asyncgert.explorer.choices import Follow, Strategy
from asyncgert.explorer.harness import Harness
from asyncgert.explorer.strategies import Priorities, Uniform
from tests.explorer.scenarios import missing_wait, two_delays
from tests.explorer.test_timeouts import serves
from tests.released.scenarios import SCENARIOS, logged

CACHE = """import asyncio

async def get(db, cache):
    if "key" not in cache:
        value = db["key"]
        await asyncio.sleep(0.01)
        cache["key"] = value

async def put(db, cache, delay):
    await asyncio.sleep(delay)
    db["key"] = "new"
    cache.pop("key", None)

async def scenario(device, delay=1, names=(None, None)):
    db, cache = {"key": "old"}, {}
    calls = get(db, cache), put(db, cache, delay)
    await asyncio.gather(*(asyncio.create_task(call, name=name) for call, name in zip(calls, names)))
    assert cache.get("key", "new") == "new"
"""


def stale_cache(tmp_path, **options):
    path, names = tmp_path / "cache.py", {}
    path.write_text(CACHE)
    exec(compile(CACHE, str(path), "exec"), names)
    return lambda device: names["scenario"](device, **options)


def test_it_says_who_overtook_whom_between_which_lines(tmp_path):
    [finding] = ag.explore(stale_cache(tmp_path), 20).findings
    assert (
        "  story: `put` overtook `get`: `put` ran at cache.py:11, between `get`'s lines 6 and 7\n"
        "       get  cache.py:6   await asyncio.sleep(0.01)\n"
        '    >  put  cache.py:11  db["key"] = "new"\n'
        '       get  cache.py:7   cache["key"] = value\n'
    ) in str(finding)
    assert [(step.task, step.line, step.is_departure) for step in finding.story[1:]] == [
        ("scenario", 15, False),
        ("get", 4, False),
        ("put", 10, False),
        ("put", 11, True),
        ("get", 7, False),
        ("scenario", 18, False),
    ][-len(finding.story) + 1 :]
    assert finding.story[-1].file == str(tmp_path / "cache.py")
    assert finding.to_dict()["story"][-1] == {
        "task": "scenario",
        "file": str(tmp_path / "cache.py"),
        "line": 18,
        "is_departure": False,
    }
    assert str(pickle.loads(pickle.dumps(finding))) == str(finding)


def test_a_middleware_is_not_blamed_for_its_route():
    async def scenario(device):
        async def get():
            price = db["price"]
            await asyncio.sleep(0.01)
            cache["price"] = price

        async def put():
            await asyncio.sleep(1)
            await asyncio.to_thread(authorize)
            db["price"] = 2
            cache.clear()

        def authorize():
            served.append("ada")

        async def middleware(route):
            await asyncio.create_task(route())
            served.append(route)

        db, cache, served = {"price": 1}, {}, []
        await asyncio.gather(middleware(get), middleware(put))
        assert cache.get("price", 2) == 2

    [finding] = ag.explore(scenario, 30).findings
    assert "`put` overtook `get`" in str(finding)


def test_an_overtaker_that_is_only_halfway_is_followed_on():
    async def scenario(device):
        async def connect(delay):
            await asyncio.sleep(delay)
            if not connections:
                await asyncio.sleep(0.01)
                connections.append(delay)

        connections = []
        await asyncio.gather(connect(0), connect(1))
        assert len(connections) == 1

    [finding] = ag.explore(scenario, 30).findings
    rows = [re.split(r"  +", line.strip(" >")) for line in finding.story.telling.splitlines()[1:]]
    assert [(task, source) for task, _, source in rows] == [
        ("connect", "await asyncio.sleep(delay)"),
        ("connect #2", "if not connections:"),
        ("connect #2", "await asyncio.sleep(0.01)"),
        ("connect", "if not connections:"),
        ("connect #2", "connections.append(delay)"),
    ]


def test_a_bug_that_needs_no_departure_is_told_too(tmp_path):
    [finding] = ag.explore(stale_cache(tmp_path, delay=0.001), 1).findings
    assert "in asyncio's own order, `put` ran at cache.py:11, between `get`'s lines 6 and 7" in str(finding)
    assert not any(step.is_departure for step in finding.story)


def test_a_departure_that_overtakes_nobody_is_followed_by_the_overlap_that_it_led_to(tmp_path):
    async def scenario(device):
        await (early if random.random() < 0.5 else late)(device)

    early, late = stale_cache(tmp_path, delay=0.001), stale_cache(tmp_path)
    harness = Harness(scenario, "ascend", 1000)
    outcomes = (harness.run(Follow({0: seed}), with_steps=True) for seed in range(1, 20))
    outcome = next(outcome for outcome in outcomes if outcome.findings)
    telling = story.tell(outcome.steps, *outcome.findings).telling
    assert "drew other random numbers" in telling
    assert "\nthen `put` ran at cache.py:11, between `get`'s lines 6 and 7\n" in telling


def test_two_jobs_of_one_thread_are_no_overlap():
    async def scenario(device):
        def job():
            pass

        async def between():
            pass

        await anyio.to_thread.run_sync(job)
        await asyncio.create_task(between())
        await anyio.to_thread.run_sync(job)
        raise KeyError

    [finding] = ag.explore(scenario, 1).findings
    assert [step.task for step in finding.story].count("job") == 2 and not finding.story.telling


def test_tasks_keep_the_names_that_they_were_given_and_those_stay_text(tmp_path):
    [finding] = ag.explore(stale_cache(tmp_path, names=("reader", "writer\x1b[2J")), 20).findings
    assert "`writer\\x1b[2J` overtook `reader`" in str(finding) and "\x1b" not in str(finding)


def test_each_departure_is_told_and_namesakes_are_numbered():
    [finding] = ag.explore(two_delays, 30).findings
    assert str(finding).count(" overtook ") == sum(step.is_departure for step in finding.story) == 2
    assert {f"task #{number}" for number in range(2, 7)} < {step.task for step in finding.story}


def test_code_that_a_library_writes_is_no_step():
    async def scenario(device):
        await asyncio.to_thread(collections.namedtuple, "Point", "x y")
        raise KeyError

    [finding] = ag.explore(scenario, 1).findings
    assert {step.file for step in finding.story} == {__file__}


def test_streams_have_steps_too():
    race, wrong = ag.explore(missing_wait, 40).findings
    assert "story" not in str(race)
    assert "`stream b` overtook `stream a`" in str(wrong)


def test_kernels_are_told_by_their_own_names():
    async def scenario(device):
        log, g = [], ag.GraphBuilder()

        async def first():
            await asyncio.sleep(0)
            log.append(1)

        def second():
            log.append(2)

        g.call(first), g.call(second)
        async with ag.Session() as session:
            await session.run(g.build({}))
        assert log == [1, 2]

    [finding] = ag.explore(scenario, 30).findings
    assert {step.task for step in finding.story} == {"scenario", "first", "second"}


def test_a_replays_trace_has_a_track_for_each_task_and_thread(tmp_path):
    async def scenario(device):
        def save():
            log.append("save")

        async def check():
            await asyncio.sleep(0)
            assert not log

        log = []
        await asyncio.gather(asyncio.to_thread(save), check())

    [finding] = ag.explore(scenario, 30).findings
    ag.replay(scenario, finding.schedule).trace.save(tmp_path / "trace.json")
    spans = ag.Trace.load(tmp_path / "trace.json").spans
    assert {"task scenario", "task check", "thread save"} <= {span.track for span in spans}
    assert all(earlier.end <= later.start for earlier, later in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    [failed] = [span for span in spans if span.outcome == "failed"]
    assert (failed.track, failed.details["error"]) == ("task check", "AssertionError")
    assert [span.track for span in spans if "departure" in span.details] == ["thread save"]


def test_a_track_has_each_name_that_the_story_gives_its_task():
    async def scenario(device):
        async def dependency():
            await asyncio.sleep(0)

        async def route():
            await asyncio.sleep(0)
            raise KeyError

        stack = contextlib.AsyncExitStack()  # a library's code, which calls one and then the other
        stack.push_async_callback(route), stack.push_async_callback(dependency)
        await asyncio.create_task(stack.aclose())

    [finding] = ag.explore(scenario, 1).findings
    assert {step.task for step in finding.story} == {"scenario", "dependency", "route"}
    assert "task dependency, route" in {
        span.track for span in ag.replay(scenario, finding.schedule).trace.spans
    }


@pytest.mark.parametrize("kind", ["task", "thread"])
def test_a_hang_counts_those_that_wait_and_its_trace_marks_them(kind, tmp_path):
    async def scenario(device):
        async def take(slots):
            await slots.acquire()

        def block(slots):
            slots.acquire()

        slots = asyncio.Semaphore() if kind == "task" else threading.Semaphore()
        await asyncio.gather(
            *(take(slots) if kind == "task" else asyncio.to_thread(block, slots) for _ in "abc")
        )

    [finding] = ag.explore(scenario, 1).findings
    assert f"2 {kind}s wait at" in finding.message and "a task waits at" in finding.message
    ag.replay(scenario, finding.schedule).trace.save(tmp_path / "trace.json")
    marked = [span for span in ag.Trace.load(tmp_path / "trace.json").spans if "finding" in span.details]
    name = "task take" if kind == "task" else "thread block"
    assert [span.track for span in marked] == ["task scenario", f"{name} #2", f"{name} #3"]
    assert {span.details["finding"] for span in marked} == {str(finding)}
    assert marked[1].details["waits_at"] == marked[2].details["waits_at"] != marked[0].details["waits_at"]


def test_a_breakpoint_works_in_a_replay_and_the_tracer_is_put_back():
    screen, stops = io.StringIO(), []

    async def scenario(device):
        clue = 41
        if stops:
            keys = io.StringIO("next\np clue\ncontinue\n")
            pdb.Pdb(stdin=keys, stdout=screen, nosigint=True, readrc=False).set_trace()
        clue += 1
        await asyncio.sleep(1)
        assert not clue

    before = sys.gettrace()
    [finding] = ag.explore(scenario, 1).findings
    stops.append(True)
    [again] = ag.replay(scenario, finding.schedule).findings
    assert "(Pdb) 4" in screen.getvalue() and again.story == finding.story
    assert sys.gettrace() is before


@pytest.mark.parametrize("scenario", [logged(program)[0] for program in SCENARIOS] + [serves])
def test_any_schedule_can_be_told_briefly(scenario):
    harness = Harness(scenario, "ascend", 10_000, timeouts=True)
    for seed in range(8):
        rng = random.Random(seed)
        strategy = [Strategy(), Uniform(rng, 20), Priorities(rng, 40, 20)][seed and seed % 2 + 1]
        outcome = harness.run(strategy, with_steps=True)
        told = story.tell(outcome.steps, ag.Finding("deadlock"))
        assert len(told.telling.splitlines()) <= 8 and all(step.task and step.line for step in told)
        assert any(step.is_departure for step in told) == bool(outcome.schedule.departures)
