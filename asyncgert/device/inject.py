"""Failures on request, for testing how a program copes."""

from __future__ import annotations

from asyncgert.device.core.signal import Signal
from asyncgert.device.state import DeviceState
from asyncgert.device.stream import Stream
from asyncgert.source import users_line


class Stall:
    """A stream that stands still until `release`. It waits for a signal that nothing records."""

    def __init__(self, device: DeviceState, stream: Stream) -> None:
        self._device = device
        self._signal = Signal(device.engine, "an injected stall", device.host, wait_clears=False)
        self._op = device.submit(
            device.checked_stream(stream), "stall", users_line(), action=self._signal.wait, is_admitted=True
        )

    def release(self) -> None:
        """Let the stream go on. A second call does nothing."""
        op = self._op
        if op.end is None and op.action is not None:
            self._device.admit()
            op.action = None
            if op.stream.blocker is self._signal:
                self._signal.let_go(op.stream, self._device.engine.now)


class Injector:
    """`device.inject`. A failure strikes once: the next call of that `name`, after `skip` such calls."""

    def __init__(self, device: DeviceState) -> None:
        self._device = device

    def launch_failure(
        self, name: str | None = None, *, skip: int = 0, error: Exception | None = None
    ) -> None:
        """Make a launch raise `error` when its turn comes, in place of running."""
        error = RuntimeError("an injected failure") if error is None else error
        self._device.launch_failures.add(name, skip, error)

    def alloc_failure(self, name: str | None = None, *, skip: int = 0) -> None:
        """Make an allocation of device memory raise `ExhaustedError`."""
        self._device.alloc_failures.add(name, skip, MemoryError())

    def stall(self, stream: Stream) -> Stall:
        """Stop `stream` after the work that is queued now."""
        self._device.admit()
        return Stall(self._device, stream)
