"""Traces: what ran, what waited for what, and where the time went."""

from asyncgert.trace.model import Span, TracedRun
from asyncgert.trace.otel import OpenTelemetrySubscriber
from asyncgert.trace.trace import Trace

__all__ = ["OpenTelemetrySubscriber", "Span", "Trace", "TracedRun"]
