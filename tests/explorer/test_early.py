"""Strings that the first release saved in `early.json` replay under its rules. Never save that file again."""

import json
import sys
from pathlib import Path

import pytest

from tests.explorer import early
from tests.released.scenarios import outcome

SAVED = json.loads(Path(__file__).with_name("early.json").read_text())


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="asyncio itself takes other turns there")
@pytest.mark.parametrize("name", SAVED)
def test_sleeps_clocks_draws_and_threads_add_no_choice_to_an_old_string(name):
    saved = SAVED[name]
    assert len(set(saved.values())) > 1
    assert {schedule: outcome(getattr(early, name), schedule)["log"] for schedule in saved} == saved
