"""Public bug reports, each as a scenario with a corrected twin."""

import asyncio
from functools import partial

import numpy as np
import pytest

import asyncgert as ag
from examples import stream_bugs as bugs
from tests.device.support import assign, fill, small
from tests.ordering.support import checked, listed

EXPECTED = {
    bugs.missing_wait: [("race", "right half", "reduce")],
    bugs.early_reuse: [("use-after-free", "stash", "free x", "overwrite")],
    bugs.host_rewrites_upload: [("race", "upload", "write staging")],
    bugs.double_buffer: [("race", "read 0", "write 2")],
    bugs.wait_before_record: [("race", "consume", "produce")],
    bugs.lost_signal: [("lost-signal", "record go", "record go")],
    bugs.callback_needs_key: [("deadlock", "store")],
}
WRONG_VALUE = [bug for bug in EXPECTED if bug not in (bugs.lost_signal, bugs.callback_needs_key)]
by_name = {"ids": lambda scenario: scenario.__name__}


@pytest.mark.parametrize("bug", bugs.BUGS, **by_name)
@pytest.mark.parametrize("profile", ["ascend", "cuda"])
async def test_one_run_finds_the_bug_whatever_the_timing(bug, profile):
    for seed in None, *range(8):
        found = listed((await checked(bug, seed=seed, profile=profile)).findings)
        if bug is bugs.lost_signal:  # whether it then hangs does depend on timing
            found = [finding for finding in found if finding[0] != "deadlock"]
        assert found == EXPECTED[bug]
        twin = await checked(bugs.BUGS[bug], seed=seed, profile=profile)
        assert twin.findings == twin.warnings == []


@pytest.mark.parametrize("bug", bugs.BUGS, **by_name)
def test_exploring_finds_and_replays_it_and_the_twin_is_clean(bug):
    report = ag.explore(bug, schedules=40)
    kinds = {finding.kind for finding in report.findings}
    assert EXPECTED[bug][0][0] in kinds
    assert ("exception" in kinds) == (bug in WRONG_VALUE)  # the scenario's own assert, on a wrong value
    for finding in report.findings:
        assert finding.key in [again.key for again in ag.replay(bug, finding.schedule).findings]
    twin = ag.explore(bugs.BUGS[bug], schedules=40)
    assert twin.findings == twin.warnings == []


@pytest.mark.parametrize("bug", WRONG_VALUE, **by_name)
async def test_some_seed_gives_the_wrong_value(bug):
    with pytest.raises(AssertionError):
        for seed in range(100):
            async with ag.Device(seed=seed) as device:
                await bug(device)


async def test_the_fixes_are_in_the_users_names():
    fixes = {bug: (await checked(bug)).findings[0].fix for bug in WRONG_VALUE}
    assert fixes[bugs.missing_wait].startswith("put `c.wait_stream(b)` before 'reduce'")
    assert fixes[bugs.early_reuse].startswith("put `x.record_stream(side)` between 'stash'")
    assert fixes[bugs.host_rewrites_upload].startswith(
        "put `await stream.synchronize()` before 'write staging'"
    )
    assert fixes[bugs.double_buffer].startswith("put `producer.wait_stream(consumer)` before 'write 2'")
    assert "enqueue it and its record before 'wait ready'" in fixes[bugs.wait_before_record]


async def test_a_wait_before_its_record_is_also_an_empty_wait():
    assert listed((await checked(bugs.wait_before_record)).warnings) == [("empty-wait", "wait ready")]


async def test_the_hang_names_the_second_wait_and_the_absorbed_record():
    device = ag.Device(check=True)
    with pytest.raises(ag.DeadlockError) as caught:
        await bugs.lost_signal(device)
    hazard, hang = device.findings
    assert caught.value.finding == hang
    assert (hang.kind, hang.ops) == ("deadlock", ("wait go", "record go"))
    assert hang.sites[1] == hazard.sites[1]
    assert hang.sites[0][1] == hazard.sites[1][1] + 1


async def test_the_lost_signal_is_flagged_on_a_lucky_schedule_too():
    kinds = {
        tuple(f.kind for f in (await checked(bugs.lost_signal, seed=seed)).findings) for seed in range(40)
    }
    assert kinds == {("lost-signal",), ("lost-signal", "deadlock")}


async def reuse_after_a_wait(device, one_stream=False):
    a = device.stream("a")
    b = a if one_stream else device.stream("b")
    x, stash = device.alloc(8, stream=a), np.zeros(8, "float32")
    a.launch(fill(1), writes=[x])
    b.wait_stream(a)
    b.copy(x, stash)
    device.free(x)
    y = device.alloc(8, stream=a)
    a.wait_stream(b)
    a.launch(fill(2), writes=[y])
    await device.synchronize()
    assert stash[0] == 1


