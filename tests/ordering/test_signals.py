"""Waits that a reset may strand, and records that another wait may take."""

from collections import Counter
from dataclasses import replace

import pytest

import asyncgert as ag
from asyncgert.ordering.bits import FlagBit
from asyncgert.ordering.clocks import CheckedOp
from tests.ordering.hangs import can_hang, random_program
from tests.ordering.running import run
from tests.ordering.support import checked, listed, on_new_loop

STRANDED = ("lost-signal", "record go", "reset go", "wait go")


async def two_waiters(device, fixed=False):
    a, b, c, go = *map(device.stream, "abc"), device.event("go", kind="flag")
    a.launch(None, duration=5)
    a.record(go)
    c.launch(None, duration=1)
    c.wait(go)
    b.wait(go)
    if fixed:
        b.wait_stream(c)
    b.reset(go)
    await device.synchronize()


async def test_a_reset_that_may_strand_a_waiter_is_found_whether_or_not_the_run_hangs():
    verdicts = set()
    for seed in None, *range(20):
        device = await checked(two_waiters, seed=seed, wait_timeout=0)
        assert listed(device.findings).count(STRANDED) == 1
        verdicts.add(tuple(sorted(finding.kind for finding in device.findings)))
        twin = await checked(lambda device: two_waiters(device, fixed=True), seed=seed, wait_timeout=0)
        assert twin.findings == twin.warnings == []
    assert verdicts == {("lost-signal",), ("deadlock", "lost-signal")}


async def test_the_fix_makes_the_reset_wait_for_the_other_waiter():
    [finding] = (await checked(two_waiters)).findings
    assert "'go' may be reset before stream 'c' has passed its wait" in finding.message
    assert (finding.edit.stream, finding.edit.target, finding.edit.before.name) == ("b", "c", "reset go")


async def test_a_deadlock_names_the_reset():
    with pytest.raises(ag.DeadlockError, match=r"the reset at .* on stream 'a' cleared it"):
        async with ag.Device(wait_timeout=0) as device:
            a, go = device.stream("a"), device.event(kind="flag")
            a.record(go)
            a.reset(go)
            a.wait(go)


async def test_a_wait_may_pass_by_an_old_record_whose_reset_is_still_to_run():
    async def scenario(device, fixed):
        a, b, go, x = *map(device.stream, "ab"), device.event(kind="flag"), device.alloc(1)
        a.record(go)
        a.reset(go)
        if fixed:
            b.wait_stream(a)
        a.launch(None, writes=[x], name="fill")
        a.record(go)
        b.launch(None, duration=100)  # so that in this run the second record is the one
        b.wait(go)
        b.launch(None, reads=[x], name="use")

    assert listed((await checked(lambda device: scenario(device, False))).findings) == [
        ("race", "fill", "use")
    ]
    assert (await checked(lambda device: scenario(device, True))).findings == []


@pytest.mark.parametrize("both_answer", [False, True])
async def test_two_waiters_on_a_notify_must_be_interchangeable(both_answer):
    async def scenario(device):
        a, b, c, go, done = *map(device.stream, "abc"), device.notify("go"), device.notify("done")
        a.record(go)
        b.wait(go)
        b.record(done)
        a.wait(done)
        a.record(go)
        c.launch(None, duration=1)
        c.wait(go)
        if both_answer:
            c.record(done)
            a.wait(done)

    taken = ("lost-signal", "record go", "wait go", "wait go")
    assert listed((await checked(scenario)).findings) == ([] if both_answer else [taken])


async def compare_with_every_interleaving(bit):
    seen = Counter()
    for seed in range(500):
        program = replace(random_program(seed, bit), seed=seed if seed % 2 else None)
        findings, hangs = (await run(program)).findings, can_hang(program)
        sizes = {len(finding.ops) for finding in findings if finding.kind == "lost-signal"}
        if 2 in sizes:  # records that merge are reported even where no wait needs both
            continue
        assert hangs or not findings, f"program {seed} cannot hang: {findings[0]}"
        # A notify's other pairings are the explorer's to try.
        assert findings or not hangs or bit != "flag", f"program {seed} can hang"
        seen.update(safe=not hangs, found_in_a_lucky_run={f.kind for f in findings} == {"lost-signal"})
    return seen


@pytest.mark.parametrize("bit", ["flag", "notify"])
def test_the_verdict_agrees_with_every_interleaving(bit):
    seen = on_new_loop(compare_with_every_interleaving(bit))
    assert min(seen["safe"], seen["found_in_a_lucky_run"]) >= 50


@pytest.mark.parametrize(
    ("bit", "owner", "name", "bug"),
    [
        ("flag", FlagBit, "_suspect", lambda self, waiter, reset: None),
        ("notify", CheckedOp, "is_reached_after", lambda self, earlier: False),
    ],
    ids=["no reset strands", "every wait may take a record"],
)
@pytest.mark.interpreted
def test_every_interleaving_catches_a_planted_bug(bit, owner, name, bug, monkeypatch):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=r"can(not)? hang"):
        on_new_loop(compare_with_every_interleaving(bit))
