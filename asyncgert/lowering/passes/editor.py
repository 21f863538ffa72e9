"""Edits to a draft graph.

A draft node knows only what it reads and waits for. Passes also ask the reverse, so the editor builds those
indexes on first use, and each edit keeps them right. Removed nodes stay in their frame's list until `commit`,
so that removing many costs one sweep.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from asyncgert.graph.draft import DraftFrame, DraftNode, ValueHolder
from asyncgert.graph.kernel import as_kernel


class Editor:
    def __init__(self, main: DraftFrame) -> None:
        assert main.parent is not None
        self.main, self.init = main, main.parent
        self.replaced: dict[str, str] = {}
        self.removed: set[DraftNode] = set()

    @cached_property
    def _readers(self) -> defaultdict[ValueHolder, dict[DraftNode, None]]:
        readers: defaultdict[ValueHolder, dict[DraftNode, None]] = defaultdict(dict)
        for node in _walk([self.init, self.main]):
            for value in node.inputs:
                if value.node is not None:
                    readers[value][node] = None
        return readers

    @cached_property
    def _followers(self) -> defaultdict[DraftNode, list[DraftNode]]:
        followers = defaultdict(list)
        for node in _walk([self.init, self.main]):
            for before in node.after:
                followers[before].append(node)
        return followers

    def of_type(self, type: str) -> list[DraftNode]:
        return [node for node in self.main.nodes if node.type == type and node not in self.removed]

    def readers(self, value: ValueHolder) -> list[DraftNode]:
        return list(self._readers.get(value, ()))

    def is_used(self, value: ValueHolder) -> bool:
        """Whether a subgraph returns it, or any node but its own guarders reads it."""
        is_result = value in self._results
        return is_result or any(not (n.is_guarder and n.inputs[0] is value) for n in self.readers(value))

    @cached_property
    def _results(self) -> set[ValueHolder]:
        return {x for node in _walk([self.main]) for frame in node.subgraphs for x in frame.results}

    def predecessors(self, node: DraftNode) -> list[DraftNode]:
        """The nodes of its frame that it runs after: also through its subgraphs, or as a guarder."""
        inner = [*_walk(node.subgraphs)]
        values = [
            x for n in (node, *inner) for x in (*n.inputs, *(r for f in n.subgraphs for r in f.results))
        ]
        before = [*node.after, *(value.node for value in values if value.node is not None)]
        if node.is_guarder:
            before += filter(None, (user.lifted_to(node.frame) for user in self.readers(node.inputs[0])))
        return [other for other in before if other.frame is node.frame and other is not node]

    def set_inputs(self, node: DraftNode, inputs: Iterable[ValueHolder]) -> None:
        for value in node.inputs:
            self._readers[value].pop(node, None)
        node.inputs = tuple(inputs)
        for value in node.inputs:
            self._readers[value][node] = None

    def set_kernel(self, node: DraftNode, name: str, inputs: Iterable[ValueHolder]) -> None:
        node.name, node.type, node.action = node.name.replace(node.type, name, 1), name, as_kernel(name)
        self.set_inputs(node, inputs)

    def order(self, before: Iterable[DraftNode], node: DraftNode) -> None:
        """Make `node`, or the container around it, wait for each of `before`."""
        for other in before:
            waiter = node.lifted_to(other.frame)
            if waiter is not None and other not in waiter.after:
                self._followers[other].append(waiter)
                waiter.after.append(other)

    def replace(self, old: ValueHolder, new: ValueHolder) -> None:
        """Have every reader of `old` read `new`, and record that."""
        self.replaced[_label(old)] = _label(new)
        for node in self.readers(old):
            self.set_inputs(node, [new if value is old else value for value in node.inputs])

    def remove(self, node: DraftNode) -> None:
        """Whatever followed it still follows whatever it followed."""
        before = self.predecessors(node)
        for follower in self._followers.pop(node, ()):
            if follower not in self.removed:
                follower.after = [other for other in follower.after if other is not node]
                self.order(before, follower)
        self.set_inputs(node, ())
        self.removed.add(node)

    def commit(self) -> None:
        if self.removed:
            for frame in self.init, self.main:
                frame.nodes = [node for node in frame.nodes if node not in self.removed]


def _walk(frames: Iterable[DraftFrame]) -> Iterator[DraftNode]:
    for frame in frames:
        for node in frame.nodes:
            yield node
            if node.subgraphs:
                yield from _walk(node.subgraphs)


def _label(value: ValueHolder) -> str:
    return value.label if value.node is None else f"{value.node.name}:{value.node.outputs.index(value)}"
