"""The lines and the fix of a finding inside a library."""

import linecache
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import asyncgert as ag
from asyncgert import source
from tests.frontends.torch.support import lines

LIBRARY = """
import torch

class Prefetcher:
    def __init__(self):
        self.stream = torch.cuda.Stream()

    def fetch(self, x):
        with torch.cuda.stream(self.stream):
            return double(x)

def choose(stream):
    torch.cuda.set_stream(stream)

def double(x):
    return x * 2
"""


@pytest.fixture
def library(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "theirs.py").write_text(LIBRARY)
    return SimpleNamespace(**runpy.run_path(str(folder / "theirs.py")))


def quoted(finding):
    """The lines of source that its message shows, in order."""
    return [line.split(": ", 1)[1] for line in finding.message.splitlines() if ".py:" in line]


def test_the_librarys_lines_come_before_the_users(library):
    def program():
        x = torch.ones(4, device="cuda")
        library.Prefetcher().fetch(x)

    [race] = ag.check_torch(program).findings
    assert quoted(race) == [line.rstrip(":") for line in lines(race)]
    assert lines(race) == [
        'x = torch.ones(4, device="cuda")',
        "return x * 2",
        "with torch.cuda.stream(self.stream):",
        "library.Prefetcher().fetch(x)",
    ]
    assert "`self.stream.wait_stream(torch.cuda.default_stream())`" in race.fix
    assert not ag.check_torch(program, ignore="theirs.py").findings


def test_the_users_line_is_found_across_a_submit(library):
    def program():
        x = torch.ones(4, device="cuda")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(library.Prefetcher().fetch, x).result()

    [race] = ag.check_torch(program).findings
    assert quoted(race)[-1] == "pool.submit(library.Prefetcher().fetch, x).result()"


def test_the_users_line_is_found_across_a_helper_of_pytest():
    def program():
        singular = torch.zeros(2, 2, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            pytest.raises(RuntimeError, torch.linalg.inv, singular)  # noqa: RUF061

    [race, *_] = ag.check_torch(program).findings
    assert "pytest.raises" in quoted(race)[-1]


def test_a_call_of_several_launches_on_a_stream_that_a_library_chose(library):
    def program():
        x = torch.ones(4, device="cuda")
        library.choose(torch.cuda.Stream())
        x.nonzero()

    [race, *_] = ag.check_torch(program).findings
    assert quoted(race)[1:] == ["torch.cuda.set_stream(stream)", "x.nonzero()"]


def test_torchs_own_library_on_its_own_thread():
    def program():
        stager = DefaultStager(StagingOptions(use_pinned_memory=False, use_shared_memory=False))
        weight = torch.ones(4, device="cuda")
        stager.stage({"weight": weight}).result()
        stager.close()

    [race] = ag.check_torch(program).findings
    chosen, called = race.message.splitlines()[-2:]
    assert "on the stream chosen at" in chosen and "staging.py" in chosen
    assert "called from" in called and called.endswith('stager.stage({"weight": weight}).result()')
    assert "staging.py" in race.sites[-1][0] and "threading" not in str(race)
    assert "`self._staging_stream.wait_stream(" in race.fix


def test_the_users_own_finding_has_only_its_two_lines():
    def program():
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        with torch.cuda.stream(side):
            x.sum()

    [race] = ag.check_torch(program).findings
    assert quoted(race) == [linecache.getline(*site).strip() for site in race.sites]
    assert len(race.sites) == 2


def held_by_an_object():
    holder = SimpleNamespace(stream=torch.cuda.Stream())
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(holder.stream):
        x.sum()


def second_of_a_name():
    x = torch.ones(4, device="cuda")
    for _ in range(2):
        side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x.sum()


def freed_out_of_a_dict():
    side = torch.cuda.Stream()
    batch = {"x": torch.ones(4, device="cuda")}
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        batch["x"].sum()
    del batch
    torch.zeros(4, device="cuda")


def freed_out_of_a_tuple():
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
    best = x.topk(4)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        best.values.sum()
    del best
    torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")


@pytest.mark.parametrize(
    ("program", "call"),
    [
        (freed_out_of_a_tuple, "`<the tensor of 'sum'>.record_stream(side)`"),
        (held_by_an_object, "`<stream 'holder'>.wait_stream("),
        (second_of_a_name, "`<stream 'side_2'>.wait_stream("),
        (freed_out_of_a_dict, "`<the tensor of 'sum'>.record_stream(side)`"),
    ],
)
def test_a_fix_leaves_a_blank_where_no_variable_has_the_method(program, call):
    [finding] = ag.check_torch(program).findings
    assert call in finding.fix


def test_own_lines_stop_at_a_boundary_unless_asked_to_look_beyond() -> None:
    lines = source.OwnLines(())

    def ask() -> tuple[object, object]:
        __tracebackhide__ = True
        return lines.nearest(), lines.beyond_boundary()

    @source.boundary
    def worker() -> tuple[object, object]:
        return ask()

    assert worker() == (False, (__file__, sys._getframe().f_lineno))
    assert ask()[0] == (__file__, sys._getframe().f_lineno)
