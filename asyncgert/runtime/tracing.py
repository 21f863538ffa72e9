"""Connecting traces to a session, to its runs and to its device; and `ag.span`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from weakref import WeakKeyDictionary

from asyncgert.device import Device
from asyncgert.errors import TraceError
from asyncgert.hooks import UserSpan, outcome_of
from asyncgert.runtime.scope import live_scope, running_kernel
from asyncgert.trace import Trace
from asyncgert.trace.recorder import DeviceRecorder, Recorder


def recorder_of(trace: Trace) -> Recorder:
    if not isinstance(trace, Trace):
        raise TraceError(f"trace must be an ag.Trace(), not {trace!r}; afterwards call its `save(path)`")
    return trace._subscriber()


class DeviceTaps:
    """Observes the device for a run's own traces, and only while such a run goes on, since that slows it."""

    def __init__(self, device: Device | None) -> None:
        self._device = device
        self._taps: dict[Recorder, DeviceRecorder] = {}
        self._users: Counter[Recorder] = Counter()
        self._numbers: WeakKeyDictionary[Recorder, int] = WeakKeyDictionary()  # of the device, in each trace

    def observe_all(self, recorder: Recorder) -> None:
        """For the session's trace, which lasts as long as the device."""
        if self._device is not None and not _observes(recorder, self._device):
            self._device.add_observer(DeviceRecorder(recorder, runs_only=False))

    def open(self, recorders: tuple[Recorder, ...]) -> None:
        for recorder in recorders:
            self._users[recorder] += 1
            if self._device is not None and not _observes(recorder, self._device):
                tap = DeviceRecorder(recorder, runs_only=True, number=self._numbers.get(recorder))
                self._taps[recorder], self._numbers[recorder] = tap, tap.number
                self._device.add_observer(tap)

    def close(self, recorders: tuple[Recorder, ...]) -> None:
        for recorder in recorders:
            self._users[recorder] -= 1
            if not self._users[recorder]:
                del self._users[recorder]
                if self._device is not None and recorder in self._taps:
                    self._device.remove_observer(self._taps.pop(recorder))


def _observes(recorder: Recorder, device: Device) -> bool:
    observers = device._engine.observers
    return any(isinstance(each, DeviceRecorder) and each.recorder is recorder for each in observers)


@contextmanager
def span(name: str) -> Iterator[None]:
    """Give the block a span of its own. Outside a kernel of a traced run it does nothing."""
    scope, execution = live_scope(), running_kernel()
    audience = scope.run.audience if scope and scope.run else None
    if audience is None or execution is None:
        yield
        return
    record = UserSpan(str(name), execution, perf_counter())
    audience.tell("span_start", record)

    def end(error: BaseException | None) -> None:
        record.end, record.outcome = perf_counter(), outcome_of(error)
        audience.tell("span_end", record, error)

    try:
        yield
    except BaseException as error:
        end(error)
        raise
    end(None)
