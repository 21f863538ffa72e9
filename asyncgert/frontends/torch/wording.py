"""Fixes in PyTorch's words."""

from __future__ import annotations

from dataclasses import replace

from asyncgert.ordering.edits import WORDING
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
    def variable(name: str) -> str:
        return f"torch.{device_type}.default_stream()" if name == "default" else name

    return replace(finding, fix=finding.edit.render(_WORDING, variable)) if finding.edit else finding
