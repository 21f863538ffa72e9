"""The mutable graph that a builder edits: holders, draft nodes and draft frames.

Each has a frozen counterpart in `frame.py`. A holder becomes a slot, a draft node a node, and a draft frame a
frame. Until then they point at each other directly, so adding or moving a node renumbers nothing.

Frames form a tree. A node may read the values of its own frame and of the frames above it, and any constant:

    Init -+- Main --- If/then, If/otherwise, While/body ...
          +- DeInit
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from asyncgert import source
from asyncgert.arguments import checked_count
from asyncgert.errors import GraphError, GraphWarning
from asyncgert.graph.frame import MISSING, Control, FlowOptions
from asyncgert.graph.kernel import Kernel, Placement, RunsOn
from asyncgert.graph.policy import Policy
from asyncgert.graph.sharing import Batch, Cache
from asyncgert.graph.template import Template, contains, cut_out, instances_in
from asyncgert.graph.traps import warn_of_hidden
from asyncgert.hooks import describe_node

if TYPE_CHECKING:  # so that a bare `ValueHolder` stands for a value of any type
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)


def mistake(problem: str) -> GraphError:
    return GraphError(problem, source.users_line())


class ValueHolder(Generic[T_co]):
    """Stands for a value that a run will have, or just for the end of a node."""

    __slots__ = ("constant", "declared_placement", "frame", "guarder", "has_value", "label", "node")

    def __init__(
        self,
        frame: DraftFrame,
        node: DraftNode | None = None,
        placement: Placement | None = None,
        *,
        label: str = "",
        constant: Any = MISSING,
        has_value: bool = True,
    ) -> None:
        self.frame = frame
        self.node = node  # None for a constant, and for a frame's parameter such as a feed
        self.label = label  # what to call one that has no node
        self.constant = constant
        self.has_value = has_value
        self.declared_placement = placement
        self.guarder: ValueHolder | None = None
        """The holder that `g.guard` returned for it, or None. Of several, the first, which runs last."""

    @property
    def placement(self) -> Placement:
        """Where its node says that the value is, "host" or "device". If nothing says, "host"."""
        return self.declared_placement or "host"

    @placement.setter
    def placement(self, placement: Placement) -> None:
        self.declared_placement = placement

    @property
    def is_flow(self) -> bool:
        """Whether `g.produce` made it."""
        return self.node is not None and self.node.flow is not None

    @property
    def description(self) -> str:
        """What it stands for, in words: its feed, or its node and the line that added it."""
        return self.label if self.node is None else str(self.node)

    def append_inputs(self, *args: Any) -> None:
        """Give its node more positional arguments. They may come from nodes that were added later."""
        node = self._kernel_node()
        given, kwargs = node.arguments()
        try:
            node.set_arguments([*given, *args], kwargs)
        except GraphError as error:
            raise mistake(f"{node}: {error.problem}") from None
        warn_of_hidden(ValueHolder, *args)

    def append_outputs(self, count: int = 1) -> tuple[ValueHolder, ...]:
        """Give its node more outputs, and return their holders. The kernel returns one item for each."""
        node = self._kernel_node()
        if node.is_guarder:
            raise mistake(f"{node} is a guarder, and so has no outputs; use g.call")
        if node.flow is not None:
            raise mistake(f"{node} has only its flow as an output; yield tuples")
        return node.add_outputs([node.placement] * checked_count(count, "count", mistake, least=0))

    def _kernel_node(self) -> DraftNode:
        if self.node is None or not isinstance(self.node.action, Kernel):
            raise mistake(f"{self.description} calls no kernel; only a node of g.call or g.guard can grow")
        return self.node

    def release_after(self, other: ValueHolder) -> None:
        """Make this value's guarder wait for `other` too."""
        self.frame.check_holder(other)
        if other.node is None:
            return
        if (visible := other.node.lifted_to(self.frame)) is not None:
            self.frame.release_waits.append((self, visible))
        elif self.frame.container is not None:  # `other` is outside this subgraph, so all of it waits
            self.frame.container.run_after(other)
        elif not (self.frame.is_init or other.frame.is_init):
            raise mistake(
                f"{self.description} cannot be released after {other.description}, which runs at another time"
            )

    def ref_from(self, other: ValueHolder) -> None:
        """Declare that this value aliases `other`, which then lives as long as either is needed."""
        self.frame.check_readable(self, may_be_flow=True)
        self.frame.check_readable(other)
        self.frame.aliases.append((self, other))
        if other.node is not None:
            other.frame.aliased[other] = None

    def __getitem__(self, key: Any) -> ValueHolder:
        return self.frame.enclosing[0].add_item(self, key)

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
                "Make the text in the graph: g.format('about {}', holder). To print a holder, use repr()"
            )
        )
        return self.description

    def __repr__(self) -> str:
        return f"<ValueHolder of {self.description}>"


