"""Bugs in the trace's reader and in serving, which the soaks must find. `make mutants` runs these."""

import pytest

from asyncgert.runtime.each import Results
from asyncgert.scheduler.batches import SharedBatch
from asyncgert.scheduler.limits import Entry
from asyncgert.scheduler.producer import Producer
from asyncgert.scheduler.rates import RatedKey
from asyncgert.trace import reading
from tests.helpers import plant
from tests.soak import runs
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


SERVING_BUGS = {
    "hold one key": (Entry.__init__, "else limit.holders", "else limit.holders + 1"),
    "overdrawn": (RatedKey.take, "level - units", "level - min(units, 1)"),
    "another's": (SharedBatch.hand_out, "entries[index]", "entries[-index]"),
    "generator": (
        Producer._close,
        "await items.aclose()",
        "self.run.loop.call_later(1, id, items)",
    ),
    "an item was lost": (Results.__anext__, "if not self._tasks:", "if -1 not in self._tasks:"),
}


@pytest.mark.parametrize("complaint", SERVING_BUGS)
@pytest.mark.filterwarnings("ignore")  # a soak that fails leaves its other clients unfinished
def test_the_troubled_runs_find(monkeypatch, complaint):
    plant(monkeypatch, *SERVING_BUGS[complaint])
    with pytest.raises(AssertionError, match=complaint):
        runs.run_ticking(runs.soak(2000))
