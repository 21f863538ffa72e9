"""Backward passes on streams.

On an accelerator, torch's autograd engine switches streams and adds waits by itself. The CPU's engine does
neither, so we follow it from node to node and tell the device what the real one would have done:

1. Each node runs on the stream that its forward operator ran on.
2. When a gradient goes to a node on another stream, that stream waits for an event of the producer's, and
   the gradient gets a `record_stream`. The first gradients are produced by the caller's stream.
3. Gradients for one input are summed on the node's stream, or on the producer's if the node is on another
   device.
4. At the end, the caller's stream on each device waits for the streams of the leaves there.

So with `y = f(x)` on a side stream, `y.backward()` on the default stream makes the side stream wait for the
default one, runs the derivative of `f` there, and then makes the default stream wait for the side stream.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from asyncgert.device import Event, Stream
from asyncgert.frontends.torch.accumulators import note_stream, noted_places, noted_stream
from asyncgert.frontends.torch.private import (
    no_function_mode,
    node_name,
    node_number,
    node_of,
    overrides_stale_streams,
    running_node,
)
from asyncgert.frontends.torch.shadows import DEVICE, Place, Shadow, is_on_device
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.threads import Streams
from asyncgert.frontends.torch.waits import derivative_waits

ENGINE_EVENT = "autograd's event"


def run_backward(
    simulation: Simulation, engine: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any
) -> Any:
    thread = simulation.thread
    outer = thread.backward
    with no_function_mode():
        backward = BackwardPass(simulation, roots, gradients)
    hooks = [node.register_hook(partial(backward.node_ended, node)) for node in backward.nodes]
    thread.backward = backward
    try:
        return engine(roots, gradients, *args, **kwargs)
    finally:
        thread.backward = outer
        for hook in hooks:
            hook.remove()
        backward.finish()


class BackwardPass:
    def __init__(self, simulation: Simulation, roots: Any, gradients: Any) -> None:
        self._simulation = simulation
        self.hook_name: str | None = None  # of DDP's hook, while it runs; it says more than the node's
        self._callers_device = simulation.current_device
        self._callers = simulation.thread.streams
        self._node: Node | None = None  # the one that we last saw running
        self._streams: dict[Node, Stream] = {}  # of the nodes that get a gradient on a device
        self._awaited: defaultdict[Node, list[Event]] = defaultdict(list)  # before each node
        self._filled: set[tuple[Node, int]] = set()  # the inputs that have a gradient already
        self._summed_on: dict[tuple[Node, int], Stream] = {}  # for those of them that are on a device
        self._sums: list[tuple[Shadow, Node, Stream]] = []  # gradients about to be added to others
        self._summing: tuple[Node, Stream] | None = None  # the latest sum, if the node has yet to wait for it
        self._leaves: dict[Stream, None] = {}
        edges = [(node_of(root), root.output_nr) for root in roots if _has_graph(root)]
        self._forward = self._forward_streams([node for node, _ in edges])
        self.nodes = self._forward.keys()
        if len(edges) == len(gradients):  # or the engine is about to complain
            self._hand_over(None, gradients, edges)

    def follow_engine(self) -> None:
        """Switch to the stream of the node that is running, if that is a new one.

        This is called whenever the current stream is needed. A hook before each node would not do, as the
        user's own hooks run ahead of ours.
        """
        node = running_node()
        if node is self._node:
            return
        self._node = node
        self._sums.clear()
        if self._summing is not None:
            self._publish_sum()
        simulation = self._simulation
        if node not in self._forward:
            self.finish()  # all that is left are the engine's final callbacks
        elif node not in self._streams:
            simulation.thread.restore(self._callers, self._callers_device)
        else:
            stream = self._join(node, self._streams[node])
            if not node.next_functions:
                self._leaves[stream] = None
            # On hardware it runs on a thread of the engine's, where the other devices have their defaults.
            simulation.thread.switch_to(stream, simulation.default_streams)
            if derivative_waits(node):
                simulation.synchronize(stream)

    def place(self) -> Place | None:
        """Where a tensor belongs that torch makes for the node that is running.

        A custom function gets zeros for each result that has had no gradient, in the order of the results.
        """
        if (node := running_node()) is None:
            return None
        for slot, place in noted_places(node).items():
            if (node, slot) not in self._filled:
                self._filled.add((node, slot))
                return place
        stream = self._streams.get(node)
        return None if stream is None else Place(DEVICE, stream.device.index)

    def describe(self, operator: str, shadows: Sequence[Shadow | None], device: int) -> tuple[str, Stream]:
        """The name and the stream of an operator of this pass."""
        stream = self._simulation.stream_on(device)
        if self._sums and operator in ("add", "add_") and self._sums[0][0] in shadows:
            self._publish_sum()
            _, node, stream = self._sums.pop(0)
            if stream is not self._streams[node]:
                self._summing = node, stream
            return f"{operator} of gradients", self._join(node, stream)
        if self._node is None or self._node not in self._forward:
            return operator, stream
        return f"{operator} in {self.hook_name or node_name(self._node)}", stream

    def finish(self) -> None:
        self._simulation.thread.restore(self._callers, self._callers_device)
        self._publish_sum()
        # A node that got a gradient and never ran is one whose gradient `autograd.grad` returns.
        for node in list(self._awaited):
            self._leaves[self._join(node, self._streams[node])] = None
        with self._simulation:
            while self._leaves:
                leaf, _ = self._leaves.popitem()
                if leaf is not (caller := self._callers[leaf.device.index]):
                    self._simulation.enqueue_on(caller).wait(self._simulation.record(leaf, ENGINE_EVENT))

    def _forward_streams(self, roots: list[Node]) -> dict[Node, Streams]:
        """Each node's streams, found by its number. A leaf's node has none, so it takes its first user's."""
        numbers = {node: node_number(node) for node in roots}
        unseen = list(numbers)
        while unseen:
            node = unseen.pop()
            for following, _ in node.next_functions:
                if following is None:
                    continue
                if following not in numbers:
                    numbers[following] = node_number(following)
                    unseen.append(following)
                if not following.next_functions:
                    numbers[following] = min(numbers[following], numbers[node])
        return {node: self._forward_stream(node, number) for node, number in numbers.items()}

    def _forward_stream(self, node: Node, number: int) -> Streams:
        """The one that it runs on if its gradient is on the first device, on the second, and so on."""
        simulation = self._simulation
        if (noted := noted_stream(simulation, node)) is not None:
            return (noted,) * len(simulation.devices)
        streams, is_known = simulation.thread.streams_at(number)
        if not is_known:
            simulation.skip("the streams of a backward pass whose forward pass lies too far back")
        return streams

    def node_ended(self, node: Node, produced: Sequence[Tensor | None], received: object) -> None:
        self.follow_engine()
        with no_function_mode():
            self._hand_over(self._streams.get(node), produced, node.next_functions)

    def _hand_over(
        self,
        stream: Stream | None,
        gradients: Sequence[Tensor | None],
        edges: Sequence[tuple[Node | None, int]],
    ) -> None:
        """Pass each gradient along its edge, to an input of the next node. Without `stream`, the caller's."""
        simulation = self._simulation
        for gradient, (node, slot) in zip(gradients, edges, strict=True):
            if node is None or gradient is None:
                continue
            self._filled.add((node, slot))
            if not (shadows := [*filter(is_on_device, simulation.shadows.inside(gradient))]):
                continue
            device = shadows[0].place.device
            if node not in self._streams:
                self._streams[node] = self._forward[node][device]
                note_stream(node, self._streams[node])  # for a later pass through the same graph
            producer = stream or self._callers[device]
            if simulation.recordings and producer.is_capturing and not self._streams[node].is_capturing:
                self._meet_stale_stream(node, producer)
            consumer = self._streams[node]
            if (summed_on := self._summed_on.get((node, slot))) is not None:
                self._sums += [(shadow, node, summed_on) for shadow in shadows]
            else:
                summed_on = consumer if consumer.device.index == device else producer
                if summed_on.device.index != device:
                    summed_on = simulation.thread.streams[device]
                self._summed_on[node, slot] = summed_on
            awaited = self._awaited[node]
            if consumer is not producer or summed_on is not producer:
                with simulation:
                    awaited.append(simulation.record(producer, ENGINE_EVENT))
                    for shadow in shadows if summed_on is not producer else ():
                        shadow.buffer.record_stream(summed_on)

    def _meet_stale_stream(self, node: Node, captured: Stream) -> None:
        """A gradient is about to leave a capture, for a node that was made before it."""
        simulation = self._simulation
        if overrides_stale_streams():
            self._streams[node] = captured
        elif self._streams[node] in simulation.default_streams:
            name = node_name(node)
            problem = f"a captured backward pass reaches {name}, which was made on the default stream"
            fix = "drop the earlier losses and outputs before the capture, or warm up on a side stream"
            with simulation:
                simulation.controls.refuse_in_capture(captured, "backward", problem, fix)

    def _join(self, node: Node, stream: Stream) -> Stream:
        """Let `stream` wait for the node's gradients so far, and return it."""
        is_own = stream is self._streams[node]
        for event in self._awaited.pop(node, ()) if is_own else self._awaited[node]:
            with self._simulation:
                self._simulation.enqueue_on(stream).wait(event)
        return stream

    def _publish_sum(self) -> None:
        """A sum on another stream than its node's has been launched by now, and the node must wait for it."""
        if self._summing is not None:
            (node, stream), self._summing = self._summing, None
            with self._simulation:
                self._awaited[node].append(self._simulation.record(stream, ENGINE_EVENT))


def _has_graph(root: Any) -> bool:
    return not isinstance(root, Tensor) or root.requires_grad
