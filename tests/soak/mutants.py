"""Bugs in the trace's reader, which the soak must find. `make mutants` runs these."""

import pytest

from asyncgert.trace import reading
from tests.helpers import plant
from tests.soak.traces import soak


@pytest.mark.parametrize(
    "bug",
    [
        (reading._spans, "0 <= value < len(slices)", "0 <= value"),
        (reading._slice, "if end < start:", "if False:"),
    ],
    ids=["a link to nothing", "a negative duration"],
)
def test_the_soak_finds(tmp_path, monkeypatch, bug):
    plant(monkeypatch, *bug)
    with pytest.raises(Exception, match="To repeat: python"):
        soak(range(400), tmp_path)
