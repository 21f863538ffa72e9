"""What the checker and the explorer report."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from asyncgert.ordering.coverage import StreamCoverage, in_words
from asyncgert.ordering.edits import Edit, Site
from asyncgert.source import Location
from asyncgert.text import counted, printable

FindingKey = tuple[str, tuple[str, ...], tuple[Site, ...]]


def key_of(kind: str, names: Iterable[str], sites: Iterable[Site]) -> FindingKey:
    return kind, tuple(sorted(names)), tuple(sorted(sites))


@dataclass(frozen=True, slots=True)
class Step:
    """One turn of a task, a thread or a stream, in a finding's story."""

    task: str
    """Its name if it was given one, or else its function's. Namesakes are numbered, as in `get #2`."""
    file: str
    """The file of that line."""
    line: int
    """The first of your lines that it ran. For a stream, the line that enqueued the operation."""
    is_departure: bool = False
    """Whether the schedule leaves the default order here."""


class Story(tuple[Step, ...]):
    """The steps of a schedule."""

    telling = ""  # the few lines that a finding prints


@dataclass(frozen=True)
class Finding:
    """One bug or warning."""

    kind: str
    """Such as `race`, `use-after-free`, `deadlock`, `collective-mismatch` or `illegal-capture`."""
    ops: tuple[str, ...] = ()
    """The names of the operations that take part."""
    fix: str = ""
    """What to change, as code that can be pasted where possible."""
    schedule: str = ""
    """What `ag.replay` takes to show it again. It is empty unless the explorer made the run."""
    message: str = ""
    """What is wrong, with the lines of source."""
    sites: tuple[Site, ...] = ()
    """The file and line of each operation, and then any further ones that the message cites."""
    op_ids: tuple[int, ...] = ()
    """The device's id of each operation."""
    edit: Edit | None = None
    """The fix as data, for a tool that words it differently."""
    ranks: tuple[int, ...] = ()
    """The ranks that it concerns, if the program ran in several processes."""
    story: tuple[Step, ...] = field(default=(), repr=False, compare=False)
    """The steps of its `schedule`, in order, without those that ran only the code of libraries."""

    @property
    def key(self) -> FindingKey:
        """Findings with equal keys are one bug. Which operation came first does not matter."""
        return key_of(self.kind, self.ops, self.sites)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, without `op_ids` and `edit`."""
        return {
            "kind": self.kind,
            "ops": list(self.ops),
            "sites": [{"file": file, "line": line} for file, line in self.sites],
            "message": self.message,
            "fix": self.fix,
            "schedule": self.schedule,
            "ranks": list(self.ranks),
            "story": list(map(asdict, self.story)),
        }

    def __str__(self) -> str:
        lines = f"{self.kind}: {self.message or ', '.join(self.ops)}".split("\n")
        if self.ranks:
            lines.append(f"on {named_ranks(self.ranks)}")
        if isinstance(self.story, Story) and self.story.telling:
            lines += f"story: {self.story.telling}".split("\n")
        if self.fix:
            lines += f"fix: {self.fix}".split("\n")
        if self.schedule:
            lines.append(f"schedule: {self.schedule}")
        return "\n  ".join(map(printable, lines))


@dataclass
class Report:
    """The verdict on a program. Print it to see all that it holds."""

    findings: list[Finding] = field(default_factory=list)
    """The bugs, each listed once."""
    warnings: list[Finding] = field(default_factory=list)
    """What is suspect or wasteful, such as a needless wait."""
    schedules: int = 1
    """How many ran, without those that shrinking took."""
    exhausted: bool = False
    """Whether an exhaustive search left no schedule out."""
    trace: Any = None
    """An `ag.Trace`, if one was kept."""
    unchecked: list[str] = field(default_factory=list)
    """What the program did that could not be judged."""
    coverage: list[StreamCoverage] = field(default_factory=list)
    """The launches on each stream of each device and rank. From `explore`, those of the default schedule."""
    ignored: list[Finding] = field(default_factory=list)
    """The bugs that `ignore` has kept out of `findings`."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, without the trace."""
        return {
            "findings": [finding.to_dict() for finding in self.findings],
            "warnings": [warning.to_dict() for warning in self.warnings],
            "schedules": self.schedules,
            "exhausted": self.exhausted,
            "unchecked": list(self.unchecked),
            "coverage": list(map(asdict, self.coverage)),
            "ignored": [finding.to_dict() for finding in self.ignored],
        }

    def __str__(self) -> str:
        summary = (
            f"{counted(len(self.findings), 'finding')} and {counted(len(self.warnings), 'warning')} "
            f"in {counted(self.schedules, 'schedule')}{', which is all there are' if self.exhausted else ''}"
        )
        if self.ignored:
            summary += f", and {counted(len(self.ignored), 'ignored finding')}"
        if self.coverage:
            summary = f"coverage: {printable(in_words(self.coverage, not self.findings))}\n{summary}"
        return "\n\n".join(
            [
                *map(str, self.findings),
                *(f"warning: {warning}" for warning in self.warnings),
                *(f"not checked: {printable(what)}" for what in self.unchecked),
                summary,
            ]
        )


def named_ranks(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def replay_sites(ops: Iterable[Any]) -> list[Site]:
    """The lines of the replays that these operations are in."""
    return list(dict.fromkeys(op.replayed.site for op in ops if op.replayed is not None))


def first_of_each(findings: Iterable[Finding]) -> dict[object, Finding]:
    """By key, in the order in which they first came."""
    firsts: dict[object, Finding] = {}
    for finding in findings:
        firsts.setdefault(finding.key, finding)
    return firsts


class SiteInLibrary(Location):
    """A site that is shown as several lines, each after its label. It equals its own file and line."""

    lines: Mapping[str, Site]

    @classmethod
    def of(cls, site: Site, lines: Mapping[str, Site]) -> SiteInLibrary:
        new = cls(*site)
        new.lines = lines
        return new


def quote(site: Site) -> str:
    """The place, and its line of source if the file is there."""
    if isinstance(site, SiteInLibrary):
        return "\n  ".join(f"{label} {quote((*line,))}".lstrip() for label, line in site.lines.items())
    file, line = site
    source = linecache.getline(file, line).strip() if line else ""  # linecache would read a whole model
    return f"{Location(file, line)}: {source}".rstrip(": ")
