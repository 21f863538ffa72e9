"""From draft frames to frozen ones. The drafts are only read, so a builder can go on after `build`.

For each frame, the innermost first, freezing does four things:

1. **Slots.** Each value gets a number. A value of an outer frame becomes a capture, and an input of the
   container, so that to its own frame a container is one more node with inputs.
2. **Guarders' edges.** A guarder gets a control edge from every node that needs its resource
   (`lifetimes.py`). After that it is an ordinary node.
3. **Order.** The nodes are sorted topologically, which finds cycles.
4. **Phases.** A guarder whose resource outlives the frame goes in the frame's epilogue.

The hard case is a guarded value that leaves its subgraph:

    then:  file = open(); guard(file, close); return file
    Main:  result = cond(...); read(result)

`close` must wait for `read`, which is in another frame. So `close` goes in the branch's epilogue, and the If
gets a hidden extra output that stands for that epilogue. `result` is made an alias of the hidden output,
whose guarder is a Release node. Main's own rules then put the Release after `read`, and it runs the epilogue.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from asyncgert.errors import GraphError
from asyncgert.graph.draft import DraftFrame, DraftNode, ValueHolder
from asyncgert.graph.frame import MISSING, Control, Frame, Node, Phase
from asyncgert.graph.kernel import Kernel
from asyncgert.graph.lifetimes import Lifetimes
from asyncgert.graph.toposort import toposort


def freeze(
    init: DraftFrame, main: DraftFrame, deinit: DraftFrame, output_names: Sequence[str]
) -> tuple[Frame, Frame, Frame]:
    outer = _Freezer(init, None)
    inner = [_Freezer(frame, outer).analyse(frame.results) for frame in (main, deinit)]
    for name, result in zip(output_names, main.results, strict=True):
        for value in inner[0].lifetimes.kept_alive_by([result]):
            if guarder := inner[0].guarded_by.get(value):
                raise GraphError(
                    f"the output {name!r} is released by {guarder} before the run returns; "
                    "output a copy of it, or drop the guarder"
                )
    # Init comes last, since its results are whatever the other two turned out to read.
    outer.analyse([value for frame in inner for value in frame.captured])
    return outer.frame(), inner[0].frame(), inner[1].frame()


async def _keep_alive(value: object) -> None:
    """Guards an aliased value that has no guarder, so that it is not dropped before its aliases."""


_KEEP_ALIVE = Kernel(_keep_alive, type="KeepAlive")


class _Freezer:
    """One frame. `analyse` works it out, and `frame` writes it down once no inner frame can add a capture."""

    def __init__(self, draft: DraftFrame, parent: _Freezer | None) -> None:
        self.draft = draft
        self.parent = parent
        self.lifetimes = Lifetimes()
        self.guarded_by: dict[ValueHolder, DraftNode] = {}  # users' guarders, also those inside subgraphs
        self.captured: dict[ValueHolder, tuple[int, int]] = {}  # the parent's slot, and this frame's
        self.inputs: dict[DraftNode, tuple[ValueHolder, ...]] = {}  # a container's include its captures
        self.phases: dict[DraftNode, Phase] = {}  # in topological order
        self.passes_on = False
        self._slots: dict[ValueHolder, int] = {}
        self._initial: list[Any] = []
        self._subgraphs: dict[DraftNode, list[_Freezer]] = {}
        self._epilogues: dict[DraftNode, ValueHolder] = {}  # each container's hidden output, if it has one
        self._after: defaultdict[DraftNode, list[DraftNode]] = defaultdict(list)  # edges that guarders add

    def analyse(self, results: Sequence[ValueHolder]) -> _Freezer:
        self.results = tuple(results)
        for node in self.draft.nodes:
            self._add(node)
            if node.is_guarder:
                self.guarded_by[node.inputs[0]] = node
            if node.subgraphs:
                self._add_subgraphs(node)
        for value in self.draft.aliased:
            if value.guarder is None:
                self._add_guarder(value, _KEEP_ALIVE)
        for alias, target in self.draft.aliases:
            self.lifetimes.add_alias(alias, [target])
            self.slot(target)
        for value in self.results:
            self.slot(value)
        self._order()
        return self

    def slot(self, value: ValueHolder) -> int:
        if value not in self._slots:
            self._slots[value] = len(self._initial)
            self._initial.append(value.constant)
            # A constant is simply repeated here, unless its guarder has to know of this use.
            is_outer = value.frame is not self.draft and value.frame in self.draft.enclosing
            if self.parent and is_outer and (value.constant is MISSING or value.guarder is not None):
                self.captured[value] = self.parent.slot(value), self._slots[value]
        return self._slots[value]

    def frame(self) -> Frame:
        position = {node: index for index, node in enumerate(self.phases)}
        nodes = tuple(self._frozen(node, position) for node in position)
        parameters = tuple(map(self.slot, self.draft.parameters))
        return Frame(
            name=self.draft.name,
            nodes=nodes,
            initial=tuple(self._initial),
            parameters=parameters,
            labels=tuple(parameter.label for parameter in self.draft.parameters),
            captures=tuple(self.captured.values()),
            results=tuple(map(self.slot, self.results)),
            passes_on=self.passes_on,
        )

    def _frozen(self, node: DraftNode, position: dict[DraftNode, int]) -> Node:
        outputs = (*node.outputs, self._epilogues[node]) if node in self._epilogues else node.outputs
        return Node(
            name=node.name,
            type=node.type,
            location=node.location,
            compute_node=node.compute_node,
            keys=node.keys,
            key_inputs=node.key_inputs,
            costs=node.costs,
            batch=node.batch,
            cache=node.cache,
            flow=node.flow,
            flow_inputs=node.flow_inputs,
            runs_on=node.runs_on,
            policy=node.policy,
            releases_later=node in self._epilogues,
            is_guarder=node.is_guarder,
            action=node.action,
            template=node.template,
            subgraphs=tuple([child.frame() for child in self._subgraphs.get(node, ())]),
            inputs=tuple(map(self.slot, self.inputs[node])),
            outputs=tuple(map(self.slot, outputs)),
            after=tuple({position[before]: None for before in self._control_edges(node)}),
            phase=self.phases[node],
        )

    def _control_edges(self, node: DraftNode) -> tuple[DraftNode, ...]:
        return (*node.after, *self._after.get(node, ()))

    def _add(self, node: DraftNode) -> None:
        self.inputs[node] = node.inputs
        for value in node.inputs:
            self.slot(value)
        if node.is_guarder:
            self.lifetimes.guarders.setdefault(node.inputs[0], []).append(node)

    def _add_guarder(self, value: ValueHolder, action: Kernel[..., Any] | Control) -> None:
        """One that the user did not ask for. It exists only in the frozen frame."""
        producer = value.node
        assert producer is not None
        kind = action if isinstance(action, str) else action.type
        name = f"{kind}_{producer.name}:{self.slot(value)}"
        guarder = DraftNode(self.draft, name, kind, producer.location, producer.compute_node, action)
        self._add(dataclasses.replace(guarder, is_guarder=True, inputs=(value,)))

    def _add_subgraphs(self, node: DraftNode) -> None:
        """A container reads what its subgraphs capture, and its outputs alias what their results do."""
        children = [_Freezer(frame, self).analyse(frame.results) for frame in node.subgraphs]
        self._subgraphs[node] = children
        captured = {value: None for child in children for value in child.captured}
        self.inputs[node] += tuple(value for value in captured if value not in node.inputs)

        hidden = ValueHolder(self.draft, node)
        for child in children[1:] if node.action == "While" else children:  # a loop's `cond` gives no output
            sources = child.sources_of_outputs(node)
            epilogue = [inner for inner, phase in child.phases.items() if phase is Phase.EPILOGUE]
            epilogue_reads = [value for inner in epilogue for value in child.inputs[inner]]
            if epilogue and node not in self._epilogues:
                self._epilogues[node] = hidden
                self._add_guarder(hidden, "Release")
            child.passes_on = child.keeps_guarded_state([*child.results, *epilogue_reads])
            self._adopt(hidden, child, epilogue_reads, hidden)
            for output, inner in zip(node.outputs, sources, strict=True):
                self._adopt(output, child, inner, hidden)

    def sources_of_outputs(self, container: DraftNode) -> list[Sequence[ValueHolder]]:
        """For each output of its container, the values of this frame that it is made of."""
        parameters = self.draft.parameters
        if container.action == "Map":
            self.lifetimes.add_alias(parameters[0], container.inputs[:1])
            return [self.results]
        # A loop's state is its initial value, or what the body returned the time before.
        for parameter, initial, result in zip(parameters, container.inputs, self.results, strict=False):
            self.lifetimes.add_alias(parameter, [initial, result])
        return [[value] for value in parameters or self.results]

    def _adopt(
        self, output: ValueHolder, child: _Freezer, inner: Iterable[ValueHolder], hidden: ValueHolder
    ) -> None:
        """Make a container's output keep alive whatever the subgraph's values `inner` keep alive."""
        for value in child.lifetimes.kept_alive_by(inner):
            if value.frame is not child.draft:  # an outer value that was handed through
                self.lifetimes.add_alias(output, [value])
            elif output is not hidden and child.lifetimes.guarders.get(value):
                self.lifetimes.add_alias(output, [hidden])
            if output is not hidden and value in child.guarded_by:
                self.guarded_by[output] = child.guarded_by[value]

    def keeps_guarded_state(self, values: list[ValueHolder]) -> bool:
        """Whether any of `values` is, or refers to, loop state that an earlier trip guarded."""
        state = set(self.draft.parameters).intersection(self.lifetimes.kept_alive_by(values))
        return any(self.lifetimes.guarders.get(value) for value in self.lifetimes.kept_alive_by(state))

    def _order(self) -> None:
        """Add the guarders' edges, sort the nodes, and give each its phase."""
        for value in self.lifetimes.shared_aliases():
            self._add_guarder(value, _KEEP_ALIVE)
        reads = ((value, node) for node, inputs in self.inputs.items() for value in inputs)
        for guarder, users in self.lifetimes.releases(chain(reads, self.draft.release_waits)):
            self._after[guarder] += users
            self._produce_arguments_first(guarder)
        predecessors = {
            node: (
                *[value.node for value in inputs if value.node and value.frame is self.draft],
                *self._control_edges(node),
            )
            for node, inputs in self.inputs.items()
        }
        outliving = set(self.lifetimes.kept_alive_by(self.results))
        for node in toposort(sorted(predecessors, key=lambda node: node.is_guarder), predecessors, _cycle):
            phase = Phase.LAST if node.is_last else Phase.BODY
            if node.is_guarder and (self.draft.is_init or node.inputs[0] in outliving):
                phase = Phase.EPILOGUE
            # A guarder can move to a later phase to follow a user of its resource. No other node can.
            for before in predecessors[node]:
                if self.phases[before] > phase:
                    if not node.is_guarder:
                        raise _too_early(node, before, self.phases[before])
                    phase = self.phases[before]
            self.phases[node] = phase

    def _produce_arguments_first(self, guarder: DraftNode) -> None:
        """However a run ends, a guarder must have its arguments if its resource exists."""
        resource, *arguments = guarder.inputs
        container = resource.node if resource.node and resource.node.subgraphs else None
        for argument in arguments:
            if container and argument.node is container and argument is not resource:
                raise GraphError(
                    f"{guarder}: {resource.description} may produce the resource and then fail to produce "
                    "the argument; guard the resource inside its subgraph"
                )
            if argument.frame is self.draft and argument.node not in (None, resource.node):
                if resource.node is None:
                    raise GraphError(
                        f"{guarder}: {resource.description} exists before its argument, "
                        f"{argument.description}, does; "
                        "pass only values that exist whenever the resource does"
                    )
                self._after[resource.node].append(argument.node)


def _cycle(cycle: list[DraftNode]) -> GraphError:
    shown = [str(node) for node in cycle]
    if len(shown) > 20:
        shown[10:-10] = [f"... {len(shown) - 20} more ..."]
    return GraphError(
        "the graph has a cycle; each node waits for the one above it:\n  "
        + "\n  ".join([*shown, shown[0]])
        + "\nRemove a dependency. Note that a guarder follows every consumer of its resource, "
        "and that its other arguments must exist before the resource does."
    )


def _too_early(node: DraftNode, before: DraftNode, phase: Phase) -> GraphError:
    if phase is Phase.LAST:
        return GraphError(f"{node} needs {before}, which runs last; add it inside `with g.last():` too")
    return GraphError(f"{node} waits for {before}, whose resource outlives this frame; remove the dependency")
