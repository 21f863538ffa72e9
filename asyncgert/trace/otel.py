"""Runs and kernels as OpenTelemetry spans."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from asyncgert.extras import require_extra
from asyncgert.hooks import (
    Execution,
    KeyRequest,
    Production,
    RunInfo,
    Subscriber,
    Wait,
    needs_ahead,
    outcome_of,
)

if TYPE_CHECKING:
    from opentelemetry.trace import Span, SpanContext, TracerProvider

_MOST_REMEMBERED = 64  # errors of one run, which may retry for ever


class OpenTelemetrySubscriber(Subscriber):
    """Puts a span for each run under the caller's current span, and its kernels and key waits under that.

    Inside a kernel the kernel's span is the current one, so instrumented clients nest under it. A batch or a
    cached call is a run of its own, to which each member's span has a link. Every failed span has
    `error.type`, and only the innermost has the exception as an event.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        require_extra("otel", "OpenTelemetrySubscriber")
        from opentelemetry import context, trace

        self._context, self._trace = context, trace
        self._tracer = trace.get_tracer("asyncgert", tracer_provider=tracer_provider)
        self._open: dict[object, Span] = {}
        self._shared: WeakKeyDictionary[RunInfo, SpanContext] = WeakKeyDictionary()
        self._failed: WeakSet[RunInfo] = WeakSet()  # of those; each member gets a copy of the error
        self._flow_waits: dict[Execution, float] = {}  # seconds
        # The errors that have been recorded inside each open run or kernel, and may yet come out of it.
        self._recorded: dict[object, deque[BaseException]] = {}

    def model_start(self, run: RunInfo) -> None:
        name = run.graph if run.part == "main" else f"{run.graph} {run.part}"
        facts = {"graph": run.graph, "part": run.part, "run": run.number, "label": run.label}
        self._enter(span := self._start(run, name, **facts, batch=run.members or None))
        if run.part in ("batch", "cache"):
            self._shared[run] = span.get_span_context()

    def model_end(self, run: RunInfo, error: BaseException | None) -> None:
        if error is not None and run in self._shared:
            self._failed.add(run)
        self._end(run, error, run.parent)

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
        if isinstance(execution, Production):
            self._open[execution].set_attribute("asyncgert.items", execution.items)
        self._end(execution, error, execution.run)

    def wait_start(self, wait: Wait) -> None:
        # A flow may wait for each item, which would be too many spans. Its kernel's span gets the sum.
        if wait.kind in ("batch", "cache"):
            node = wait.execution.node
            self._start(
                wait,
                node.name,
                kernel=node.type,
                cache=wait.detail or None,
                position=wait.execution.position or None,
            )

    def wait_end(self, wait: Wait, error: BaseException | None) -> None:
        if wait.kind in ("flow", "readers"):
            if (span := self._open.get(wait.execution)) is not None and wait.end is not None:
                total = self._flow_waits[wait.execution] = (
                    self._flow_waits.get(wait.execution, 0) + wait.end - wait.start
                )
                span.set_attribute("asyncgert.flow_wait", total)
            return
        if wait.shared is not None and wait.shared in self._shared:
            self._open[wait].add_link(self._shared[wait.shared])
            if wait.shared.members:
                self._open[wait].set_attribute("asyncgert.batch", wait.shared.members)
        self._end(wait, error, wait.execution.run, is_recorded=wait.shared in self._failed)

    @needs_ahead(0)
    def key_wait_start(self, request: KeyRequest, ahead: Sequence[KeyRequest]) -> None:
        # The keys are left out of the name, as those known only at run time would make too many names.
        waiter = "a critical section" if isinstance(request.owner, str) else request.owner.name
        self._start(request, f"{waiter} waits for keys", keys=request.names, rates=request.paced_by or None)

    def key_wait_end(self, request: KeyRequest, released_by: KeyRequest | None) -> None:
        execution = request.execution  # which has started if this is a critical section inside it
        outer = execution and (execution if execution.start else execution.run)
        self._end(request, None if request.active else request.error or asyncio.CancelledError(), outer)

    def _start(self, subject: object, name: str, **attributes: Any) -> Span:
        given = {f"asyncgert.{key}": value for key, value in attributes.items() if value is not None}
        span = self._open[subject] = self._tracer.start_span(name, attributes=given)
        return span

    def _enter(self, span: Span) -> None:
        # Never detached: a run and a kernel each have a context of their own, which ends with them.
        self._context.attach(self._trace.set_span_in_context(span))

    def _end(
        self, subject: object, error: BaseException | None, outer: object, is_recorded: bool = False
    ) -> None:
        span, recorded = self._open.pop(subject), self._recorded.pop(subject, ())
        self._flow_waits.pop(subject, None)  # type: ignore[call-overload]
        span.set_attribute("asyncgert.outcome", outcome_of(error))
        if error is not None and outcome_of(error) == "failed":
            kind = type(error)
            module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
            span.set_attribute("error.type", module + kind.__qualname__)
            span.set_status(self._trace.StatusCode.ERROR, f"{kind.__name__}: {error}")
            beside = self._recorded.get(outer, ())  # a fallback may raise the error that it was given
            if not (is_recorded or any(error is each for each in (*recorded, *beside))):
                span.record_exception(error)
            if outer in self._open:
                self._recorded.setdefault(outer, deque(maxlen=_MOST_REMEMBERED)).append(error)
        span.end()
