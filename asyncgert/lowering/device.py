"""Lowering for the device: the kernels of each operator, and the copies that bring it its inputs.

`routing.py` has decided how each operator runs, and `streams.py` on which stream. This module goes through
the operators in that order. For each value it keeps the *forms* that the value has so far: a spec (shape and
dtype), an array on the host, a buffer on the device. A reader asks for the form that it needs, and the first
to ask for a missing one adds the copy:

    x, a feed                                                     x: host
    y = Relu(x)        launched, so x is uploaded                 y: spec, buffer
    n = Shape(y)       reads only the spec, so nothing waits      n: host
    z = NonZero(y)     has no shape rule, so y is downloaded      y: spec, buffer, host

A download makes the host wait for a stream. Whatever is enqueued with its result therefore follows that
stream's work without any event, so each form remembers the downloads that it came after.
"""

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
from asyncgert.lowering.launch import DeviceOptions, add_infer_shape, add_launch
from asyncgert.lowering.routing import ARITHMETIC, Bodies, Route, Routing, reads_only_shape
from asyncgert.lowering.stream_work import PlannedBuffer, StreamWork, Submission
from asyncgert.lowering.streams import StreamAssignment, assign_streams

Downloads = dict[int, Submission]  # for each stream, the last download that the host has waited for


@dataclass(frozen=True, slots=True)
class _Forms:
    """The forms that one value has so far. An array on the host serves as its own spec."""

    spec: ValueHolder
    host: ValueHolder | None = None
    buffer: PlannedBuffer | None = None
    tiling: ValueHolder | None = None  # of the launch that writes it
    before_spec: Downloads = field(default_factory=dict)  # what the host has waited for, once it has the spec
    before_host: Downloads = field(default_factory=dict)  # and once it has the array

    @classmethod
    def on_host(cls, array: ValueHolder, awaited: Downloads | None = None) -> _Forms:
        return cls(array, array, before_spec=awaited or {}, before_host=awaited or {})


