"""Compares programs with peers, collectives and graphs with brute force.

`python -m tests.ordering.peer_soak COUNT [FIRST]` runs that many. For each program:

- every finding is real, and for each buffer each kind of bug that it has is found;
- a hang, a mismatch or an illegal capture is reported if, and only if, there is one;
- a fix that adds order removes its bug, and the waits that are called needless can go;
- if it is clean, each launch reads what it does in a serial run;
- if it has replays, the same work enqueued directly gets the same verdict and values.
"""

import itertools
import sys
from dataclasses import replace

import numpy as np

from tests.ordering.hangs import hangs
from tests.ordering.peer_programs import PeerGenerator
from tests.ordering.pool_rules import POOL_KINDS, TruthWithGraphs
from tests.ordering.programs import device_of
from tests.ordering.running import run
from tests.ordering.serial import inputs_of_launches
from tests.ordering.soak import apply, campaign, for_each_program
from tests.ordering.unrolling import Unrolled


async def compare(seeds):
    return await for_each_program(seeds, PeerGenerator, compare_one)


async def compare_one(program, seen, seed=0):
    whole = Unrolled(program)
    outcome = await run(program)
    assert whole.illegal not in program.calls[: outcome.calls_made], f"missed: illegal {whole.illegal}"
    stopped_at = program.calls[outcome.calls_made] if outcome.calls_made < len(program.calls) else None
    unrolled = whole
    if stopped_at is not whole.illegal:
        unrolled = Unrolled(program := replace(program, calls=program.calls[: outcome.calls_made]))
    truth = TruthWithGraphs(program, unrolled, outcome)
    reported = classify(outcome, truth)
    has_hung = compare_hangs(outcome, truth, whole, stopped_at, seen)
    compare_mismatches(outcome, truth, has_hung)
    compare_blocks(program, truth)
    for (kind, calls), finding in reported.items():
        assert (kind, calls) in truth.pairs, f"not real: {finding}"
    seen.update({kind for kind, _ in reported})
    seen.update({finding.kind for finding in outcome.findings} & {"collective-mismatch", "illegal-capture"})
    seen.update(programs=1, clean=not outcome.findings)
    if not has_hung:  # what is behind a hang never ran, and is not judged
        require_all_found(truth, reported)
    if not has_hung and not stopped_at:
        apply_a_wait(program, outcome, reported, seen)
        seen["needless waits removed"] += remove_needless_waits(program, outcome, truth)
    if not outcome.findings:
        verbs = {call.verb for call in unrolled.program.calls}
        seen.update(f"clean, with a {verb}" for verb in verbs & {"collective", "replay"})
        seen["clean, with a collective in a replay"] += any(call.requests for call in unrolled.replay_of)
        seen["values compared"] += compare_values(outcome, expected := inputs_of_launches(truth))
    if unrolled.ends and (direct := await run_directly(outcome, truth, stopped_at)):
        seen["replays compared with direct work"] += 1
        assert verdict(direct, truth, has_hung) == verdict(outcome, truth, has_hung), "not as direct work"
        if not outcome.findings:
            compare_values(direct, expected)


def classify(outcome, truth):
    """The findings about memory, by their kind in the terms of brute force and their calls."""
    reported = {}
    for finding in outcome.findings:
        if finding.kind in ("race", "use-after-free"):
            calls = outcome.calls(finding)
            if finding.kind == "race":
                kinds = "race", "race for a block", "unordered replays"
            else:
                kinds = "late use", "early reuse", "reuse in a replay", "overwritten"
            for kind in [kind for kind in kinds if (kind, calls) in truth.pairs] or kinds[:1]:
                reported[kind, calls] = finding
    return reported


def require_all_found(truth, reported):
    """At least one bug of each kind for each buffer. One finding stands for those on the same lines."""

    def lines(kind, calls):
        unrolled = truth.unrolled
        replays = frozenset(unrolled.replay_of[call] for call in calls if call in unrolled.replay_of)
        return kind, frozenset(unrolled.captured_as.get(call, call) for call in calls), replays

    listed = {lines(*each) for each in reported}
    found = {(kind, where) for kind, where, calls in truth.bugs if lines(kind, calls) in listed}
    # The checker forgets an access once a later one has replaced it, and reports those two if they race.
    has_race = any(
        kind == "unordered replays"
        or (kind not in ("late use", "overwritten") and where in truth.unrolled.graph_of)
        for kind, where in found
    )
    for kind, where, calls in truth.bugs:
        may_be_hidden = has_race and kind in ("race for a block", "overwritten")
        assert (kind, where) in found or may_be_hidden, f"missed: {kind} on {where}, {calls}"


def apply_a_wait(program, outcome, reported, seen):
    """Of the fixes that add order. One may hang, if another rank needs what it holds back."""
    for (kind, calls), finding in reported.items():
        if finding.edit.action in ("wait_stream", "wait_event", "record_stream"):
            unrolled = Unrolled(fixed := apply(finding.edit, program, outcome))
            if unrolled.illegal:  # as for work that runs at once, while another stream is being captured
                seen["fix that a capture refuses"] += 1
                return
            assert (kind, calls) not in TruthWithGraphs(fixed, unrolled, outcome).pairs, (
                f"not fixed: {finding}"
            )
            seen["fix that would hang" if hangs(unrolled.program) else "fix that works"] += 1
            return


