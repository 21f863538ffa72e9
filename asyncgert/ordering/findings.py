"""What the checker and the explorer report."""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from asyncgert.ordering.edits import Edit, Site
from asyncgert.source import Location
from asyncgert.text import printable

Key = tuple[str, tuple[str, ...], tuple[Site, ...]]


def key_of(kind: str, names: Iterable[str], sites: Iterable[Site]) -> Key:
    return kind, tuple(sorted(names)), tuple(sorted(sites))


@dataclass(frozen=True)
class Finding:
    """One bug or warning. `ops` names its operations; `sites` and `op_ids` go with them, one each."""

    kind: str
    ops: tuple[str, ...] = ()
    fix: str = ""
    schedule: str = ""
    message: str = ""
    sites: tuple[Site, ...] = ()
    op_ids: tuple[int, ...] = ()
    edit: Edit | None = None  # the fix as data

    @property
    def key(self) -> Key:
        """Findings with equal keys are one bug. Which operation came first does not matter."""
        return key_of(self.kind, self.ops, self.sites)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "ops": list(self.ops),
            "sites": [{"file": file, "line": line} for file, line in self.sites],
            "message": self.message,
            "fix": self.fix,
            "schedule": self.schedule,
        }

    def __str__(self) -> str:
        lines = f"{self.kind}: {self.message or ', '.join(self.ops)}".split("\n")
        if self.fix:
            lines += f"fix: {self.fix}".split("\n")
        if self.schedule:
            lines.append(f"schedule: {self.schedule}")
        return "\n  ".join(map(printable, lines))


@dataclass
class Report:
    """The verdict on a program. `exhausted` says that no schedule was left out."""

    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    schedules: int = 1
    exhausted: bool = False
    trace: Any = None  # an `ag.Trace`, if one was kept
    unchecked: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_dict() for finding in self.findings],
            "warnings": [warning.to_dict() for warning in self.warnings],
            "schedules": self.schedules,
            "exhausted": self.exhausted,
            "unchecked": list(self.unchecked),
        }

    def __str__(self) -> str:
        summary = (
            f"{_count(len(self.findings), 'finding')} and {_count(len(self.warnings), 'warning')} "
            f"in {_count(self.schedules, 'schedule')}{', which is all there are' if self.exhausted else ''}"
        )
        return "\n\n".join(
            [
                *map(str, self.findings),
                *(f"warning: {warning}" for warning in self.warnings),
                *(f"not checked: {printable(what)}" for what in self.unchecked),
                summary,
            ]
        )


def first_of_each(findings: Iterable[Finding]) -> dict[object, Finding]:
    """By key, in the order in which they first came."""
    firsts: dict[object, Finding] = {}
    for finding in findings:
        firsts.setdefault(finding.key, finding)
    return firsts


def quote(site: Site) -> str:
    """The place, and its line of source if the file is there."""
    file, line = site
    source = linecache.getline(file, line).strip() if line else ""  # linecache would read a whole model
    return f"{Location(file, line)}: {source}".rstrip(": ")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
