"""Bugs that are planted by editing the explorer's source. `make mutants` runs them."""

import pytest

from asyncgert.explorer.choices import Follow
from asyncgert.explorer.schedule import Schedule
from tests.helpers import plant
from tests.soak.schedules import soak


@pytest.mark.parametrize(
    ("function", "right", "wrong", "error"),
    [
        (Schedule.parse.__func__, "str(schedule) == bare", "True", AssertionError),
        (Schedule.parse.__func__, "{type(text).__name__}", "{text}", (ValueError, AssertionError)),
        (Schedule.parse.__func__, "[^-.0-9a-z]", r"[^-.\da-z]", AssertionError),
        (Follow.choose, "option < len(options)", "True", IndexError),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, function, right, wrong, error):
    plant(monkeypatch, function, right, wrong)
    with pytest.raises(error, match="repeat it with"):
        soak(1000)
