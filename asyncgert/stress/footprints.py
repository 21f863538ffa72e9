"""What each step of a run touched, and which steps had to come before it. The reduction works from these."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncgert.device import Buffer
from asyncgert.device.engine import Engine
from asyncgert.device.operation import Lane, Operation
from asyncgert.hooks import DeviceOperation, Observer

Access = tuple[Hashable, int, int, bool]  # what, from which byte to which, and whether it is written
_HOST = "host"  # Python objects, plain arrays and the loop's queue. Every step of the host writes it.
_EVENT_SLOTS_TO_SPARE = 1024
_CONSTANTS = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)
_PURE_MODULES = ("builtins", "math", "numpy", "operator", "_operator")


@dataclass(eq=False)
class Footprint:
    accesses: set[Access] = field(default_factory=set)
    is_everything: bool = False

    def add(self, what: Hashable, writes: bool) -> None:
        self.accesses.add((what, 0, 1, writes))

    def include(self, other: Footprint) -> None:
        self.accesses |= other.accesses
        self.is_everything |= other.is_everything

    def conflicts(self, other: Footprint) -> bool:
        return (
            self.is_everything
            or other.is_everything
            or any(
                (writes or other_writes) and what == other_what and start < other_end and other_start < end
                for what, start, end, writes in self.accesses
                for other_what, other_start, other_end, other_writes in other.accesses
            )
        )


@dataclass(eq=False)
class Step:
    actor: int
    causes: list[int]  # positions of earlier steps
    footprint: Footprint = field(default_factory=Footprint)


class Footprints(Observer):
    def __init__(self, engine: Engine, steps: list[Step], has_host_work: Callable[[], bool]) -> None:
        self._engine = engine
        self._steps = steps
        self._has_host_work = has_host_work
        self._enqueued_in: dict[int, int] = {}
        self._ended_in: dict[int, int] = {}
        self._awaited: list[Operation] = []  # by a host that has nothing else to do

    def begin(self, actor: int) -> None:
        if actor >= 0:
            step = Step(actor, [self._ended_in[op.id] for op in self._awaited if op.id in self._ended_in])
            step.footprint.add(_HOST, True)
            self._awaited.clear()
        else:
            op = next(op for _, _, op in self._engine.ready if op.stream.id == ~actor)
            step = Step(actor, [self._enqueued_in[op.id], *(self._ended_in[other.id] for other in op.after)])
            self._predict(op, step.footprint)
        self._steps.append(step)

    def touch_everything(self) -> None:
        self._steps[-1].footprint.is_everything = True

    def consulted(self, op: Operation, to_wait: bool) -> None:
        if to_wait and not self._has_host_work():  # then it makes no difference whether it has to suspend
            self._awaited.append(op)
        else:
            self._steps[-1].footprint.add(op.id, False)

    def submitted(self, op: DeviceOperation) -> None:
        self._enqueued_in[op.id] = len(self._steps) - 1
        if op.kind in ("read", "write"):
            _add_operands(op, self._steps[-1].footprint)

    def finished(self, op: DeviceOperation) -> None:
        self._ended_in[op.id] = len(self._steps) - 1
        if self._engine.faults.first is not None:
            self.touch_everything()

    def _predict(self, op: Operation, footprint: Footprint) -> None:
        engine = self._engine
        footprint.add(op.id, True)
        _add_operands(op, footprint)
        if op.kind in ("callback", "stall") or (op.kind == "launch" and not _is_pure(op.subject)):
            footprint.add(_HOST, True)
        elif getattr(op.subject, "_signal", None) is not None:
            footprint.add(("signal", op.subject.name), True)
        elif op.kind == "record" and engine.event_slots.limit < engine.count + _EVENT_SLOTS_TO_SPARE:
            footprint.add(_HOST, True)
        others = [call for call in op.watchers or () if not isinstance(getattr(call, "__self__", None), Lane)]
        waits = [call for call in others if isinstance(call, functools.partial)]
        if len(others) > len(waits) or (waits and len(engine.driver.waits) > 1):
            footprint.add(_HOST, True)
        elif waits and op not in self._awaited:  # the operations of one wait may end in any order
            footprint.add(_HOST, False)


def _add_operands(op: DeviceOperation, footprint: Footprint) -> None:
    for operands, writes in (op.reads, False), (op.writes, True):
        for operand in operands:
            if not isinstance(operand, Buffer):
                footprint.add(_HOST, writes)
                continue
            allocation = operand.allocation
            what, base = (
                (("pinned", allocation.id), 0) if allocation.pinned else ("memory", allocation.address)
            )
            if ranges := operand.byte_ranges():
                footprint.accesses.add((what, base + min(ranges)[0], base + max(ranges)[1], writes))


def _is_pure(value: Any, depth: int = 4) -> bool:
    """Whether a launched function can reach nothing but its operands. In doubt, it can."""
    if isinstance(value, types.ModuleType):
        return value.__name__ in _PURE_MODULES
    if isinstance(value, _CONSTANTS):
        return True
    if not depth:
        return False
    if isinstance(value, tuple):
        return all(_is_pure(item, depth - 1) for item in value)
    if isinstance(value, functools.partial):
        return _is_pure((value.func, *value.args, *value.keywords.values()), depth)
    if isinstance(value, types.FunctionType):
        names = _outer_names(value.__code__)
        try:
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:
            return False
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return names is not None and _is_pure(
            (*captured, *defaults, *map(value.__globals__.get, names)), depth
        )
    is_unbound = isinstance(getattr(value, "__self__", None), types.ModuleType | None)
    return callable(value) and is_unbound and getattr(value, "__module__", None) in _PURE_MODULES


@functools.lru_cache(maxsize=1024)
def _outer_names(code: types.CodeType) -> frozenset[str] | None:
    """The globals that `code` reads. None if it assigns outside itself, or reaches for `np.random`."""
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME") or (
            name == "STORE_DEREF" and value in code.co_freevars
        ):
            return None
        if name == "LOAD_GLOBAL":
            names.add(value)
        elif isinstance(value, types.CodeType):
            if (inner := _outer_names(value)) is None or "STORE_DEREF" in (
                i.opname for i in dis.get_instructions(value)
            ):
                return None
            names |= inner
    return None if {"random", "print"} & set(code.co_names) else frozenset(names)
