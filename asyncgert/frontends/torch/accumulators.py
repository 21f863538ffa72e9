"""The stream of a leaf's gradient accumulator.

torch makes that node when an operator first needs it, and the node keeps the stream that was current then.
It lives for as long as anything refers to it: an earlier loss, say, or a library that has put a hook on it.
So the graph of a backward pass cannot tell its stream, and we note it on the node when it is made.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.graph import Node

from asyncgert.device import Stream
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.frontends.torch.storages import tensors_in

_STREAM = "asyncgert.stream"
_ACCUMULATOR = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

next_node_number = torch._C._autograd._get_sequence_nr


def noted_stream(simulation: Simulation, node: Node) -> Stream | None:
    metadata: Any = node.metadata
    stream: Stream | None = metadata.get(_STREAM)
    return stream if stream is not None and stream.device is simulation.device else None


def note_stream(node: Node, stream: Stream) -> None:
    metadata: Any = node.metadata
    metadata[_STREAM] = stream


def note_new_accumulators(simulation: Simulation, results: Any, first_node: int) -> None:
    """A call has made the nodes from number `first_node` on, and they lead up to `results`."""
    end = next_node_number()
    with torch._C.DisableTorchFunction():
        unseen: list[Any] = [tensor.grad_fn for tensor in tensors_in(results)]
        seen = set()
        while unseen:
            node = unseen.pop()
            if node is None or not first_node <= (number := node._sequence_nr()) < end or number in seen:
                continue
            seen.add(number)
            for following, _ in node.next_functions:
                if type(following) is not _ACCUMULATOR:
                    unseen.append(following)
                elif noted_stream(simulation, following) is None and simulation.on_device(following.variable):
                    note_stream(following, simulation.stream)
