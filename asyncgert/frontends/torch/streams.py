"""Stand-ins for torch's streams and events, each with a stream or an event of the simulated device behind it.

A library may keep one in a global from an earlier check. It then gets a new one behind it, on the new device.
"""

from __future__ import annotations

from typing import Any, Self

import torch

from asyncgert.device import Event, Stream
from asyncgert.frontends.torch.devices import accelerator, require_accelerator, type_of
from asyncgert.frontends.torch.simulation import Simulation, active
from asyncgert.ordering.clocks import CheckedOp

_TorchStream = torch.Stream
_TorchEvent = torch.Event
_NOT_RECORDED = "Both events must be recorded before calculating elapsed time."
_CUDA = 1  # torch's number for the device type


class _StandIn:
    _simulated: Stream | Event
    simulated: Any  # `_simulated`, made anew first if it is of an earlier check

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """As with torch's own classes, `__new__` takes the arguments."""

    @property
    def device(self) -> Any:
        return accelerator(active())

    def query(self) -> bool:
        return active().query(self.simulated)

    def synchronize(self) -> None:
        active().synchronize(self.simulated)

    def __repr__(self) -> str:
        return f"<simulated {type(self._simulated).__name__} {self._simulated.name!r}>"


class GenericStream(_StandIn, _TorchStream):  # type: ignore[override]
    """For `torch.Stream`. It derives from that, so that torch's argument parser accepts it."""

    _simulated: Stream
    _outer: list[Stream]  # what was current before each `with` block on it
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> Any:
        simulation = active()
        if identity:
            simulation.refuse("a stream that is made from an id", "Pass the Stream object instead.")
        if cls is GenericStream and device is not None and type_of(simulation, device) == "cpu":
            return _TorchStream(device, priority=priority)
        require_accelerator(simulation, device)
        with simulation:
            stream = cls.of(simulation.streams.take(priority, simulation.vendor.priorities))
        stream.priority = priority
        return stream

    @classmethod
    def of(cls, simulated: Stream) -> Self:
        new: Any = _TorchStream.__new__
        id = active().controls.stream_id(simulated)
        stream: Self = new(cls, stream_id=id, device_index=0, device_type=_CUDA)
        stream._simulated, stream._outer = simulated, []
        return stream

    @property
    def simulated(self) -> Stream:
        simulation, old = Simulation.current, self._simulated
        if simulation is not None and old.device is not (device := simulation.device):
            with simulation:
                is_default = old is old.device.default_stream
                self._simulated = device.default_stream if is_default else device.stream(old.name)
        return self._simulated

    @property
    def native_handle(self) -> int:
        active().skip_raw_use("what is launched through a stream's handle")
        return self.stream_id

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
        return False

    def __enter__(self) -> Self:
        self._outer.append(active().stream)
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active().thread.switch_to(self._outer.pop())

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


class GenericEvent(_StandIn, _TorchEvent):  # type: ignore[override]
    """For `torch.Event`."""

    _simulated: Event
    is_timed: bool
    latest_record: CheckedOp | None = None

    def __new__(cls, device: Any = None, **options: Any) -> Any:
        simulation = active()
        if device is not None and type_of(simulation, device) == "cpu":
            return _TorchEvent(device, **options)
        if options.get("interprocess") or options.get("external"):
            simulation.skip("the use of an event from outside this process's streams")
        new: Any = _TorchEvent.__new__
        event: Self = new(cls, "cpu")
        event.is_timed = bool(options.get("enable_timing"))
        with simulation:
            event._simulated = simulation.new_event()
        return event

    def record(self, stream: Any = None) -> None:
        with active():
            target = active().enqueue_on(simulated_stream(stream))
            target.record(self.simulated)
            self.latest_record = active().controls.latest_checked_op(target)

    def wait(self, stream: Any = None) -> None:
        with active():
            active().enqueue_on(simulated_stream(stream)).wait(self.simulated)

    def elapsed_time(self, end_event: Any) -> float:
        """In the device's virtual milliseconds, which predict nothing."""
        simulation = active()
        with simulation:
            start, end = self.simulated, end_event.simulated
            self._prepare_timing(end_event)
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
                self._simulated, self.latest_record = active().device.event(self._simulated.name), None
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
    require_accelerator(active(), device)
    return VendorStream.of(active().stream)


def default_stream(device: Any = None) -> GenericStream:
    require_accelerator(active(), device)
    return VendorStream.of(active().device.default_stream)


def set_stream(stream: GenericStream | None) -> None:
    if stream is not None:
        simulation = active()
        if simulation.thread.backward is not None:
            simulation.thread.backward.follow_engine()  # or that would undo this switch later
        simulation.thread.switch_to(simulated_stream(stream))


def synchronize(device: Any = None) -> None:
    require_accelerator(active(), device)
    active().synchronize()
