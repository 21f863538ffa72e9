"""Connecting traces to a session, to its runs and to its device."""

from __future__ import annotations

from collections import Counter
from weakref import WeakKeyDictionary

from asyncgert.device import Device
from asyncgert.device.lowlevel import DeviceControls
from asyncgert.errors import TraceError
from asyncgert.hooks import RunInfo
from asyncgert.trace import Trace
from asyncgert.trace.recorder import DeviceLog, DeviceRecorder, Recorder


def recorder_of(trace: Trace) -> Recorder:
    if not isinstance(trace, Trace):
        raise TraceError(f"trace must be an ag.Trace(), not {trace!r}; afterwards call its `save(path)`")
    return trace.recorder()


class DeviceTracing:
    """Observes the device for a run's own traces, and only while such a run goes on, since that slows it."""

    def __init__(self, device: Device | None) -> None:
        self._device = device
        self._observer: DeviceRecorder | None = None
        self._logs: dict[Recorder, DeviceLog] = {}
        self._runs: Counter[DeviceLog] = Counter()  # how many write to each
        self._numbers: WeakKeyDictionary[Recorder, int] = WeakKeyDictionary()  # of the device, in each trace

    def observe_all(self, recorder: Recorder) -> None:
        """For the session's trace, which lasts as long as the device."""
        if self._device is not None and not _records_everything(recorder, self._device):
            self._device.add_observer(DeviceRecorder(recorder))

    def open(self, run: RunInfo, recorders: tuple[Recorder, ...]) -> None:
        device = self._device
        if device is None:
            return
        wanting = [recorder for recorder in recorders if not _records_everything(recorder, device)]
        if not wanting:
            return
        if self._observer is None:
            self._observer = DeviceRecorder()
            device.add_observer(self._observer)
        for recorder in wanting:
            if recorder not in self._numbers:
                self._numbers[recorder] = recorder.add_device()
            if recorder not in self._logs:
                self._logs[recorder] = DeviceLog(recorder, self._numbers[recorder], self._observer.clock)
        logs = self._observer.logs_by_run[run] = [self._logs[recorder] for recorder in wanting]
        self._runs.update(logs)

    def close(self, run: RunInfo) -> None:
        if self._device is None or self._observer is None:
            return
        for log in self._observer.logs_by_run.pop(run, ()):
            self._runs[log] -= 1
            if not self._runs[log]:
                assert log.recorder is not None
                del self._runs[log], self._logs[log.recorder]
                log.close()
        if not self._logs:
            self._device.remove_observer(self._observer)
            self._observer = None


def _records_everything(recorder: Recorder, device: Device) -> bool:
    observers = DeviceControls(device).observers
    return any(isinstance(each, DeviceRecorder) and each.of_everything is recorder for each in observers)
