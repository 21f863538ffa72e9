"""Built-in kernels for streams and the order between them."""

from __future__ import annotations

from typing import Any

from asyncgert.device import Device, Event, Lease, Notify, Stream
from asyncgert.graph.kernel import LAUNCH, kernel


@kernel(name="LeaseStreams")
async def lease_streams(device: Device, streams: int, events: int = 0) -> Any:
    """The streams and then the events, one output each. They are the run's own until it ends."""
    lease = await device.lease(streams, events)
    leased = (*lease.streams, *lease.events)
    return leased[0] if len(leased) == 1 else leased


@kernel(name="LeaseResources")
async def lease_resources(device: Device, streams: int, events: int = 0) -> Lease:
    """LeaseStreams with the lease as its one output, from which SelectStream and SelectEvent pick."""
    return await device.lease(streams, events)


@kernel(name="SelectStream")
async def select_stream(lease: Lease, index: int) -> Stream:
    return lease.streams[index]


@kernel(name="SelectEvent")
async def select_event(lease: Lease, index: int) -> Event:
    return lease.events[index]


@kernel(name="NoOp")
async def no_op(value: Any = None, *others: object) -> Any:
    """A point for other nodes to wait at. It hands on its first input."""
    return value


@kernel(name="SendEvents", keys=[LAUNCH])
async def send_events(stream: Stream, *events: Event | Notify) -> None:
    for event in events:
        stream.record(event)


@kernel(name="WaitEvents", keys=[LAUNCH])
async def wait_events(stream: Stream, *events: Event | Notify) -> None:
    """It holds up the stream, and not the host."""
    for event in events:
        stream.wait(event)


@kernel(name="SyncStream")
async def sync_stream(stream: Stream, result: Any = None) -> Any:
    """It holds no key, so other runs go on launching while it waits. Then it hands on `result`."""
    await stream.synchronize()
    return result
