"""A frozen graph: plain data, which any loop or thread may use.

A *frame* is a list of nodes and a row of numbered *slots*, one for each value. `y = add(x, 1)` becomes:

    slots:  0: the feed x    1: the constant 1    2: y
    nodes:  add, with the inputs (0, 1) and the outputs (2,)

A run copies `Frame.initial`, which has the constants in place, and fills the other slots as it goes.

A graph has three frames: Init runs at load, Main in every run, and DeInit at unload. A branch or a loop's
body is a frame too, which a *container* node (If, Case, While or Map) holds. When a frame starts, it copies
the outer values that it reads into slots of its own. Those are its *captures*, and Main captures Init's
values likewise.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple

from asyncgert.graph.kernel import Kernel, RunsOn
from asyncgert.graph.policy import Policy
from asyncgert.graph.sharing import Batch, Cache
from asyncgert.graph.template import Template
from asyncgert.hooks import describe_node
from asyncgert.source import Location


class _Missing(enum.Enum):
    MISSING = "no value"


MISSING: Final[Any] = _Missing.MISSING

# Freezing adds "Release" nodes, which run the guarders of resources that left a subgraph.
Control = Literal["If", "Case", "While", "Map", "Release"]


class Phase(enum.IntEnum):
    """The parts of a frame. Each starts only when the one before has finished."""

    BODY = 0
    LAST = 1
    EPILOGUE = 2  # guarders of values that outlive the frame; whoever started the frame says when


class FlowOptions(NamedTuple):
    buffer: int
    max_pause: float | None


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
    key_inputs: int = 0  # how many of its last inputs give keys and then costs, and are not arguments
    costs: tuple[str, ...] = ()  # the keys or patterns whose costs its very last inputs give
    runs_on: RunsOn = "loop"
    policy: Policy | None = None
    is_guarder: bool = False  # its first input is the resource
    template: Template | None = None  # makes (args, kwargs) of the inputs. None: they are the args themselves
    subgraphs: tuple[Frame, ...] = ()
    releases_later: bool = False  # a container whose extra last output is for a Release node
    batch: Batch | None = None
    cache: Cache | None = None
    flow: FlowOptions | None = None  # if its kernel is a generator, whose items are a flow
    flow_inputs: tuple[int, ...] = ()  # which of its inputs are flows

    @property
    def is_bare(self) -> bool:
        """Whether calling its kernel is all that there is to it."""
        has_options = self.keys or self.key_inputs or self.policy or self.batch or self.cache
        return not (has_options or self.is_guarder or self.flow or self.flow_inputs)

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
    passes_on: bool  # a loop body that may return guarded state unchanged, so that it outlives the next trip

    def producers(self) -> dict[int, int]:
        """For each slot that a node fills, that node's position."""
        return {slot: index for index, node in enumerate(self.nodes) for slot in node.outputs}

    def walk(self) -> Iterator[Node]:
        """Each node, followed by those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()


@dataclass(frozen=True, eq=False, repr=False)
class Frames:
    """A graph's name, its three frames, and the names of Main's results."""

    name: str
    """The name that its builder was given."""
    outputs: tuple[str, ...]
    """The names of what a run returns."""
    init: Frame
    main: Frame
    deinit: Frame
