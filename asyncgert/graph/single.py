"""A frame of one node, for a call that is part of no graph: `session.call`, a batch, or a cache's miss.

The frame's parameters are the call's args, its kwargs, its keys, and then each of its costs. So one frame
serves all the calls of a kernel, whatever their arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from asyncgert.errors import GraphError
from asyncgert.graph.call import CallOptions, configure, generator_kind
from asyncgert.graph.draft import DraftFrame, DraftNode
from asyncgert.graph.frame import MISSING, Frame, Node, Phase
from asyncgert.graph.kernel import Kernel
from asyncgert.graph.template import Template
from asyncgert.source import Location


class _Whole(Template):
    """Its two inputs are the args and the kwargs themselves."""

    __slots__ = ()

    def fill(self, inputs: Sequence[Any]) -> Any:
        return inputs


class _Columns(Template):
    """Each call gets lists of its own. If one sorted them and failed, its retry would mix the members up."""

    __slots__ = ()

    def fill(self, inputs: Sequence[Any]) -> Any:
        args, kwargs = inputs
        return [list(column) for column in args], {name: list(column) for name, column in kwargs.items()}


def frame_of(node: Node, is_given_keys: bool, is_batch: bool = False, **changes: Any) -> Frame:
    """Its result is whatever the kernel returns, however many outputs `node` has."""
    slots = tuple(range(3 + len(changes.get("costs", node.costs))))
    inputs = slots if is_given_keys or len(slots) > 3 else slots[:2]
    changes |= {"inputs": inputs, "outputs": (len(slots),), "key_inputs": len(inputs) - 2}
    template = (_Columns if is_batch else _Whole)([], (), None)
    alone = dataclasses.replace(node, after=(), phase=Phase.BODY, template=template, **changes)
    return Frame(node.name, (alone,), (MISSING,) * (len(slots) + 1), slots, (), (), alone.outputs, False)


def checked_node(kernel: Kernel[..., Any], positional: int, options: CallOptions, location: Location) -> Node:
    """The node that `g.call` would make for so many arguments, without its slots."""
    name = options.get("name") or kernel.type
    draft = DraftNode(DraftFrame(name, None), name, kernel.type, location, None, kernel)
    try:
        if generator_kind(kernel.fn):
            raise GraphError("a generator's items need a graph; use g.produce")
        configure(draft, kernel, [None] * positional, options)
    except GraphError as error:
        raise GraphError(f"the call of {name!r}: {error.problem}") from None
    shared = "keys", "costs", "runs_on", "policy", "batch", "cache"
    return Node(name, kernel.type, location, kernel, (), **{each: getattr(draft, each) for each in shared})
