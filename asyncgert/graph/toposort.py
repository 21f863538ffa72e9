"""Walks of a graph, without recursion: topological order, and what can be reached."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def toposort(
    nodes: Iterable[T], predecessors: Mapping[T, Iterable[T]], on_cycle: Callable[[list[T]], Exception]
) -> list[T]:
    """Order `nodes`, moving one only to bring it before a node that needs it.

    graphlib would scramble an order that is already right, and users' order decides who asks for a key first.
    """
    order: dict[T, None] = {}
    for root in nodes:
        path = {} if root in order else {root: iter(predecessors[root])}
        stack = list(path)
        while stack:
            for before in path[stack[-1]]:
                if before in path:
                    raise on_cycle(stack[stack.index(before) :][::-1])
                if before not in order:
                    path[before] = iter(predecessors[before])
                    stack.append(before)
                    break
            else:
                del path[stack[-1]]
                order[stack.pop()] = None
    return list(order)


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """`starts`, and all that they lead to."""
    found = dict.fromkeys(starts)
    unseen = list(found)
    while unseen:
        new = [each for each in neighbours(unseen.pop()) if each not in found]
        found.update(dict.fromkeys(new))
        unseen += new
    return list(found)
