"""The frozen graph: plain data, which any loop or thread may use.

Values are numbered slots of a frame. A subgraph is a frame of its own, which copies the outer values that it
reads into its slots when it starts.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Final, Literal, NamedTuple

from asyncgert.graph import export
from asyncgert.graph.kernel import Kernel, RunsOn
from asyncgert.graph.policy import Policy
from asyncgert.graph.template import Template
from asyncgert.hooks import describe_node
from asyncgert.source import Location


class _Missing(enum.Enum):
    MISSING = "no value"


MISSING: Final[Any] = _Missing.MISSING

# "Release" runs the guarders whose resources left a subgraph.
Control = Literal["If", "Case", "While", "Map", "Release"]


class Phase(enum.IntEnum):
    """The parts of a frame. Each starts only when the one before has finished."""

    BODY = 0
    LAST = 1
    EPILOGUE = 2  # guarders of values that outlive the frame; whoever started the frame says when


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """One kernel call, or one control-flow container."""

    name: str
    type: str
    location: Location
    action: Kernel[..., Any] | Control
    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    after: tuple[int, ...] = ()  # control edges, as positions in the frame's nodes
    phase: Phase = Phase.BODY
    compute_node: str | None = None
    keys: tuple[str, ...] = ()
    key_inputs: int = 0  # so many of the last inputs are keys and not arguments
    runs_on: RunsOn = "loop"
    policy: Policy | None = None
    is_guarder: bool = False  # its first input is the resource
    template: Template | None = None  # arranges the inputs as (args, kwargs), unless they are the arguments
    subgraphs: tuple[Frame, ...] = ()
    releases_later: bool = False  # its last output is for a Release node

    @property
    def has_keys(self) -> bool:
        return bool(self.keys or self.key_inputs)

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.inputs[: len(self.inputs) - self.key_inputs]

    def __str__(self) -> str:
        return describe_node(self.name, self.compute_node, self.location)

    def __repr__(self) -> str:
        return f"<Node {self.name!r} of type {self.type!r}>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Frame:
    name: str
    nodes: tuple[Node, ...]  # in topological order
    initial: tuple[Any, ...]  # per slot: a constant, or MISSING
    parameters: tuple[int, ...]  # slots that the caller fills: feeds, bindings or loop state
    labels: tuple[str, ...]  # of the parameters
    captures: tuple[tuple[int, int], ...]  # (slot of the enclosing frame, own slot)
    results: tuple[int, ...]
    passes_on: bool  # a loop body that may hand a guarded state on to later iterations

    def producers(self) -> dict[int, int]:
        """For each slot that a node fills, that node's position."""
        return {slot: index for index, node in enumerate(self.nodes) for slot in node.outputs}

    def walk(self) -> Iterator[Node]:
        """Each node, followed by those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()


@dataclass(frozen=True, slots=True)
class Feed:
    default: Any = MISSING
    convert: Callable[[Any], Any] | None = None


class Source(NamedTuple):
    """A value that comes from outside the graph."""

    kind: Literal["feed", "output_data", "optional_output_data", "const_data", "session"]
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class ExecuteGraph:
    """What `GraphBuilder.build` returns and `Session.load` takes."""

    name: str
    _feeds: dict[str, Feed]
    outputs: tuple[str, ...]
    init: Frame
    main: Frame
    deinit: Frame
    load_sources: tuple[Source, ...]  # the parameters of Init
    run_sources: tuple[Source, ...]  # the parameters of the main graph

    @property
    def feeds(self) -> Mapping[str, Feed]:
        return MappingProxyType(self._feeds)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.main.nodes

    def to_dot(self) -> str:
        return export.to_dot(self)

    def to_mermaid(self) -> str:
        return export.to_mermaid(self)

    def __str__(self) -> str:
        return export.to_text(self)

    def __repr__(self) -> str:
        return (
            f"<ExecuteGraph {self.name!r}: {len(self.nodes)} nodes, "
            f"feeds {list(self.feeds)}, outputs {list(self.outputs)}>"
        )
