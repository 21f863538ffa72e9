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

from asyncgert.frontends.torch.shadows import TORCH_FOLDER
from asyncgert.ordering.edits import Site
from asyncgert.ordering.findings import Finding, SiteInLibrary
from asyncgert.source import is_installed, is_users, line_of, own_frame, users_frame

_STREAM_CALLS = tuple(os.path.join(TORCH_FOLDER[0], part, "") for part in ("cuda", "accelerator"))
_CHOSEN, _CALLED = "on the stream chosen at", "called from"


def stream_callers_frame() -> FrameType:
    """That of the code which makes or chooses a stream, even if it is one of torch's own libraries."""
    return users_frame(_STREAM_CALLS)


def site_of(frame: FrameType, origin: Site | None) -> Site:
    """For the result of `users_frame`. `origin` is the site that gave the thread its work."""
    site = frame.f_code.co_filename, frame.f_lineno
    if origin is not None and not is_users(frame.f_code, TORCH_FOLDER):
        return origin
    if not is_installed(site[0]):
        return site
    own = own_frame(frame)
    caller = line_of(own) if own is not None else origin and _lines(origin).get(_CALLED, origin)
    return site if caller is None else SiteInLibrary.of(site, {"": site, _CALLED: caller})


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
