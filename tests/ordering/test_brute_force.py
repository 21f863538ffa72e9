import pytest

from asyncgert.device.checking import Checking
from asyncgert.ordering import clocks, wording
from asyncgert.ordering.bits import Bit, FlagBit
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.happens_before import HappensBefore
from asyncgert.ordering.history import History
from asyncgert.ordering.reuse import Leftover, Pool, Pools
from asyncgert.ranges import RangeMap
from tests.helpers import plant
from tests.ordering.soak import compare
from tests.ordering.support import on_new_loop

PROGRAMS = 2000


def test_the_checker_agrees_with_brute_force_and_its_fixes_work():
    seen = on_new_loop(compare(range(PROGRAMS)))
    assert seen["programs"] == PROGRAMS
    assert PROGRAMS / 4 < seen["clean"] < PROGRAMS * 0.85
    kinds = "race", "early reuse", "late use", "lost-signal", "stranded wait", "deadlock"
    assert min(seen[kind] for kind in (*kinds, "needless-wait", "empty-wait")) >= 20


PLANTED = {
    "bytes that only touch overlap": (RangeMap._window, "[1] > start", "[1] >= start"),
    "a write wipes the rest of a span": (RangeMap.assign, "if high > stop:", "if False:"),
    "a read displaces a parallel one": (
        History.access,
        "if spans and spans.unordered(ranges, step):",
        "if False:",
    ),
    "a sweep forgets too much": (History._sweep, "if not span[2].is_settled", "if False"),
    "order is not transitive": (clocks.CheckedOp.learn_from, "advance(clock,", "advance({},"),
    "a wait takes the other clock whole": (
        clocks.CheckedOp.learn_from,
        "earlier.knows(*self.origin)",
        "True",
    ),
    "a join loses a page": (clocks._join_books, "page | ahead", "page"),
    "a notify gives no order": (Checking.finished, "if _waits_for_bit(op)", "if False"),
    "a query gives no order": (Checking.submitted, "in op.after]", 'in op.after if kind != "query"]'),
    "a callback is judged before it runs": (
        Checking._enqueued,
        'held = op.kind == "callback"',
        "held = False",
    ),
    "closed streams are forgotten": (Checking.closed, "self._last_of_closed.append(lane.last)", "pass"),
    "held steps learn from the later host": (HappensBefore.settle, "unplaced[0].clock", "self._host_clock"),
    "record_stream covers nothing": (Leftover.is_covered.fget, "op.follows(self.use)", "False"),
    "record_stream covers everything": (Leftover.is_covered.fget, "op.follows(self.use)", "True"),
    "a pool forgets too much": (Pool._compact, "kept[::-1]", "[]"),
    "a closed pool is shared with nobody": (Pools.allocate, ", self._shared:", ",:"),
    "any wait separates two records": (
        Bit.judge,
        "any(map(op.follows, self._clears.values()))",
        "self._clears",
    ),
    "no record saves a wait": (FlagBit._recorded, "if not record.follows(reset.step)", "if True"),
    "a reset follows every earlier wait": (FlagBit._was_reset, "self._suspect(waiter, reset)", "pass"),
    "a wait that was once needless always is": (
        Checker._judge,
        "self.needed.add(op.name, op.site)",
        "pass",
    ),
    "the fix waits for the wrong stream": (wording._order, "first.stream.name", "second.stream.name"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_the_comparison_catches_a_planted_bug(bug, monkeypatch):
    plant(monkeypatch, *PLANTED[bug])
    with pytest.raises(AssertionError, match=r"not real|missed|not fixed|needed after all"):
        on_new_loop(compare(range(PROGRAMS), rerun_every=PROGRAMS))
