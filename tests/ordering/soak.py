"""Compares the checker with brute force. `python -m tests.ordering.soak COUNT` runs that many programs."""

import asyncio
import gc
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

from asyncgert.ordering import clocks, history, reuse
from tests.ordering.brute_force import Truth
from tests.ordering.programs import Call, Generator, is_bit, run

# Small programs never fill a page, a history or a pool, so every other batch runs with tiny ones.
TINY = [(clocks, "_PAGE_SIZE", 2), (history, "_SWEEP_EVERY", 1), (reuse, "_COMPACT_AT", 0)]
BATCH = 50


async def compare(count, rerun_every=1):
    """Brute force judges every fix. Those of one program in `rerun_every` also run on the device again."""
    seen = Counter()
    for start in range(0, count, BATCH):
        with ExitStack() as stack:
            for setting in TINY if start // BATCH % 2 else ():
                stack.enter_context(patch.object(*setting))
            for seed in range(start, min(start + BATCH, count)):
                program = Generator(seed).program()
                try:
                    await compare_one(program, seen, rerun=seed % rerun_every == 0)
                except AssertionError as error:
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
    for (kind, calls), finding in reported.items():
        assert calls in truth.bugs[kind], f"not real: {finding}"
    if deadlocked:  # what is behind the stuck wait never ran, and is not judged
        return
    for kind, bugs in truth.bugs.items():
        assert not bugs or any(found == kind for found, _ in reported), f"missed: {kind} {bugs}"
    empty = {outcome.calls(warning)[0].target for warning in outcome.warnings if warning.kind == "empty-wait"}
    assert empty == {wait.target for wait in truth.empty_waits}

    for (kind, calls), finding in reported.items():
        fixed = apply(finding.edit, program, outcome)
        assert calls not in judge(fixed, outcome).bugs[kind], f"not fixed: {finding}"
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
        assert all(calls in truth.bugs[kind] for kind, calls in classify(await run(leaner)))


def judge(program, outcome):
    return Truth(program, outcome.released_by, outcome.true_queries)


def classify(outcome):
    reported = {}
    for finding in outcome.findings:
        kind = finding.kind
        if kind == "use-after-free":
            kind = "late use" if len(finding.ops) == 2 else "early reuse"
        if kind != "deadlock":
            reported[kind, outcome.calls(finding)] = finding
    return reported


def apply(edit, program, outcome):
    """Change the program as the fix says."""
    calls = list(program.calls)
    before, after = outcome.call_of[edit.before.op_id], edit.after and outcome.call_of[edit.after.op_id]
    ahead, behind = {
        "wait_stream": (Call("wait_stream", edit.stream, edit.target), None),
        "wait_event": (Call("wait", edit.stream, "done"), Call("record", edit.target, "done")),
        "synchronize_stream": (Call("synchronize", None, edit.target), None),
        "synchronize_event": (Call("synchronize", None, "done"), Call("record", edit.target, "done")),
        "record_stream": (None, Call("record_stream", edit.stream, edit.target)),
        "move_free": (None, before),
        "second_notify": (Call("record", edit.stream, f"{edit.target} 2"), None),
    }[edit.action]
    if ahead:
        calls.insert(calls.index(before), ahead)
    if edit.action in ("move_free", "second_notify"):
        calls.remove(before)
    if behind:
        calls.insert(calls.index(after) + 1, behind)
    return replace(program, calls=calls)


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(50_000)
    seen = asyncio.run(compare(int(sys.argv[1]), rerun_every=25))
    print(
        "The checker agrees with brute force.",
        *(f"{n:>9,} {what}" for what, n in seen.most_common()),
        sep="\n",
    )
