"""The mutable graph that a builder edits: holders, draft nodes and draft frames."""

from __future__ import annotations

import dis
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NoReturn, TypeVar

from asyncgert import source
from asyncgert.errors import GraphError, GraphWarning
from asyncgert.graph.execute_graph import MISSING, Control
from asyncgert.graph.kernel import Kernel, RunsOn
from asyncgert.graph.policy import Policy
from asyncgert.graph.template import Template
from asyncgert.hooks import describe_node

Placement = Literal["host", "device"]
T_co = TypeVar("T_co", covariant=True)


def mistake(problem: str) -> GraphError:
    return GraphError(problem, source.users_line())


class ValueHolder(Generic[T_co]):
    """Stands for a value that a run will have, or just for the end of a node."""

    __slots__ = ("constant", "frame", "has_value", "is_guarded", "label", "node", "placement")

    def __init__(
        self,
        frame: DraftFrame,
        node: DraftNode | None = None,
        *,
        label: str = "",
        constant: Any = MISSING,
        has_value: bool = True,
        placement: Placement = "host",
    ) -> None:
        self.frame = frame
        self.node = node
        self.label = label
        self.constant = constant
        self.has_value = has_value
        self.is_guarded = False
        self.placement: Placement = placement

    @property
    def description(self) -> str:
        """What it stands for, in words: its feed, or its node and the line that added it."""
        return self.label if self.node is None else str(self.node)

    def release_after(self, other: ValueHolder[Any]) -> None:
        """Make this value's guarder wait for `other` too."""
        self.frame.check_holder(other)
        if other.node is None:
            return
        if (visible := other.node.lifted_to(self.frame)) is not None:
            self.frame.release_waits.append((self, visible))
        elif self.frame.container is not None:
            self.frame.container.run_after(other)
        elif not (self.frame.is_init or other.frame.is_init):
            raise mistake(
                f"{self.description} cannot be released after {other.description}, which runs at another time"
            )

    def ref_from(self, other: ValueHolder[Any]) -> None:
        """Declare that this value aliases `other`, which then lives as long as either is needed."""
        self.frame.check_readable(self)
        self.frame.check_readable(other)
        self.frame.aliases.append((self, other))
        if other.node is not None:
            other.frame.aliased[other] = None

    def __bool__(self) -> NoReturn:
        raise mistake(
            f"{self.description} has no truth value until the graph runs; use g.cond or g.while_loop"
        )

    def __iter__(self) -> NoReturn:
        raise mistake(f"{self.description} is one value and cannot be unpacked; pass outputs=n to g.call")

    def __eq__(self, other: object) -> bool:
        # Looking for a holder in a list compares holders too, and rightly by identity.
        if other is not self and (not isinstance(other, ValueHolder) or _user_wrote_a_comparison()):
            source.warn(
                GraphWarning(
                    f"{self.description} has no value until the graph runs, so this compares the holder "
                    "itself, and not that value. Compare in a kernel: g.call(operator.eq, holder, other)"
                )
            )
        return other is self if isinstance(other, ValueHolder) else NotImplemented

    __hash__ = object.__hash__

    def __str__(self) -> str:
        source.warn(
            GraphWarning(
                f"{self.description} has no value until the graph runs, so this text gets only its name. "
                "Make the text in a kernel: g.call('about {}'.format, holder). To print a holder, use repr()"
            )
        )
        return self.description

    def __repr__(self) -> str:
        return f"<ValueHolder of {self.description}>"


Holder = ValueHolder[Any]


def _user_wrote_a_comparison() -> bool:
    frame = source.users_frame()
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["COMPARE_OP"]


@dataclass(slots=True, eq=False, repr=False)
class DraftNode:
    frame: DraftFrame
    name: str
    type: str
    location: source.Location
    compute_node: str | None
    action: Kernel[..., Any] | Control
    is_last: bool = False
    is_guarder: bool = False
    keys: tuple[str, ...] = ()
    key_inputs: int = 0
    runs_on: RunsOn = "loop"
    policy: Policy | None = None
    template: Template | None = None
    subgraphs: tuple[DraftFrame, ...] = ()
    inputs: tuple[Holder, ...] = ()
    outputs: tuple[Holder, ...] = ()
    after: list[DraftNode] = field(default_factory=list)

    def lifted_to(self, frame: DraftFrame) -> DraftNode | None:
        """This node or the container around it that is in `frame`."""
        node: DraftNode | None = self
        while node is not None and node.frame is not frame:
            node = node.frame.container
        return node

    def run_after(self, before: Holder) -> None:
        self.frame.check_visible(before)
        if before.node is None:
            return
        if (waiter := self.lifted_to(before.frame)) is not None:
            waiter.after.append(before.node)
        elif before.node.is_guarder:
            raise mistake(f"nothing can wait for {before.description}: Init's guarders run last, at unload")

    def __str__(self) -> str:
        return describe_node(self.name, self.compute_node, self.location)


class DraftFrame:
    """Init, or a frame that can read the values of its `parent`. Main and DeInit are Init's children."""

    def __init__(self, name: str, parent: DraftFrame | None, container: DraftNode | None = None) -> None:
        self.name = name
        self.parent = parent
        self.container = container
        self.enclosing: tuple[DraftFrame, ...] = (self,) if parent is None else (*parent.enclosing, self)
        self.nodes: list[DraftNode] = []
        self.parameters: list[Holder] = []
        self.results: tuple[Holder, ...] = ()
        self.aliases: list[tuple[Holder, Holder]] = []  # (alias, what it refers to)
        self.aliased: dict[Holder, None] = {}
        self.release_waits: list[tuple[Holder, DraftNode]] = []

    @property
    def is_init(self) -> bool:
        return self.parent is None

    def add_parameter(self, label: str, placement: Placement = "host") -> Holder:
        self.parameters.append(ValueHolder(self, label=label, placement=placement))
        return self.parameters[-1]

    def check_holder(self, holder: object) -> None:
        if not isinstance(holder, ValueHolder):
            raise mistake(f"expected a ValueHolder, as g.call and g.feed return, not {holder!r}")
        if holder.frame.enclosing[0] is not self.enclosing[0]:
            raise mistake(f"{holder.description} belongs to another builder; pass its value as a feed")

    def check_visible(self, holder: Holder) -> None:
        self.check_holder(holder)
        if holder.frame not in self.enclosing and holder.constant is MISSING:
            remedy = (
                "return it from its subgraph"
                if holder.frame.container
                else "only Init's values, const data and constants last beyond one run"
            )
            raise mistake(
                f"{holder.description} of frame {holder.frame.name!r} is not visible in {self.name!r}; "
                f"{remedy}"
            )

    def check_readable(self, holder: Holder) -> None:
        self.check_visible(holder)
        if not holder.has_value:
            raise mistake(f"{holder.description} has no output; to run after it, pass after=[holder]")
