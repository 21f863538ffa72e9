"""What follows a failed operation: who is told, and what else is affected.

A fault is charged to the owner of the work, whose next synchronise raises it. Under some profiles it is also
*fatal*, and ends all work on the device. Otherwise the device goes on, and the bytes that the failed work was
to write are *tainted*, so that nobody gets a wrong value in silence:

    run 1:  launch(fails, writes=[x])             run 1 is charged, and x is tainted
    run 2:  launch(add, reads=[x], writes=[y])    run 2 is charged too, and y is tainted
    run 3:  launch(fill, writes=[x])              x is good again
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncgert.arguments import checked_count
from asyncgert.device.core.engine import Engine
from asyncgert.device.core.operation import Operation
from asyncgert.device.owners.owner import Fault, Owner, current_owner
from asyncgert.errors import DeadlockError, DeviceArgumentError
from asyncgert.ordering.findings import quote
from asyncgert.ranges import RangeMap


class Described:
    """A launched function with arguments of its own, which the error of a failed launch shows."""

    launched_with: object


class Faults:
    """One device's. `halt` makes all its queued operations do nothing, except the one that has failed."""

    def __init__(self, engine: Engine, are_fatal: bool, halt: Callable[[Operation], object]) -> None:
        self.first: Fault | None = None
        self.fatal: Fault | None = None
        self._engine, self._are_fatal, self._halt = engine, are_fatal, halt

    def caught(self, op: Operation, cause: BaseException) -> bool:
        """End an action whose user code raised. An interrupt passes on, and leaves the stream in order."""
        self.report(op, cause)
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            op.action = None
            self._engine.begin(op.stream)
            raise cause
        return True

    def report(self, op: Operation, cause: BaseException) -> None:
        op.error = cause
        if isinstance(cause, DeadlockError) and cause.finding is None:  # a callback's request closed a cycle
            self._engine.observers.tell("deadlock_was_found", cause, [op.stream])
        message = f"{_describe(op)} failed: {_summary(cause)}\n{_origin(op)}"
        if isinstance(op.subject, Described):
            message += f"\nit was launched with {op.subject.launched_with}"
        if self._are_fatal:
            message += "\nunder this profile a fault ends all work on the device; make a new Device"
        fault = Fault(message, cause, op.owner)
        self.charge(op.owner, fault)
        if not self._are_fatal:
            self.taint(op.writes, fault)
        elif self.fatal is None:
            self.fatal = fault
            self._halt(op)

    def charge(self, owner: Owner, fault: Fault) -> None:
        self.first = self.first or fault
        owner.charge(fault)

    def raise_first(self, owner: Owner, latest_before_wait: Fault | None) -> None:
        """Raise the owner's first unreported fault. Every wait that it happened during raises it."""
        fault = owner.take_fault()
        if fault is None and owner.latest_fault is not latest_before_wait:
            fault = owner.latest_fault
        if fault := self.fatal or fault:
            fault.was_raised = True
            raise fault.error()

    def taint(self, operands: Iterable[Any], fault: Fault | None) -> None:
        """Mark the buffers among `operands` as left wrong by `fault`, or with None as good again."""
        for operand in operands:
            if not isinstance(operand, np.ndarray):
                allocation = operand.allocation
                if fault is not None and allocation.taint is None:
                    # Ranges, and not a mask: the fault may be that there is no memory for so many bytes.
                    allocation.taint, self._engine.any_tainted = RangeMap(), True
                if allocation.taint is not None:
                    allocation.taint.assign(operand.byte_ranges(), fault)

    def taint_dropped(self, op: Operation) -> None:
        message = f"{_describe(op)} was dropped with its run\n{_origin(op)}"
        self.taint(op.writes, Fault(message, None, op.owner))

    def pass_taint_on(self, op: Operation, fault: Fault | None, written: Iterable[Any]) -> None:
        """What `op` wrote is tainted if, and only if, `fault` has left wrong something that it read."""
        if fault is not None and fault.owner is not op.owner:
            message = f"{_describe(op)} ({op.where}) read what failed work left:\n{fault.message}"
            fault = Fault(message, fault.cause, op.owner)
            op.owner.charge(fault)
        self.taint(written, fault)


def tainted_by(operands: Iterable[Any]) -> Fault | None:
    """The fault that left the first tainted byte of `operands` wrong."""
    for operand in operands:
        taint: RangeMap[Fault] | None = None if isinstance(operand, np.ndarray) else operand.allocation.taint
        if taint:
            for start, stop in operand.byte_ranges():
                if found := taint.overlapping(start, stop):
                    return found[0][2]
    return None


def refuse_tainted(buffer: object, host: Owner) -> None:
    """Raise if the caller is a run, and `buffer` has bytes that another's failed work was to write."""
    fault, caller = tainted_by([buffer]), current_owner()
    if fault is not None and caller is not None:
        owner = caller.nearest_live(host)
        if owner.run is not None and owner is not fault.owner:
            message = f"{buffer!r} holds what failed work left:\n{fault.message}"
            raise Fault(message, fault.cause, owner).error()


@dataclass
class _Planned:
    name: str | None
    skip: int
    error: Exception


class FailurePlan(list[_Planned]):
    """Injected failures that are still to strike, once each."""

    def add(self, name: str | None, skip: int, error: Exception) -> None:
        if not isinstance(name, str | None):
            raise DeviceArgumentError(f"a failure is injected by name, not by {name!r}; to count, use `skip`")
        skip = checked_count(skip, "`skip`", DeviceArgumentError, least=0)
        if not isinstance(error, BaseException):
            raise DeviceArgumentError(f"`error` must be an exception, such as OSError(), not {error!r}")
        self.append(_Planned(name, skip, error))

    def strikes(self, name: str) -> Exception | None:
        """Count one call of that name, and return its error if it is to fail."""
        matching = [planned for planned in self if planned.name in (None, name)]
        for planned in matching:
            planned.skip -= 1
        for planned in matching:
            if planned.skip < 0:
                self.remove(planned)
                return planned.error
        return None


def _describe(op: Operation) -> str:
    return f"the {op.kind} {op.name!r} on stream {op.stream.name!r}"


def _summary(cause: BaseException) -> str:
    try:
        return f"{type(cause).__name__}: {cause}"
    except Exception:  # raising from here would leave the stream stuck at its failed operation
        return type(cause).__name__


def _origin(op: Operation) -> str:
    if op.replayed is not None:
        return f"it was captured at {quote(op.site)}\nand replayed at {quote(op.replayed.site)}"
    return f"it was enqueued at {quote(op.site)}"
