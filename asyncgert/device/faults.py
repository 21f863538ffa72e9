"""What follows a failed operation: who is told, and what else is affected."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncgert.device.buffer import Buffer
from asyncgert.device.operation import Operation, Work
from asyncgert.device.owner import Owner, current_owner
from asyncgert.device.waits import list_deadlock
from asyncgert.errors import DeadlockError, DeviceError, Error
from asyncgert.ordering.findings import quote

if TYPE_CHECKING:
    from asyncgert.device.engine import Engine


class Described:
    """A launched function with arguments of its own, which the error of a failed launch shows."""

    launched_with: object


@dataclass(frozen=True, eq=False)
class Fault:
    message: str
    cause: BaseException | None
    owner: Owner

    def error(self) -> Error:
        """A new exception each time, as every run that raises one adds its own notes."""
        if isinstance(self.cause, DeadlockError):
            deadlock = DeadlockError(str(self.cause), self.cause.cycle)
            deadlock.finding = self.cause.finding
            return deadlock
        error = DeviceError(self.message)
        error.__cause__ = self.cause
        return error


class Faults:
    """A fault is charged to the owner of the work.

    Bytes that failed work was to write are marked as spoiled, and another owner that reads them is charged
    too, so that nobody gets a wrong value in silence.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.first: Fault | None = None
        self.fatal: Fault | None = None
        self.any_spoiled = False

    def caught(self, op: Operation, cause: BaseException) -> bool:
        """End an action whose user code raised. An interrupt passes on, and leaves the lane in order."""
        self.report(op, cause)
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            op.action = None
            self._engine.begin(op.stream)
            raise cause
        return True

    def report(self, op: Operation, cause: BaseException) -> None:
        assert isinstance(op, Work)
        op.error = cause
        if isinstance(cause, DeadlockError) and cause.finding is None:  # a callback's request closed a cycle
            list_deadlock(self._engine, cause, [op.stream])
        fatal = self._engine.profile.on_fault != "continue"
        message = f"{_describe(op)} failed: {_summary(cause)}\n{_origin(op)}"
        if isinstance(op.subject, Described):
            message += f"\nit was launched with {op.subject.launched_with}"
        if fatal:
            message += "\nunder this profile a fault ends all work on the device; make a new Device"
        fault = Fault(message, cause, op.owner)
        self.first = self.first or fault
        op.owner.charge(fault)
        if not fatal:
            self._spoil(op, fault)
        elif self.fatal is None:
            self.fatal = fault
            self._engine.stop_checking()
            self._engine.drop(lambda other: other is not op)

    def spoil_dropped(self, op: Operation) -> None:
        if op.writes and self.fatal is None and not self._engine.closed:
            self._spoil(op, Fault(f"{_describe(op)} was dropped with its run\n{_origin(op)}", None, op.owner))

    def propagate(self, op: Operation) -> None:
        """What `op` wrote is spoiled if, and only if, something that it read was."""
        sources = (buffer._spoiled_by() for buffer in op.reads if isinstance(buffer, Buffer))
        fault = next(filter(None, sources), None)
        if fault is not None and fault.owner is not op.owner:
            message = f"{_describe(op)} ({op.where}) read what failed work left:\n{fault.message}"
            fault = Fault(message, fault.cause, op.owner)
            op.owner.charge(fault)
        self._spoil(op, fault)

    def refuse_spoiled(self, buffer: Buffer) -> None:
        """Raise if the caller is a run, and `buffer` has bytes that another's failed work was to write."""
        fault, caller = buffer._spoiled_by(), current_owner()
        if fault is not None and caller is not None:
            owner = caller.heir(self._engine)
            if owner.run is not None and owner is not fault.owner:
                raise Fault(
                    f"{buffer!r} holds what failed work left:\n{fault.message}", fault.cause, owner
                ).error()

    def _spoil(self, op: Operation, fault: Fault | None) -> None:
        for buffer in op.writes:
            if isinstance(buffer, Buffer):
                buffer._spoil(fault)
                self.any_spoiled = True

    def raise_first(self, owner: Owner, latest_before_wait: Fault | None) -> None:
        """Raise the owner's first unreported fault. Every wait that it happened during raises it."""
        fault = owner.take_fault()
        if fault is None and owner.latest_fault is not latest_before_wait:
            fault = owner.latest_fault
        if fault := self.fatal or fault:
            raise fault.error()


def _describe(op: Operation) -> str:
    return f"the {op.kind} {op.name!r} on stream {op.stream.name!r}"


def _summary(cause: BaseException) -> str:
    try:
        return f"{type(cause).__name__}: {cause}"
    except Exception:  # raising from here would leave the stream stuck at its failed operation
        return type(cause).__name__


def _origin(op: Operation) -> str:
    return f"it was enqueued at {quote(op.site)}"
