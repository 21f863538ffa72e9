import pytest

from asyncgert.explorer.choices import Follow
from tests.soak.schedules import REFUSALS, soak


def test_a_sample_meets_every_verdict():
    assert soak(120).keys() == {*REFUSALS, "replayed"}


def test_a_replay_that_takes_an_option_that_is_not_there_is_caught(monkeypatch):
    monkeypatch.setattr(Follow, "choose", lambda self, position, *_: self._departures.get(position, 0))
    with pytest.raises(IndexError, match="repeat it with"):
        soak(1000)