def _user_wrote_a_comparison() -> bool:
    frame = source.users_frame()
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["COMPARE_OP"]


@dataclass(slots=True, eq=False, repr=False)
class DraftNode:
    """`frame.Node` describes the fields that the two share."""

    frame: DraftFrame
    name: str
    type: str
    location: source.Location
    compute_node: str | None
    action: Kernel[..., Any] | Control
    is_last: bool = False  # added inside `with g.last():`
    is_guarder: bool = False
    keys: tuple[str, ...] = ()
    key_inputs: int = 0
    costs: tuple[str, ...] = ()
    batch: Batch | None = None
    cache: Cache | None = None
    flow: FlowOptions | None = None
    flow_inputs: tuple[int, ...] = ()
    runs_on: RunsOn = "loop"
    policy: Policy | None = None
    template: Template | None = None
    subgraphs: tuple[DraftFrame, ...] = ()
    inputs: tuple[ValueHolder, ...] = ()
    outputs: tuple[ValueHolder, ...] = ()
    after: list[DraftNode] = field(default_factory=list)
    placement: Placement | None = None  # of its outputs
    expects: Mapping[str, Placement] | None = None

    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The `args` and `kwargs` of its call, with holders in place of the values to come."""
        inputs = self.inputs[: len(self.inputs) - self.key_inputs]
        return (inputs, {}) if self.template is None else self.template.fill(inputs)

    def set_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Arguments that are refused leave the node as it was."""
        kernel = self.action
        assert isinstance(kernel, Kernel)
        kernel.check_call(len(args), kwargs)
        if self.policy is not None:
            self.policy.check_call(len(args), kwargs)
        template, inputs = None, []
        for arg in args:
            if isinstance(arg, ValueHolder):
                inputs.append(arg)
            elif not contains(arg, ValueHolder):
                inputs.append(ValueHolder(self.frame, constant=arg))
        if kwargs or len(inputs) < len(args):  # the inputs alone are not the arguments
            inputs = []
            template = cut_out([list(args), dict(kwargs)], ValueHolder, inputs)
        flows: tuple[int, ...] = ()
        for position, holder in enumerate(inputs):
            if holder.node is not None and holder.node.flow is not None:
                self._check_reader(holder)
                flows += (position,)
            elif holder.frame is not self.frame or not holder.has_value:  # most inputs need no closer look
                self.frame.check_readable(holder)
        for parameter, expected in self.expects.items() if self.expects else ():
            # Finding a parameter's argument is slow, and needless unless some input is elsewhere.
            if any(holder.declared_placement not in (None, expected) for holder in inputs):
                _check_placement(parameter, expected, kernel.argument_for(parameter, args, kwargs))
        keys = self.inputs[len(self.inputs) - self.key_inputs :]
        self.inputs, self.template, self.flow_inputs = (*inputs, *keys), template, flows

    def _check_reader(self, flow: ValueHolder) -> None:
        self.frame.check_readable(flow, may_be_flow=not self.is_guarder)
        fallback = self.policy and self.policy.fallback
        if self.batch or self.cache or (self.policy and self.policy.retry):
            problem = "a flow can be read only once, so its reader cannot have a retry, a cache or a batch"
        elif "pool" in (self.runs_on, fallback and fallback.runs_on):
            problem = "a flow cannot be sent to the pool"
        else:
            return
        raise GraphError(f"{problem}; pass g.call(list, flow) in place of the flow of {flow.description}")

    def add_outputs(self, placements: Sequence[Placement | None]) -> tuple[ValueHolder, ...]:
        added = tuple([ValueHolder(self.frame, self, each) for each in placements])
        self.outputs += added
        return added

    def lifted_to(self, frame: DraftFrame) -> DraftNode | None:
        """This node or the container around it that is in `frame`."""
        node: DraftNode | None = self
        while node is not None and node.frame is not frame:
            node = node.frame.container
        return node

    def run_after(self, before: ValueHolder) -> None:
        """Add a control edge. An edge joins nodes of one frame, so from a subgraph its container waits."""
        self.frame.check_visible(before)
        if before.node is None:
            return
        if (waiter := self.lifted_to(before.frame)) is not None:
            waiter.after.append(before.node)
        elif before.node.is_guarder:  # any other node of Init has run already
            raise mistake(f"nothing can wait for {before.description}: Init's guarders run last, at unload")

    def __str__(self) -> str:
        return describe_node(self.name, self.compute_node, self.location)


