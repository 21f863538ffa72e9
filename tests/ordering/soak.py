"""Compares the checker with brute force. `python -m tests.ordering.soak COUNT` runs that many programs."""

import asyncio
import gc
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing import Pool
from unittest.mock import patch

from asyncgert.ordering import bits, clocks, history, ledger, reuse
from tests.ordering.brute_force import Truth
from tests.ordering.programs import Call, Generator, is_bit
from tests.ordering.running import run

# Small programs never fill a page, a history or a pool, so every other batch runs with tiny ones.
TINY = [(clocks, "_PAGE_SIZE", 2), (history, "_SWEEP_EVERY", 1), (reuse, "_SWEEP_EVERY", 0)]
TINY += [(bits, "_SWEEP_EVERY", 0)]
BATCH = 50
SHARE = 5_000  # for one process at a time


async def compare(seeds, rerun_every=1):
    """Brute force judges every fix. Those of one program in `rerun_every` also run on the device again."""
    return await for_each_program(
        seeds, Generator, lambda program, seen, seed: compare_one(program, seen, seed % rerun_every == 0)
    )


async def for_each_program(seeds, generator, compare_one):
    seen = Counter()
    for start in seeds[::BATCH]:
        with ExitStack() as stack:
            # All calls share one source line here, so a long program would reach the limit.
            stack.enter_context(patch.object(ledger, "MOST_PER_PLACE", sys.maxsize))
            for setting in TINY if start // BATCH % 2 else ():
                stack.enter_context(patch.object(*setting))
            for seed in range(start, min(start + BATCH, seeds.stop)):
                program = generator(seed).program()
                try:
                    await compare_one(program, seen, seed)
                except Exception as error:
                    error.add_note(
                        "\n".join([f"program {seed}, {program.profile}:", *map(str, program.calls)])
                    )
                    raise
    return seen


async def compare_one(program, seen, rerun):
    outcome = await run(program)
    program = replace(program, calls=program.calls[: outcome.calls_made])
    truth, reported = judge(program, outcome), classify(outcome)
    deadlocked = any(finding.kind == "deadlock" for finding in outcome.findings)
    seen.update({kind for kind, _ in reported} | {warning.kind for warning in outcome.warnings})
    seen.update(programs=1, clean=not outcome.findings, deadlock=deadlocked, pairs=len(reported))
    merges = [calls for kind, where, calls in truth.bugs if (kind, where) == ("lost-signal", "flag")]
    if merges and truth.has_early_waits:  # records that merge have no oldest, so the rules leave a choice
        assert deadlocked or any(("lost-signal", calls) in reported for calls in merges), "missed: a merge"
        return
    for (kind, calls), finding in reported.items():
        assert (kind, calls) in truth.pairs, f"not real: {finding}"
    if deadlocked:  # what is behind the stuck wait never ran, and is not judged
        return
    found = {(kind, where) for kind, where, calls in truth.bugs if (kind, calls) in reported}
    if ("lost-signal", "flag") in found:  # records that merge are to be mended first
        found.add(("stranded wait", "flag"))
    for kind, where, calls in truth.bugs:  # at least one of each kind, for each buffer and each bit
        assert (kind, where) in found, f"missed: {kind} on {where}, {calls}"
    empty = {outcome.calls(warning)[0].target for warning in outcome.warnings if warning.kind == "empty-wait"}
    assert empty == {wait.target for wait in truth.empty_waits}

    for (kind, calls), finding in reported.items():
        fixed = apply(finding.edit, program, outcome)
        assert (kind, calls) not in judge(fixed, outcome).pairs, f"not fixed: {finding}"
        if rerun:
            assert (kind, calls) not in classify(await run(fixed)), f"still reported: {finding}"
    await remove_needless_waits(program, outcome, truth, rerun)


async def remove_needless_waits(program, outcome, truth, rerun):
    # All waits share one source line here, so a warning stands for every wait of its name.
    needless = {
        outcome.calls(warning)[0].target for warning in outcome.warnings if warning.kind == "needless-wait"
    }
    if not needless:
        return
    kept = [call for call in program.calls if not (call.verb.startswith("wait") and call.target in needless)]
    leaner = replace(program, calls=kept)
    assert judge(leaner, outcome).bugs == truth.bugs, f"needed after all: {needless}"
    timing_matters = any(
        call.verb == "query" or (call.verb == "wait" and is_bit(call.target)) for call in kept
    )
    if rerun and not timing_matters:
        assert classify(await run(leaner)).keys() <= truth.pairs


def judge(program, outcome):
    return Truth(program, outcome.released_by, outcome.true_queries)


def classify(outcome):
    reported = {}
    for finding in outcome.findings:
        kind = finding.kind
        if kind == "use-after-free":
            kind = "late use" if len(finding.ops) == 2 else "early reuse"
        elif kind == "lost-signal" and len(finding.ops) == 3:
            kind = "stranded wait" if finding.ops[1].startswith("reset") else "taken record"
        # A taken record depends on pairings that this run did not have. test_signals.py tries them all.
        if kind not in ("deadlock", "taken record"):
            reported[kind, outcome.calls(finding)] = finding
    return reported


def apply(edit, program, outcome):
    """Change the program as the fix says."""
    calls = list(program.calls)
    before, after = outcome.written_call(edit.before), edit.after and outcome.written_call(edit.after)
    ahead, behind = {
        "wait_stream": (Call("wait_stream", edit.stream, edit.target), None),
        "wait_event": (Call("wait", edit.stream, "done"), Call("record", edit.target, "done")),
        "synchronize_stream": (Call("synchronize", None, edit.target), None),
        "synchronize_event": (Call("synchronize", None, "done"), Call("record", edit.target, "done")),
        "record_stream": (None, Call("record_stream", edit.stream, edit.target)),
        "move_free": (None, before),
        "move_reset": (None, before),
        "move_reset_and_wait": (None, before),
        "second_notify": (Call("record", edit.stream, f"{edit.target} 2"), None),
    }[edit.action]
    if ahead:
        calls.insert(calls.index(before), ahead)
    if edit.action.startswith("move") or edit.action == "second_notify":
        calls.remove(before)
    if behind:
        calls.insert(calls.index(after) + 1, behind)
    if edit.action == "move_reset_and_wait":
        calls.insert(calls.index(before), Call("wait_stream", edit.stream, edit.target))
    return replace(program, calls=calls)


def compare_share(compare, seeds):
    gc.freeze()
    gc.set_threshold(50_000)
    return asyncio.run(compare(seeds))


def campaign(compare, count, first=0):
    """On all cores. It prints how many programs had each verdict."""
    seeds, total = range(first, first + count), Counter()
    with Pool() as pool:
        shares = [seeds[i : i + SHARE] for i in range(0, count, SHARE)]
        for seen in pool.imap(partial(compare_share, compare), shares):
            total += seen
            print(f"{total['programs']:,} programs agree with brute force", flush=True)
    print(*(f"{count:>11,} {what}" for what, count in total.most_common()), sep="\n")


if __name__ == "__main__":
    campaign(partial(compare, rerun_every=50), *map(int, sys.argv[1:]))
