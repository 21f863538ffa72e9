import pytest

from asyncgert.ordering import clocks
from asyncgert.ordering.history import History
from asyncgert.ordering.ledger import NeededWaits
from asyncgert.ordering.reuse import FreedUse
from tests.ordering.soak import compare
from tests.ordering.support import on_new_loop

PROGRAMS = 2000


def test_the_checker_agrees_with_brute_force_and_its_fixes_work():
    seen = on_new_loop(compare(range(PROGRAMS)))
    assert seen["programs"] == PROGRAMS
    assert PROGRAMS / 4 < seen["clean"] < PROGRAMS * 0.85
    kinds = "race", "early reuse", "late use", "lost-signal", "stranded wait", "deadlock"
    assert min(seen[kind] for kind in (*kinds, "needless-wait", "empty-wait")) >= 20


def assert_caught():
    with pytest.raises(AssertionError, match=r"not real|missed|not fixed|needed after all"):
        on_new_loop(compare(range(PROGRAMS), rerun_every=PROGRAMS))


# mutants.py has many more, and finer ones.
PLANTED = {
    "a wait gives no order": (clocks.CheckedOp, "learn_from", lambda self, earlier: None),
    "a join keeps only one clock": (clocks, "join", lambda mine, theirs: mine),
    "a write is forgotten": (History, "_write", lambda self, ranges, op: ()),
    "record_stream covers everything": (FreedUse, "is_covered", True),
    "a wait that was once needless always is": (NeededWaits, "add", lambda self, name, site: None),
}


@pytest.mark.parametrize("bug", PLANTED)
@pytest.mark.interpreted
def test_the_comparison_catches_a_planted_bug(bug, monkeypatch):
    monkeypatch.setattr(*PLANTED[bug])
    assert_caught()