def _check_placement(parameter: str, expected: Placement, argument: object) -> None:
    for holder in instances_in(argument, ValueHolder):
        if holder.declared_placement not in (None, expected):
            raise GraphError(
                f"its parameter {parameter!r} expects a value on the {expected}, but that of "
                f"{holder.description} is on the {holder.placement}; copy it to the {expected} first"
            )


class DraftFrame:
    """Init, or a frame that can read the values of its `parent`. Main and DeInit are Init's children."""

    add_item: Callable[[ValueHolder, Any], ValueHolder]  # on Init: how its builder adds `holder[key]`

    def __init__(self, name: str, parent: DraftFrame | None, container: DraftNode | None = None) -> None:
        self.name = name
        self.parent = parent
        self.container = container
        self.enclosing: tuple[DraftFrame, ...] = (self,) if parent is None else (*parent.enclosing, self)
        self.nodes: list[DraftNode] = []
        self.parameters: list[ValueHolder] = []
        self.results: tuple[ValueHolder, ...] = ()
        self.aliases: list[tuple[ValueHolder, ValueHolder]] = []  # (alias, what it refers to)
        self.aliased: dict[ValueHolder, None] = {}  # its values that an alias refers to, from any frame
        self.release_waits: list[tuple[ValueHolder, DraftNode]] = []  # from `release_after`

    @property
    def is_init(self) -> bool:
        return self.parent is None

    def add_parameter(self, label: str, placement: Placement | None = None) -> ValueHolder:
        self.parameters.append(ValueHolder(self, label=label, placement=placement))
        return self.parameters[-1]

    def check_holder(self, holder: object) -> None:
        if not isinstance(holder, ValueHolder):
            raise mistake(f"expected a ValueHolder, as g.call and g.feed return, not {holder!r}")
        if holder.frame.enclosing[0] is not self.enclosing[0]:
            raise mistake(f"{holder.description} belongs to another builder; pass its value as a feed")

    def check_visible(self, holder: ValueHolder) -> None:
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

    def check_readable(self, holder: ValueHolder, may_be_flow: bool = False) -> None:
        self.check_holder(holder)
        if holder.is_flow and not (may_be_flow and holder.frame is self):
            raise mistake(
                f"{holder.description} gives a flow, which only a kernel of its own graph or subgraph can "
                "read, and the main graph can output; collect its items first, with g.call(list, flow)"
            )
        self.check_visible(holder)
        if not holder.has_value:
            raise mistake(f"{holder.description} has no output; to run after it, pass after=[holder]")
