"""Runs and kernels as OpenTelemetry spans."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from asyncgert.extras import require_extra
from asyncgert.hooks import Execution, KeyRequest, RunInfo, Subscriber, needs_ahead, outcome_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider


class OpenTelemetrySubscriber(Subscriber):
    """Puts a span for each run under the caller's current span, and its kernels and key waits under that.

    Inside a kernel the kernel's span is the current one, so instrumented clients nest under it.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        require_extra("otel", "OpenTelemetrySubscriber")
        from opentelemetry import context, trace

        self._context, self._trace = context, trace
        self._tracer = trace.get_tracer("asyncgert", tracer_provider=tracer_provider)
        self._open: dict[object, Span] = {}

    def model_start(self, run: RunInfo) -> None:
        name = run.graph if run.part == "main" else f"{run.graph} {run.part}"
        self._enter(self._start(run, name, graph=run.graph, part=run.part, run=run.number, label=run.label))

    def model_end(self, run: RunInfo, error: BaseException | None) -> None:
        self._end(run, error)

    def execute_start(self, execution: Execution) -> None:
        node = execution.node
        span = self._start(
            execution,
            node.name,
            kernel=node.type,
            operator=node.compute_node,
            keys=node.keys or None,
            position=execution.position or None,
            attempt=execution.attempt,
        )
        self._enter(span)

    def execute_end(self, execution: Execution, error: BaseException | None) -> None:
        self._end(execution, error)

    @needs_ahead(0)
    def key_wait_start(self, request: KeyRequest, ahead: Sequence[KeyRequest]) -> None:
        # The keys are left out of the name, as those known only at run time would make too many names.
        waiter = "a critical section" if isinstance(request.owner, str) else request.owner.name
        self._start(request, f"{waiter} waits for keys", keys=request.names)

    def key_wait_end(self, request: KeyRequest, released_by: KeyRequest | None) -> None:
        self._end(request, None if request.active else request.error or asyncio.CancelledError())

    def _start(self, subject: object, name: str, **attributes: Any) -> Span:
        given = {f"asyncgert.{key}": value for key, value in attributes.items() if value is not None}
        span = self._open[subject] = self._tracer.start_span(name, attributes=given)
        return span

    def _enter(self, span: Span) -> None:
        # Never detached: a run and a kernel each have a context of their own, which ends with them.
        self._context.attach(self._trace.set_span_in_context(span))

    def _end(self, subject: object, error: BaseException | None) -> None:
        span = self._open.pop(subject)
        span.set_attribute("asyncgert.outcome", outcome_of(error))
        if isinstance(error, Exception):
            span.record_exception(error)
            span.set_status(self._trace.StatusCode.ERROR, f"{type(error).__name__}: {error}")
        span.end()
