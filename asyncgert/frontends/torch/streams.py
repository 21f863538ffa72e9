"""Stand-ins for torch's streams and events. One that a library keeps from an earlier check starts afresh."""

from __future__ import annotations

from typing import Any, Self

import torch

from asyncgert import device as simulated
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.frontends.torch.devices import accelerator, require_accelerator, type_of
from asyncgert.frontends.torch.simulation import Simulation, active
from asyncgert.ordering.clocks import CheckedOp

_TorchStream = torch.Stream
_TorchEvent = torch.Event
_NOT_RECORDED = "Both events must be recorded before calculating elapsed time."
_CUDA = 1  # torch's number for the device type


class Stream(_TorchStream):
    """For `torch.Stream`. It derives from that, so that torch's argument parser accepts it."""

    _queue: simulated.Stream
    _outer: list[simulated.Stream]
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> Any:
        simulation = active()
        if identity:
            simulation.refuse("a stream that is made from an id", "Pass the Stream object instead.")
        if cls is Stream and device is not None and type_of(simulation, device) == "cpu":
            return _TorchStream(device, priority=priority)
        require_accelerator(simulation, device)
        with simulation:
            stream = cls._of(simulation.streams.take(priority, simulation.vendor.priorities))
        stream.priority = priority
        return stream

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _of(cls, queue: simulated.Stream) -> Self:
        new: Any = _TorchStream.__new__
        stream: Self = new(
            cls, stream_id=DeviceControls(queue.device).stream_id(queue), device_index=0, device_type=_CUDA
        )
        stream._queue, stream._outer = queue, []
        return stream

    @property
    def device(self) -> Any:  # type: ignore[override]
        return accelerator(active())

    @property
    def native_handle(self) -> int:
        if not active().thread.in_kernel:
            active().skip("what is launched through a stream's handle; describe it with ag.torch_launch")
        return self.stream_id

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        simulation = active()
        with simulation:
            simulation.enqueue_on(queue_of(self)).wait_stream(queue_of(stream))

    def record_event(self, event: Any = None) -> Any:
        event = DeviceEvent() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        with active():
            return active().query(queue_of(self))

    def synchronize(self) -> None:
        with active():
            active().synchronize(queue_of(self))

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Self:
        self._outer.append(active().stream)
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active().switch_to(self._outer.pop())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stream):
            return False
        return (
            self._queue is other._queue if Simulation.current is None else queue_of(self) is queue_of(other)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._queue.name)  # which it keeps in a later check, unlike its queue's id

    def __repr__(self) -> str:
        return f"<simulated Stream {self._queue.name!r}>"


class DeviceStream(Stream):
    """For `torch.cuda.Stream` and `torch.npu.Stream`."""

    cuda_stream = npu_stream = Stream.native_handle

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 1 - active().vendor.priorities


class Event(_TorchEvent):
    """For `torch.Event`."""

    _event: simulated.Event
    _is_timed: bool
    _record: CheckedOp | None = None

    def __new__(cls, device: Any = None, **options: Any) -> Any:
        simulation = active()
        if device is not None and type_of(simulation, device) == "cpu":
            return _TorchEvent(device, **options)
        if options.get("interprocess") or options.get("external"):
            simulation.skip("the use of an event from outside this process's streams")
        new: Any = _TorchEvent.__new__
        event = new(cls, "cpu")
        event._is_timed = bool(options.get("enable_timing"))
        with simulation:
            event._event = simulation.new_event()
        return event

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def device(self) -> Any:  # type: ignore[override]
        return accelerator(active())

    def record(self, stream: Any = None) -> None:
        with active():
            queue = active().enqueue_on(queue_of(stream))
            queue.record(self._current())
            self._record = active().latest_step(queue)

    def wait(self, stream: Any = None) -> None:
        with active():
            active().enqueue_on(queue_of(stream)).wait(self._current())

    def query(self) -> bool:
        with active():
            return active().query(self._current())

    def synchronize(self) -> None:
        with active():
            active().synchronize(self._current())

    def elapsed_time(self, end_event: Any) -> float:
        """In the device's virtual milliseconds, which predict nothing."""
        simulation = active()
        with simulation:
            start, end = self._current(), end_event._current()
            self._prepare_timing(end_event)
            simulation.catch_up()
            return start.elapsed_time(end)

    def _prepare_timing(self, end: Event) -> None:
        """Raise as torch does. It asks whether both have completed, which is luck unless the host waited."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._record is None or end._record is None:
            raise ValueError(_NOT_RECORDED)
        if not ((self._record.is_settled and end._record.is_settled) or active().thread.in_kernel):
            raise RuntimeError(
                "Both events must be completed before calculating elapsed time. "
                "Nothing has waited for them; call `synchronize()` on them first."
            )

    def _current(self) -> simulated.Event:
        simulation = active()
        if not simulation.controls.has_event(self._event):
            self._event, self._record = simulation.device.event(self._event.name), None
        return self._event

    def __repr__(self) -> str:
        return f"<simulated Event {self._event.name!r}>"


class DeviceEvent(Event):
    """For `torch.cuda.Event` and `torch.npu.Event`."""

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        return super().__new__(cls, enable_timing=enable_timing, interprocess=interprocess, external=external)

    def _prepare_timing(self, end: Event) -> None:
        if not active().vendor.elapsed_time_waits:
            super()._prepare_timing(end)
            return
        if self._record is None or end._record is None:
            raise RuntimeError(_NOT_RECORDED)
        if not (self._is_timed and end._is_timed):  # torch_npu leaves that to its runtime
            active().skip("`elapsed_time` of an event without `enable_timing=True`, which may be refused")
        self.synchronize()
        end.synchronize()


class StreamContext:
    """For `torch.cuda.stream`, which does nothing for None."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            self.stream.__exit__()


def queue_of(stream: object) -> simulated.Stream:
    """The device's stream behind a stand-in. None means the current one."""
    simulation = active()
    if stream is None:
        return simulation.stream
    if not isinstance(stream, Stream):
        raise TypeError(f"Expected a stream that was made inside the checked code, not {stream!r}.")
    old = stream._queue
    if old.device is not simulation.device:
        with simulation:
            is_default = old is old.device.default_stream
            stream._queue = (
                simulation.device.default_stream if is_default else simulation.device.stream(old.name)
            )
    return stream._queue


def current_stream(device: Any = None) -> Stream:
    require_accelerator(active(), device)
    return DeviceStream._of(active().stream)


def default_stream(device: Any = None) -> Stream:
    require_accelerator(active(), device)
    return DeviceStream._of(active().device.default_stream)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        simulation = active()
        if simulation.thread.backward is not None:
            simulation.thread.backward.follow_engine()  # or that would undo this switch later
        simulation.switch_to(queue_of(stream))


def synchronize(device: Any = None) -> None:
    require_accelerator(active(), device)
    with active():
        active().synchronize()
