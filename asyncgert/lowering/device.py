"""Lowering for the device: each value where its readers need it, and each operator where it is placed."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from asyncgert.graph.builder import LoweringBuilder
from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.draft import ValueHolder
from asyncgert.kernels.transfer import upload_constant
from asyncgert.lowering.attached import attached_events
from asyncgert.lowering.boundary import add_feed, add_output_copy, add_variable
from asyncgert.lowering.control import CONTROL_FLOW
from asyncgert.lowering.costs import estimate_costs
from asyncgert.lowering.host import call_body, computed
from asyncgert.lowering.launch import Options, add_infer_shape, add_launch
from asyncgert.lowering.placement import ARITHMETIC, SHAPE_READERS, Place, Placement
from asyncgert.lowering.streams import Schedule, assign_streams
from asyncgert.lowering.timeline import Memory, Task, Timeline


@dataclass(frozen=True, slots=True)
class _Tensor:
    """The forms that one value has so far. On the host, an array is its own spec."""

    spec: ValueHolder
    host: ValueHolder | None = None
    memory: Memory | None = None
    tiling: ValueHolder | None = None  # of the launch that writes it
    synchronised: dict[int, Task] = field(default_factory=dict)  # downloads that came before its spec did
    host_synchronised: dict[int, Task] = field(default_factory=dict)  # and before its host form did

    @classmethod
    def on_host(cls, array: ValueHolder, synchronised: dict[int, Task] | None = None) -> _Tensor:
        return cls(array, array, synchronised=synchronised or {}, host_synchronised=synchronised or {})


class DeviceLowering:
    def __init__(self, model: ComputeGraph, options: Options) -> None:
        self.g = g = LoweringBuilder(model.name, location=model.location)
        self._model, self._options = model, options
        self._attached, events = attached_events(model)
        self._placement = Placement(model, self._attached)
        self._schedule = Schedule(model.nodes, {})
        if options.streams > 1:
            costs = estimate_costs(model, self._placement)
            self._schedule = assign_streams(model.nodes, costs, self._attached, options.streams)
        streams = 1 + max(self._schedule.streams.values(), default=0)
        self._lease = g.call("LeaseResources", g.device(), streams)  # `outputs` adds the number of events
        self._events: list[ValueHolder] = []
        for _ in range(events):
            self._new_event()
        self._event_users: dict[int, ValueHolder] = {}
        selected = [g.call("SelectStream", self._lease, index) for index in range(streams)]
        self._timeline = Timeline(g, selected)
        self._heads: list[ValueHolder] = []  # of the containers being lowered; each gives its stream
        self._tensors: ChainMap[Value | None, _Tensor] = ChainMap({None: _Tensor.on_host(g.const(None))})

    def outputs(self) -> dict[str, ValueHolder]:
        g, model = self.g, self._model
        for name, value in model.variables.items():
            if value in self._placement.numeric:
                spec, storage = add_variable(g, name, "device")
                self._tensors[value] = _Tensor(spec, memory=Memory(storage))
            else:
                array = g.call("ViewVariable", *add_variable(g, name, "host"))
                self._tensors[value] = _Tensor.on_host(array)
        feeds = [add_feed(g, value) for value in model.inputs.values()]
        self._lower(model, feeds, self._schedule)
        results = self._deliver(feeds) if model.outputs else {}
        self._timeline.connect(self._new_event)
        self._lease.append_inputs(len(self._events))
        return results

    def subgraph(self, graph: ComputeGraph, inputs: Sequence[ValueHolder]) -> tuple[ValueHolder, ...]:
        """On its container's stream. What goes in and what comes out is on the host."""
        outer, tensors = self._timeline, self._tensors
        self._timeline, self._tensors = Timeline(self.g, self._heads[-1:]), tensors.new_child()
        self._lower(graph, inputs, Schedule(graph.nodes, {}))
        results = tuple(self._on_host(output.value) for output in graph.outputs.values())
        self._timeline.connect(self._new_event)
        self._timeline, self._tensors = outer, tensors
        return results

    def _lower(self, graph: ComputeGraph, inputs: Sequence[ValueHolder], schedule: Schedule) -> None:
        given = [*inputs, *(self.g.const(value.data) for value in graph.constants)]
        for value, holder in zip([*graph.inputs.values(), *graph.constants], given, strict=True):
            self._tensors[value] = _Tensor.on_host(holder)
        for node in schedule.order:
            place, stream = self._placement.places[node], schedule.streams.get(node, 0)
            with self.g.compute_node(node.name, node.location):
                if place is Place.CONTROL:
                    results = self._control(node, stream)
                elif place is Place.LAUNCH:
                    results = self._launch(node, stream)
                elif place is Place.VIEW and (memory := self._tensor(node.inputs[0]).memory):
                    _, [spec], synchronised = self._infer(node)
                    results = [_Tensor(spec, memory=memory, synchronised=synchronised)]
                else:
                    results = self._host_operator(node, place)
            self._tensors.update(zip(node.outputs, results, strict=True))

    def _host_operator(self, node: Operator, place: Place) -> list[_Tensor]:
        reads_shape = not node.domain and node.type in SHAPE_READERS
        inputs = [self._tensor(x).spec if reads_shape else self._on_host(x) for x in node.inputs]
        is_cheap = place is Place.VIEW or (place is Place.SHAPE and (reads_shape or node.type in ARITHMETIC))
        results = call_body(
            self.g, node, *self._placement.bound[node], inputs, "loop" if is_cheap else "compute"
        )
        synchronised = self._synchronised(node.inputs, () if reads_shape else node.inputs)
        return [_Tensor.on_host(x, synchronised) for x in results]

    def _infer(self, node: Operator) -> tuple[list[ValueHolder], Sequence[ValueHolder], dict[int, Task]]:
        op = self._placement.on_device[node]
        by_value = [x for index, x in enumerate(node.inputs) if index in op.rule.value_inputs]
        inputs = []
        for index, value in enumerate(node.inputs):
            if value is not None and value not in self._placement.numeric:
                self._as_numbers(value)
            inputs.append(self._on_host(value) if index in op.rule.value_inputs else self._tensor(value).spec)
        return inputs, add_infer_shape(self.g, op, inputs), self._synchronised(node.inputs, by_value)

    def _launch(self, node: Operator, stream: int) -> list[_Tensor]:
        g, op, ids = self.g, self._placement.on_device[node], self._attached.get(node, [])
        inputs, specs, synchronised = self._infer(node)
        operands = [x for index, x in enumerate(node.inputs) if x and index not in op.rule.value_inputs]
        reads = [self._on_device(value, stream) for value in operands]
        buffers, events = [memory.data for memory in reads], [self._events[id] for id in ids]
        launch = add_launch(
            g, node, op, [*inputs, *specs], buffers, self._timeline.streams[stream], events, self._options
        )
        for id in ids:  # a wait binds to the latest record, so the host must keep the model's order
            if (earlier := self._event_users.get(id)) is not None and earlier.frame is launch.tail.frame:
                g.add_dependency(earlier, launch.tail)
        self._event_users.update(dict.fromkeys(ids, launch.tail))
        writes = [Memory(data) for data in launch.outputs]
        self._timeline.add(
            stream, node.name, launch.outputs, launch.tail, reads, writes, synchronised.values()
        )
        return [
            _Tensor(spec, memory=memory, tiling=launch.tiling, synchronised=synchronised)
            for spec, memory in zip(specs, writes, strict=True)
        ]

    def _control(self, node: Operator, stream: int) -> list[_Tensor]:
        """One task, which reads whatever its subgraphs might. They get their stream from its head."""
        inputs = [self._on_host(value) for value in node.inputs]
        captured = [value for subgraph in node.subgraphs for value in subgraph.captures()]
        reads = [memory for value in captured if (memory := self._tensor(value).memory)]
        head = self.g.call("NoOp", self._timeline.streams[stream])
        self._heads.append(head)
        results = CONTROL_FLOW[node.type].lower(self, node, inputs)
        self._heads.pop()
        tail = self.g.call("NoOp", head, *results)
        synchronised = self._synchronised(node.inputs, node.inputs)
        self._timeline.add(stream, node.name, [head], tail, reads)
        return [_Tensor.on_host(x, synchronised) for x in results]

    def _tensor(self, value: Value | None) -> _Tensor:
        return computed(self._tensors, value)

    def _synchronised(self, specs: Iterable[Value | None], values: Iterable[Value | None]) -> dict[int, Task]:
        """The last download on each stream that the host has waited for, once it has these."""
        known = [self._tensor(x).synchronised for x in specs]
        known += [self._tensor(x).host_synchronised for x in values]
        tasks = sorted((task for each in known for task in each.values()), key=lambda task: task.number)
        return {task.stream: task for task in tasks}

    def _as_numbers(self, value: Value) -> None:
        tensor = self._tensor(value)
        if tensor.memory is None:
            array = self.g.call("BuildTensor", tensor.host)
            self._tensors[value] = replace(tensor, spec=array, host=array)

    def _on_host(self, value: Value | None) -> ValueHolder:
        tensor = self._tensor(value)
        if tensor.host is not None:
            return tensor.host
        assert value is not None
        array, task = self._download(tensor, value.name, "CopyD2H")
        synchronised = {**tensor.synchronised, task.stream: task}
        self._tensors[value] = replace(tensor, host=array, host_synchronised=synchronised)
        return array

    def _download(
        self, tensor: _Tensor, name: str, kernel: str, *out: ValueHolder, after: Sequence[ValueHolder] = ()
    ) -> tuple[ValueHolder, Task]:
        """On the stream that wrote it, which takes no event."""
        assert tensor.memory is not None
        index = self._timeline.home_of(tensor.memory)
        stream = self._timeline.streams[index]
        copy = self.g.call(kernel, tensor.spec, tensor.memory.data, stream, *out, name, after=after)
        task = self._timeline.add(index, name, [copy], copy, [tensor.memory])
        return self.g.call("SyncStream", stream, copy), task

    def _on_device(self, value: Value, stream: int) -> Memory:
        tensor, placement, scopes = self._tensor(value), self._placement, self._tensors.maps
        if tensor.memory is not None:
            return tensor.memory
        known_at_load = placement.constant if len(scopes) == 1 else placement.literal
        if value in placement.numeric and value in known_at_load:
            memory = Memory(self._resident(tensor.host, value.name, value in placement.literal))
            if value.graph is self._model:  # so that every branch finds it
                scopes[-1][value] = replace(tensor, memory=memory)
        else:
            memory = self._upload(value, tensor, stream)
        self._tensors[value] = replace(tensor, memory=memory)
        return memory

    def _upload(self, value: Value, tensor: _Tensor, index: int) -> Memory:
        g, name, stream = self.g, value.name, self._timeline.streams[index]
        default = value.data if value.graph is self._model and value in self._placement.numeric else None
        resident = None if default is None else self._resident(g.const(default), name, True)
        data = g.call("CopyH2D", stream, tensor.host, name, default, resident)
        memory = Memory(data, resident)
        self._timeline.add(index, name, [data], data, (), [memory], tensor.host_synchronised.values())
        return memory

    def _resident(self, array: ValueHolder | None, name: str, is_literal: bool) -> ValueHolder:
        """A weight. The upload of one that has to be computed follows that computation when it is hoisted."""
        with self.g.init() if is_literal else nullcontext():
            data = self.g.call(upload_constant, self.g.device(), array, name)
            self.g.guard(data, "FreeMemory")
        return data

    def _deliver(self, feeds: Sequence[ValueHolder]) -> dict[str, ValueHolder]:
        g, names, trusted = self.g, tuple(self._model.outputs), self._options.trust_shape_on_out_tensor
        tensors = [self._tensor(output.value) for output in self._model.outputs.values()]
        given = [g.output_data(name, required=trusted) for name in names]
        outs = g.call("OutputData", names, given, feeds, trusted, outputs=0).append_outputs(len(names))
        # Under trust the specs become the out arrays themselves, and only tiling checks those.
        tilings = [tensor.tiling for tensor in tensors if tensor.tiling is not None]
        checked = [g.call("CheckOutputs", names, given, [tensor.spec for tensor in tensors], after=tilings)]
        ensure, results = "EnsureTensorAtOutMemory", {}
        for name, tensor, out in zip(names, tensors, outs, strict=True):
            with g.compute_node(name):
                if tensor.tiling is not None or tensor.host is None:
                    results[name], _ = self._download(tensor, name, ensure, out, after=checked)
                else:
                    own = add_output_copy(g, name, tensor.host)
                    results[name] = g.call(ensure, tensor.spec, own, None, out, name, after=checked)
        return results

    def _new_event(self) -> ValueHolder:
        self._events.append(self.g.call("SelectEvent", self._lease, len(self._events)))
        return self._events[-1]
