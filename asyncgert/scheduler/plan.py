"""A frame, flattened once at load into what a worker needs for each node.

A plan is a list of steps. A step knows whom its end unlocks, and which values die with it. What changes in a
run is in an activation: two flat lists, of values and of counts. For `c = add(a, b)`:

    step a   joins=(c,)                  counts[c] starts at 2, and c is ready when it reaches 0
    step b   joins=(c,)
    step c   frees=(slot of a, slot of b)
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from asyncgert.errors import KernelError
from asyncgert.graph import MISSING, Frame, Kernel, Node, Phase
from asyncgert.hooks import describe_node
from asyncgert.scheduler.fusion import group
from asyncgert.source import Location

OUTPUT = "the run's output"  # as the reader of a flow


@dataclass(slots=True, eq=False)
class NodeFacts:
    """A node without its kernel and constants, which a trace would otherwise keep alive."""

    name: str
    type: str
    compute_node: str | None
    keys: tuple[str, ...]
    runs_on: str
    location: Location

    def __str__(self) -> str:
        return describe_node(self.name, self.compute_node, self.location)


class Call:
    """How to call one node's kernel on a frame's values."""

    __slots__ = (
        "drops",
        "facts",
        "fn",
        "gather",
        "has_keys",
        "is_direct",
        "is_guarder",
        "node",
        "slot",
        "timeout",
    )

    def __init__(self, node: Node, spare_slot: int) -> None:
        self.node = node
        self.facts: NodeFacts | None = None  # until a subscriber needs them
        self.gather = _gatherer(node.arguments)
        self.slot = node.outputs[0] if node.outputs else spare_slot
        self.has_keys, self.is_guarder = node.has_keys, node.is_guarder
        self.timeout = node.policy.timeout if node.policy else None
        # Once it has its keys, there is nothing to do but await it.
        has_more = node.batch or node.cache or node.flow or node.flow_inputs or self.timeout
        self.is_direct = node.runs_on == "loop" and isinstance(node.action, Kernel) and not has_more
        self.drops: tuple[int, ...] = ()  # values that die with this call, inside a shared hop
        if isinstance(node.action, Kernel):
            self.fn = _callable(node, node.action.fn)

    def make_facts(self) -> NodeFacts:
        node = self.node
        self.facts = NodeFacts(
            node.name, node.type, node.compute_node, node.keys, node.runs_on, node.location
        )
        return self.facts

    def store(self, values: list[Any], result: Any) -> None:
        outputs = self.node.outputs
        if len(outputs) == 1:
            values[self.slot] = result
        elif outputs:
            if not isinstance(result, tuple | list) or len(result) != len(outputs):
                got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
                raise KernelError(f"the kernel must return a tuple of {len(outputs)} values, not {got}")
            for slot, value in zip(outputs, result, strict=True):
                values[slot] = value


class Step(Call):
    """What a worker takes from the ready list: a kernel, several that share a thread hop, or a container."""

    __slots__ = (
        "alone",
        "arity",
        "counter",
        "first",
        "frees",
        "index",
        "is_plain",
        "is_root",
        "joins",
        "opens",
        "plans",
        "readers",
        "rest",
        "second",
        "shares",
        "unlocks",
    )

    def __init__(self, index: int, nodes: Sequence[Node], spare_slot: int) -> None:
        node = nodes[0]
        super().__init__(node, spare_slot)
        self.index = index
        self.counter = spare_slot + 1 + index  # its place in the plan's counts
        self.rest = tuple([Call(other, spare_slot) for other in nodes[1:]])
        self.plans = tuple(map(Plan, node.subgraphs))
        # A bare await, which the worker makes itself and not through `dispatch`.
        self.is_plain = self.is_direct and node.is_bare and len(node.outputs) <= 1
        self.arity = len(node.inputs)  # most kernels take one or two, which are passed without `gather`
        self.first, self.second = (*node.inputs, 0, 0)[:2]
        self.is_root = True
        # A value with one reader, or a step with one predecessor, needs no counting at run time.
        self.frees: tuple[int, ...] = ()  # slots whose values die with it
        self.shares: tuple[int, ...] = ()  # slots that other steps read too; the last reader frees them
        self.unlocks: tuple[Step, ...] = ()  # successors that wait only for it
        self.joins: tuple[Step, ...] = ()  # successors that wait for others too
        # Only for a producer, and for a node with a batch or a cache:
        self.readers: tuple[Hashable, ...] = ()  # of its flow: (step, input) for each, and OUTPUT
        self.opens: tuple[Step, ...] = ()  # those readers that wait only for its start
        self.alone: Plan | None = None  # that of the shared call, once there has been one


class Plan:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.parameters, self.captures = frame, frame.parameters, frame.captures
        self.initial = [*frame.initial, MISSING]  # the spare slot takes results that nobody wants
        nodes = frame.nodes
        producers = frame.producers()
        before = [
            tuple({*node.after, *[producers[slot] for slot in node.inputs if slot in producers]})
            for node in nodes
        ]
        groups = group(nodes, before)
        spare_slot = len(frame.initial)
        self.steps = [
            Step(index, [nodes[member] for member in members], spare_slot)
            for index, members in enumerate(groups)
        ]
        counts = self._plan_drops() + self._link(groups, before)
        # The readers that each slot has left, then the predecessors that each step has left.
        self.counts = counts if max(counts) > 1 or any(step.opens for step in self.steps) else []
        phases = [[step for step in self.steps if step.node.phase == phase] for phase in Phase]
        self.phases = tuple(phase for phase in Phase if phases[phase])
        self.leaves = tuple(sum(not (step.unlocks or step.joins) for step in steps) for steps in phases)
        # Ready steps are taken from the end of a list, so whatever should go first is put last.
        self.roots = tuple([step for step in reversed(steps) if step.is_root] for steps in phases)

    def _link(self, groups: Sequence[Sequence[int]], before: Sequence[Sequence[int]]) -> list[int]:
        """Work out who follows each step. Returns how many predecessors each has."""
        step_of = {member: index for index, members in enumerate(groups) for member in members}
        steps = self.steps
        pending = [0] * len(steps)
        successors: list[list[Step]] = [[] for _ in steps]
        for step, members in zip(reversed(steps), reversed(groups), strict=True):
            for index in {step_of[other] for member in members for other in before[member]}:
                other = steps[index]
                reads = _flow_reads(step, other) if step.node.flow_inputs else ()
                other.readers += reads
                if index != step.index and other.node.phase == step.node.phase:
                    if reads and groups[index][0] not in step.node.after:
                        other.opens += (step,)
                    else:
                        successors[index].append(step)
                    pending[step.index] += 1
                    step.is_root = False
        for step, following in zip(steps, successors, strict=True):
            step.unlocks = tuple([other for other in following if pending[other.index] == 1])
            step.joins = tuple([other for other in following if pending[other.index] > 1])
            if step.node.flow is not None and step.slot in self.frame.results:
                step.readers += (OUTPUT,)
        return pending

    def _plan_drops(self) -> list[int]:
        """Work out when each value dies. Returns how many steps read each slot."""
        readers = [0] * len(self.initial)
        for step in self.steps:
            for slot in _reads([step, *step.rest]):
                readers[slot] += 1
        lasting = {slot for slot, value in enumerate(self.initial) if value is not MISSING}
        lasting.update(self.frame.results)

        for step in self.steps:
            calls = [step, *step.rest]
            reads = _reads(calls) - lasting
            step.shares = tuple([slot for slot in reads if readers[slot] > 1])
            dying = {slot for slot in reads if readers[slot] == 1}
            for call in calls:
                written = call.node.outputs or (call.slot,)
                dying.update([slot for slot in written if not readers[slot] and slot not in lasting])
            step.frees = tuple(dying)
            for call in reversed(calls) if step.rest else ():
                call.drops = tuple(dying.intersection(call.node.inputs + call.node.outputs))
                dying.difference_update(call.drops)
        return readers


class Activation:
    """One execution of a plan."""

    __slots__ = ("counts", "on_phase_end", "plan", "position", "remaining", "values")

    def __init__(self, plan: Plan, parameters: Sequence[Any] = (), outer: Activation | None = None) -> None:
        self.plan = plan
        self.values = values = plan.initial.copy()
        self.counts = plan.counts and plan.counts.copy()
        self.remaining = 0  # leaves of the current phase, which has ended when they have
        self.on_phase_end: Callable[[Activation, int], None] | None = None  # if a container started the phase
        self.position: tuple[int, ...] = () if outer is None else outer.position  # in the enclosing maps
        for index, slot in enumerate(plan.parameters):
            values[slot] = parameters[index]
        if outer is not None:
            for source, slot in plan.captures:
                values[slot] = outer.values[source]

    def stages(self) -> list[Stage]:
        return [(self, phase) for phase in self.plan.phases]

    def results(self) -> list[Any]:
        return [self.values[slot] for slot in self.plan.frame.results]

    def named_results(self, names: tuple[str, ...]) -> dict[str, Any]:
        results = {}
        for index, slot in enumerate(self.plan.frame.results):
            results[names[index]] = self.values[slot]
        return results


Stage = tuple[Activation, Phase]  # the steps of one phase, on the values of one activation
Item = tuple[Step, Activation, int]  # a ready step. The last is its cause: the execution that made it ready


def _reads(calls: Iterable[Call]) -> set[int]:
    return {slot for call in calls for slot in call.node.inputs}


def _flow_reads(reader: Step, producer: Step) -> tuple[tuple[Step, int], ...]:
    return tuple([(reader, at) for at in reader.node.flow_inputs if reader.node.inputs[at] == producer.slot])


def _gatherer(slots: tuple[int, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    # With one index, itemgetter would return the value itself and not a sequence.
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _callable(node: Node, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the node's inputs. For the loop it returns a native coroutine."""
    code = getattr(fn, "__code__", None) if inspect.isfunction(getattr(fn, "__func__", fn)) else None
    if node.runs_on == "loop" and not (code and code.co_flags & inspect.CO_COROUTINE):
        fn = _as_coroutine_function(fn)
    if (template := node.template) is None:
        return fn

    def with_template(*inputs: Any) -> Any:
        args, kwargs = template.fill(inputs)
        return fn(*args, **kwargs)

    return with_template


def _as_coroutine_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    async def on_loop(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return on_loop
