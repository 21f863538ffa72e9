"""Stand-ins for torch's streams and events, each with a stream or an event of the simulated device behind it.

A library may keep one in a global from an earlier check. It then gets a new one behind it, on the new device.
"""

from __future__ import annotations

from typing import Any, Self

import torch

from asyncgert.device import Event, Stream
from asyncgert.frontends.torch.citing import stream_callers_frame
from asyncgert.frontends.torch.devices import accelerator, index_of, type_of
from asyncgert.frontends.torch.simulation import Simulation, active
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.source import line_of

_TorchStream = torch.Stream
_TorchEvent = torch.Event
_NOT_RECORDED = "Both events must be recorded before calculating elapsed time."
_CUDA = 1  # torch's number for the device type


class _StandIn:
    _simulated: Stream | Event
    simulated: Any  # `_simulated`, made anew first if it is of an earlier check

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """As with torch's own classes, `__new__` takes the arguments."""

    def query(self) -> bool:
        return active().query(self.simulated)

    def synchronize(self) -> None:
        active().synchronize(self.simulated)

    def __repr__(self) -> str:
        return f"<simulated {type(self._simulated).__name__} {self._simulated.name!r}>"


class GenericStream(_StandIn, _TorchStream):
    """For `torch.Stream`. It derives from that, so that torch's argument parser accepts it."""

    _simulated: Stream
    _outer: list[
        tuple[Any, ...]
    ]  # before each `with` block: the choice, the stream it replaced, the current one
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> Any:
        simulation = active()
        if identity:
            return cls.of(
                _with_handle(simulation, identity.get("stream_ptr", identity.get("stream_id")), None)
            )
        if cls is GenericStream and device is not None and type_of(simulation, device) == "cpu":
            return _TorchStream(device, priority=priority)
        with simulation:
            index = index_of(simulation, device)
            stream = cls.of(simulation.streams.take(index, priority, simulation.vendor.priorities))
            simulation.naming.hand_out(stream.simulated.name, index)
        stream.priority = priority
        return stream

    @classmethod
    def of(cls, simulated: Stream) -> Self:
        new: Any = _TorchStream.__new__
        id = active().controls.stream_id(simulated)
        stream: Self = new(cls, stream_id=id, device_index=simulated.device.index, device_type=_CUDA)
        stream._simulated, stream._outer = simulated, []
        return stream

    @property
    def simulated(self) -> Stream:
        simulation, old = Simulation.current, self._simulated
        if simulation is not None and old.device not in simulation.devices:
            with simulation:
                index = index_of(simulation, old.device.index)
                is_default = old is old.device.default_stream
                self._simulated = (
                    simulation.default_streams[index]
                    if is_default
                    else simulation.open_stream(index, old.name)
                )
        return self._simulated

    @property
    def device(self) -> Any:  # type: ignore[override]
        return accelerator(active(), self.device_index)

    @property
    def native_handle(self) -> int:
        simulation = active()
        handle, listed = simulation.controls.stream_id(self.simulated), len(simulation.unchecked)
        note = simulation.skip_raw_use("what is launched through a stream's handle")
        if len(simulation.unchecked) > listed:
            simulation.handle_notes[handle] = note
        return handle

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        with active():
            active().enqueue_on(self.simulated).wait_stream(simulated_stream(stream))

    def record_event(self, event: Any = None) -> Any:
        event = VendorEvent() if event is None else event
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        return self.simulated.is_capturing

    def __enter__(self) -> Self:
        self._outer.append((active().thread.choice, active().stream_on(self.device_index), active().stream))
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active().thread.choice, *streams = self._outer.pop()
        for stream in streams:
            active().thread.switch_to(stream)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GenericStream) and self.simulated is other.simulated

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._simulated.name)  # which it keeps in a later check, unlike its id


class VendorStream(GenericStream):
    """For `torch.cuda.Stream` and `torch.npu.Stream`."""

    cuda_stream = npu_stream = GenericStream.native_handle

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 1 - active().vendor.priorities


class ExternalStream(VendorStream):
    """The handle of one of the program's streams gives that very stream."""

    def __new__(cls, stream_ptr: int, device: Any = None, **options: Any) -> Any:
        return cls.of(_with_handle(active(), stream_ptr, device))


def _with_handle(simulation: Simulation, handle: Any, device: Any) -> Stream:
    if handle not in simulation.by_handle:
        simulation.refuse("a stream that was made outside torch", "Use a `Stream()` for the check.")
    simulation.explain_handle(handle)
    if handle == 0:  # on hardware that is each device's default stream
        return simulation.default_streams[index_of(simulation, device)]
    return simulation.by_handle[handle]


