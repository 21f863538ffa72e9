"""What the check keeps for each thread: its current device and streams, and the calls under way."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Protocol

from asyncgert.device import Buffer, Stream
from asyncgert.frontends.torch.private import next_node_number
from asyncgert.frontends.torch.shadows import Place, Shadow
from asyncgert.ordering.edits import Site

_SWITCHES_KEPT = 4096
Streams = tuple[Stream, ...]  # one for each device


class Backward(Protocol):
    """What operators ask of the `BackwardPass` that they are a part of."""

    def follow_engine(self) -> None: ...
    def place(self) -> Place | None: ...
    def describe(
        self, operator: str, shadows: Sequence[Shadow | None], device: int
    ) -> tuple[str, Stream]: ...


class HostThread(threading.local):
    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.device = 0
        self.is_sole_user = False  # of the devices that it works on, until it is joined
        self.choice: tuple[Stream, Site] | None = None  # the stream that it last made current, and where
        self.origin: Site | None = None  # where it was started, or was given its present job
        self.backward: Backward | None = None
        self.mem_pools: dict[int, Callable[[Buffer, Stream], None]] = {}  # by device: `MemPool.add` in use
        self.in_kernel = False  # in the body of a `torch_launch`, whose operators are not reported
        # The function mode leaves these for the operators that the call will run.
        self.target: Place | None = None  # from a `device=` or `pin_memory=` argument
        self.arguments: Any = None
        self.is_indexing = False  # a device tensor, so the numbers and lists in the call become tensors
        # The streams that have been current, with the number of the first autograd node made under them.
        self._switches = [(0, streams)]

    def switch_to(self, stream: Stream, others: Streams | None = None) -> None:
        """Make `stream` current on its device, and that the current device. `others` are for the rest."""
        index, streams = stream.device.index, others or self.streams
        if streams[index] is not stream:
            streams = (*streams[:index], stream, *streams[index + 1 :])
        self.restore(streams, index)

    def restore(self, streams: Streams, device: int) -> None:
        self.device = device
        if streams == self.streams:
            return
        self.streams = streams
        switches, next_node = self._switches, next_node_number()
        if switches[-1][0] == next_node:  # no node was made under the last ones
            switches.pop()
        if not switches or switches[-1][1] != streams:
            switches.append((next_node, streams))
            del switches[:-_SWITCHES_KEPT]

    def streams_at(self, node_number: int) -> tuple[Streams, bool]:
        """Those that were current when that node was made, and whether we still know. If not, a guess."""
        index = bisect_right(self._switches, node_number, key=itemgetter(0)) - 1
        return self._switches[max(index, 0)][1], index >= 0
