"""Fixes in PyTorch's words."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from asyncgert.ordering.edits import WORDING, split_device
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
    "copy_output": "clone `{target}` before {before}, or give the two graphs a pool each",
    "record": "record `{target}` before {before}",
}
# A backend's or a future's own stream can be ordered only through the Work or the future.
_ON_HIDDEN_STREAM = {
    **dict.fromkeys(
        ["wait_stream", "wait_event"], "let the stream that is current at {before} wait for `{target}` first"
    ),
    "record_stream": "keep the memory of `{target}` until the stream that allocated it has waited for "
    "{after}: call `wait()` there, before it goes at {before.site[0]}:{before.site[1]}",
}
_AFTER_HIDDEN_STREAM = {
    **dict.fromkeys(
        ["wait_stream", "wait_event"],
        "call `wait()` on the Work or the future of {after} before {before}, on that one's stream",
    ),
    **dict.fromkeys(
        ["synchronize_stream", "synchronize_event"],
        "call `wait()` on the Work or the future of {after}, and then synchronise, before {before}",
    ),
}


def reworded(finding: Finding, device_type: str, has_peers: bool, hidden_streams: Container[str]) -> Finding:
    index = "0" if has_peers else ""

    def variable(name: str) -> str:
        name, device = split_device(name)
        return f"torch.{device_type}.default_stream({device or index})" if name == "default" else name

    if (edit := finding.edit) is None:
        return finding
    wording = _WORDING
    if split_device(edit.stream)[0] in hidden_streams:
        wording = wording | _ON_HIDDEN_STREAM
    if split_device(edit.target)[0] in hidden_streams:
        wording = wording | _AFTER_HIDDEN_STREAM
    return replace(finding, fix=edit.render(wording, variable))
