"""The host's handle on one queue of work. The methods that enqueue one command are in `commands.py`."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from asyncgert.device.capture import GraphPool
from asyncgert.device.commands import Commands
from asyncgert.device.core.operation import Operation
from asyncgert.device.owners.owner import Resource
from asyncgert.device.replay import CapturedGraph
from asyncgert.device.state import DeviceState
from asyncgert.device.sync import admit_query, poll, synchronize
from asyncgert.errors import DeviceArgumentError
from asyncgert.source import users_line


class Stream(Commands):
    """A FIFO queue on a device. Except for `synchronize`, its methods enqueue and return."""

    def __init__(self, device: DeviceState, name: str | None, call: Operation) -> None:
        self._device = device
        self.state = device.open_stream(name)
        self.device = device.handle
        """The `Device` that it is on."""
        self.name = f"stream{self.state.id}" if name is None else name
        """What errors, findings and traces call it. For a peer's, they add `:` and that peer's index."""
        self.resource = Resource(self, call, _give_back, self.state)
        device.stream_quota.holders[self.resource] = None

    def capture(self, name: str | None = None, pool: GraphPool | None = None) -> CapturedGraph:
        """In `with stream.capture() as graph:`, work is recorded and does not run.

        That holds for this stream, and for those that join it by waiting for its events. Memory that is
        allocated for them comes from a pool of the graph's own, or from `pool`.

        Raises:
            CaptureError: A call is illegal during a capture, or a stream has not been joined at the end.
        """
        self._device.admit(self.state)
        return CapturedGraph(self.state, name, pool)

    def replay(self, graph: CapturedGraph) -> None:
        """Enqueue a graph's work, on the captured buffers. It also follows the graph's earlier replays."""
        self._device.admit(self.state)
        if not isinstance(graph, CapturedGraph):
            raise DeviceArgumentError(
                f"expected a graph from `with stream.capture() as graph`, not {graph!r}"
            )
        graph.replay_on(self.state)

    @property
    def is_capturing(self) -> bool:
        """Whether its work is now being recorded into a graph."""
        return self.state.branch is not None

    def query(self) -> bool:
        """Whether all the queued work has ended. A false answer moves the clock by one step."""
        admit_query(self._device, self)
        return poll(self._device, self, self.state.last)

    def synchronize(self) -> Coroutine[Any, Any, None]:
        """Wait for the work that is queued now.

        Cancelling stops the wait only: the work stays queued, and its buffers stay in use.

        Raises:
            DeviceError: The caller's work failed, on any stream.
            DeadlockError: The wait can never end.
        """
        return synchronize(self._device, self, f"stream {self.state.name!r}", lambda: [self.state.last])

    def close(self) -> None:
        """Give the stream back at once. Its queued work still runs."""
        if self.state.is_default:
            raise DeviceArgumentError("the default stream cannot be closed; close the device instead")
        if not self._device.closed:
            self._device.admit()
            if self.state.branch is not None:
                problem = f"stream {self.state.name!r} is closed while it is being captured"
                self.state.branch.capture.refuse(users_line(), "close", problem, "close it after the capture")
            self.resource.end("it was closed")

    def __repr__(self) -> str:
        return f"<Stream {self.state.name!r}>"


def _give_back(resource: Resource) -> None:
    resource.state.device.close_stream(resource)
