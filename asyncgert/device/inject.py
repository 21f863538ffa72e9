"""Failures on request, for testing how a program copes."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

from asyncgert.device.operation import Action, Operation
from asyncgert.device.signal import Signal
from asyncgert.errors import DeviceArgumentError

if TYPE_CHECKING:
    from asyncgert.device.device import Device
    from asyncgert.device.stream import Stream


@dataclass
class _Planned:
    name: str | None
    skip: int
    error: Exception

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise DeviceArgumentError(
                f"a failure is injected by name, not by {self.name!r}; to count, use `skip`"
            )
        if not isinstance(self.skip, Integral) or self.skip < 0:
            raise DeviceArgumentError(f"`skip` must be an integer, 0 or more, not {self.skip!r}")
        if not isinstance(self.error, BaseException):
            raise DeviceArgumentError(f"`error` must be an exception, such as OSError(), not {self.error!r}")


class FailurePlan(list[_Planned]):
    """Failures that are still to strike, once each."""

    def strikes(self, name: str) -> Exception | None:
        matching = [planned for planned in self if planned.name in (None, name)]
        for planned in matching:
            planned.skip -= 1
        for planned in matching:
            if planned.skip < 0:
                self.remove(planned)
                return planned.error
        return None


def failing(error: Exception) -> Action:
    """What a launch does in place of running its function."""
    return lambda op: op.stream.engine.faults.caught(op, error)


class Stall:
    """A stream that stands still until `release`."""

    def __init__(self, op: Operation, signal: Signal) -> None:
        self._op = op
        self._signal = signal

    def release(self) -> None:
        op, lane = self._op, self._op.stream
        if op.end is None and op.action is not None:
            lane.engine.admit()
            op.action = None
            if lane.blocker is self._signal:
                self._signal.let_go(lane, lane.engine.now)


class Injector:
    """`device.inject`. A failure strikes once: the next call of that `name`, after `skip` such calls."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def launch_failure(
        self, name: str | None = None, *, skip: int = 0, error: Exception | None = None
    ) -> None:
        """Make a launch raise `error` when its turn comes, in place of running."""
        error = RuntimeError("an injected failure") if error is None else error
        self._device._engine.launch_failures.append(_Planned(name, skip, error))
        self._device._engine.trusted = None

    def alloc_failure(self, name: str | None = None, *, skip: int = 0) -> None:
        """Make an allocation of device memory raise `ExhaustedError`."""
        self._device._engine.alloc_failures.append(_Planned(name, skip, MemoryError()))

    def stall(self, stream: Stream) -> Stall:
        """Stop `stream` after the work that is queued now."""
        engine = self._device._engine
        engine.admit()
        op, signal = Operation(), Signal("an injected stall", engine.host, wait_clears=False)
        engine.submit(op, self._device._lane_of(stream), "stall", None, signal.wait)
        return Stall(op, signal)
