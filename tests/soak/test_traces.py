import pytest

from asyncgert.trace import reading
from asyncgert.trace.model import CLOCKS
from tests.soak.traces import soak


def test_a_short_soak(tmp_path):
    fates = soak(range(400), tmp_path)
    assert len(fates) == 4 and min(fates.values()) >= 5, fates


@pytest.mark.parametrize(
    ("seam", "bug"),
    [
        ("_details", lambda kind, args: {key: value for key, value in args.values.items() if key != "label"}),
        ("_rank", lambda span: CLOCKS[span.kind] == "virtual"),
    ],
    ids=["unchecked details", "spans out of order"],
)
def test_the_soak_finds_a_planted_bug(tmp_path, monkeypatch, seam, bug):
    monkeypatch.setattr(reading, seam, bug)
    with pytest.raises(Exception, match="To repeat: python"):
        soak(range(400), tmp_path)
