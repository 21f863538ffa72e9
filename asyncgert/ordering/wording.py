"""Each kind of finding, in words, with its fix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import CitedOp, Edit
from asyncgert.ordering.findings import Finding, quote, replay_sites
from asyncgert.ordering.history import Conflicts
from asyncgert.ordering.reuse import CheckedMemory, FreedUse
from asyncgert.ranges import merged

_RANGES_SHOWN = 3


def race(memory: CheckedMemory, op: CheckedOp, writes: bool, overlap: Conflicts, by_event: bool) -> Finding:
    _, _, other, other_writes = overlap[0]
    verbs = {other: "writes" if other_writes else "reads", op: "writes" if writes else "reads"}
    first, second = sorted(verbs, key=lambda access: access.index)
    where = f"{_bytes([(each.start, each.stop) for each in overlap])} of {memory.name!r}"
    headline = f"nothing orders {first.name!r} and {second.name!r}, which both use {where}"
    ops = [(first, f"{verbs[first]} them"), (second, f"{verbs[second]} them")]
    if memory.graph_pool is not None and memory is memory.graph_pool.whole:
        headline = f"nothing orders {first.name!r} and {second.name!r}, whose graphs share their memory pool"
        ops = [(first, "uses the pool"), (second, "uses it too")]
    edit, wait = _order(first, second, by_event), first.stream.empty_wait
    if wait is not None and wait.index <= first.index:
        hint = f"if {second.name!r} was meant to go first, enqueue it and its record before {_cite(wait)}"
        edit = replace(edit, hint=f"{hint} instead")
    return _finding("race", headline, ops, edit)


def use_of_freed(memory: CheckedMemory, free: CheckedOp, op: CheckedOp) -> Finding:
    headline = f"{op.name!r} uses {memory.name!r}, which was freed before"
    if op.replayed is not None and op.replayed.captured_id < free.op_id:
        edit = Edit("keep_for_graph", op.replayed.stream, memory.name, _as_seen_from(op, free)[1])
    else:
        edit = Edit("move_free", op.stream.name, memory.name, _cite(free), _cite(op))
    return _finding("use-after-free", headline, [(free, "frees it"), (op, "uses it")], edit)


def overwritten(memory: CheckedMemory, writer: CheckedOp, op: CheckedOp) -> Finding:
    headline = f"{op.name!r} reads {memory.name!r}, which another graph of its memory pool has overwritten"
    stream, cited = _as_seen_from(writer, op)
    ops = [(writer, "writes the same bytes"), (op, f"reads {memory.name!r}")]
    return _finding("use-after-free", headline, ops, Edit("copy_output", stream, memory.name, cited))


def overlap_in_batch(memory: CheckedMemory, op: CheckedOp) -> Finding:
    headline = f"nothing orders the transfers of one batch, and two use the same bytes of {memory.name!r}"
    edit = Edit("split_batch", op.stream.name, memory.name, _cite(op))
    return _finding("race", headline, [(op, "receives into them"), (op, "also uses them")], edit)


def call_cycle(pairs: Sequence[Sequence[tuple[str, CheckedOp]]]) -> Finding:
    """Each pair is two collectives and their calls on one device, in the order of those."""
    lines = ["the ranks call these collectives in different orders, so each may wait for another for ever"]
    for pair in pairs:
        for word, (meeting, op) in zip(("first", "then"), pair, strict=True):
            lines += f"device {op.stream.device} {word} calls {op.name} as {meeting}", *_quoted(op)
    ops = [op for pair in pairs for _, op in pair]
    return Finding(
        "deadlock",
        ops=tuple(op.name for op in ops),
        fix="call them in the same order on every rank",
        message="\n".join(lines),
        sites=(*(op.site for op in ops), *replay_sites(ops)),
        op_ids=tuple(op.op_id for op in ops),
    )


def early_reuse(old: FreedUse, new: CheckedMemory, op: CheckedOp, by_event: bool) -> Finding:
    shared = min(old.address + old.nbytes, new.address + new.nbytes) - max(old.address, new.address)
    headline = (
        f"{new.name!r} may get the memory of {old.name!r} while {old.use.name!r} is still using it; "
        + (f"they shared {shared:,} bytes" if shared > 0 else "they happened to share no bytes")
        + " in this run"
    )
    pool = "pinned memory" if old.pool.is_host else f"stream {old.pool.name!r}"
    ops = [
        (old.use, f"uses {old.name!r}"),
        (old.free, f"gives it back to the pool of {pool}"),
        (op, f"uses {new.name!r}"),
    ]
    stream, use = _as_seen_from(old.use, op)
    is_on_own_stream = old.use.stream is old.pool if old.use.replayed is None else stream == old.pool.name
    if old.pool.is_host:  # torch's pinned memory, which has no `record_stream`
        edit = Edit("synchronize_stream", "host", old.use.stream.name, _cite(old.free), _cite(old.use))
    elif is_on_own_stream:  # for which `record_stream` does nothing
        edit = _order(old.use, op, by_event)
    else:
        edit = Edit("record_stream", stream, old.name, _cite(old.free), use)
    return _finding("use-after-free", headline, ops, edit)


def merged_records(name: str, cleared_by: str, first: CheckedOp, second: CheckedOp) -> Finding:
    headline = f"two records of {name!r} may merge into one, as no {cleared_by} is ordered between them"
    edit = Edit("second_notify", second.stream.name, name, _cite(second))
    return _finding("lost-signal", headline, [(first, "sets the bit"), (second, "sets it again")], edit)


def stranded_wait(
    name: str, record: CheckedOp, reset: CheckedOp, wait: CheckedOp, reset_follows_record: bool
) -> Finding:
    headline = (
        f"{name!r} may be reset before stream {wait.stream.name!r} has passed its wait, which then hangs"
    )
    if reset.index < record.index and not reset_follows_record:  # it was meant to clear the flag beforehand
        edit = _order(reset, record, by_event=True)
    elif wait.index < reset.index:
        edit = _order(wait, reset, by_event=True)
    else:
        action = "move_reset" if reset.stream is wait.stream else "move_reset_and_wait"
        edit = Edit(action, reset.stream.name, wait.stream.name, _cite(reset), _cite(wait))
    ops = [(record, "sets the bit"), (reset, "clears it"), (wait, "may come too late")]
    return _finding("lost-signal", headline, ops, edit)


def taken_record(name: str, record: CheckedOp, victim: CheckedOp, thief: CheckedOp) -> Finding:
    headline = (
        f"either of two waits may take a record of {name!r}, "
        f"and the next record comes only if stream {victim.stream.name!r} gets it"
    )
    edit = Edit("own_notify", thief.stream.name, name, _cite(thief))
    ops = [(record, "sets the bit"), (thief, "may take it"), (victim, "then hangs")]
    return _finding("lost-signal", headline, ops, edit)


def empty_wait(event: str, wait: CheckedOp) -> Finding:
    headline = f"{event!r} has never been recorded, so waiting for it does nothing"
    edit = Edit("record", wait.stream.name, event, _cite(wait))
    return _finding("empty-wait", headline, [(wait, "waits")], edit)


def needless_wait(wait: CheckedOp) -> Finding:
    headline = f"stream {wait.stream.name!r} is already ordered after all that {wait.name!r} waits for"
    edit = Edit("remove", wait.stream.name, "", _cite(wait))
    return _finding("needless-wait", headline, [(wait, "waits")], edit)


def replaced_record(event: str, first: CheckedOp, second: CheckedOp) -> Finding:
    headline = f"{event!r} is recorded again, and nobody has waited for its earlier record"
    # Not "remove": another round of a loop, or another order of the tasks, may wait for that very line.
    edit = Edit("heed_record", first.stream.name, event, _cite(second), _cite(first))
    return _finding("replaced-record", headline, [(first, "is lost"), (second, "replaces it")], edit)


def _order(first: CheckedOp, second: CheckedOp, by_event: bool) -> Edit:
    """The edit that puts `second` after `first`: a wait for its whole stream, or for an event after it."""
    who = "synchronize" if second.stream.is_host else "wait"
    what = "event" if by_event or first.stream.closed else "stream"
    (stream, before), (target, after) = _as_seen_from(second, first), _as_seen_from(first, second)
    return Edit(f"{who}_{what}", stream, target, before, after)


def _as_seen_from(op: CheckedOp, other: CheckedOp) -> tuple[str, CitedOp]:
    """The stream and the call to edit. Only within one replay are those the ones that were captured."""
    replayed = op.replayed
    if replayed is None:
        return op.stream.name, _cite(op)
    if other.replayed is not None and other.replayed.id == replayed.id:
        return replayed.captured_on, _cite(op)
    return replayed.stream, CitedOp(f"replay {replayed.graph}", replayed.id, replayed.site)


def _quoted(op: CheckedOp) -> list[str]:
    if op.replayed is None:
        return [f"  {quote(op.site)}"]
    return [
        f"  {quote(op.site)}",
        f"  replayed on stream {op.replayed.stream!r} at {quote(op.replayed.site)}",
    ]


def _finding(kind: str, headline: str, ops: Sequence[tuple[CheckedOp, str]], edit: Edit) -> Finding:
    lines = [headline]
    for op, does in ops:
        where = "the host" if op.stream.is_host else f"stream {op.stream.name!r}"
        if op.replayed is not None:
            where = f"stream {op.replayed.captured_on!r} in {op.replayed.graph!r}"
        lines += f"on {where}, {op.name!r} {does}", *_quoted(op)
    return Finding(
        kind,
        ops=tuple(op.name for op, _ in ops),
        fix=edit.render(),
        message="\n".join(lines),
        sites=(*(op.site for op, _ in ops), *replay_sites(op for op, _ in ops)),
        op_ids=tuple(op.op_id for op, _ in ops),
        edit=edit,
    )


def _cite(op: CheckedOp) -> CitedOp:
    return CitedOp(op.name, op.op_id, op.site)


def _bytes(ranges: list[tuple[int, int]]) -> str:
    joined = merged(ranges)
    shown = ", ".join(f"{start}:{stop}" for start, stop in joined[:_RANGES_SHOWN])
    more = len(joined) - _RANGES_SHOWN
    return f"bytes {shown}" + (f" and {more:,} more" if more > 0 else "")
