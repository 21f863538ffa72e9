"""Fixes in PyTorch's words."""

from __future__ import annotations

from dataclasses import replace

from asyncgert.frontends.torch.pools import PINNED_POOL
from asyncgert.ordering.edits import WORDING, Edit
from asyncgert.ordering.findings import Finding

_WORDING = {
    **WORDING,
    "wait_event": "put `done = {target}.record_event()` after {after}, "
    "and `{stream}.wait_event(done)` before {before}",
    "synchronize_stream": "put `{target}.synchronize()` before {before}",
    "synchronize_event": "put `done = {target}.record_event()` after {after}, "
    "and `done.synchronize()` before {before}",
    "record_stream": "put `{target}.record_stream({stream})` after {after}, "
    "before the tensor's last reference goes at {before.site[0]}:{before.site[1]}",
    "move_free": "keep the memory of `{target}` until after {after}",
    "record": "record `{target}` before {before}",
}


def reworded(finding: Finding, device_type: str) -> Finding:
    edit = finding.edit
    if edit is None:
        return finding
    first_draft = edit.render()
    if (pool := f"pool of stream {PINNED_POOL!r}") in finding.message:  # `record_stream` is not for the CPU
        edit = Edit("synchronize_stream", "host", edit.stream, edit.before, edit.after)
        finding = replace(finding, edit=edit, message=finding.message.replace(pool, f"pool of {PINNED_POOL}"))

    def variable(name: str) -> str:
        return f"torch.{device_type}.default_stream()" if name == "default" else name

    fix = _WORDING[edit.action].format(
        stream=variable(edit.stream), target=variable(edit.target), before=edit.before, after=edit.after
    )
    return replace(finding, fix=finding.fix.replace(first_draft, fix))
