"""The Trace, as its users see it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import get_args

from asyncgert.arguments import is_count
from asyncgert.errors import TraceError
from asyncgert.trace import page, perfetto, reading, storage
from asyncgert.trace.assemble import assemble
from asyncgert.trace.critical import critical_path
from asyncgert.trace.model import Clock, Recording, Span, TracedRun
from asyncgert.trace.recorder import DeviceRecorder, Recorder
from asyncgert.trace.runs import RunTree, find_run
from asyncgert.trace.summary import Summariser


class Trace:
    """Collects the spans of any number of runs. With `max_spans`, it keeps the newest.

    It holds no kernel's values or exceptions, and may be read or saved at any time, from any thread. Of an
    exception it notes the type and the line. The message may hold users' data, so that takes `messages=True`.
    A `run` argument is one of `runs`, its id or its label.
    """

    def __init__(self, max_spans: int | None = None, *, messages: bool = False) -> None:
        if max_spans is not None and not is_count(max_spans):
            raise TraceError(f"max_spans must be a positive integer or None, not {max_spans!r}")
        if not isinstance(messages, bool):
            raise TraceError(f"messages must be True or False, not {messages!r}")
        self._content: Recorder | Recording = Recorder(max_spans, messages)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        """Read a trace that was saved as .json or .json.gz. Raises TraceError for any other file."""
        trace = cls()
        with storage.LIMIT.reporting_memory(path):
            trace._content = reading.read(path)
        return trace

    @property
    def spans(self) -> list[Span]:
        """The wall clock's in order of start, then the virtual clock's. Each access makes a new list."""
        return self._recording().spans.linked()

    @property
    def runs(self) -> list[TracedRun]:
        """In order of start. A bounded trace has those that are under way or still have a span."""
        return list(self._recording().runs)

    def critical_path(
        self, run: TracedRun | str | int | None = None, clock: Clock | None = None
    ) -> list[Span]:
        """The spans that decided the end time, in order; by the virtual clock if there is device work.

        The path goes through a wait to the work that ended it. If that work is not in the trace, or not part
        of `run`, the wait stands in for it. A failure stands in for the kernels that it cancelled.
        """
        if clock not in (None, *get_args(Clock)):
            raise TraceError(f"clock must be 'wall', 'virtual' or None, not {clock!r}")
        recording = self._recording()
        spans = recording.spans.linked()
        ids = range(len(spans)) if run is None else RunTree(recording).spans_within(find_run(recording, run))
        return [spans[id] for id in critical_path(recording.spans, ids, clock)]

    def summary(self, run: TracedRun | str | int | None = None) -> str:
        """What went wrong and where the time went, as text."""
        recording = self._recording()
        return str(Summariser(recording).summarise(None if run is None else find_run(recording, run)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page if `path` ends in .html, or else JSON for Perfetto and `load`.

        A further .gz, as in run.json.gz, compresses it.
        """
        write = page.write if storage.is_page(path) else perfetto.write
        with storage.writing(path) as file:
            write(self._recording(), file)

    # The next three are for the package's other folders, and not for users.

    def recorder(self) -> Recorder:
        """The subscriber that fills this trace."""
        if not isinstance(self._content, Recorder):
            raise TraceError("a loaded trace cannot record more; pass a new ag.Trace()")
        return self._content

    def device_observer(self) -> DeviceRecorder:
        """A new observer, for all the operations of one device."""
        return DeviceRecorder(self.recorder())

    def add_finding(self, op_ids: Iterable[int], text: str) -> None:
        """Show a finding, and mark these operations of the device that was observed last.

        A checked device adds its own. This is for a tool that has taken them over, with `on_finding`.
        """
        recorder = self.recorder()
        recorder.findings.append((recorder.devices, tuple(op_ids), text))

    def _repr_html_(self) -> str:
        return page.inline(self._recording())

    def __repr__(self) -> str:
        recording = self._recording()
        return f"<Trace: {len(recording.spans)} spans, {len(recording.runs)} runs>"

    def _recording(self) -> Recording:
        return assemble(self._content) if isinstance(self._content, Recorder) else self._content
