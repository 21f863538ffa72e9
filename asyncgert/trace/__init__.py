"""Traces: what ran, what waited for what, and where the time went.

    runs and devices -> Recorder -> assemble -> Recording -> summary, page, perfetto
                                                    ^
                                    a saved file -> reading

A `Trace` holds a `Recorder` while it listens, or a `Recording` if it was loaded. Every tool works on a
`Recording`, so a live trace and a loaded one give the same answers. `ranks` adds to a `Recorder` what other
processes have recorded.
"""

from asyncgert.trace.model import Span, TracedRun
from asyncgert.trace.otel import OpenTelemetrySubscriber
from asyncgert.trace.trace import Trace

__all__ = ["OpenTelemetrySubscriber", "Span", "Trace", "TracedRun"]
