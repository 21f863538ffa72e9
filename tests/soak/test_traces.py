import pytest

from asyncgert.trace import reading
from tests.helpers import plant
from tests.soak.traces import soak


def test_a_short_soak(tmp_path):
    fates = soak(range(400), tmp_path)
    assert len(fates) == 4 and min(fates.values()) >= 5, fates


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (reading._details, "args.take(key, _DETAILS.get(key, _DETAIL))", "args.values.get(key)"),
        (reading._spans, "0 <= value < len(slices)", "0 <= value"),
        (reading._spans, '"virtual", start)', '"virtual", 0)'),
        (reading._slice, "end < start", "False"),
    ],
    ids=["unchecked details", "a link to nothing", "spans out of order", "a negative duration"],
)
def test_the_soak_finds_a_planted_bug(tmp_path, monkeypatch, function, right, wrong):
    plant(monkeypatch, function, right, wrong)
    with pytest.raises(Exception, match="To repeat: python"):
        soak(range(400), tmp_path)
