"""The operands of launches and copies, and what those do when their turn comes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType

import numpy as np

from asyncgert.device.core.driver import FUNCTION_COST
from asyncgert.device.core.operation import Operation, function_name
from asyncgert.device.faults import tainted_by
from asyncgert.device.memory.buffer import Array, Buffer, Operand, load, store
from asyncgert.device.state import DeviceState
from asyncgert.errors import DeviceArgumentError, StateError

_BYTES_PER_BUDGET = 256  # so that work on large arrays yields to the loop after every launch
_GENERATORS = GeneratorType, AsyncGeneratorType


def checked_operands(
    device: DeviceState, operands: Iterable[Operand], role: str, reaches_peers: bool = False
) -> tuple[Operand, ...]:
    """`role` is "reads" or "writes"."""
    if type(operands) is not list and (
        isinstance(operands, Buffer | np.ndarray) or not np.iterable(operands)
    ):
        raise DeviceArgumentError(f"`{role}` is a list of buffers; write `{role}=[buffer]`")
    operands = tuple(operands)
    for operand in operands:
        if isinstance(operand, Buffer):
            allocation = operand.allocation
            if allocation.device is not device:
                _check_reach(device, operand, reaches_peers)
            if allocation.reclaimed:
                raise StateError(f"{operand!r} can no longer be used: {allocation.reclaimed}")
        elif not isinstance(operand, np.ndarray):
            raise DeviceArgumentError(
                f"the device works on buffers and NumPy arrays, not on a {type(operand).__name__}; "
                "use `device.alloc`, or let the function capture other values"
            )
        elif role == "writes" and not operand.flags.writeable:
            raise DeviceArgumentError("the device cannot write to a read-only array; pass a writable one")
    return operands


def _check_reach(device: DeviceState, buffer: Buffer, reaches_peers: bool) -> None:
    """For a buffer of another device."""
    other = buffer.allocation.device
    if other.engine is not device.engine:
        raise DeviceArgumentError(
            f"{buffer!r} belongs to another device; copy it through an array on the host"
        )
    if not (reaches_peers or buffer.allocation.pinned):
        raise DeviceArgumentError(
            f"{buffer!r} belongs to another device, the peer {other.index}; "
            f"first `copy` it to a buffer of device {device.index}"
        )


def sized(operand: Operand) -> str:
    name = getattr(operand, "name", None)
    what = "an array" if name is None else repr(name)
    return f"{what} ({operand.dtype}{list(operand.shape)}, {operand.nbytes} bytes)"


def inject_failure(op: Operation) -> None:
    """The `prepare` of a launch on a device that has failures planned."""
    device: DeviceState = op.stream.device
    error = device.launch_failures.strikes(
        function_name(op.subject, "launch") if op.label is None else op.label
    )
    op.action = execute if error is None else partial(device.faults.caught, cause=error)


def execute(op: Operation) -> bool:
    """The action of a launch or a copy."""
    device: DeviceState = op.stream.device
    fn: Callable[..., object] | None = _copy_bytes if op.kind == "copy" else op.subject
    if fn is not None:
        device.engine.budget -= FUNCTION_COST
        try:
            result = _call_on_arrays(device, fn, op) if op.reads or op.writes else fn()
            if result is not None:
                _refuse_unstarted(result)
        except BaseException as error:
            return device.faults.caught(op, error)
    if device.engine.any_tainted:
        device.faults.pass_taint_on(op, tainted_by(op.reads), op.writes)
    return True


def _refuse_unstarted(result: object) -> None:
    """Raise if the call that gave `result` has not run the function's body."""
    if isinstance(result, CoroutineType):
        result.close()
        raise TypeError("a launch runs a plain function; use `stream.callback` for a coroutine")
    if isinstance(result, _GENERATORS):
        raise TypeError("a launch runs a plain function whole; remove its `yield`")


def _call_on_arrays(device: DeviceState, fn: Callable[..., object], op: Operation) -> object:
    reads = [_read_only(load(operand) if isinstance(operand, Buffer) else operand) for operand in op.reads]
    writes = [load(operand) if isinstance(operand, Buffer) else operand for operand in op.writes]
    device.engine.budget -= sum([array.nbytes for array in reads + writes]) // _BYTES_PER_BUDGET
    result = fn(*reads, *writes)
    for operand, array in zip(op.writes, writes, strict=True):
        if isinstance(operand, Buffer):
            store(operand, array)
    return result


def _read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def _copy_bytes(src: Array, dst: Array) -> None:
    if src.dtype != dst.dtype:
        src = src.ravel().view(dst.dtype)
    dst[...] = src.reshape(dst.shape)
