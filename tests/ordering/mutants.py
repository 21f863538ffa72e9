"""Bugs that are planted by editing the checker's source. `make mutants` runs them."""

import pytest

from asyncgert import ranges
from asyncgert.device import capture
from asyncgert.device.checking import Checking
from asyncgert.device.checking.collectives import CollectiveChecking
from asyncgert.device.collectives import meeting
from asyncgert.device.collectives.calls import Call, disagreement
from asyncgert.device.collectives.communicator import Communicator
from asyncgert.device.memory.manager import DeviceMemory
from asyncgert.device.replay import CapturedGraph
from asyncgert.device.state import DeviceState
from asyncgert.ordering import clocks, wording
from asyncgert.ordering.bits import Bit, FlagBit, NotifyBit
from asyncgert.ordering.checker import Checker
from asyncgert.ordering.collectives import CallOrder
from asyncgert.ordering.graph_pools import CheckedPool, Replay
from asyncgert.ordering.happens_before import HappensBefore
from asyncgert.ordering.history import History
from asyncgert.ordering.reuse import FreedUse, Pool, Pools
from tests.helpers import plant
from tests.ordering import test_peer_oracle
from tests.ordering.support import on_new_loop
from tests.ordering.test_brute_force import assert_caught
from tests.ordering.test_signals import compare_with_every_interleaving

PLANTED = {
    "bytes that only touch overlap": (ranges._window, "[1] > start", "[1] >= start"),
    "a write wipes the rest of a range": (ranges.assign, "if high > stop:", "if False:"),
    "a read displaces a parallel one": (
        History.access,
        "if accesses and _unordered(accesses, ranges, op, False):",
        "if False:",
    ),
    "a sweep forgets too much": (History._sweep, "in accesses if not op.is_settled", "in accesses if False"),
    "order is not transitive": (clocks.CheckedOp.learn_from, "advance(clock,", "advance({},"),
    "a wait takes the other clock whole": (
        clocks.CheckedOp.learn_from,
        "earlier.knows(self.origin)",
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
    "a closed pool is shared with nobody": (Pools.allocate, ", self._shared[memory.pool.device]", ","),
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
    "the fix waits for the wrong stream": (
        wording._order,
        "stream, target, before",
        "stream, stream, before",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_the_comparison_catches_a_planted_bug(bug, monkeypatch):
    plant(monkeypatch, *PLANTED[bug])
    assert_caught()


WITH_PEERS = {
    "a broadcast orders all ranks": (Call.sources, "if self.kind in _FROM_ROOT:", "if False:"),
    "a reduce's root needs nobody": (Call.sources, "range(size) if", "[] if"),
    "a send follows its receive": (
        Call.sources,
        "else []\n    if self.kind in _FROM",
        "else [1]\n    if self.kind in _FROM",
    ),
    "a collective reads only at its end": (
        CollectiveChecking.called,
        "touch(start, op.reads, ())",
        "touch(start, (), ())",
    ),
    "a collective writes at its start": (CollectiveChecking.called, "op.reads, ())", "op.reads, op.writes)"),
    "a collective reads only at its start": (CollectiveChecking.called, "(end, op.reads,", "(end, (),"),
    "a write inside a batch is safe": (Checker._judge, "if op.interval is not None:", "if False:"),
    "a batch orders its transfers": (CollectiveChecking.called, "len(part.seats) > 1", "False"),
    "transfers count for the order of calls": (
        CollectiveChecking.called,
        "if not meeting.is_transfer:",
        "if True:",
    ),
    "a cycle of calls is passed over": (CallOrder._advance, "self._report_cycle(cycle)", "pass"),
    "roots may differ": (disagreement, "call.peer != first.peer", "False"),
    "a captured call may meet a direct one": (meeting.Meeting.mismatch, "in seats}) > 1", "in seats}) > 2"),
    "all ranks get the first share": (Communicator.reduce_scatter, "rank * part, (rank + 1) * part", "part"),
    "a synchronise waits for the peers": (
        DeviceState.last_operations,
        "*self.streams,",
        "*(s for peer in self.peers for s in peer.streams),",
    ),
    "a closed pool goes to the peers": (
        Pools.allocate,
        "self._shared[memory.pool.device]",
        "self._shared[0]",
    ),
    "a replay runs on one stream": (
        CapturedGraph.replay_on,
        "on = streams[step.branch]",
        "on = streams[step.branch] if streams[step.branch].device is not device else stream",
    ),
    "replays of a graph may overlap": (CapturedGraph._mark, "partial(_follow, self._last)", "None"),
    "a capture need not be joined": (capture.Capture.end, "if work is not None and", "if False and"),
    "a marked block is reused in its capture": (
        DeviceMemory._release_to_graphs,
        "and allocation.used_on",
        "and False",
    ),
    "a replay's frees are forgotten": (Replay.allocate, "len(freed_uses)", "0"),
    "a replay's uses outlast it": (
        CheckedPool.end_replay,
        "memory.last_uses, memory.inherited = {}, ()",
        "pass",
    ),
    "a graph overwrites only itself": (CheckedPool._overwrite, "!= memory.capture", "== memory.capture"),
    "a replay does not restore its output": (
        CheckedPool.access,
        "memory.overwritten.assign(ranges, None)",
        "pass",
    ),
    "an update in place reads nothing": (Checker._judge_in_graph_pools, ": access[2]", ": not access[2]"),
    "a block has one name": (
        Checker._judge_in_graph_pools,
        "memory.graph_pool.access(memory, ranges, op, writes)",
        "memory.graph_pool.access(memory, ranges, op, writes)[:0]",
    ),
}


@pytest.mark.parametrize("bug", WITH_PEERS)
def test_the_comparison_with_peers_catches_a_planted_bug(bug, monkeypatch):
    function = WITH_PEERS[bug][0]
    file = function.__code__.co_filename
    plant(monkeypatch, *WITH_PEERS[bug])
    function.__code__ = function.__code__.replace(co_filename=file)  # or findings would cite it as the user's
    test_peer_oracle.assert_caught(programs=3000)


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
