"""GraphBuilder: the one way to make an ExecuteGraph.

The builder always has a *current frame*, and each `g.call` adds a draft node to it. `with g.init():` and the
functions that build branches only change which frame is current. `build` then freezes the drafts
(`freeze.py`).

A node joins its frame only once it has passed every check, so a refused call leaves the graph as it was.
"""

from __future__ import annotations

import inspect
import math
import reprlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypeVar, Unpack, overload

from asyncgert.arguments import is_count, plain
from asyncgert.errors import GraphError
from asyncgert.graph.call import CallOptions, configure
from asyncgert.graph.draft import DraftFrame, DraftNode, ValueHolder, mistake
from asyncgert.graph.execute_graph import ExecuteGraph, Feed, GraphInput
from asyncgert.graph.frame import MISSING, Control, FlowOptions
from asyncgert.graph.freeze import freeze
from asyncgert.graph.kernel import AnyKernel, Kernel, Placement, as_kernel
from asyncgert.graph.names import Names
from asyncgert.graph.template import contains, instances_in
from asyncgert.graph.traps import warn_of_generator, warn_of_hidden
from asyncgert.source import Location, users_line

MAX_NESTING = 100

T = TypeVar("T")
Results = TypeVar("Results")


class GraphBuilder:
    """Adds nodes to the current frame: the main graph, unless a `with` block or a branch says otherwise."""

    _warns_of_traps = True

    def __init__(self, name: str = "graph", *, location: Location | None = None) -> None:
        """Nodes cite `location`, if given, in place of the line that adds them."""
        self.name = str(name)
        """The graph's name, which errors and traces show."""
        self._init = DraftFrame("Init", None)
        self._main = DraftFrame("Main", self._init)
        self._deinit = DraftFrame("DeInit", self._init)
        self._init.add_item = self._add_item
        self._frame = self._main
        self._is_last = False
        self._compute_node: str | None = None
        self._location = location
        self._feeds: dict[str, Feed] = {}
        self._inputs: dict[GraphInput, ValueHolder] = {}
        self._variables: dict[str, tuple[ValueHolder, ...]] = {}
        # By id, as a callable need not be hashable. Holding it keeps its id from being used again.
        self._kernels: dict[int, tuple[object, Kernel[..., Any]]] = {}
        self._names = Names()

    def feed(
        self, name: str, default: Any = MISSING, *, convert: Callable[[Any], Any] | None = None
    ) -> ValueHolder:
        """A value given per run. `convert` sees it before any kernel does, and may raise FeedError."""
        holder = self._input("feed", name, self._main)
        if name in self._feeds:
            raise mistake(f"the feed {name!r} is declared twice; reuse the first holder")
        warn_of_hidden(ValueHolder, default)
        self._feeds[name] = Feed(default, convert)
        return holder

    def const(self, value: T) -> ValueHolder[T]:
        """A holder for a value that is fixed now. `g.call` makes one of any argument that is no holder."""
        if contains(value, ValueHolder):
            raise mistake("a constant cannot be or contain a holder; make the value with g.call")
        if self._warns_of_traps:
            warn_of_hidden(ValueHolder, value)
        return ValueHolder(self._frame, label="a constant", constant=value)

    def const_data(self, name: str) -> ValueHolder:
        """A value given at load."""
        return self._input("const_data", name, self._init)

    def output_data(self, name: str, *, required: bool = True) -> ValueHolder:
        """The caller's `out[name]`. One that is not required names an output, and is None if not given."""
        return self._input("output_data" if required else "optional_output_data", name, self._main)

    def device(self) -> ValueHolder:
        """The session's device."""
        return self._input("session", "device", self._init)

    def variable(self, name: str, placement: Placement = "host") -> ValueHolder:
        """The session's variable itself, not a copy, as it is bound at load."""
        return self._split_variable(name, placement)[1]

    def variable_shape(self, name: str) -> ValueHolder:
        """The variable's origin and storage shapes."""
        return self._split_variable(name, "host")[0]

    @overload
    def call(
        self,
        kernel: Callable[..., Awaitable[T]],
        *args: Any,
        outputs: Literal[1] = 1,
        **options: Unpack[CallOptions],
    ) -> ValueHolder[T]: ...
    @overload
    def call(
        self, kernel: Callable[..., T], *args: Any, outputs: Literal[1] = 1, **options: Unpack[CallOptions]
    ) -> ValueHolder[T]: ...
    @overload
    def call(
        self, kernel: AnyKernel, *args: Any, outputs: Literal[0, 1] = 1, **options: Unpack[CallOptions]
    ) -> ValueHolder: ...
    @overload
    def call(self, kernel: AnyKernel, *args: Any, outputs: int, **options: Unpack[CallOptions]) -> Any: ...
    def call(self, kernel: AnyKernel, *args: Any, outputs: int = 1, **options: Unpack[CallOptions]) -> Any:
        """Add a node that calls `kernel` with the values of `args`.

        Returns a holder; a tuple of them for `outputs > 1`; a control-only holder for `outputs=0`.
        """
        return self._add_kernel(self._frame, kernel, args, outputs, options)

    def produce(
        self,
        kernel: AnyKernel,
        *args: Any,
        buffer: int = 16,
        max_pause: float | None = None,
        **options: Unpack[CallOptions],
    ) -> ValueHolder:
        """Add a node that runs a generator function. Its value is a flow, which other kernels iterate.

        The generator pauses while a reader is `buffer` items behind. A pause of over `max_pause` seconds
        fails the run.
        """
        flow = FlowOptions(buffer, plain(max_pause))
        return self._add_kernel(self._frame, kernel, args, 1, options, flow=flow)  # type: ignore[no-any-return]

    def format(self, template: str | ValueHolder[str], /, *args: Any, **kwargs: Any) -> ValueHolder[str]:
        """Add a node for `template.format(*args, **kwargs)`."""
        if not isinstance(template, str | ValueHolder):
            raise mistake(f"g.format takes a template such as 'tenant:{{}}', not {template!r}")
        for holder in instances_in([template, args, kwargs], ValueHolder):
            self._frame.check_readable(holder)
        stem = f"format({_brief(template)})"
        return self._add_kernel(self._frame, _FORMAT, (template, *args), 1, {"kwargs": kwargs}, stem=stem)  # type: ignore[no-any-return]

    def _add_item(self, whole: ValueHolder, key: Any) -> ValueHolder:
        if isinstance(key, slice) and contains([key.start, key.stop, key.step], ValueHolder):
            key = self.call(slice, key.start, key.stop, key.step, runs_on="loop")
        for holder in instances_in([whole, key], ValueHolder):
            self._frame.check_readable(holder)
        item = self._add_kernel(
            self._frame, _GET_ITEM, (whole, key), 1, {}, stem=f"{_brief(whole)}[{_brief(key)}]"
        )
        self._frame.aliases.append((item, whole))  # a part of a resource must not outlive it
        return item  # type: ignore[no-any-return]

    def guard(
        self, resource: ValueHolder, release: AnyKernel, *args: Any, **options: Unpack[CallOptions]
    ) -> ValueHolder:
        """Call `release(resource, *args)` after every consumer of `resource`, however the run ends.

        The resource is not produced before `args` are. Returns the guarder's control-only holder.
        """
        self._frame.check_readable(resource)
        whole = resource
        while whole.node is not None and whole.node.action is _GET_ITEM:
            whole = whole.node.inputs[0]
        if whole.node is not None and whole.node.cache is not None:
            raise mistake(
                f"the result of {whole.description} is cached, and other runs share it, so it cannot be "
                "released; drop the cache or the guarder"
            )
        guarder = self._add_kernel(resource.frame, release, (resource, *args), 0, options, is_guarder=True)
        if resource.guarder is None:
            resource.guarder = guarder
        return guarder  # type: ignore[no-any-return]

    def add_dependency(self, before: ValueHolder, after: ValueHolder) -> None:
        """Make the node of `after` wait for that of `before`, without taking its value."""
        self._frame.check_holder(after)
        if after.node is None:
            raise mistake(
                f"{after.description} is not a node, so it cannot wait; put the dependency on its consumer"
            )
        after.node.run_after(before)

    def init(self) -> AbstractContextManager[None]:
        """Nodes added in this block run once, at load. Their guarders run at unload."""
        return self._entering(self._init)

    def deinit(self) -> AbstractContextManager[None]:
        """Nodes added in this block run once, at unload, before Init's guarders."""
        return self._entering(self._deinit)

    def last(self) -> AbstractContextManager[None]:
        """Nodes added in this block run after all the others of the main graph."""
        if self._frame is not self._main:
            raise mistake(f"g.last() is for the main graph, not for {self._frame.name!r}; use after= there")
        return self._entering(self._main, is_last=True)

    @contextmanager
    def compute_node(self, name: str, location: Location | None = None) -> Iterator[None]:
        """Name the operator that the nodes added in this block belong to, and maybe the line that made it."""
        outer = self._compute_node, self._location
        self._compute_node, self._location = str(name), location or self._location
        try:
            yield
        finally:
            self._compute_node, self._location = outer

    def cond(
        self,
        pred: Any,
        then: Callable[[], Results],
        otherwise: Callable[[], Results],
        *,
        name: str | None = None,
    ) -> Results:
        """Run the subgraph that `then` builds if `pred` is true, and else the one that `otherwise` builds."""
        return self._branch("If", pred, {"then": then, "otherwise": otherwise}, name)

    def case(
        self, index: Any, branches: Iterable[Callable[[], Results]], *, name: str | None = None
    ) -> Results:
        """Run the subgraph of `branches[index]`, or of the last branch if the index is out of range."""
        if not isinstance(branches, Iterable):
            raise mistake(f"g.case takes a list of branches, not {branches!r}")
        return self._branch("Case", index, {f"branch{i}": build for i, build in enumerate(branches)}, name)

    def while_loop(
        self,
        cond: Callable[..., ValueHolder],
        body: Callable[..., Sequence[Any]],
        state: Sequence[Any],
        *,
        name: str | None = None,
    ) -> tuple[ValueHolder, ...]:
        """Replace `state` by `body(*state)` for as long as `cond(*state)` is true."""
        if not isinstance(state, tuple | list):
            raise mistake(f"a loop's state must be a tuple, not {state!r}; write (value,)")
        node = self._new_node(self._frame, "While", name)
        node.inputs = tuple([self._as_holder(value) for value in state])
        if not isinstance(self._subgraph(node, "cond", cond, node.inputs), ValueHolder):
            raise mistake(f"{node}: cond must return one holder; compare values in a kernel, with g.call")
        self._subgraph(node, "body", body, node.inputs)
        if (count := len(node.subgraphs[1].results)) != len(state):
            raise mistake(f"{node}: the body must return the {len(state)} values of the state, not {count}")
        self._attach(node, [holder.declared_placement for holder in node.inputs])
        return node.outputs

    def map(
        self,
        body: Callable[[ValueHolder], Any],
        items: Any,
        *,
        limit: int | None = None,
        name: str | None = None,
    ) -> ValueHolder[list[Any]]:
        """Run the subgraph that `body(item)` builds for each item, at most `limit` at a time.

        The result lists what the body returns, in the items' order.
        """
        node = self._new_node(self._frame, "Map", name)
        if limit is not None and not is_count(limit):
            raise GraphError(f"{node}: limit must be a positive integer or None, not {limit!r}")
        if not isinstance(items, ValueHolder) and contains(items, ValueHolder):
            items = self.call(_gathered, items)  # a list of holders, as one value that keeps them all alive
            for part in items.node.inputs:
                items.ref_from(part)
        items = self._as_holder(items)
        returned = self._subgraph(node, "body", body, [items])
        returns_tuple = isinstance(returned, tuple | list) and len(returned) > 0
        node.inputs = items, self.const(limit or math.inf), self.const(returns_tuple)
        return self._attach(node, [None])  # type: ignore[no-any-return]

    def build(self, outputs: Mapping[str, Any] | None = None) -> ExecuteGraph:
        """Validate the graph and freeze it. The builder stays usable."""
        outputs = {} if outputs is None else outputs
        if self._frame is not self._main:
            raise mistake(f"build() was called inside {self._frame.name!r}; leave that block first")
        if not isinstance(outputs, Mapping):
            raise mistake("build() takes a dict from output names to holders; write {'name': holder}")
        self._main.results = tuple([self._as_holder(value, may_be_flow=True) for value in outputs.values()])
        frames = freeze(self._init, self._main, self._deinit, tuple(outputs))
        at_load = tuple(key for key, holder in self._inputs.items() if holder.frame is self._init)
        per_run = tuple(key for key, holder in self._inputs.items() if holder.frame is self._main)
        return ExecuteGraph(self.name, tuple(outputs), *frames, dict(self._feeds), at_load, per_run)

    def _input(self, kind: Any, name: str, frame: DraftFrame) -> ValueHolder:
        if not isinstance(name, str):
            raise mistake(f"g.{kind} takes a name, not {name!r}")
        if (key := GraphInput(kind, name)) not in self._inputs:
            self._inputs[key] = frame.add_parameter(f"{kind} {name!r}")
        return self._inputs[key]

    def _split_variable(self, name: str, placement: Placement) -> tuple[ValueHolder, ...]:
        if name not in self._variables:
            variables = self._input("session", "variables", self._init)
            with self.init(), self.compute_node(name):
                self._variables[name] = self.call("SplitVariable", variables, name, outputs=2)
        if placement != "host":
            self._variables[name][1].placement = placement
        return self._variables[name]

    def _as_holder(self, value: Any, may_be_flow: bool = False) -> ValueHolder:
        if not isinstance(value, ValueHolder):
            return self.const(value)
        self._frame.check_readable(value, may_be_flow)
        return value

    @contextmanager
    def _entering(self, frame: DraftFrame, is_last: bool = False) -> Iterator[None]:
        outer = self._frame, self._is_last
        self._frame, self._is_last = frame, is_last
        try:
            yield
        finally:
            self._frame, self._is_last = outer

    def _add_kernel(
        self,
        frame: DraftFrame,
        kernel: AnyKernel,
        args: Sequence[Any],
        outputs: int,
        options: CallOptions,
        is_guarder: bool = False,
        flow: FlowOptions | None = None,
        stem: str | None = None,
    ) -> Any:
        node, name = None, options.get("name")
        try:
            action = self._shared_kernel(kernel)
            node = self._new_node(frame, action, name, stem)
            node.is_guarder, node.flow = is_guarder, flow
            if not is_count(outputs, least=0):
                raise GraphError(f"outputs must be a count, not {outputs!r}")
            configure(node, action, args, options)
        except GraphError as error:
            label = f"node {name!r}" if name else "the node"
            raise GraphError(f"{node or f'{label} added at {users_line()}'}: {error.problem}") from None
        if self._warns_of_traps:
            warn_of_hidden(ValueHolder, action.fn, options.get("fallback"), options.get("kwargs"), *args)
            if (node.keys or node.key_inputs or node.policy or is_guarder) and flow is None:
                warn_of_generator(node, action.fn, is_guarder)
        return self._attach(node, [node.placement] * outputs)

    def _shared_kernel(self, given: AnyKernel) -> Kernel[..., Any]:
        """The nodes of one function share a Kernel, so that its signature is read once."""
        if isinstance(given, str | Kernel):
            return as_kernel(given)
        if id(given) not in self._kernels:
            self._kernels[id(given)] = given, as_kernel(given)
        return self._kernels[id(given)][1]

    def _new_node(
        self, frame: DraftFrame, action: Kernel[..., Any] | Control, name: str | None, stem: str | None = None
    ) -> DraftNode:
        node_type = action if isinstance(action, str) else action.type
        if name is not None and not (isinstance(name, str) and name):
            raise mistake(f"a node's name must be a non-empty string, not {name!r}")
        node = DraftNode(
            frame, name or "", node_type, self._location or users_line(), self._compute_node, action
        )
        node.is_last = self._is_last and frame is self._main
        if name is None:
            self._names.make_up(node, stem)
        return node

    def _attach(self, node: DraftNode, placements: Sequence[Placement | None]) -> Any:
        """Add the finished node to its frame, with an output for each placement. Returns as `call` does."""
        self._names.take(node)
        node.frame.nodes.append(node)
        if not node.add_outputs(placements):
            return ValueHolder(node.frame, node, has_value=False)
        return node.outputs[0] if len(node.outputs) == 1 else node.outputs

    def _subgraph(
        self, container: DraftNode, role: str, build: Callable[..., Any], state: Sequence[ValueHolder] = ()
    ) -> Any:
        """Give the container a frame, with a parameter for each of `state`. Returns what `build` does."""
        remedy = "must be a function that builds a subgraph, such as `lambda ...: g.call(kernel, ...)`"
        if not callable(build) or isinstance(build, Kernel) or inspect.iscoroutinefunction(build):
            raise mistake(f"{container}: {role} {remedy}")
        frame = DraftFrame(f"{container.name}/{role}", self._frame, container)
        if sum(outer.container is not None for outer in frame.enclosing) > MAX_NESTING:
            raise mistake(f"{container}: subgraphs nest more than {MAX_NESTING} deep; use g.case or a loop")
        labels = ["item"] if container.action == "Map" else [f"state {i}" for i in range(len(state))]
        parameters = list(map(frame.add_parameter, labels, [holder.declared_placement for holder in state]))
        try:
            Kernel(build).check_call(len(parameters), ())
        except GraphError as error:
            raise GraphError(f"{container}: {error}") from None
        with self._entering(frame):
            returned = build(*parameters)
            if inspect.iscoroutine(returned):
                returned.close()
                raise mistake(f"{container}: {role} called an async function, but {remedy}")
            if returned is None or (isinstance(returned, ValueHolder) and not returned.has_value):
                returned = ()
            values = returned if isinstance(returned, tuple | list) else [returned]
            frame.results = tuple(map(self._as_holder, values))
        container.subgraphs += (frame,)
        return returned

    def _branch(
        self, control: Control, selector: Any, branches: Mapping[str, Callable[[], Results]], name: str | None
    ) -> Results:
        node = self._new_node(self._frame, control, name)
        node.inputs = (self._as_holder(selector),)
        returned = [self._subgraph(node, role, build) for role, build in branches.items()]
        counts = [len(frame.results) for frame in node.subgraphs]
        if len(set(counts)) != 1:
            raise mistake(f"{node}: it needs branches that all return as many values, but has {counts}")
        holders = self._attach(node, [result.declared_placement for result in node.subgraphs[0].results])
        return node.outputs if node.outputs and isinstance(returned[0], tuple | list) else holders  # type: ignore[return-value]


class LoweringBuilder(GraphBuilder):
    """The builder for a graph that lowering writes, and whose draft its passes then edit."""

    _warns_of_traps = False  # no user wrote these calls, and looking takes a sixth of lowering's time

    @property
    def main_frame(self) -> DraftFrame:
        return self._main


async def _format(template: str, /, *args: Any, **kwargs: Any) -> str:
    return template.format(*args, **kwargs)


async def _get_item(whole: Any, key: Any) -> Any:
    return whole[key]


_FORMAT, _GET_ITEM = Kernel(_format, type="format"), Kernel(_get_item, type="getitem")


def _brief(value: object) -> str:
    """For the name of a node that is made from it."""
    if isinstance(value, slice):
        parts = [value.start, value.stop, *([] if value.step is None else [value.step])]
        return ":".join("" if part is None else _brief(part) for part in parts)
    if not isinstance(value, ValueHolder):
        return reprlib.repr(value)
    if value.node is not None:
        return value.node.name[-60:]
    if value.constant is not MISSING:
        return reprlib.repr(value.constant)
    return value.label.removeprefix("feed ").removeprefix("const_data ").strip("'")


async def _gathered(items: Any) -> Any:
    return items
