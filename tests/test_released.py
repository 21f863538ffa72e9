"""Traces and schedule strings that a release saved still open, whole. Never save those files again."""

import json
from pathlib import Path

import pytest

import asyncgert as ag
from tests.released import scenarios

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("released/*/schedules.json"))


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        pytest.param(name, saved, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, saved in read(release / "schedules.json").items()
    ],
)
def test_a_saved_schedule_replays_the_same_run(name, saved):
    program = getattr(scenarios, name)
    assert len({run["log"] for run in saved.values()}) > 1
    assert {schedule: scenarios.outcome(program, schedule) for schedule in saved} == saved


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_saved_trace_opens_whole(release):
    contents = scenarios.contents(ag.Trace.load(release / "trace.json"))
    assert json.loads(json.dumps(contents)) == read(release / "trace-contents.json")
