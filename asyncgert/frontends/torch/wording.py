"""Fixes in PyTorch's words."""

from __future__ import annotations

import re
from dataclasses import replace

from asyncgert.frontends.torch.citing import with_all_sites
from asyncgert.frontends.torch.naming import Naming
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
_QUOTED_STREAM = re.compile(r"(?<=stream ')[^'\n]+(?=')")
_NAME_NO_STREAM = "move_free", "keep_for_graph", "copy_output", "split_batch", "record"  # as their target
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
        "call `wait()` on the Work or the future of {after} before {before}, on that one's stream; "
        "a functional collective waits only once, so let a second stream wait for the first",
    ),
    **dict.fromkeys(
        ["synchronize_stream", "synchronize_event"],
        "call `wait()` on the Work or the future of {after}, and then synchronise, before {before}",
    ),
}


def reworded(finding: Finding, device_type: str, current: int | None, naming: Naming) -> Finding:
    """`current` is the device that a fix need not name."""

    def renamed(name: str) -> str:
        own, device = split_device(name)
        return naming.stream_now(own, device)[0] + name.removeprefix(own)

    def variable(name: str) -> str:
        """Code for it if we know any, and otherwise a blank for the user to fill in."""
        own, device = split_device(name)
        if own == "default":
            return f"torch.{device_type}.default_stream({'' if device == current else device})"
        if name == edit.target and edit.action in _NAME_NO_STREAM:
            return own
        if name == edit.target and edit.action == "record_stream":
            return name if name in naming.tensors else f"<the tensor of {edit.after and edit.after.name!r}>"
        own, is_code = naming.stream_now(own, device)
        is_argument = name == {"wait_stream": edit.target, "record_stream": edit.stream}.get(edit.action)
        return own if is_code or (is_argument and own == "stream") else f"<stream {renamed(name)!r}>"

    finding, hidden_streams = with_all_sites(finding), naming.hidden_streams
    finding = replace(finding, message=_QUOTED_STREAM.sub(lambda name: renamed(name[0]), finding.message))
    if finding.edit is None:
        return finding
    edit = finding.edit
    wording = _WORDING
    if split_device(edit.stream)[0] in hidden_streams:
        wording = wording | _ON_HIDDEN_STREAM
    if split_device(edit.target)[0] in hidden_streams:
        wording = wording | _AFTER_HIDDEN_STREAM
    return replace(finding, fix=edit.render(wording, variable))
