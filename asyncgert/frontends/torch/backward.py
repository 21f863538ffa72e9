"""Backward passes on streams.

On an accelerator, torch's autograd engine switches streams and adds waits by itself. The CPU's engine does
neither, so we follow it from node to node and tell the device what the real one would have done:

1. Each node runs on the stream that its forward operator ran on.
2. When a gradient goes to a node on another stream, that stream waits for an event of the producer's, and
   the gradient gets a `record_stream`. The first gradients are produced by the caller's stream.
3. At the end, the caller's stream waits for the streams of the leaves.

So with `y = f(x)` on a side stream, `y.backward()` on the default stream makes the side stream wait for the
default one, runs the derivative of `f` there, and then makes the default stream wait for the side stream.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from asyncgert.device import Event, Stream
from asyncgert.frontends.torch.accumulators import note_stream, noted_stream
from asyncgert.frontends.torch.private import no_function_mode, node_number, node_of, running_node
from asyncgert.frontends.torch.shadows import Shadow, is_on_device
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.waits import derivative_waits

ENGINE_EVENT = "autograd's event"


def run_backward(
    simulation: Simulation, engine: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any
) -> Any:
    thread = simulation.thread
    outer = thread.backward
    with ExitStack() as stack:
        with no_function_mode():
            backward = BackwardPass(simulation, roots, gradients, stack)
        thread.backward = backward
        try:
            return engine(roots, gradients, *args, **kwargs)
        finally:
            thread.backward = outer
            backward.finish()


class BackwardPass:
    def __init__(self, simulation: Simulation, roots: Any, gradients: Any, hooks: ExitStack) -> None:
        self._simulation = simulation
        self._caller = simulation.stream
        self._node: Node | None = None  # the one that we last saw running
        self._on_device: set[Node] = set()  # the nodes that get a gradient there
        self._awaited: defaultdict[Node, list[Event]] = defaultdict(list)  # before each node
        self._filled: set[tuple[Node, int]] = set()  # the inputs of nodes that have a gradient already
        self._sums: list[tuple[Shadow, Node]] = []  # gradients that the engine is about to add to others
        self._leaves: dict[Stream, None] = {}
        edges = [(node_of(root), root.output_nr) for root in roots if _has_graph(root)]
        self._streams = self._forward_streams([node for node, _ in edges])
        for node in self._streams:
            hooks.callback(node.register_hook(partial(self._node_ended, node)).remove)
        if len(edges) == len(gradients):  # or the engine is about to complain
            self._hand_over(self._caller, gradients, edges)

    def follow_engine(self) -> None:
        """Switch to the stream of the node that is running, if that is a new one.

        This is called whenever the current stream is needed. A hook before each node would not do, as the
        user's own hooks run ahead of ours.
        """
        node = running_node()
        if node is self._node:
            return
        if node not in self._streams:
            self.finish()  # all that is left are the engine's final callbacks
        else:
            self._sums.clear()
            stream = self._join(node) if node in self._on_device else self._caller
            if node in self._on_device and not node.next_functions:
                self._leaves[stream] = None
            self._simulation.thread.switch_to(stream)
            if node in self._on_device and derivative_waits(node):
                self._simulation.synchronize(stream)
        self._node = node

    def is_on_device(self) -> bool:
        return running_node() in self._on_device

    def describe(self, operator: str, shadows: Sequence[Shadow | None]) -> tuple[str, Stream]:
        """The name and the stream of an operator of this pass."""
        stream = self._simulation.stream
        if self._sums and operator in ("add", "add_") and self._sums[0][0] in shadows:
            return f"{operator} of gradients", self._join(self._sums.pop(0)[1])
        if self._node is None or self._node not in self._streams:
            return operator, stream
        return f"{operator} in {self._node.name().rpartition('::')[2]}", stream

    def finish(self) -> None:
        # A node that got a gradient and never ran is one whose gradient `autograd.grad` returns.
        for node in list(self._awaited):
            self._leaves[self._join(node)] = None
        with self._simulation:
            while self._leaves:
                leaf, _ = self._leaves.popitem()
                if leaf is not self._caller:
                    self._simulation.enqueue_on(self._caller).wait(self._record(leaf))
        self._simulation.thread.switch_to(self._caller)

    def _forward_streams(self, roots: list[Node]) -> dict[Node, Stream]:
        """Each node's stream, found by its number. A leaf's node has none, so it takes its first user's."""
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

    def _forward_stream(self, node: Node, number: int) -> Stream:
        stream = noted_stream(self._simulation, node)
        if stream is None:
            stream, is_known = self._simulation.thread.stream_at(number)
            if not is_known:
                self._simulation.skip("the streams of a backward pass whose forward pass lies too far back")
            note_stream(node, stream)
        return stream

    def _node_ended(self, node: Node, produced: Sequence[Tensor | None], received: object) -> None:
        self.follow_engine()
        with no_function_mode():
            stream = self._streams[node] if node in self._on_device else self._caller
            self._hand_over(stream, produced, node.next_functions)

    def _hand_over(
        self, producer: Stream, gradients: Sequence[Tensor | None], edges: Sequence[tuple[Node | None, int]]
    ) -> None:
        """Pass each gradient along its edge, to an input of the next node."""
        simulation = self._simulation
        for gradient, (node, slot) in zip(gradients, edges, strict=True):
            shadow = None if gradient is None else simulation.shadows.of(gradient)
            if node is None or not is_on_device(shadow):
                continue
            self._on_device.add(node)
            awaited, consumer = self._awaited[node], self._streams[node]
            if consumer is not producer:
                with simulation:
                    awaited.append(self._record(producer))
                    shadow.buffer.record_stream(consumer)
            if (node, slot) in self._filled:
                self._sums.append((shadow, node))
            self._filled.add((node, slot))

    def _join(self, node: Node) -> Stream:
        """Let the node's stream wait for its gradients so far, and return that stream."""
        stream = self._streams[node]
        for event in self._awaited.pop(node, ()):
            with self._simulation:
                self._simulation.enqueue_on(stream).wait(event)
        return stream

    def _record(self, stream: Stream) -> Event:
        event = self._simulation.device.event(ENGINE_EVENT)
        self._simulation.enqueue_on(stream).record(event)
        return event


def _has_graph(root: Any) -> bool:
    return not isinstance(root, Tensor) or root.requires_grad