class DeviceLowering:
    def __init__(self, model: ComputeGraph, options: DeviceOptions, bodies: Bodies) -> None:
        self.g = g = LoweringBuilder(model.name, location=model.location)
        self._model, self._options = model, options
        self._attached, events = attached_events(model)
        self._routing = Routing(model, self._attached, bodies)
        self._assignment = StreamAssignment(model.nodes, {})
        if options.streams > 1:
            costs = estimate_costs(model, self._routing)
            self._assignment = assign_streams(model.nodes, costs, self._attached, options.streams)
        streams = 1 + max(self._assignment.streams.values(), default=0)
        self._lease = g.call("LeaseResources", g.device(), streams)  # `outputs` appends the event count
        self._events: list[ValueHolder] = []  # the attached ones first
        for _ in range(events):
            self._new_event()
        self._event_users: dict[int, ValueHolder] = {}  # the latest launch with each attached event
        self._work = StreamWork(g, [g.call("SelectStream", self._lease, index) for index in range(streams)])
        self._container_streams: list[ValueHolder] = []  # of the containers being lowered, the innermost last
        # A map for each open subgraph, since a copy that was made inside one does not exist outside it.
        self._known: ChainMap[Value | None, _Forms] = ChainMap({None: _Forms.on_host(g.const(None))})

    def outputs(self) -> dict[str, ValueHolder]:
        """Add the whole model, and return the holders of its outputs."""
        g, model = self.g, self._model
        for name, value in model.variables.items():
            if value in self._routing.numeric:
                spec, storage = add_variable(g, name, "device")
                self._known[value] = _Forms(spec, buffer=PlannedBuffer(storage))
            else:
                self._known[value] = _Forms.on_host(g.call("ViewVariable", *add_variable(g, name, "host")))
        feeds = [add_feed(g, value) for value in model.inputs.values()]
        self._lower(model, feeds, self._assignment)
        results = self._deliver(feeds) if model.outputs else {}
        self._work.connect(self._new_event)
        self._lease.append_inputs(len(self._events))
        return results

    def subgraph(self, graph: ComputeGraph, inputs: Sequence[ValueHolder]) -> tuple[ValueHolder, ...]:
        """On its container's stream. What goes in and what comes out is on the host."""
        outer = self._work, self._known
        self._work, self._known = StreamWork(self.g, self._container_streams[-1:]), self._known.new_child()
        self._lower(graph, inputs, StreamAssignment(graph.nodes, {}))
        results = tuple(self._on_host(output.value) for output in graph.outputs.values())
        self._work.connect(self._new_event)
        self._work, self._known = outer
        return results

    def _lower(self, graph: ComputeGraph, inputs: Sequence[ValueHolder], assigned: StreamAssignment) -> None:
        given = map(_Forms.on_host, [*inputs, *(self.g.const(value.data) for value in graph.constants)])
        self._known.update(zip([*graph.inputs.values(), *graph.constants], given, strict=True))
        for node in assigned.order:
            route, stream = self._routing.routes[node], assigned.streams.get(node, 0)
            with self.g.compute_node(node.name, node.location):
                if route is Route.CONTROL:
                    results = self._control(node, stream)
                elif route is Route.LAUNCH:
                    results = self._launch(node, stream)
                elif route is Route.VIEW and (buffer := self._forms(node.inputs[0]).buffer):
                    _, [spec], awaited = self._infer(node)
                    results = [_Forms(spec, buffer=buffer, before_spec=awaited)]
                else:
                    results = self._host_operator(node, route)
            self._known.update(zip(node.outputs, results, strict=True))

    def _host_operator(self, node: Operator, route: Route) -> list[_Forms]:
        by_shape, (spec, body) = reads_only_shape(node), self._routing.bound[node]
        inputs = [self._forms(x).spec if by_shape else self._on_host(x) for x in node.inputs]
        is_cheap = route is Route.VIEW or (route is Route.SHAPE and (by_shape or node.type in ARITHMETIC))
        results = call_body(self.g, node, spec, body, inputs, "loop" if is_cheap else "compute")
        awaited = self._awaited(node.inputs, () if by_shape else node.inputs)
        return [_Forms.on_host(x, awaited) for x in results]

    def _infer(self, node: Operator) -> tuple[list[ValueHolder], Sequence[ValueHolder], Downloads]:
        """Add InferShape. Returns its inputs, its outputs, and the downloads that come before it."""
        op = self._routing.on_device[node]
        by_value = [x for index, x in enumerate(node.inputs) if index in op.rule.value_inputs]
        inputs = []
        for index, value in enumerate(node.inputs):
            if value is not None and value not in self._routing.numeric:
                self._require_numbers(value)
            inputs.append(self._on_host(value) if index in op.rule.value_inputs else self._forms(value).spec)
        return inputs, add_infer_shape(self.g, op, inputs), self._awaited(node.inputs, by_value)

    def _launch(self, node: Operator, stream: int) -> list[_Forms]:
        g, op, ids = self.g, self._routing.on_device[node], self._attached.get(node, [])
        inputs, specs, awaited = self._infer(node)
        operands = [x for index, x in enumerate(node.inputs) if x and index not in op.rule.value_inputs]
        reads = [self._on_device(value, stream) for value in operands]
        buffers, events = [buffer.data for buffer in reads], [self._events[id] for id in ids]
        outputs, tiling, launch = add_launch(
            g, node, op, [*inputs, *specs], buffers, self._work.streams[stream], events, self._options
        )
        for id in ids:  # a wait binds to the event's latest record, so the host must keep the model's order
            if (earlier := self._event_users.get(id)) is not None and earlier.frame is launch.frame:
                g.add_dependency(earlier, launch)
        self._event_users.update(dict.fromkeys(ids, launch))
        writes = [PlannedBuffer(data) for data in outputs]
        self._work.add(stream, node.name, outputs, launch, reads, writes, awaited.values())
        return [_Forms(spec, None, out, tiling, awaited) for spec, out in zip(specs, writes, strict=True)]

    def _control(self, node: Operator, stream: int) -> list[_Forms]:
        """To its own frame, a container is one submission that reads whatever its subgraphs might."""
        inputs = [self._on_host(value) for value in node.inputs]
        captured = [value for subgraph in node.subgraphs for value in subgraph.captures()]
        reads = [buffer for value in captured if (buffer := self._forms(value).buffer)]
        # The subgraphs get their stream through this node, so they enqueue nothing before its turn.
        head = self.g.call("NoOp", self._work.streams[stream])
        self._container_streams.append(head)
        results = CONTROL_FLOW[node.type].lower(self, node, inputs)
        self._container_streams.pop()
        self._work.add(stream, node.name, [head], self.g.call("NoOp", head, *results), reads)
        awaited = self._awaited(node.inputs, node.inputs)
        return [_Forms.on_host(x, awaited) for x in results]

    def _forms(self, value: Value | None) -> _Forms:
        return computed(self._known, value)

    def _awaited(self, specs: Iterable[Value | None], arrays: Iterable[Value | None]) -> Downloads:
        """What the host has waited for, once it has the specs of some values and the arrays of others."""
        known = [self._forms(x).before_spec for x in specs] + [self._forms(x).before_host for x in arrays]
        downloads = [download for by_stream in known for download in by_stream.values()]
        return {download.stream: download for download in sorted(downloads, key=lambda each: each.number)}

    def _require_numbers(self, value: Value) -> None:
        """For a value of undeclared type, which only a run can check."""
        forms = self._forms(value)
        if forms.buffer is None:
            array = self.g.call("BuildTensor", forms.host)
            self._known[value] = replace(forms, spec=array, host=array)

    def _on_host(self, value: Value | None) -> ValueHolder:
        forms = self._forms(value)
        if forms.host is not None:
            return forms.host
        assert value is not None
        array, download = self._download(forms, value.name, "CopyD2H")
        awaited = {**forms.before_spec, download.stream: download}
        self._known[value] = replace(forms, host=array, before_host=awaited)
        return array

    def _download(
        self, forms: _Forms, name: str, kernel: str, *out: ValueHolder, after: Sequence[ValueHolder] = ()
    ) -> tuple[ValueHolder, Submission]:
        """On the stream that wrote it, which takes no event."""
        assert forms.buffer is not None
        index = self._work.home_of(forms.buffer)
        stream = self._work.streams[index]
        copy = self.g.call(kernel, forms.spec, forms.buffer.data, stream, *out, name, after=after)
        download = self._work.add(index, name, [copy], copy, [forms.buffer])
        return self.g.call("SyncStream", stream, copy), download

    def _on_device(self, value: Value, stream: int) -> PlannedBuffer:
        forms, routing, scopes = self._forms(value), self._routing, self._known.maps
        if forms.buffer is not None:
            return forms.buffer
        # Nothing is hoisted out of a subgraph, so there only a literal's upload can happen at load.
        known_at_load = routing.constant if len(scopes) == 1 else routing.literal
        if value in routing.numeric and value in known_at_load:
            buffer = PlannedBuffer(self._weight(forms.host, value.name, value in routing.literal))
            if value.graph is self._model:  # so that every branch finds it
                scopes[-1][value] = replace(forms, buffer=buffer)
        else:
            buffer = self._upload(value, forms, stream)
        self._known[value] = replace(forms, buffer=buffer)
        return buffer

    def _upload(self, value: Value, forms: _Forms, stream: int) -> PlannedBuffer:
        """A feed's default is uploaded once, as a weight, and serves the runs that do not give the feed."""
        g, name = self.g, value.name
        default = value.data if value.graph is self._model and value in self._routing.numeric else None
        resident = None if default is None else self._weight(g.const(default), name, True)
        data = g.call("CopyH2D", self._work.streams[stream], forms.host, name, default, resident)
        buffer = PlannedBuffer(data, resident)
        self._work.add(stream, name, [data], data, (), [buffer], forms.before_host.values())
        return buffer

    def _weight(self, array: ValueHolder | None, name: str, is_literal: bool) -> ValueHolder:
        """Upload it in Init. If it is computed, `hoist_constants` moves the upload there later."""
        with self.g.init() if is_literal else nullcontext():
            data = self.g.call(upload_constant, self.g.device(), array, name)
            self.g.guard(data, "FreeMemory")
        return data

    def _deliver(self, feeds: Sequence[ValueHolder]) -> dict[str, ValueHolder]:
        """Check the caller's `out` arrays, and copy each output to its array or to a fresh one."""
        g, names, trusted = self.g, tuple(self._model.outputs), self._options.trust_shape_on_out_tensor
        outputs = [self._forms(output.value) for output in self._model.outputs.values()]
        given = [g.output_data(name, required=trusted) for name in names]
        outs = g.call("OutputData", names, given, feeds, trusted, outputs=0).append_outputs(len(names))
        # `trust_out_tensor` puts the out arrays in place of these specs. Then only tiling checks their sizes.
        tilings = [forms.tiling for forms in outputs if forms.tiling is not None]
        checked = [g.call("CheckOutputs", names, given, [forms.spec for forms in outputs], after=tilings)]
        ensure, results = "EnsureTensorAtOutMemory", {}
        for name, forms, out in zip(names, outputs, outs, strict=True):
            with g.compute_node(name):
                if forms.tiling is not None or forms.host is None:
                    results[name], _ = self._download(forms, name, ensure, out, after=checked)
                else:
                    own = add_output_copy(g, name, forms.host)
                    results[name] = g.call(ensure, forms.spec, own, None, out, name, after=checked)
        return results

    def _new_event(self) -> ValueHolder:
        self._events.append(self.g.call("SelectEvent", self._lease, len(self._events)))
        return self._events[-1]
