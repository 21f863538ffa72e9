"""Fixes as data, so that a front end can put them in its own words."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from asyncgert.source import Location

Site = tuple[str, int]

WORDING: Mapping[str, str] = MappingProxyType(
    {
        "wait_stream": "put `{stream}.wait_stream({target})` before {before}",
        "wait_event": "put `done = device.event(); {target}.record(done)` after {after}, "
        "and `{stream}.wait(done)` before {before}",
        "synchronize_stream": "put `await {target}.synchronize()` before {before}",
        "synchronize_event": "put `done = device.event(); {target}.record(done)` after {after}, "
        "and `await done.synchronize()` before {before}",
        "record_stream": "put `{target}.record_stream({stream})` between {after} and {before}",
        "move_free": "move `device.free({target})` from {before} to after {after}",
        "keep_for_graph": "keep `{target}` for as long as {before} may be called, and refill it in place",
        "copy_output": "copy `{target}` before {before}, or give the two graphs a pool each",
        "split_batch": "receive into a buffer that nothing else in {before} uses",
        "second_notify": "give {before} and its wait a notify or a flag of their own, "
        "or let `{stream}` first wait for an answer from the stream that clears `{target}`",
        "own_notify": "give {before} and the record that is meant for it a notify of their own",
        "move_reset": "move {before} to after {after}",
        "move_reset_and_wait": "move {before} to after {after}, "
        "and put `{stream}.wait_stream({target})` between them",
        "record": "record `{target}` before {before}; if another task records it, wait for that task first",
        "remove": "remove {before}",
        "heed_record": "wait for {after} before {before}, or give each an event of its own; "
        "remove the first only if nothing ever waits for it",
    }
)


@dataclass(frozen=True)
class CitedOp:
    """An operation, as a fix points to it."""

    name: str
    op_id: int
    site: Site

    def __str__(self) -> str:
        return f"{self.name!r} ({Location(*self.site)})"


@dataclass(frozen=True)
class Edit:
    """A change to the program. `action` is a key of `WORDING`, which shows what the other fields mean."""

    action: str
    stream: str
    target: str
    before: CitedOp
    after: CitedOp | None = None
    hint: str = ""  # a further line, about another way to fix it

    def render(
        self, wording: Mapping[str, str] = WORDING, variable: Callable[[str], str] | None = None
    ) -> str:
        """`variable` gives the code for the stream, event or buffer of a name."""
        variable = variable or _variable
        fix = wording[self.action].format(
            stream=variable(self.stream), target=variable(self.target), before=self.before, after=self.after
        )
        return f"{fix}\n{self.hint}" if self.hint else fix


def split_device(name: str) -> tuple[str, int]:
    """A stream's own name, and the index of its device, which the name of a peer's stream ends in."""
    match = re.fullmatch(r"(.*):([1-9]\d*)", name)
    return (match[1], int(match[2])) if match else (name, 0)


def _variable(name: str) -> str:
    """What the user's variable for the thing of that name is likely to be called."""
    name, device = split_device(name)
    if name == "default":
        return f"device.peers[{device}].default_stream" if device else "device.default_stream"
    name = re.sub(r"\W+", "_", name)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"
