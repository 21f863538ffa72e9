"""What a release offered is still there, and what it saved still opens. Never save those files again."""

import json
import re
import sys
from pathlib import Path

import pytest

import asyncgert as ag
from tests import api_page
from tests.released import scenarios

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("released/*/schedules.json"))
# From Python 3.14, asyncio itself takes other turns, so a release saves a second set there.
SCHEDULES = "schedules-3.14.json" if sys.version_info >= (3, 14) else "schedules.json"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        pytest.param(name, saved, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, saved in read(release / SCHEDULES).items()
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


def surface(page):
    """Each name that an API page lists: `(class, member, None)`, and with each parameter in place of None."""
    found, section = set(), ""
    for line in page.splitlines():
        if line.startswith("#"):
            section = line.lstrip("# ")
        elif line.startswith("Attributes: "):
            found |= {(section, name, None) for name in re.findall(r"`(\w+)`", line)}
        elif match := re.match(r"(?:\| )?`(?:await )?\.?([\w.]+)(.*?)`( \||$)", line):
            parameters = re.findall(r"(?:^\(|, )\**(\w+)(?=[=,)])", match[2])
            found |= {(section, match[1], parameter) for parameter in [None, *parameters]}
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_name_and_parameter_is_still_there(release):
    released = surface((release / "api.md").read_text(encoding="utf-8"))
    assert {("ag.Stream", "launch", "duration"), ("ag.Span", "blocked_by", None)} <= released
    assert released - surface(api_page.render()) == set()
