"""What the check keeps for each thread of the program: its current stream, and the calls under way."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Protocol

from asyncgert.device import Stream
from asyncgert.frontends.torch.private import next_node_number
from asyncgert.frontends.torch.shadows import Shadow, Space

_SWITCHES_KEPT = 4096


class Backward(Protocol):
    """What operators ask of the `BackwardPass` that they are a part of."""

    def follow_engine(self) -> None: ...
    def is_on_device(self) -> bool: ...
    def describe(self, operator: str, shadows: Sequence[Shadow | None]) -> tuple[str, Stream]: ...


class HostThread(threading.local):
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.backward: Backward | None = None
        self.in_kernel = False  # in the body of a `torch_launch`, whose operators are not reported
        # The function mode leaves these for the operators that the call will run.
        self.target: Space | None = None  # from a `device=` or `pin_memory=` argument
        self.arguments: Any = None
        self.is_indexing = False  # a device tensor, so the numbers and lists in the call become tensors
        # Each stream that has been current, with the number of the first autograd node that was made on it.
        self._switches = [(0, stream)]

    def switch_to(self, stream: Stream) -> None:
        self.stream, switches, next_node = stream, self._switches, next_node_number()
        if switches[-1][0] == next_node:  # no node was made on the last one
            switches.pop()
        if not switches or switches[-1][1] is not stream:
            switches.append((next_node, stream))
            del switches[:-_SWITCHES_KEPT]

    def stream_at(self, node_number: int) -> tuple[Stream, bool]:
        """The stream that was current when that node was made, and whether we still know. If not, a guess."""
        index = bisect_right(self._switches, node_number, key=itemgetter(0)) - 1
        return self._switches[max(index, 0)][1], index >= 0