class GenericEvent(_StandIn, _TorchEvent):
    """For `torch.Event`. It belongs to the device that first records it."""

    _simulated: Event
    is_timed: bool
    _recorded_on: int | None = None  # a device

    def __new__(cls, device: Any = None, **options: Any) -> Any:
        simulation = active()
        if device is not None and type_of(simulation, device) == "cpu":
            return _TorchEvent(device, **options)
        if options.get("interprocess"):
            simulation.skip("the use of an event from outside this process's streams")
        new: Any = _TorchEvent.__new__
        event: Self = new(cls, "cpu")
        event.is_timed = bool(options.get("enable_timing"))
        with simulation:
            kind: Any = "external" if options.get("external") else "default"
            event._simulated = simulation.device.event(simulation.naming.name_or("event"), kind=kind)
        return event

    @property
    def device(self) -> Any:  # type: ignore[override]
        return accelerator(active(), self._recorded_on or 0)

    @property
    def latest_record(self) -> CheckedOp | None:
        return active().controls.latest_checked_op(self.simulated)

    def record(self, stream: Any = None) -> None:
        with active():
            target, event = active().enqueue_on(simulated_stream(stream)), self.simulated
            index = target.device.index
            if self._recorded_on is None:
                active().controls.move_event(event, target)
            elif self._recorded_on != index:
                raise RuntimeError(
                    f"Event device {self._recorded_on} does not match recording stream's device {index}."
                )
            target.record(event)
            self._recorded_on = index

    def wait(self, stream: Any = None) -> None:
        with active():
            active().enqueue_on(simulated_stream(stream)).wait(self.simulated)

    def elapsed_time(self, end_event: Any) -> float:
        """In the device's virtual milliseconds, which predict nothing."""
        simulation = active()
        with simulation:
            start, end = self.simulated, end_event.simulated
            for event in start, end:
                simulation.controls.refuse_wait_in_capture(event)
            self._prepare_timing(end_event)
            if self._recorded_on != end_event._recorded_on:  # noqa: SLF001
                raise RuntimeError("Both events must be recorded on one device to calculate elapsed time.")
            simulation.catch_up()
            return start.elapsed_time(end)

    def _prepare_timing(self, end: GenericEvent) -> None:
        """Raise as torch does. It asks whether both have completed, which is luck unless the host waited."""
        if not (self.is_timed and end.is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.latest_record is None or end.latest_record is None:
            raise ValueError(_NOT_RECORDED)
        if not (
            active().thread.in_kernel or (self.latest_record.is_settled and end.latest_record.is_settled)
        ):
            raise RuntimeError(
                "Both events must be completed before calculating elapsed time. "
                "Nothing has waited for them; call `synchronize()` on them first."
            )

    @property
    def simulated(self) -> Event:
        if not active().controls.has_event(self._simulated):
            with active():
                kind: Any = self._simulated.kind
                self._simulated = active().device.event(self._simulated.name, kind=kind)
                self._recorded_on = None
        return self._simulated


class VendorEvent(GenericEvent):
    """For `torch.cuda.Event` and `torch.npu.Event`."""

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        return super().__new__(cls, enable_timing=enable_timing, interprocess=interprocess, external=external)

    def _prepare_timing(self, end: GenericEvent) -> None:
        if not active().vendor.elapsed_time_waits:
            super()._prepare_timing(end)
            return
        if self.latest_record is None or end.latest_record is None:
            raise RuntimeError(_NOT_RECORDED)
        if not (self.is_timed and end.is_timed):  # torch_npu leaves that to its runtime
            active().skip("`elapsed_time` of an event without `enable_timing=True`, which may be refused")
        self.synchronize()
        end.synchronize()


class StreamContext:
    """For `torch.cuda.stream`, which does nothing for None."""

    def __init__(self, stream: GenericStream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            self.stream.__exit__()


def simulated_stream(stream: object) -> Stream:
    """The device's stream behind a stand-in. None means the current one."""
    simulation = active()
    if stream is None:
        return simulation.stream
    if not isinstance(stream, GenericStream):
        raise TypeError(f"Expected a stream that was made inside the checked code, not {stream!r}.")
    return stream.simulated


def current_stream(device: Any = None) -> GenericStream:
    return VendorStream.of(active().stream_on(index_of(active(), device)))


def default_stream(device: Any = None) -> GenericStream:
    return VendorStream.of(active().default_streams[index_of(active(), device)])


def set_stream(stream: GenericStream | None) -> None:
    if stream is not None:
        simulation = active()
        if simulation.thread.backward is not None:
            simulation.thread.backward.follow_engine()  # or that would undo this switch later
        simulation.thread.switch_to(chosen := simulated_stream(stream))
        simulation.thread.choice = chosen, line_of(stream_callers_frame())


def synchronize(device: Any = None) -> None:
    active().synchronize(active().devices[index_of(active(), device)])
