"""What launches and copies do when their turn comes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING

import numpy as np

from asyncgert.device.buffer import Array, Buffer, Operand
from asyncgert.device.driver import BODY_COST
from asyncgert.device.operation import Operation, Work
from asyncgert.errors import DeviceArgumentError, StateError

if TYPE_CHECKING:
    from asyncgert.device.engine import Engine

_BYTES_PER_BUDGET = 256  # so that work on large arrays yields to the loop after every launch


def check_launch(engine: Engine, fn: object, reads: Iterable[Operand], writes: Iterable[Operand]) -> Work:
    if fn is not None and not callable(fn):
        raise DeviceArgumentError(f"a launch needs a plain function, or None for no work, not {fn!r}")
    work = Work()
    if reads is not work.reads:  # the default, an empty tuple
        work.reads = _listed(engine, reads, "reads")
    if writes is not work.writes:
        work.writes = _listed(engine, writes, "writes")
        for operand in work.writes:
            if isinstance(operand, np.ndarray) and not operand.flags.writeable:
                raise DeviceArgumentError("the device cannot write to a read-only array; pass a writable one")
    return work


def _listed(engine: Engine, operands: Iterable[Operand], role: str) -> tuple[Operand, ...]:
    if type(operands) is not list and (
        isinstance(operands, Buffer | np.ndarray) or not np.iterable(operands)
    ):
        raise DeviceArgumentError(f"`{role}` is a list of buffers; write `{role}=[buffer]`")
    operands = tuple(operands)
    for operand in operands:
        if isinstance(operand, Buffer):
            if operand.allocation.engine is not engine:
                raise DeviceArgumentError(
                    f"{operand!r} belongs to another device; copy it through an array on the host"
                )
            if operand.allocation.reclaimed:
                raise StateError(f"{operand!r} can no longer be used: {operand.allocation.reclaimed}")
        elif not isinstance(operand, np.ndarray):
            raise DeviceArgumentError(
                f"the device works on buffers and NumPy arrays, not on a {type(operand).__name__}; "
                "use `device.alloc`, or let the function capture other values"
            )
    return operands


def run_launch(op: Operation) -> bool:
    return _execute(op, op.subject)


def run_copy(op: Operation) -> bool:
    return _execute(op, _copy_bytes)


def _execute(op: Operation, fn: Callable[..., object] | None) -> bool:
    engine = op.stream.engine
    if fn is not None:
        engine.budget -= BODY_COST
        try:
            result = _call_on_arrays(fn, op) if op.reads or op.writes else fn()
            if result is not None:
                _refuse_unstarted(result)
        except BaseException as error:
            return engine.faults.caught(op, error)
    if engine.faults.any_spoiled:
        engine.faults.propagate(op)
    return True


def _refuse_unstarted(result: object) -> None:
    """Raise if the call that gave `result` has not run the function's body."""
    if isinstance(result, CoroutineType):
        result.close()
        raise TypeError("a launch runs a plain function; use `stream.callback` for a coroutine")
    if isinstance(result, GeneratorType | AsyncGeneratorType):
        raise TypeError("a launch runs a plain function whole; remove its `yield`")


def _call_on_arrays(fn: Callable[..., object], op: Operation) -> object:
    reads = [_read_only(operand._load() if isinstance(operand, Buffer) else operand) for operand in op.reads]
    writes = [operand._load() if isinstance(operand, Buffer) else operand for operand in op.writes]
    op.stream.engine.budget -= sum([array.nbytes for array in reads + writes]) // _BYTES_PER_BUDGET
    result = fn(*reads, *writes)
    for operand, array in zip(op.writes, writes, strict=True):
        if isinstance(operand, Buffer):
            operand._store(array)
    return result


def _read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def _copy_bytes(src: Array, dst: Array) -> None:
    if src.dtype != dst.dtype:
        src = src.ravel().view(dst.dtype)
    dst[...] = src.reshape(dst.shape)
