"""Futures that hold device tensors.

Such a future is complete as soon as its work has been enqueued, and has an event for the end of that work.
`wait()` does not block: it makes the current stream wait for the event, and calls `record_stream` on the
tensors. A callback runs at once, on a stream from a pool that does the same first. A CPU build of torch has
none of this, so we keep the event on the future.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.futures import Future

from asyncgert.device import Event, Stream
from asyncgert.frontends.torch.devices import index_of
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.pools import StreamPools
from asyncgert.frontends.torch.private import at_end_of_backward, no_function_mode, running_node
from asyncgert.frontends.torch.shadows import is_on_device, tensors_in
from asyncgert.frontends.torch.simulation import Simulation

_DEVICES, _EVENTS = "asyncgert_devices", "asyncgert_events"  # attributes of a future; the events by device
Original = Callable[..., Any]


def completed_on(simulation: Simulation, stream: Stream, value: Any, event: Event | None) -> Any:
    """A future of `value`, which is ready at `event`, or else after what `stream` has queued now."""
    future: Any = Future()
    future.set_result(value)
    with simulation:
        setattr(future, _DEVICES, [stream.device.index])
        setattr(future, _EVENTS, {stream.device.index: event or simulation.record(stream)})
    return future


def wait_as_reducer(future: Any) -> None:
    """DDP's reducer waits for each bucket's future when the backward pass ends, in C++, where we miss it."""
    if running_node() is None:
        future.wait()
    else:
        at_end_of_backward(future.wait)


def install(patches: Patches, simulation: Simulation, for_callbacks: Callable[[], Any]) -> None:
    pools = StreamPools(lambda device: simulation.open_hidden_stream(device, "a future's callback"))

    def order_after(future: Any) -> None:
        with simulation, no_function_mode():
            for device, event in getattr(future, _EVENTS, {}).items():
                simulation.enqueue_on(simulation.stream_on(device)).wait(event)
            if getattr(future, _EVENTS, None):
                for shadow in filter(is_on_device, map(simulation.shadows.of, tensors_in(future.value()))):
                    shadow.buffer.record_stream(simulation.stream_on(shadow.place.device))

    @contextmanager
    def as_callback(future: Any) -> Iterator[None]:
        thread, device = simulation.thread, simulation.current_device
        streams = thread.streams
        for index in getattr(future, _DEVICES, ()):
            with simulation:
                thread.switch_to(pools.take(index, 0, 1))
        try:
            order_after(future)
            with for_callbacks():
                yield
        finally:
            thread.restore(streams, device)

    def init(init: Original, future: Any, *, devices: Any = None) -> None:
        init(future)
        setattr(future, _DEVICES, [index_of(simulation, device) for device in devices or ()])

    def set_result(set_result: Original, future: Any, value: Any) -> None:
        has_failed = isinstance(value, Exception)  # `set_exception` comes this way
        with simulation:
            streams = map(simulation.stream_on, () if has_failed else getattr(future, _DEVICES, ()))
            setattr(future, _EVENTS, {stream.device.index: simulation.record(stream) for stream in streams})
        set_result(future, value)

    def wait(wait: Original, future: Any) -> Any:
        value = wait(future)
        order_after(future)
        return value

    def add_done_callback(add: Original, future: Any, callback: Original) -> None:
        add(future, lambda _: as_callback(future)(callback)(future))

    def then(then: Original, future: Any, callback: Original) -> Any:
        if not getattr(future, _DEVICES, None):
            return then(future, callback)
        following: Any = Future(devices=getattr(future, _DEVICES))

        def run(done: Any) -> None:
            try:
                value = callback(done)
            except Exception as error:
                following.set_exception(error)
            else:
                following.set_result(value)

        future.add_done_callback(run)
        return following

    for around in init, set_result, wait, add_done_callback, then:
        patches.wrap(Future, "__init__" if around is init else around.__name__, around)
    patches.set(torch.futures, "wait_all", lambda futures: [future.wait() for future in futures])