def remove_needless_waits(program, outcome, truth):
    needless = {outcome.calls(w)[0] for w in outcome.warnings if w.kind == "needless-wait"}
    if needless:
        leaner = replace(program, calls=[call for call in program.calls if call not in needless])
        assert TruthWithGraphs(leaner, Unrolled(leaner), outcome).bugs == truth.bugs, (
            f"needed after all: {needless}"
        )
    return len(needless)


def compare_hangs(outcome, truth, whole, stopped_at, seen):
    """Returns whether some stream got stuck."""
    kinds = [finding.kind for finding in outcome.findings]
    deadlocks = [finding for finding in outcome.findings if finding.kind == "deadlock"]
    stuck_at, has_cycle = hangs(whole.program), truth.meetings.have_a_cycle()
    assert deadlocks or not (stuck_at or has_cycle), "missed: a hang"
    assert stuck_at or has_cycle or not deadlocks, f"not real: {deadlocks[0]}"
    if stopped_at is whole.illegal:
        assert stuck_at <= {None}, f"missed: the host is stuck at {stuck_at}"
        assert ("illegal-capture" in kinds) == bool(stopped_at), f"missed, or not real: illegal {stopped_at}"
    else:
        assert stuck_at == {stopped_at} or (stuck_at and stopped_at.verb == "query"), (
            f"not real: {stopped_at}"
        )
        assert "illegal-capture" not in kinds, f"not real: illegal {stopped_at}"
    cycles = [finding for finding in deadlocks if "in different orders" in finding.message]
    for finding in cycles:
        calls = outcome.calls(finding)
        firsts, thens = ([truth.meetings.of[call, 0] for call in calls[i::2]] for i in (0, 1))
        assert set(firsts) == set(thens), f"not real: {finding}"
        for first, then in zip(calls[::2], calls[1::2], strict=True):
            assert device_of(first.stream) == device_of(then.stream), f"not real: {finding}"
            assert truth.position[first] < truth.position[then], f"not real: {finding}"
    seen.update({"hang": bool(stuck_at), "cycle of calls that got through": has_cycle and not stuck_at})
    return bool(stuck_at)


def compare_mismatches(outcome, truth, has_hung):
    reported = {frozenset(outcome.calls(f)) for f in outcome.findings if f.kind == "collective-mismatch"}
    real = [meeting for meeting in truth.meetings.all if meeting.is_mismatched]
    assert reported <= {frozenset(meeting.calls) for meeting in real}, "not real: a mismatch"
    complete = {frozenset(meeting.calls) for meeting in real if meeting.is_complete}
    captured = truth.unrolled.captured_as  # a mismatch that comes again in a later replay may be listed once
    lines = [
        {frozenset(captured.get(call, call) for call in calls) for calls in each}
        for each in (complete, reported)
    ]
    assert lines[0] <= lines[1], "missed: a mismatch"
    if not has_hung and truth.unrolled.illegal is None:
        assert bool(outcome.errors) == bool(complete), "missed, or not real: the error of a mismatch"


def compare_blocks(program, truth):
    """A block of a graph's pool goes only to that pool, and only when its buffer has been freed."""
    graph_of, position = truth.unrolled.graph_of, truth.source_position
    allocs = {
        call.target: call for call in program.calls if call.verb == "alloc" and call.target in truth.block
    }
    for old, new in itertools.combinations(allocs, 2):
        if old in graph_of and truth.block[old] == truth.block[new]:
            wrong = f"not real: {new} has the block of {old}"
            assert new in graph_of and program.pools[graph_of[new]] == program.pools[graph_of[old]], wrong
            assert old in truth.frees, wrong
            between = program.calls[position[truth.frees[old]] : position[allocs[new]]]
            assert between, wrong
            if old in truth.unrolled.marked:
                assert any(call.verb in ("capture", "end_capture") for call in between), wrong


def compare_values(outcome, expected):
    """Returns how many were known."""
    assert outcome.inputs.keys() == expected.keys(), "wrong value: other launches ran"
    want, got = (
        np.concatenate([[], *(array for value in expected for reads in inputs[value] for array in reads)])
        for inputs in (expected, outcome.inputs)
    )
    known = ~np.isnan(want)
    assert want.shape == got.shape and np.allclose(got[known], want[known]), f"wrong value: {got} for {want}"
    return int(known.sum())


async def run_directly(outcome, truth, stopped_at):
    """None if the verdict depends on what only graphs have, or on a query that got another answer."""
    unrolled = truth.unrolled
    if any(
        kind in POOL_KINDS or (kind == "late use" and where in unrolled.graph_of)
        for kind, where, _ in truth.bugs
    ):
        return None
    if any(kind in POOL_KINDS for kind, _ in classify(outcome, truth)):  # real, though it need not be found
        return None
    if stopped_at or any(len({terms[-1] for terms in meeting.terms}) > 1 for meeting in truth.meetings.all):
        return None
    direct = await run(unrolled.runnable())
    return direct if direct.true_queries == outcome.true_queries else None


def verdict(outcome, truth, has_hung):
    """The kinds of finding, and the buffers that they are about."""
    if has_hung:
        return any(finding.kind == "deadlock" for finding in outcome.findings)
    reported = classify(outcome, truth)
    about = {(kind, where) for kind, where, calls in truth.bugs if (kind, calls) in reported}
    return {finding.kind for finding in outcome.findings}, about


if __name__ == "__main__":
    campaign(compare, *map(int, sys.argv[1:]))
