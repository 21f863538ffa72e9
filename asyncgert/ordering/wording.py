"""Each kind of finding, in words, with its fix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from asyncgert.ordering.clocks import Step
from asyncgert.ordering.edits import Edit, Place
from asyncgert.ordering.findings import Finding, quote
from asyncgert.ordering.history import Conflict
from asyncgert.ordering.reuse import Leftover, Memory
from asyncgert.ranges import merged

_RANGES_SHOWN = 3


def race(memory: Memory, step: Step, writes: bool, overlap: Sequence[Conflict], by_event: bool) -> Finding:
    _, _, other, other_writes = overlap[0]
    verbs = {other: "writes" if other_writes else "reads", step: "writes" if writes else "reads"}
    first, second = sorted(verbs, key=lambda access: access.index)
    where = f"{_bytes([(start, stop) for start, stop, _, _ in overlap])} of {memory.name!r}"
    headline = f"nothing orders {first.name!r} and {second.name!r}, which both use {where}"
    steps = [(first, f"{verbs[first]} them"), (second, f"{verbs[second]} them")]
    finding = _finding("race", headline, steps, _order(first, second, by_event))
    wait = first.track.empty_wait
    if wait is None or wait.index > first.index:
        return finding
    hint = (
        f"if {second.name!r} was meant to go first, enqueue it and its record before {_place(wait)} instead"
    )
    return replace(finding, fix=f"{finding.fix}\n{hint}")


def use_of_freed(memory: Memory, free: Step, step: Step) -> Finding:
    headline = f"{step.name!r} uses {memory.name!r}, which was freed before"
    edit = Edit("move_free", step.track.name, memory.name, _place(free), _place(step))
    return _finding("use-after-free", headline, [(free, "frees it"), (step, "uses it")], edit)


def early_reuse(old: Leftover, new: Memory, step: Step, by_event: bool) -> Finding:
    shared = min(old.address + old.nbytes, new.address + new.nbytes) - max(old.address, new.address)
    headline = (
        f"{new.name!r} may get the memory of {old.name!r} while {old.use.name!r} is still using it; "
        + (f"they shared {shared:,} bytes" if shared > 0 else "they happened to share no bytes")
        + " in this run"
    )
    steps = [
        (old.use, f"uses {old.name!r}"),
        (old.free, f"gives it back to the pool of stream {old.pool.name!r}"),
        (step, f"uses {new.name!r}"),
    ]
    if old.use.track is old.pool:  # for which `record_stream` does nothing
        edit = _order(old.use, step, by_event)
    else:
        edit = Edit("record_stream", old.use.track.name, old.name, _place(old.free), _place(old.use))
    return _finding("use-after-free", headline, steps, edit)


def merged_records(name: str, cleared_by: str, first: Step, second: Step) -> Finding:
    headline = f"two records of {name!r} may merge into one, as no {cleared_by} is ordered between them"
    edit = Edit("second_notify", second.track.name, name, _place(second))
    return _finding("lost-signal", headline, [(first, "sets the bit"), (second, "sets it again")], edit)


def stranded_wait(name: str, record: Step, reset: Step, wait: Step, reset_follows_record: bool) -> Finding:
    headline = (
        f"{name!r} may be reset before stream {wait.track.name!r} has passed its wait, which then hangs"
    )
    if reset.index < record.index and not reset_follows_record:  # it was meant to clear the flag beforehand
        edit = _order(reset, record, by_event=True)
    elif wait.index < reset.index:
        edit = _order(wait, reset, by_event=True)
    else:
        action = "move_reset" if reset.track is wait.track else "move_reset_and_wait"
        edit = Edit(action, reset.track.name, wait.track.name, _place(reset), _place(wait))
    steps = [(record, "sets the bit"), (reset, "clears it"), (wait, "may come too late")]
    return _finding("lost-signal", headline, steps, edit)


def taken_record(name: str, record: Step, victim: Step, thief: Step) -> Finding:
    headline = (
        f"either of two waits may take a record of {name!r}, "
        f"and the next record comes only if stream {victim.track.name!r} gets it"
    )
    edit = Edit("own_notify", thief.track.name, name, _place(thief))
    steps = [(record, "sets the bit"), (thief, "may take it"), (victim, "then hangs")]
    return _finding("lost-signal", headline, steps, edit)


def empty_wait(event: str, wait: Step) -> Finding:
    headline = f"{event!r} has never been recorded, so waiting for it does nothing"
    edit = Edit("record", wait.track.name, event, _place(wait))
    return _finding("empty-wait", headline, [(wait, "waits")], edit)


def needless_wait(wait: Step) -> Finding:
    headline = f"stream {wait.track.name!r} is already ordered after all that {wait.name!r} waits for"
    edit = Edit("remove", wait.track.name, "", _place(wait))
    return _finding("needless-wait", headline, [(wait, "waits")], edit)


def replaced_record(event: str, first: Step, second: Step) -> Finding:
    headline = f"{event!r} is recorded again, and nobody has waited for its earlier record"
    # Not "remove": another round of a loop, or another order of the tasks, may wait for that very line.
    edit = Edit("heed_record", first.track.name, event, _place(second), _place(first))
    return _finding("replaced-record", headline, [(first, "is lost"), (second, "replaces it")], edit)


def _order(first: Step, second: Step, by_event: bool) -> Edit:
    """Put `second` after `first`. With notifies about, waiting for a whole stream could deadlock."""
    who = "synchronize" if second.track.is_host else "wait"
    what = "event" if by_event or first.track.closed else "stream"
    return Edit(f"{who}_{what}", second.track.name, first.track.name, _place(second), _place(first))


def _finding(kind: str, headline: str, steps: Sequence[tuple[Step, str]], edit: Edit) -> Finding:
    lines = [headline]
    for step, does in steps:
        where = "the host" if step.track.is_host else f"stream {step.track.name!r}"
        lines += f"on {where}, {step.name!r} {does}", f"  {quote(step.site)}"
    return Finding(
        kind,
        ops=tuple(step.name for step, _ in steps),
        fix=edit.render(),
        message="\n".join(lines),
        sites=tuple(step.site for step, _ in steps),
        op_ids=tuple(step.op_id for step, _ in steps),
        edit=edit,
    )


def _place(step: Step) -> Place:
    return Place(step.name, step.op_id, step.site)


def _bytes(ranges: list[tuple[int, int]]) -> str:
    joined = merged(ranges)
    shown = ", ".join(f"{start}:{stop}" for start, stop in joined[:_RANGES_SHOWN])
    more = len(joined) - _RANGES_SHOWN
    return f"bytes {shown}" + (f" and {more:,} more" if more > 0 else "")
