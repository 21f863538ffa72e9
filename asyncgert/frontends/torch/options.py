"""The options of a check, from its caller and from the project's `pyproject.toml`."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from numbers import Real
from pathlib import Path
from typing import Literal, get_args

from asyncgert.arguments import checked_count
from asyncgert.device import DeviceProfile
from asyncgert.errors import DeviceArgumentError
from asyncgert.ordering.findings import Finding, Report
from asyncgert.source import warn

Queries = Literal["clock", "early", "late"]
Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_FULL_SIZE_MEMORY = 80 << 30  # of a named profile in shapes-only mode, which is for full-size models


@dataclass(frozen=True)
class Options:
    """Those of `check_torch`, checked. They pickle, for the ranks."""

    profile: DeviceProfile
    devices: int
    ranks: int | None
    timeout: float | None
    queries: Queries
    shapes_only: bool
    ignore: tuple[str, ...]
    max_spans: int | None = 1  # of each rank's trace

    def set_ignored_aside(self, report: Report) -> None:
        findings = report.findings
        report.findings = [finding for finding in findings if not self._ignores(finding)]
        report.ignored = [finding for finding in findings if self._ignores(finding)]
        report.warnings = [warning for warning in report.warnings if not self._ignores(warning)]

    def _ignores(self, finding: Finding) -> bool:
        """A pattern matches a whole path, or its end: `*` also stands for `/`."""
        patterns = [each for pattern in self.ignore for each in (pattern, os.path.join("*", pattern))]
        return any(fnmatch(file, pattern) for file, _ in finding.sites for pattern in patterns)


def checked_options(
    profile: str | DeviceProfile = "cuda",
    devices: int = 1,
    ranks: int | None = None,
    timeout: float | None = None,
    queries: str = "clock",
    shapes_only: bool = False,
    ignore: Patterns = (),
    folder: Path | None = None,
) -> Options:
    """`folder` is where the search for a `pyproject.toml` starts; by default, the current one."""
    if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
        raise DeviceArgumentError(f"`timeout` must be seconds, more than 0, or None, not {timeout!r}")
    modes: tuple[Queries, ...] = get_args(Queries)
    if queries not in modes:
        raise DeviceArgumentError(f"`queries` is one of {', '.join(map(repr, modes))}, not {queries!r}")
    if not isinstance(shapes_only, bool):
        raise DeviceArgumentError(f"`shapes_only` must be True or False, not {shapes_only!r}")
    ranks = None if ranks is None else checked_count(ranks, "`ranks`", DeviceArgumentError)
    if not isinstance(profile, DeviceProfile):
        profile = DeviceProfile.named(profile, **({"memory": _FULL_SIZE_MEMORY} if shapes_only else {}))
    return Options(
        profile,
        max(checked_count(devices, "`devices`", DeviceArgumentError), ranks or 1),
        ranks,
        timeout,
        modes[modes.index(queries)],
        shapes_only,
        (*_patterns(ignore, "`ignore`"), *_projects_patterns(folder)),
    )


def _patterns(patterns: object, what: str) -> list[str]:
    listed = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    if isinstance(listed, Iterable) and not isinstance(listed, dict):
        listed = list(listed)
        if all(isinstance(pattern, str | os.PathLike) for pattern in listed):
            return [os.path.normpath(pattern) for pattern in listed]
    raise DeviceArgumentError(f"{what} must be a list of globs, such as ['*/timm/*'], not {patterns!r}")


def _projects_patterns(folder: Path | None) -> list[str]:
    """Those of the nearest `pyproject.toml`, in `folder` or above it."""
    try:
        folder = folder or Path.cwd()
    except FileNotFoundError:  # the current folder has been removed
        return []
    files = (each / "pyproject.toml" for each in (folder, *folder.parents))
    if (file := next(filter(os.path.isfile, files), None)) is None:
        return []
    try:
        tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {})
    except (OSError, ValueError) as error:  # the file may have nothing to do with us
        warn(UserWarning(f"cannot read {file}, so any [tool.asyncgert] there is left out: {error}"))
        return []
    table = tools.get("asyncgert", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict) or table.keys() - {"ignore"}:
        raise DeviceArgumentError(f"[tool.asyncgert] in {file} takes only `ignore`, and has {table!r}")
    return _patterns(table.get("ignore", ()), f"`ignore` in {file}")
