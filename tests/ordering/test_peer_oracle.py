import pytest

from asyncgert.device.checking import Checking
from asyncgert.device.collectives.calls import Call
from asyncgert.device.collectives.meeting import Meeting
from asyncgert.ordering.collectives import CallOrder
from asyncgert.ordering.graph_pools import GraphMemory, Replay
from tests.ordering.peer_soak import compare
from tests.ordering.pool_rules import POOL_KINDS
from tests.ordering.support import on_new_loop

PROGRAMS = 800


def test_programs_with_peers_collectives_and_graphs_agree_with_brute_force():
    seen = on_new_loop(compare(range(PROGRAMS)))
    assert seen["programs"] == PROGRAMS
    assert PROGRAMS / 4 < seen["clean"] < PROGRAMS * 0.75
    kinds = "race", "early reuse", "late use", "collective-mismatch", "illegal-capture", *POOL_KINDS
    assert min(seen[kind] for kind in (*kinds, "hang", "cycle of calls that got through")) >= 5
    checks = "clean, with a collective in a replay", "replays compared with direct work", "fix that works"
    assert min(seen[check] for check in checks) >= 40
    assert seen["values compared"] > 10 * PROGRAMS


@pytest.mark.parametrize("seed", [50_785, 149_959, 152_474, 197_358])
def test_a_program_in_which_another_pools_replay_races_for_a_block(seed):
    assert on_new_loop(compare(range(seed, seed + 1)))["race for a block"] == 1


def assert_caught(programs=PROGRAMS):
    with pytest.raises(AssertionError, match=r"not real|missed|wrong value|not as direct|not fixed"):
        on_new_loop(compare(range(programs)))


# mutants.py has many more, and finer ones.
PLANTED = {
    "a collective gives no order": (Call, "sources", lambda self, rank, size: []),
    "a collective delivers nothing": (Meeting, "deliver", lambda self, seat: None),
    "a mismatch is not listed": (Checking, "bug_was_found", lambda self, finding: None),
    "calls may come in any order": (CallOrder, "called", lambda self, meeting, device: None),
    "a replay frees nothing": (Replay, "free", lambda self, memory: None),
    "no output is overwritten": (GraphMemory, "overwriter", lambda self, ranges: None),
}


@pytest.mark.parametrize("bug", PLANTED)
@pytest.mark.interpreted
def test_the_comparison_catches_a_planted_bug(bug, monkeypatch):
    monkeypatch.setattr(*PLANTED[bug])
    assert_caught()
