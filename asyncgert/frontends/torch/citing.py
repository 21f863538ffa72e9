"""Which lines a finding cites.

An operator is cited at the innermost line outside torch. If that is in an installed library, or if a library
chose the stream, the user cannot tell from it alone what went wrong. So the site then has more lines:

    cache_utils.py:81: self.keys = self.keys.to(device, non_blocking=True)
    on the stream chosen at cache_utils.py:702: with torch.cuda.stream(self.prefetch_stream):
    called from train.py:12: model.generate(...)

A thread's stack ends where it began, so its lines go on from those that started it, or gave it its job.
"""

from __future__ import annotations

import os
from dataclasses import replace
from types import FrameType
from typing import NamedTuple

from asyncgert.frontends.torch.names import Assignment, assignment_in
from asyncgert.frontends.torch.shadows import TORCH_FOLDER
from asyncgert.ordering.edits import Site
from asyncgert.ordering.findings import Finding, SiteInLibrary
from asyncgert.source import OwnLines, at_users_frame, is_installed, is_users, users_frame

_STREAM_CALLS = tuple(os.path.join(TORCH_FOLDER[0], part, "") for part in ("cuda", "accelerator"))
_CHOSEN, _CALLED = "on the stream chosen at", "called from"
_OWN_LINES = OwnLines(TORCH_FOLDER)


def stream_callers_frame() -> FrameType:
    """That of the code which makes or chooses a stream, even if it is one of torch's own libraries."""
    return users_frame(_STREAM_CALLS)


class UsersLine(NamedTuple):
    """What is known of one instruction outside torch. It is worked out once, as each operator needs it."""

    site: Site
    assignment: Assignment | None  # that it is a part of
    is_users: bool  # or else the walk has found no such line
    is_installed: bool

    @classmethod
    def of(cls, frame: FrameType) -> UsersLine:
        code = frame.f_code
        site = code.co_filename, frame.f_lineno
        return cls(site, assignment_in(frame), is_users(code, TORCH_FOLDER), is_installed(site[0]))

    def cited(self, origin: Site | None) -> Site:
        """Its site, with the further lines. `origin` is the site that gave the thread its work."""
        if origin is not None and not self.is_users:
            return origin
        if not self.is_installed:
            return self.site
        own = _OWN_LINES.nearest() if self.is_users else _OWN_LINES.beyond_boundary()
        caller = own or (origin and _lines(origin).get(_CALLED, origin))
        site = self.site
        return site if caller is None else SiteInLibrary.of(site, {"": site, _CALLED: caller})


line_outside_torch = at_users_frame(UsersLine.of, TORCH_FOLDER)


def with_choice(site: Site, chosen: Site) -> Site:
    """`site`, with the line that chose its stream, unless that is the user's own and in the same file."""
    if chosen == site or (chosen[0] == site[0] and not is_installed(chosen[0])):
        return site
    lines = _lines(site)
    if _CHOSEN in lines:  # by an earlier launch of the same call
        return site
    if is_installed(chosen[0]) and not is_installed(site[0]):  # torch's own libraries have only this line
        return SiteInLibrary.of(site, {_CHOSEN: chosen, _CALLED: lines[""]})
    return SiteInLibrary.of(site, {"": lines.pop(""), _CHOSEN: chosen, **lines})


def with_all_sites(finding: Finding) -> Finding:
    """Its `sites` go on with the further lines that it shows."""
    further = dict.fromkeys(line for site in finding.sites for line in _lines(site).values())
    return replace(finding, sites=(*finding.sites, *(line for line in further if line not in finding.sites)))


def _lines(site: Site) -> dict[str, Site]:
    return dict(site.lines) if isinstance(site, SiteInLibrary) else {"": site}
