"""A built graph, as users hold it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from asyncgert.graph import export
from asyncgert.graph.frame import MISSING, Frames, Node


@dataclass(frozen=True, slots=True)
class Feed:
    default: Any = MISSING
    convert: Callable[[Any], Any] | None = None


class GraphInput(NamedTuple):
    """A value that comes from outside the graph."""

    kind: Literal["feed", "output_data", "optional_output_data", "const_data", "session"]
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class ExecuteGraph(Frames):
    """What `GraphBuilder.build` returns and `Session.load` takes."""

    _feeds: dict[str, Feed]
    load_inputs: tuple[GraphInput, ...]  # the parameters of Init
    run_inputs: tuple[GraphInput, ...]  # the parameters of the main frame

    @property
    def feeds(self) -> Mapping[str, Feed]:
        """The feeds by name, each with its `default` and `convert`."""
        return MappingProxyType(self._feeds)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes of the main graph, each after those that it waits for."""
        return self.main.nodes

    def to_dot(self) -> str:
        """A drawing of the graph, for Graphviz."""
        return export.to_dot(self)

    def to_mermaid(self) -> str:
        """A drawing of the graph, as a Mermaid flowchart."""
        return export.to_mermaid(self)

    def __str__(self) -> str:
        return export.to_text(self)

    def __repr__(self) -> str:
        return (
            f"<ExecuteGraph {self.name!r}: {len(self.nodes)} nodes, "
            f"feeds {list(self.feeds)}, outputs {list(self.outputs)}>"
        )