async def fresh_staging_for_each_upload(device):
    steps = np.zeros((2, 1), "int32")
    for step in range(2):
        staging = device.alloc_host(1, "int32")
        staging.write(step)
        device.default_stream.copy(staging, steps[step])
    await device.synchronize()
    assert steps.tolist() == [[0], [1]]


async def double_buffer(device, rounds=2, whole_stream=False):
    a, b, slots = device.stream("a"), device.stream("b"), device.alloc((2, 1))
    for i in range(rounds):
        if whole_stream:
            a.wait_stream(b)
        a.launch(None, writes=[slots[i % 2]], duration=2)
        b.wait_stream(a)
        b.launch(None, reads=[slots[i % 2]])


@pytest.mark.parametrize(
    "twin",
    [
        reuse_after_a_wait,
        partial(reuse_after_a_wait, one_stream=True),
        fresh_staging_for_each_upload,
        double_buffer,
        partial(double_buffer, rounds=3, whole_stream=True),
    ],
)
def test_the_other_twins_are_clean(twin):
    assert ag.explore(twin, schedules=20).findings == []


async def test_waiting_for_the_whole_stream_loses_the_overlap():
    async def overlaps(**options):
        trace = ag.Trace()
        await checked(partial(double_buffer, **options), trace=trace)
        a, b = (
            [span for span in trace.spans if (span.kind, span.track) == ("launch", name)] for name in "ab"
        )
        return any(x.start < y.end and y.start < x.end for x in a for y in b)

    assert await overlaps()
    assert not await overlaps(whole_stream=True)


def planner(marks_consumers):
    """p -> {c1 on a, c2 on b}, c1 -> q on a. The guarder frees p once both consumers are enqueued."""
    g = ag.GraphBuilder("planner")
    a, b, made = g.call("LeaseStreams", g.device(), 2, 1, outputs=3)
    p = g.call("AllocMemory", a, 4, name="p")
    step = g.call("CopyMemory", a, g.feed("x"), p)
    step = g.call("WaitEvents", b, made, after=[g.call("SendEvents", a, made, after=[step])])
    c1 = g.call("LaunchKernel", a, None, [p], after=[step])
    c2 = g.call("LaunchKernel", b, assign, [p], [g.output_data("y")], 50, "c2", after=[step])
    freed = g.call("FreeMemory", p, *([b] if marks_consumers else []), after=[c1, c2])
    q = g.call("AllocMemory", a, 4, after=[freed])
    g.guard(q, "FreeMemory")
    g.call("LaunchKernel", a, fill(-1), [], [q], 1, "q")
    return g.build({})


async def run_planner(device, marks_consumers, runs):
    graph, results = planner(marks_consumers), np.zeros((runs, 4), "float32")
    async with ag.Session(device=device) as session:
        executor = await session.load(graph)
        feeds = [{"x": np.full(4, i, "float32")} for i in range(runs)]
        await asyncio.gather(*(executor.run(feeds[i], out={"y": results[i]}) for i in range(runs)))
    return results[:, 0].tolist()


async def test_a_planner_that_assumes_one_stream_is_caught():
    device = ag.Device(check=True)
    assert await run_planner(device, marks_consumers=False, runs=1) == [-1]
    [finding] = device.findings
    assert (finding.kind, finding.ops[0], finding.ops[2]) == ("use-after-free", "c2", "q")
    assert {file for file, _ in finding.sites} == {__file__}


@pytest.mark.parametrize("seed", [None, 1, 2])
async def test_a_planner_that_marks_its_consumers_is_clean_with_runs_queueing_for_streams(seed):
    device = ag.Device(small(max_streams=8), check=True, seed=seed)
    assert await run_planner(device, marks_consumers=True, runs=32) == list(range(32))
    assert device.findings == []


async def test_a_record_that_can_get_no_slot_is_a_deadlock():
    async def scenario(device):
        stream = device.stream("stalled")
        device.inject.stall(stream)
        for i in range(4):
            stream.record(device.event(f"e{i}"))
        device.default_stream.record(device.event("fifth"))
        await device.default_stream.synchronize()

    [finding] = (await checked(scenario, profile=small(max_events=4), wait_timeout=0)).findings
    assert (finding.kind, finding.ops) == ("deadlock", ("record fifth", "stall"))
    assert "the limit is 4" in finding.message
