"""The streams of those autograd nodes whose number does not tell which stream was current.

Each thread numbers its nodes apart, so one that another thread has made gets a note of its stream. So does a
custom function's, whose results may be on several devices: it runs on the first one's.

The third kind is a leaf's accumulator, which adds to a parameter's `.grad`. torch makes it when an operator
first uses the parameter, and it keeps the stream that was current then. It lives for as long as anything
refers to it: an earlier loss, say, or a library that has put a hook on it. So it may be older than the
forward pass.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from asyncgert.device import Stream
from asyncgert.frontends.torch.private import Accumulator, next_node_number, no_function_mode, node_number
from asyncgert.frontends.torch.shadows import HOST, Place, tensors_in
from asyncgert.frontends.torch.simulation import Simulation

_STREAM, _PLACES = "asyncgert.stream", "asyncgert.places"


def noted_stream(simulation: Simulation, node: Node) -> Stream | None:
    metadata: Any = node.metadata
    stream: Stream | None = metadata.get(_STREAM)
    return stream if stream is not None and stream.device in simulation.devices else None


def note_stream(node: Node, stream: Stream) -> None:
    metadata: Any = node.metadata
    metadata[_STREAM] = stream


def noted_places(node: Node) -> dict[int, Place]:
    """Where each result of a custom function is, by its position. Empty unless they are in several places."""
    metadata: Any = node.metadata
    places: dict[int, Place] = metadata.get(_PLACES, {})
    return places


def _note_places(simulation: Simulation, results: tuple[Any, ...]) -> None:
    tensors = {slot: each for slot, each in enumerate(results) if isinstance(each, Tensor)}
    places = {slot: simulation.shadows.first_device(each) or HOST for slot, each in tensors.items()}
    node: Any = next((each.grad_fn for each in tensors.values() if each.grad_fn is not None), None)
    if node is not None and len(set(places.values())) > 1:
        node.metadata[_PLACES] = places


def note_new_nodes(simulation: Simulation, results: Any, first_node: int, is_custom: bool = False) -> None:
    """After a call: search from its `results` through the nodes that it made, from number `first_node` on."""
    end = next_node_number()
    with no_function_mode():
        unseen: list[Any] = [tensor.grad_fn for tensor in tensors_in(results)]
        seen = set()
        if is_custom and isinstance(results, tuple):
            _note_places(simulation, results)
        place = (
            simulation.shadows.first_device(results) if is_custom or not simulation.is_first_thread else None
        )
        while unseen:
            node = unseen.pop()
            if node is None or not first_node <= (number := node_number(node)) < end or number in seen:
                continue
            seen.add(number)
            if place is not None and noted_stream(simulation, node) is None:
                note_stream(node, simulation.stream_on(place.device))
            for following, _ in node.next_functions:
                if type(following) is not Accumulator:
                    unseen.append(following)
                elif noted_stream(simulation, following) is None and (
                    leaf := simulation.shadows.first_device(following.variable)
                ):
                    note_stream(following, simulation.stream_on(leaf.device))
