"""What an observer may hear of, besides operations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.errors import DeadlockError
from asyncgert.hooks import Observer, RunInfo
from asyncgert.ordering.findings import Finding
from asyncgert.waiting.waitfor import Party


class Monitor(Observer):
    """An observer that follows the device closely enough to judge it, as the checker does."""

    def stream_was_closed(self, stream: StreamState) -> None:
        """It takes no more work. What it has queued still runs."""

    def still_needs_stream(self, stream: StreamState) -> bool:
        """Whether the host's waits must go on naming this closed stream, although its work has ended."""
        return False

    def event_was_read(self, event: object) -> None:
        """The host has asked about its latest record, whatever the answer."""

    def work_was_dropped(self, op: Operation) -> None:
        """`op` will end without doing anything. It still has its `action`."""

    def device_has_halted(self) -> None:
        """After the close, or a fatal fault of every peer, no queued work does anything."""

    def memory_was_replayed(self, kind: str, allocation: Any) -> None:
        """A replay has come to a captured "alloc" or "free"."""

    def pool_was_released(self, pool: object) -> None:
        """The last graph that used this pool of memory has been closed."""

    def bug_was_found(self, finding: Finding) -> None:
        """The device has refused a call, or failed a collective."""

    def bug_was_listed(self, op_ids: tuple[int, ...], text: str, run: RunInfo | None) -> None:
        """The checker has a new finding, which a call of `run` has shown."""

    def deadlock_was_found(self, error: DeadlockError, parties: Iterable[Party]) -> None:
        """`error` is about to be raised, and `parties` are those that it concerns."""
