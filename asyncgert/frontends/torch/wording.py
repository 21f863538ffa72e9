"""Fixes in PyTorch's words."""

from __future__ import annotations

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


def reworded(finding: Finding, device_type: str, has_peers: bool) -> Finding:
    index = "0" if has_peers else ""

    def variable(name: str) -> str:
        name, device = split_device(name)
        return f"torch.{device_type}.default_stream({device or index})" if name == "default" else name

    return replace(finding, fix=finding.edit.render(_WORDING, variable)) if finding.edit else finding
