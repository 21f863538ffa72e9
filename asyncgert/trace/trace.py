"""The Trace, as its users see it."""

from __future__ import annotations

import os
from collections.abc import Iterable

from asyncgert.files import replacing
from asyncgert.hooks import Observer
from asyncgert.trace import perfetto
from asyncgert.trace.assemble import assemble
from asyncgert.trace.model import Span, Timeline, TracedRun
from asyncgert.trace.recorder import DeviceRecorder, Recorder


class Trace:
    def __init__(self, max_spans: int | None = None) -> None:
        self._recorder = Recorder(max_spans)

    @property
    def spans(self) -> list[Span]:
        return self._timeline().spans

    @property
    def runs(self) -> list[TracedRun]:
        return self._timeline().runs

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
            perfetto.write(self._timeline(), file)

    def _timeline(self) -> Timeline:
        return assemble(self._recorder)

    def _observer(self) -> Observer:
        """A new observer, for all the operations of one device."""
        return DeviceRecorder(self._recorder, runs_only=False)

    def _mark(self, op_ids: Iterable[int], text: str) -> None:
        """Show a finding, and mark these operations of the device that was observed last."""
        self._recorder.findings.append((self._recorder.devices, tuple(op_ids), text))
