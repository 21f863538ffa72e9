"""Lowering for the host with onnxruntime: one kernel for each stretch of operators.

A branch or a loop joins a stretch if all that it holds can. A stretch cannot be cut inside one, though, so
that takes onnxruntime's word at lowering. Without it the container becomes `cond` or `while_loop`, as it
does for NumPy, and its subgraphs get stretches of their own.
"""

import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Sequence
from itertools import chain, repeat
from typing import Any

from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.compute_types import TensorType, ValueType
from asyncgert.graph.draft import ValueHolder
from asyncgert.graph.kernel import Kernel
from asyncgert.lowering import attributes
from asyncgert.lowering.control import is_control_flow
from asyncgert.lowering.host import HostLowering, computed
from asyncgert.lowering.ort import catalog
from asyncgert.lowering.ort.export import Exporter
from asyncgert.lowering.ort.partition import partition
from asyncgert.lowering.ort.session import can_take, new_run_options
from asyncgert.lowering.ort.stretch import Setting, Stretch
from asyncgert.ops.registry import has_users_body
from asyncgert.ops.spec import Array
from asyncgert.runtime.in_kernel import to_thread

_MOST_POOLS = 32  # each session has threads of its own, so those after so many make do with the caller's


class StretchLowering(HostLowering):
    def __init__(self, model: ComputeGraph, threads: int | None) -> None:
        super().__init__(model)
        self._opsets = catalog.common_opsets(model.walk())
        self._threads = chain(repeat(threads or 0, _MOST_POOLS), repeat(1))
        graphs = [model, *(subgraph for node in model.walk() for subgraph in node.subgraphs)]
        self._constants = {x: x.data for graph in graphs for x in graph.constants if x.data is not None}
        for node in filter(_is_constant, model.walk()):
            self._constants[node.outputs[0]] = attributes.bind(node)[1]()
        self._readers = Counter(value for node in model.walk() for value in node.inputs if value)
        self._readers.update(output.value for graph in graphs for output in graph.outputs.values())
        self._fresh: set[Value] = set()  # results of stretches that have one reader outside

    def _add_operators(self, graph: ComputeGraph) -> None:
        for node in filter(_is_constant, graph.nodes):
            self._holders[node.outputs[0]] = self.g.const(self._constants[node.outputs[0]])
        self._add_parts([node for node in graph.nodes if not _is_constant(node)], self._may_join)

    def _add_output(self, name: str, value: Value, result: ValueHolder) -> ValueHolder:
        return result if value in self._fresh else super()._add_output(name, value, result)

    def _may_join(self, node: Operator) -> bool:
        inside = (each for subgraph in node.subgraphs for each in subgraph.nodes if not _is_constant(each))
        return catalog.fits(node, self._opsets) and all(
            self._may_join(each) and not catalog.runs_older_version(each) for each in inside
        )

    def _add_parts(self, nodes: Sequence[Operator], may_join: Callable[[Operator], bool]) -> None:
        for part in partition(nodes, may_join, self._constants):
            if isinstance(part, list):
                self._add_stretch(part, self._opsets)
            elif catalog.takes(part) and not is_control_flow(part):  # it needs another opset than the rest
                self._add_stretch([part], catalog.common_opsets([part]))
            else:
                self._add_operator(part)

    def _add_stretch(self, nodes: list[Operator], opsets: catalog.Opsets) -> None:
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.reads)
        inputs = [value for value in read if value not in made and value not in self._constants]
        inside = _count_reads(nodes)
        outputs = [value for value in made if self._readers[value] > inside[value]]

        exporter = Exporter(self._constants, self._readers)
        steps = list(map(exporter.step, nodes))
        if not outputs:
            return
        declared = {exporter.name(x): x.type for x in inputs if self._is_checked(x) and can_take(x.type)}
        setting = Setting(exporter.weights, declared, opsets, self._threads)
        stretch = Stretch(steps, [*map(exporter.name, inputs)], [*map(exporter.name, outputs)], setting)
        if not stretch.open_now() and any(map(is_control_flow, nodes)):
            self._add_parts(nodes, lambda node: not is_control_flow(node))
            return

        name = nodes[0].name if len(nodes) == 1 else f"{nodes[0].name} to {nodes[-1].name}"
        arguments = [computed(self._holders, value) for value in inputs]
        with self.g.compute_node(name, nodes[0].location):
            kernel = self.g.call(_kernel(stretch), *arguments, name=name, outputs=0)
            self._holders.update(zip(outputs, kernel.append_outputs(len(outputs)), strict=True))
        self._fresh.update(value for value in outputs if self._readers[value] == inside[value] + 1)

    def _is_checked(self, value: Value) -> bool:
        """Only a feed is held to its declared type, and not when it is left at its default."""
        is_feed = self._model.inputs.get(value.name) is value
        return is_feed and (value.data is None or _has_type(value.data, value.type))


def _has_type(array: Array, declared: ValueType) -> bool:
    if not isinstance(declared, TensorType) or array.dtype != declared.dtype:
        return False
    shape = array.shape if declared.shape is None else declared.shape
    sizes = zip(shape, array.shape, strict=True)
    return len(shape) == array.ndim and all(isinstance(dim, str | None) or dim == size for dim, size in sizes)


def _is_constant(node: Operator) -> bool:
    return (node.domain, node.type) == ("", "Constant") and not has_users_body(node.type, node.opset)


def _count_reads(nodes: Sequence[Operator]) -> Counter[Value]:
    counts = Counter(value for node in nodes for value in node.inputs if value)
    for subgraph in (each for node in nodes for each in node.subgraphs):
        counts.update(_count_reads(subgraph.nodes))
        counts.update(output.value for output in subgraph.outputs.values())
    return counts


def _kernel(stretch: Stretch) -> Kernel[..., Any]:
    async def run_stretch(*inputs: Any) -> Any:
        feeds, options = dict(zip(stretch.inputs, inputs, strict=True)), new_run_options()

        def compute() -> Any:
            try:
                results = stretch.run(feeds, options)
            except Exception:
                if options.terminate:  # that is how it stops, and the cancellation is raised instead
                    return None
                raise
            return results[0] if len(results) == 1 else results

        return await _noting_cancellation(to_thread(compute), lambda: setattr(options, "terminate", True))

    return Kernel(run_stretch, type="OnnxRuntime", placement="host", expects={"inputs": "host"})


@types.coroutine
def _noting_cancellation(
    work: Coroutine[Any, Any, Any], on_cancel: Callable[[], None]
) -> Generator[Any, Any, Any]:
    """Await `work`, and call `on_cancel` as soon as a cancellation arrives.

    `to_thread` holds a cancellation back until its thread is done, so an `except` around it would be too
    late. A task in between would do, but costs each run several turns of the loop.
    """
    resume: Callable[[Any], Any] = work.send
    given: Any = None
    try:
        while True:
            awaited = resume(given)
            try:
                resume, given = work.send, (yield awaited)
            except BaseException as error:
                on_cancel()
                resume, given = work.throw, error
    except StopIteration as end:
        return end.value
    finally:
        del given  # an error's traceback holds this frame
