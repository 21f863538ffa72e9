"""Unique node names."""

from __future__ import annotations

from collections import Counter

from asyncgert.errors import GraphError
from asyncgert.graph.draft import DraftNode


class Names:
    """A name that the user chose always wins over one that was made up, whichever came first."""

    def __init__(self) -> None:
        self._chosen: dict[str, DraftNode] = {}
        self._made_up: dict[str, DraftNode] = {}
        self._uses: Counter[str] = Counter()

    def make_up(self, node: DraftNode, stem: str | None = None) -> None:
        """Name it `fetch`, or else `fetch_2`, `fetch_3` and so on."""
        stem = stem or (node.type if node.compute_node is None else f"{node.type}_{node.compute_node}")
        while True:
            self._uses[stem] += 1
            node.name = stem if self._uses[stem] == 1 else f"{stem}_{self._uses[stem]}"
            if node.name not in self._chosen and self._made_up.setdefault(node.name, node) is node:
                return

    def take(self, node: DraftNode) -> None:
        """Register a finished node's name. A node that had been given it as a made-up one is renamed."""
        if self._made_up.get(node.name) is node:
            return
        if (first := self._chosen.setdefault(node.name, node)) is not node:
            raise GraphError(f"{node}: the name is already used at {first.location}; choose another")
        if node.name in self._made_up:
            self.make_up(self._made_up.pop(node.name))
