"""Which stream each operator takes, and in what order: list scheduling, longest remaining path first.

An operator's *remaining path* is its own cost plus that of the costliest chain of operators after it. Taking
the longest first keeps the critical path moving, and is also a topological order. Each operator in turn then
takes the stream on which it could start soonest, by a simulated clock.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asyncgert.graph.compute import Operator
from asyncgert.lowering.attributes import stream_label


class StreamAssignment(NamedTuple):
    order: Sequence[Operator]  # topological
    streams: Mapping[Operator, int]  # numbered without gaps; 0 if left out


def assign_streams(
    nodes: Sequence[Operator],
    costs: Mapping[Operator, float],
    events: Mapping[Operator, list[int]],
    limit: int,
) -> StreamAssignment:
    """The operators with a cost take a stream. Each label has one to itself, as far as `limit` allows."""
    before = _predecessors(nodes, events)
    remaining = dict.fromkeys(nodes, 0.0)
    for node in reversed(nodes):
        remaining[node] += costs.get(node, 0)
        for earlier in before[node]:
            remaining[earlier] = max(remaining[earlier], remaining[node])
    order = sorted(nodes, key=lambda node: -remaining[node])  # stable, so ties stay in topological order

    labels = {node: label for node in costs if (label := stream_label(node))}
    reserved = {label: -(index + 1) % limit for index, label in enumerate(dict.fromkeys(labels.values()))}
    shared = range(max(1, min(limit - len(reserved), len(costs))))
    idle_from = dict.fromkeys([*shared, *reserved.values()], 0.0)
    ends: dict[Operator, tuple[float, int]] = {}  # when its results exist, and on which stream
    streams = {}
    for node in order:
        ready, home = max((ends[earlier] for earlier in before[node]), default=(0.0, 0))
        if node in costs:
            # Among the streams where it starts soonest: its latest input's, which saves an event, or else
            # the one that has been busy longest, which keeps the others for work that is ready earlier.
            choices = [reserved[labels[node]]] if node in labels else shared
            home = min(choices, key=lambda s: (max(ready, idle_from[s]), s != home, -idle_from[s]))
            ready = idle_from[home] = max(ready, idle_from[home]) + costs[node]
            streams[node] = home
        ends[node] = ready, home
    dense = {stream: index for index, stream in enumerate(sorted(set(streams.values())))}
    return StreamAssignment(order, {node: dense[stream] for node, stream in streams.items()})


def _predecessors(
    nodes: Sequence[Operator], events: Mapping[Operator, list[int]]
) -> dict[Operator, list[Operator]]:
    """The producers of what a node reads, and the node before it with each of its attached events."""
    producers: dict[object, Operator] = {}
    before = {}
    for node in nodes:
        ids = events.get(node, [])
        before[node] = [producers[source] for source in (*node.reads, *ids) if source in producers]
        producers.update(dict.fromkeys([*node.outputs, *ids], node))
    return before
