"""`queries`, `ignore`, coverage and `-m`."""

import json
import sys

import pytest
import torch

import asyncgert as ag
from asyncgert.frontends.torch.options import checked_options
from tests.frontends.torch.test_command import RACE, START, check


def pending():
    torch.cuda._sleep(10**9)
    torch.cuda._sleep(10**9)
    return torch.cuda.current_stream().record_event()


def answers(queries):
    seen = []

    def program():
        first = pending()
        seen.extend([first.query(), first.query()])
        first.record()
        first.synchronize()
        seen.append(first.query())
        seen.append(pending().query())

    ag.check_torch(program, queries=queries)
    return seen


@pytest.mark.parametrize(
    ("queries", "expected"),
    [
        ("clock", [False, False, True, False]),
        ("early", [True, True, True, True]),
        ("late", [False, True, True, False]),
    ],
)
def test_what_a_query_answers(queries, expected):
    assert answers(queries) == expected


def forgets_to_wait(when_done):
    def program():
        side = torch.cuda.Stream()
        x, done = torch.ones(4, device="cuda"), pending()
        if when_done:  # the query speaks only for what came before the record
            x.add_(1)
        if done.query() != when_done:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()

    return program


@pytest.mark.parametrize(("when_done", "found_by"), [(True, "early"), (False, "late")])
def test_each_mode_reaches_the_bug_in_one_branch(when_done, found_by):
    for queries in "early", "late":
        report = ag.check_torch(forgets_to_wait(when_done), queries=queries)
        assert [finding.kind for finding in report.findings] == ["race"] * (queries == found_by)


def polls_a_collective_that_needs_its_next_call():
    torch.distributed.init_process_group("nccl")
    rank = torch.distributed.get_rank()
    x, other = torch.ones(1, device=rank), torch.distributed.new_group()
    if rank == 0:
        work = torch.distributed.irecv(x, 1)
        assert not work.is_completed()
        torch.distributed.send(torch.ones(1, device=0), 1, group=other)
        assert work.is_completed()
    else:
        torch.distributed.recv(x, 0, group=other)
        torch.distributed.send(x, 0)


def test_an_early_query_is_false_while_a_call_is_missing():
    report = ag.check_torch(polls_a_collective_that_needs_its_next_call, ranks=2, queries="early")
    assert (report.findings, report.unchecked) == ([], [])
    assert {(each.rank, each.device) for each in report.coverage} == {(0, 0), (1, 1)}


def test_coverage_counts_each_streams_launches():
    def program():
        side = torch.cuda.Stream(1)
        torch.ones(2, device=0).add_(1)
        with torch.cuda.stream(side):
            torch.ones(2, device=1)

    report = ag.check_torch(program, devices=2)
    assert report.to_dict()["coverage"] == [
        {"rank": None, "device": 0, "stream": "default", "launches": 2},
        {"rank": None, "device": 1, "stream": "side", "launches": 1},
    ]
    assert "coverage: 3 launches: 2 on 'default', 1 on 'side:1'" in str(report)


def test_a_clean_program_on_one_stream_says_so():
    assert "never used a second stream" in str(ag.check_torch(lambda: torch.ones(2, device="cuda")))


def test_explore_gives_coverage_too():
    async def scenario(device):
        device.stream("a").launch(None)

    report = ag.explore(scenario, schedules=3)
    assert [(each.stream, each.launches) for each in report.coverage] == [("a", 1)]
    assert "never used a second stream" in str(report)


@pytest.fixture
def racy_package(tmp_path, monkeypatch):
    (tmp_path / "their_pkg").mkdir()
    (tmp_path / "their_pkg" / "train.py").write_text(START + RACE + "print(__name__, sys.argv[1:])")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("their_pkg", None)


def test_a_module_gets_its_arguments(racy_package):
    result = check("-m", "their_pkg.train", "--lr", "3", "-m")
    assert (result.exit_code, "race:" in result.stdout) == (1, True)
    assert "__main__ ['--lr', '3', '-m']" in result.stdout


@pytest.mark.parametrize(
    ("name", "text"), [("nowhere.train", "no module 'nowhere'"), ("a/b.py", "without -m")]
)
def test_a_module_that_is_not_there(name, text):
    result = check("-m", name)
    assert (result.exit_code, text in result.output) == (2, True)


@pytest.mark.parametrize(
    ("pattern", "status"), [("*/their_pkg/*", 0), ("their_pkg/*.py", 0), ("train.py", 0), ("pkg/*", 1)]
)
def test_ignored_findings_are_counted_and_fail_nothing(racy_package, pattern, status):
    result = check("--json", "--ignore", "other/*", "--ignore", pattern, "their_pkg/train.py")
    report = json.loads(result.stdout)
    assert (result.exit_code, len(report["findings"]), len(report["ignored"])) == (status, status, 1 - status)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_project_can_ignore(racy_package, monkeypatch, encoding):
    (racy_package / "pyproject.toml").write_text('[tool.asyncgert]\r\nignore = ["their_pkg/*"]', encoding)
    monkeypatch.chdir("their_pkg")
    result = check("train.py")
    assert (result.exit_code, "1 ignored finding" in result.stdout) == (0, True)


@pytest.mark.parametrize("table", ["ignore = 3", "ignore = [3]", "ignored = []"])
def test_a_wrong_table_is_named(racy_package, table):
    (racy_package / "pyproject.toml").write_text(f"[tool.asyncgert]\n{table}")
    result = check("their_pkg/train.py")
    assert (result.exit_code, "pyproject.toml" in result.output) == (2, True)


def test_the_current_folder_may_be_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert checked_options(ignore="theirs/*").ignore == ("theirs/*",)


def test_a_broken_pyproject_only_warns(racy_package):
    (racy_package / "pyproject.toml").write_text("[tool")
    with pytest.warns(UserWarning, match="cannot read .*pyproject.toml"):
        assert not ag.check_torch(lambda: torch.ones(1, device="cuda")).findings


@pytest.mark.parametrize(
    "options", [{"queries": "soon"}, {"ignore": 3}, {"shapes_only": 1}, {"timeout": 0}, {"ranks": 0}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ag.DeviceArgumentError, match=next(iter(options))):
        ag.check_torch(print, **options)
