"""The findings so far, each listed once, and few even for a loop that never ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import Site
from asyncgert.ordering.findings import Finding, FindingKey, key_of, replay_sites

MOST_PER_PLACE = 50  # of one kind at the same source lines, which then differ only in their names


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[FindingKey, Finding] = {}
        self.on_new: Callable[[Finding], object] = lambda finding: None
        self._per_place: Counter[tuple[str, frozenset[Site]]] = Counter()

    def add(self, kind: str, ops: Sequence[CheckedOp], describe: Callable[[], Finding]) -> None:
        """`describe` is called only for a new finding, since wording one costs more than finding it."""
        self._add(
            key_of(kind, [op.name for op in ops], [op.site for op in ops] + replay_sites(ops)), describe
        )

    def clear(self) -> None:
        self.entries.clear()
        self._per_place.clear()

    def add_finding(self, finding: Finding) -> None:
        self._add(finding.key, lambda: finding)

    def _add(self, key: FindingKey, describe: Callable[[], Finding]) -> None:
        kind, _, sites = key
        place = kind, frozenset(sites)
        if key not in self.entries and self._per_place[place] < MOST_PER_PLACE:
            self._per_place[place] += 1
            self.entries[key] = finding = describe()
            self.on_new(finding)


class NeededWaits:
    """The waits, by line and name, that were needed at least once. Such a call cannot be removed."""

    _MOST_NAMES = 4096  # on one line; beyond that the whole line counts as needed

    def __init__(self) -> None:
        self._names: dict[Site, set[str]] = {}

    def add(self, name: str, site: Site) -> None:
        names = self._names.get(site)
        if names is None:
            self._names[site] = {name}
        elif len(names) < self._MOST_NAMES:
            names.add(name)

    def update(self, waits: Iterable[tuple[str, Site]]) -> None:
        for name, site in waits:
            self.add(name, site)

    def __iter__(self) -> Iterator[tuple[str, Site]]:
        return ((name, site) for site, names in self._names.items() for name in names)

    def refute(self, warning: Finding) -> bool:
        """Whether `warning` calls one of these waits needless, and so is wrong."""
        return warning.kind == "needless-wait" and self.include(warning.ops[0], warning.sites[0])

    def include(self, name: str, site: Site) -> bool:
        names = self._names.get(site, ())
        return name in names or len(names) == self._MOST_NAMES
