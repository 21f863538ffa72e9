"""Backward passes as an accelerator's autograd engine runs them, where the CPU's knows no streams.

Each node runs on the stream of its forward operator, after the producers of its gradients. The first
gradients come from the caller's stream, which in the end waits for the streams of the leaves.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, _get_grad_fn_or_grad_acc

from asyncgert.device import Event, Stream
from asyncgert.frontends.torch.accumulators import note_stream, noted_stream
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.storages import Block, Place
from asyncgert.frontends.torch.waits import derivative_waits

ENGINE_EVENT = "autograd's event"


def run_backward(
    simulation: Simulation, engine: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any
) -> Any:
    thread = simulation.thread
    outer = thread.backward
    with ExitStack() as stack:
        with torch._C.DisableTorchFunction():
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
        self._node: Node | None = None
        self._on_device: set[Node] = set()
        self._awaited: defaultdict[Node, list[Event]] = defaultdict(list)
        self._filled: set[tuple[Node, int]] = set()
        self._sums: list[tuple[Block, Node]] = []  # gradients that the engine is about to add to others
        self._leaves: dict[Stream, None] = {}
        edges = [(_get_grad_fn_or_grad_acc(root), root.output_nr) for root in roots if _has_graph(root)]
        self._streams = self._forward_streams([node for node, _ in edges])
        for node in self._streams:
            hooks.callback(node.register_hook(partial(self._node_ended, node)).remove)
        if len(edges) == len(gradients):  # or the engine is about to complain
            self._hand_over(self._caller, gradients, edges)

    def follow_engine(self) -> None:
        """Catch up with the node that is running. A pre-hook would come too late for the user's own."""
        node = torch._C._current_autograd_node()
        if node is self._node:
            return
        if node not in self._streams:
            self.finish()  # all that is left are the engine's final callbacks
        else:
            self._sums.clear()
            stream = self._join(node) if node in self._on_device else self._caller
            if node in self._on_device and not node.next_functions:
                self._leaves[stream] = None
            self._simulation.switch_to(stream)
            if node in self._on_device and derivative_waits(node):
                with self._simulation:
                    self._simulation.synchronize(stream)
        self._node = node

    def is_on_device(self) -> bool:
        return torch._C._current_autograd_node() in self._on_device

    def describe(self, operator: str, blocks: Sequence[Block | None]) -> tuple[str, Stream]:
        """The name and the stream of an operator of this pass."""
        stream = self._simulation.stream
        if self._sums and operator in ("add", "add_") and self._sums[0][0] in blocks:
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
        self._simulation.switch_to(self._caller)

    def _forward_streams(self, roots: list[Node]) -> dict[Node, Stream]:
        """Nodes are numbered as they are made. A leaf's is not, so it takes its earliest consumer's."""
        numbers = {node: node._sequence_nr() for node in roots}
        unseen = list(numbers)
        while unseen:
            node = unseen.pop()
            for following, _ in node.next_functions:
                if following is None:
                    continue
                if following not in numbers:
                    numbers[following] = following._sequence_nr()
                    unseen.append(following)
                if not following.next_functions:
                    numbers[following] = min(numbers[following], numbers[node])
        return {node: self._forward_stream(node, number) for node, number in numbers.items()}

    def _forward_stream(self, node: Node, number: int) -> Stream:
        stream = noted_stream(self._simulation, node)
        if stream is None:
            switches = self._simulation.thread.switches
            index = bisect_right(switches, number, key=lambda switch: switch[0]) - 1
            if index < 0:
                self._simulation.skip("the streams of a backward pass whose forward pass lies too far back")
            stream = switches[max(index, 0)][1]
            note_stream(node, stream)
        return stream

    def _node_ended(self, node: Node, produced: Sequence[Tensor | None], received: object) -> None:
        self.follow_engine()
        with torch._C.DisableTorchFunction():
            stream = self._streams[node] if node in self._on_device else self._caller
            self._hand_over(stream, produced, node.next_functions)

    def _hand_over(
        self, producer: Stream, gradients: Sequence[Tensor | None], edges: Sequence[tuple[Node | None, int]]
    ) -> None:
        simulation = self._simulation
        for gradient, (node, slot) in zip(gradients, edges, strict=True):
            block = None if gradient is None else simulation.storages.block(gradient)
            if node is None or block is None or block.place is not Place.DEVICE:
                continue
            self._on_device.add(node)
            awaited, consumer = self._awaited[node], self._streams[node]
            if consumer is not producer:
                with simulation:
                    awaited.append(self._record(producer))
                    block.buffer.record_stream(consumer)
            if (node, slot) in self._filled:
                self._sums.append((block, node))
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
