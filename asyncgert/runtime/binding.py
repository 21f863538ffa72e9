"""Matching what the caller gives to what a graph asks for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from asyncgert.errors import FeedError, GraphError
from asyncgert.graph import MISSING, ExecuteGraph, Node
from asyncgert.scheduler.failure import add_note


def load_arguments(
    graph: ExecuteGraph, const_data: Mapping[str, Any], session: Mapping[str, Any]
) -> list[Any]:
    names = {name: None for kind, name in graph.load_inputs if kind == "const_data"}
    _check_names(graph, "const data", const_data, names, names)
    if ("session", "device") in graph.load_inputs and session["device"] is None:
        raise GraphError(
            f"graph {graph.name!r} needs a device; open the session as Session(device=ag.Device())"
        )
    return [const_data[name] if kind == "const_data" else session[name] for kind, name in graph.load_inputs]


def refuse_pool_nodes(nodes: Iterable[Node]) -> None:
    """For a session that has no pool."""
    for node in nodes:
        fallback = node.policy and node.policy.fallback
        if node.runs_on == "pool" or (fallback and fallback.runs_on == "pool"):
            raise GraphError(f"{node} runs on a pool, but the session has none; pass Session(pool=...)")


class Inputs:
    """What the runs of one graph take."""

    def __init__(self, graph: ExecuteGraph) -> None:
        self._graph, self._feeds = graph, dict(graph.feeds)
        self._inputs = [
            (name, self._feeds[name] if kind == "feed" else None) for kind, name in graph.run_inputs
        ]
        self._needed = [name for kind, name in graph.run_inputs if kind == "output_data"]

    def arguments(self, feeds: Any, out: Any) -> list[Any]:
        """For the main frame's parameters. `feeds` and `out` are mappings, or None."""
        feeds = {} if feeds is None else feeds
        if type(feeds) is not dict or feeds.keys() != self._feeds.keys():
            required = [name for name, feed in self._feeds.items() if feed.default is MISSING]
            _check_names(self._graph, "feeds", feeds, required, self._feeds)
        if out is not None or self._needed:
            self._check_out({} if out is None else out)
        arguments = []
        for name, feed in self._inputs:
            if feed is None:
                arguments.append(None if out is None else out.get(name))
            elif name not in feeds:
                arguments.append(feed.default)
            else:
                arguments.append(
                    feeds[name] if feed.convert is None else _converted(self._graph, name, feeds[name])
                )
        return arguments

    def _check_out(self, out: Mapping[str, Any]) -> None:
        graph, needed = self._graph, self._needed
        _check_names(graph, "out arrays", out, needed, dict.fromkeys([*graph.outputs, *needed]))
        for name, array in out.items():
            if isinstance(array, np.ndarray):
                if not array.flags.writeable:
                    raise FeedError(f"out[{name!r}] is read-only; pass a writable array")
            elif name not in needed:
                raise FeedError(f"out[{name!r}] must be a NumPy array, not {type(array).__name__}")


def _converted(graph: ExecuteGraph, name: str, value: Any) -> Any:
    convert = graph.feeds[name].convert
    try:
        return value if convert is None else convert(value)
    except Exception as error:
        add_note(error, f"raised while converting the feed {name!r} of graph {graph.name!r}")
        raise


def deliver(graph: ExecuteGraph, results: dict[str, Any], out: Mapping[str, Any]) -> None:
    """Copy results into the caller's arrays, all or none. The graph fills those that it asked for."""
    copies = {
        name: np.asarray(results[name])
        for name in out
        if results.get(name, out[name]) is not out[name] and ("output_data", name) not in graph.run_inputs
    }
    for name, result in copies.items():
        if (result.shape, result.dtype) != (out[name].shape, out[name].dtype):
            raise FeedError(
                f"out[{name!r}] is {out[name].dtype}{list(out[name].shape)}, but the output is "
                f"{result.dtype}{list(result.shape)}; pass an array like that"
            )
        if any(np.may_share_memory(result, array) for array in out.values()):
            copies[name] = result.copy()  # or writing one output could change another
    for name, result in copies.items():
        np.copyto(out[name], result)
        results[name] = out[name]


def _check_names(
    graph: ExecuteGraph,
    what: str,
    given: Mapping[str, Any],
    required: Collection[str],
    known: Collection[str],
) -> None:
    if not isinstance(given, Mapping):
        raise FeedError(f"{what} must be a dict with the names {list(known)}, not {type(given).__name__}")
    missing = [name for name in required if name not in given]
    unknown = [name for name in given if name not in known]
    if missing or unknown:
        problems = [
            f"{label} {names}" for label, names in [("missing", missing), ("unknown", unknown)] if names
        ]
        raise FeedError(
            f"wrong {what} for graph {graph.name!r}: {', '.join(problems)}; it takes {list(known)}"
        )
