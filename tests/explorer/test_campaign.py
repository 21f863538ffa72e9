"""Findings, schedule strings, shrinking, pools and bad input."""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncgert as ag
from asyncgert.explorer import campaign
from asyncgert.explorer.schedule import Schedule
from benchmarks.bench_explore import BUGS, schedules_needed
from tests.explorer.scenarios import lucky_number, missing_wait, twin, two_delays

ROOT = Path(__file__).parents[2]
STRATEGIES = ["random", "pct", "exhaustive"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_missing_wait_is_a_race_and_a_wrong_value_and_both_replay(strategy):
    race, wrong = ag.explore(missing_wait, 40, strategy=strategy).findings
    assert (race.kind, race.ops, wrong.kind) == ("race", ("fill", "use"), "exception")
    assert "assert result[0] == 1" in wrong.message
    assert ag.replay(missing_wait, race.schedule).findings == [race]
    assert wrong in ag.replay(missing_wait, wrong.schedule).findings
    assert not ag.explore(twin, 40, strategy=strategy).findings


def test_a_replays_trace_marks_the_finding(tmp_path):
    [race] = ag.explore(missing_wait, 1).findings
    trace = ag.replay(missing_wait, race.schedule).trace
    assert {"fill", "use"} <= {span.name for span in trace.spans}
    trace.save(tmp_path / "trace.json")
    assert "nothing orders 'fill' and 'use'" in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("seed", range(4))
def test_a_schedule_is_shrunk_to_the_fewest_departures(seed):
    [finding] = ag.explore(two_delays, 30, seed, "random").findings
    assert len(Schedule.parse(finding.schedule).departures) == 2
    assert len(finding.schedule) < 26


def test_random_numbers_replay():
    [finding] = ag.explore(lucky_number, 200).findings
    assert ag.replay(lucky_number, finding.schedule).findings == [finding]
    assert ag.Device(seed=3).rng.random() == ag.Device(seed=3).rng.random()


def test_the_seed_decides_the_runs_and_progress_counts_them():
    def runs(seed):
        drawn, counts = [], []

        async def scenario(device):
            drawn.append(device.rng.random())

        assert ag.explore(scenario, 10, seed, progress=counts.append).schedules == len(drawn) == 10
        assert counts == list(range(1, 11))
        return drawn

    assert runs(1) == runs(1) != runs(2) != runs(-2)


def test_pct_finds_a_long_delay_that_rerunning_and_fair_coins_miss():
    needed = {name: schedules_needed(BUGS["depth 1"], name, most=50) for name in ("asyncio", "random", "pct")}
    assert needed["pct"] < 50 < needed["random"] == needed["asyncio"]


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_schedule_replays_in_another_process(hash_seed):
    [finding] = ag.explore(two_delays, 30).findings
    target = "tests/explorer/scenarios.py:two_delays"
    command = [sys.executable, "-m", "asyncgert", "replay", target, finding.schedule, "--json"]
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 1, ended.stderr
    assert json.loads(ended.stdout)["findings"][0].items() >= finding.to_dict().items()


def test_a_pool_gives_the_same_report_and_names_what_it_cannot_pickle():
    async def local(device):
        pass

    with ProcessPoolExecutor(2, get_context("spawn")) as processes, ThreadPoolExecutor(2) as threads:
        for scenario, strategy in (missing_wait, "pct"), (two_delays, "random"), (missing_wait, "exhaustive"):
            alone = ag.explore(scenario, 30, 5, strategy)
            assert alone.findings
            assert ag.explore(scenario, 30, 5, strategy, pool=processes) == alone
            assert ag.explore(scenario, 30, 5, strategy, pool=threads) == alone
        with pytest.raises(ag.ScenarioError, match=r"local.*cannot be pickled.*top level"):
            ag.explore(local, pool=processes)


def test_a_pool_is_given_each_run_once_in_more_batches_than_it_holds(monkeypatch):
    monkeypatch.setattr(campaign, "_CHOICES_IN_A_BATCH", 1)
    counts = []
    with ThreadPoolExecutor(1) as pool:
        report = ag.explore(two_delays, 100, pool=pool, progress=counts.append)
    assert counts == list(range(1, 101)) and report == ag.explore(two_delays, 100)


def test_an_interrupted_search_leaves_its_pool_little_to_finish():
    runs = itertools.count()

    async def scenario(device):
        if next(runs) > 5000:
            raise KeyboardInterrupt  # or a failing test would never end

    def interrupt(count):
        if count > 2:
            raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        ag.explore(scenario, 10**30, pool=pool, progress=interrupt)
    assert next(runs) < 5000


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("way", ["launches", "tasks", "fails"])
def test_a_scenario_that_is_not_deterministic_is_refused(strategy, way):
    calls = itertools.count()

    async def scenario(device):
        call = next(calls)
        assert way != "fails" or call
        for _ in range(call if way == "launches" else 0):
            device.default_stream.launch(None)
        await asyncio.gather(*(asyncio.sleep(0) for _ in range(2 + call if way == "tasks" else 0)))

    with pytest.raises(ag.ScenarioError, match="not deterministic"):
        ag.explore(scenario, strategy=strategy)


@given(st.dictionaries(st.integers(0, 10**6), st.integers(1, 2**24)), st.integers(0, 2**24 - 1))
def test_a_schedule_survives_its_string(departures, fingerprint):
    schedule = Schedule(dict(sorted(departures.items())), fingerprint)
    assert Schedule.parse(str(schedule)) == schedule


@given(st.text() | st.text("0123456789abcdef.-").map("s1-{}".format))
def test_other_text_is_refused(text):
    with pytest.raises(ag.ScheduleError):
        ag.replay(twin, text)


def test_a_bad_schedule_is_refused_by_name():
    [good] = [finding.schedule for finding in ag.explore(two_delays, 30).findings]
    typos = [good[:cut] for cut in range(len(good))] + [good[:3] + good[4:], good.replace(".", ".1", 1)]
    for text, why in [*((typo, "garbled") for typo in typos), ("s2" + good[2:], "newer version")]:
        with pytest.raises(ag.ScheduleError, match=f"{re.escape(repr(text))}.*{why}"):
            ag.replay(two_delays, text)
    with pytest.raises(ag.ScheduleError, match=f"{good}.*does not fit.*twin"):
        ag.replay(twin, good)
    with pytest.raises(ag.ScheduleError, match=r"finding\.schedule"):
        ag.replay(twin, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedules": 0}, "`schedules` must be a positive"),
        ({"max_steps": "many"}, "`max_steps` must be a positive"),
        ({"seed": 0.5}, "`seed` must be an integer"),
        ({"strategy": "dfs"}, "no strategy 'dfs'.*pct"),
        ({"profile": "tpu"}, "tpu"),
        ({"pool": 4}, "`pool` must be"),
        ({"scenario": lambda: None}, "one argument"),
        ({"scenario": "twin"}, "one argument"),
        ({"scenario": lambda device: None}, "is not async"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ag.Error, match=message):
        ag.explore(**{"scenario": twin, **options})


def test_a_count_may_be_numpys():
    assert ag.explore(twin, np.int64(3)).schedules == 3


async def shared_wait(device):
    """Whichever task goes first needs its wait, and the other does not. Nobody needs the last."""
    a, b, x, event = device.stream(), device.stream(), device.alloc(1), device.event("e")
    a.launch(None, writes=[x])
    a.record(event)

    async def one():
        await asyncio.sleep(0)
        b.wait(event)
        b.launch(None, reads=[x])

    async def other():
        await asyncio.sleep(0)
        b.wait(event)
        b.launch(None, reads=[x])

    await asyncio.gather(one(), other())
    b.wait_stream(a)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_wait_that_some_schedule_needs_is_not_needless(strategy):
    _, always = ag.explore(shared_wait, 1).warnings
    report = ag.explore(shared_wait, 30, strategy=strategy)
    assert (report.findings, report.warnings) == ([], [always])
    with ThreadPoolExecutor(1) as pool:
        assert ag.explore(shared_wait, 30, strategy=strategy, pool=pool) == report


def test_a_schedule_knows_its_profile():
    async def scenario(device):
        assert not device.profile.default_stream_blocks

    for profile in "cuda", ag.DeviceProfile.named("cuda"):
        [finding] = ag.explore(scenario, 1, profile=profile).findings
        assert ag.replay(scenario, finding.schedule).findings == [finding]
    with pytest.raises(ag.ScheduleError, match="another profile"):
        ag.replay(scenario, finding.schedule, "ascend")
    own = ag.DeviceProfile.named("cuda", max_streams=2)
    [finding] = ag.explore(scenario, 1, profile=own).findings
    assert ag.replay(scenario, finding.schedule, own).findings == [finding]
    with pytest.raises(ag.ScheduleError, match="pass that as `profile`"):
        ag.replay(scenario, finding.schedule)


@pytest.mark.parametrize("check", [False, True])
def test_a_device_of_the_scenarios_own_does_not_pass_in_silence(check):
    async def scenario(device):
        async with ag.Device(check=check) as own:
            x = own.alloc(1)
            own.stream().launch(None, writes=[x])
            own.stream().launch(None, writes=[x])

    report = ag.explore(scenario, 5, strategy="exhaustive")
    assert [finding.kind for finding in report.findings] == ["race"] * check
    assert len(report.unchecked) == 1 and "a device of its own" in str(report)
    assert not report.exhausted


def test_faults_of_two_launches_are_two_findings():
    def divides():
        return 1 / 0

    def looks_up():
        return {}[0]

    async def scenario(device):
        device.stream().launch(device.rng.choice([divides, looks_up]))
        await device.synchronize()

    findings = ag.explore(scenario, 10, strategy="exhaustive").findings
    assert sorted(finding.sites[0][1] for finding in findings) == [
        body.__code__.co_firstlineno + 1 for body in (divides, looks_up)
    ]


@pytest.mark.parametrize("polls", [False, True])
def test_a_scenario_that_never_ends_tells_what_it_had_found(polls):
    async def scenario(device):
        a, b, bit, done = device.stream("a"), device.stream("b"), device.notify(), device.event()
        b.record(bit)
        b.record(bit)
        await b.synchronize()
        a.wait(bit)
        a.wait(bit)  # for ever
        a.record(done)
        waiter = None if polls else asyncio.create_task(done.synchronize())
        while not (done.query() if polls else waiter.done()):
            await asyncio.sleep(1)

    with pytest.raises(ag.ScenarioError, match="never ends") as raised:
        ag.explore(scenario, max_steps=200)
    notes = "\n".join(raised.value.__notes__)
    assert "lost-signal" in notes
    assert re.search("stream 'a' waits at .* # for ever", notes)


def test_a_called_scenario_is_refused():
    with pytest.raises(ag.ScenarioError, match="without parentheses"):
        ag.explore(twin(None))


def test_the_manuals_programs_do_what_it_says(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual, names = (ROOT / "docs" / "exploring.md").read_text(), {}
    first, *others = re.findall(r"(?s)```python\n(.*?)```", manual)
    Path("test_cache.py").write_text(first)
    exec(compile(first, str(tmp_path / "test_cache.py"), "exec"), names)
    for sample in others:
        exec(sample, names)
    asyncio.run(names["test_the_cache_is_never_stale"]())
    shown = re.search(r"(?s)```text\n.*?(test_cache.py:.*?)```", manual)[1]
    assert all(line in str(names["finding"]) for line in shown.splitlines()) and Path("stale.html").exists()
    [leak] = ag.explore(lambda device: names["test_no_slot_is_lost"](), 20, timeouts=True).findings
    assert leak.kind == "deadlock"
    assert [finding.kind for finding in names["report"].findings] == ["race", "exception"]
    assert "b.wait_stream(a)" in capsys.readouterr().out
    assert not ag.explore(names["test_the_copy_waits"], 10).findings
