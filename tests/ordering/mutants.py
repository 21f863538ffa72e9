"""Bugs that are planted by editing the checker's source. `make mutants` runs them."""

import pytest

from asyncgert.device.checking import Checking
from asyncgert.ordering import clocks, wording
from asyncgert.ordering.bits import Bit, FlagBit, NotifyBit
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.happens_before import HappensBefore
from asyncgert.ordering.history import History
from asyncgert.ordering.reuse import FreedUse, Pool, Pools
from asyncgert.ranges import RangeMap
from tests.helpers import plant
from tests.ordering.support import on_new_loop
from tests.ordering.test_brute_force import assert_caught
from tests.ordering.test_signals import compare_with_every_interleaving

PLANTED = {
    "bytes that only touch overlap": (RangeMap._window, "[1] > start", "[1] >= start"),
    "a write wipes the rest of a range": (RangeMap.assign, "if high > stop:", "if False:"),
    "a read displaces a parallel one": (
        History.access,
        "if accesses and accesses.unordered(ranges, op):",
        "if False:",
    ),
    "a sweep forgets too much": (History._sweep, "in accesses if not op.is_settled", "in accesses if False"),
    "order is not transitive": (clocks.CheckedOp.learn_from, "advance(clock,", "advance({},"),
    "a wait takes the other clock whole": (
        clocks.CheckedOp.learn_from,
        "earlier.knows(*self.origin)",
        "True",
    ),
    "a join loses a page": (clocks._join_books, "page | ahead", "page"),
    "a notify gives no order": (Checking.finished, "if _waits_for_bit(op, checked)", "if False"),
    "a query gives no order": (Checking.submitted, "in op.after]", 'in op.after if kind != "query"]'),
    "a callback is judged before it runs": (
        Checking._enqueued,
        'held = op.kind == "callback"',
        "held = False",
    ),
    "closed streams are forgotten": (Checking.still_needs_stream, "return not (", "return False and ("),
    "held ops learn from the later host": (HappensBefore.settle, "unplaced[0].clock", "self._host_clock"),
    "record_stream covers nothing": (FreedUse.is_covered.fget, "op.follows(self.use)", "False"),
    "record_stream covers everything": (FreedUse.is_covered.fget, "op.follows(self.use)", "True"),
    "a pool forgets too much": (Pool._sweep, "kept[::-1]", "[]"),
    "a closed pool is shared with nobody": (Pools.allocate, ", self._shared:", ",:"),
    "any wait separates two records": (
        Bit.judge,
        "any(map(op.follows, self._clears.values()))",
        "self._clears",
    ),
    "no record saves a wait": (FlagBit._recorded, "if not record.follows(reset.op)", "if True"),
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
    assert_caught()


@pytest.mark.parametrize(
    ("bit", "bug"),
    [
        ("flag", (FlagBit._passed, "if self._resets:", "if False:")),
        ("flag", (FlagBit._suspect, "not reset.op.follows(wait)", "True")),
        ("notify", (NotifyBit.released, "wait.is_reached_after(taken[1])", "False")),
    ],
    ids=["an earlier reset is harmless", "every reset strands", "every wait may take a record"],
)
def test_every_interleaving_catches_a_planted_bug(bit, bug, monkeypatch):
    plant(monkeypatch, *bug)
    with pytest.raises(AssertionError, match=r"can(not)? hang"):
        on_new_loop(compare_with_every_interleaving(bit))
