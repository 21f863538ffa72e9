"""Which nodes share a hop: one trip to a thread and back, which costs as much as a hundred small kernels.

A "thread" kernel may block, so it shares only with its sole predecessor, when it is that one's sole consumer.
A "compute" kernel does not block, so branches may share too, and then run one after another:

    a -> b -> d      as "thread" kernels: four hops, with b and c at the same time
    a -> c -> d      as "compute" kernels: one hop
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from asyncgert.graph import Node


@dataclass(slots=True, eq=False)
class _Hop:
    members: list[int]
    needs: frozenset[int]  # the first members of the hops that it waits for
    is_open: bool = True  # False once a kernel of another kind needs one of its results


def group(nodes: Sequence[Node], before: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    """Partition the nodes into steps, in topological order. `before` has each node's predecessors.

    Joining a step never makes a node wait for more than it did, other than for compute kernels, which
    do not block; and a step ends where a kernel of another kind needs one of its results.
    """
    if not any(map(_can_share, nodes)):
        return [(index,) for index in range(len(nodes))]
    after: list[list[int]] = [[] for _ in nodes]
    for index, predecessors in enumerate(before):
        for predecessor in predecessors:
            after[predecessor].append(index)

    hops: dict[int, _Hop] = {}
    hop_of: dict[int, _Hop] = {}
    siblings: dict[tuple[int, frozenset[int]], _Hop] = {}
    for index in _consumers_first(before, after):
        node = nodes[index]
        needs = frozenset(hop_of[predecessor].members[0] for predecessor in before[index])
        hop = None
        if _can_share(node, "compute"):
            candidates = [*(hops[first] for first in needs), siblings.get((node.phase, needs))]
            hop = next((hop for hop in candidates if hop and _admits(hop, needs, nodes, node)), None)
        elif _can_share(node, "thread") and len(before[index]) == 1:
            [predecessor] = before[index]
            if len(after[predecessor]) == 1 and _can_share(nodes[predecessor], "thread"):
                hop = hop_of[predecessor] if nodes[predecessor].phase == node.phase else None
        if hop is None:
            hop = hops[index] = _Hop([], needs)
            if _can_share(node, "compute"):
                siblings[node.phase, needs] = hop
        hop.members.append(index)
        hop_of[index] = hop
        hop.is_open = _can_share(node, "compute") and all(
            _can_share(nodes[successor], "compute") for successor in after[index]
        )
    return [hops[first].members for first in sorted(hops)]


def _can_share(node: Node, *kinds: str) -> bool:
    return node.runs_on in (kinds or ("thread", "compute")) and node.is_bare


def _admits(hop: _Hop, needs: frozenset[int], nodes: Sequence[Node], node: Node) -> bool:
    first = hop.members[0]
    return (
        hop.is_open
        and nodes[first].phase == node.phase
        and all(need == first or need in hop.needs for need in needs)
    )


def _consumers_first(before: Sequence[Sequence[int]], after: Sequence[Sequence[int]]) -> list[int]:
    """The order in which one worker would run the nodes, which keeps few values alive."""
    pending = list(map(len, before))
    ready = [index for index in reversed(range(len(before))) if not pending[index]]
    order = []
    while ready:
        order.append(ready.pop())
        for successor in reversed(after[order[-1]]):
            pending[successor] -= 1
            if not pending[successor]:
                ready.append(successor)
    return order
