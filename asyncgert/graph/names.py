"""Unique node names."""

from __future__ import annotations

import itertools

from asyncgert.errors import GraphError
from asyncgert.graph.draft import DraftNode


class Names:
    """A name that the user chose always wins over one that was made up, whichever came first."""

    def __init__(self) -> None:
        self._chosen: dict[str, DraftNode] = {}
        self._made_up: dict[str, DraftNode] = {}
        self._numbers = itertools.count()

    def make_up(self, node: DraftNode) -> None:
        stem = node.type if node.compute_node is None else f"{node.type}_{node.compute_node}"
        node.name = f"{stem}_{next(self._numbers)}"
        while node.name in self._chosen:
            node.name = f"{stem}_{next(self._numbers)}"
        self._made_up[node.name] = node

    def take(self, node: DraftNode) -> None:
        if self._made_up.get(node.name) is node:
            return
        if (first := self._chosen.setdefault(node.name, node)) is not node:
            raise GraphError(f"{node}: the name is already used at {first.location}; choose another")
        if node.name in self._made_up:
            self.make_up(self._made_up.pop(node.name))
