"""Whether a launched function is pure: it can touch nothing but its operands. In doubt, it is not.

The exhaustive search may skip one order of two launches only if neither can tell which went first. Their
operands are declared, but Python lets a function reach much more:

    lambda x: x.fill(1)              pure
    lambda x: np.add(x, STEP, x)     pure if STEP holds a number, but not if it holds an array
    lambda x: log.append(x[0])       not pure: `log` is a list, which others can see

So we walk all that a function can reach: its defaults, and the globals and closure variables that its
bytecode names. Each must be a constant, a part of Python or NumPy that `harmless.py` lists, or another
function that passes this test. The bytecode may read only listed attributes, and may assign only its locals.

A variable that holds a constant can still be assigned again, as `value` is here:

    for value in 1, 2:
        stream.launch(lambda out: out.fill(value), writes=[x])

So the walk also returns the variables that it went through, and the caller watches them for changes.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, CodeType, EllipsisType, FunctionType, NoneType
from typing import Any, cast

import numpy as np

from asyncgert.explorer import harmless

_UNBOUND = object()
# Exact types, since a subclass may have state or be callable. An `np.void` is a view of an array.
_CONSTANTS = {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range}
_CONSTANTS |= {np.dtype(code).type for code in np.typecodes["All"] if code not in "OV"}


@dataclass(frozen=True)
class Variable:
    """A global or a closure's variable, and what it held when it was looked up."""

    name: str
    home: dict[str, Any] | CellType
    value: object

    @classmethod
    def look_up(cls, name: str, home: dict[str, Any] | CellType) -> Variable:
        return cls(name, home, _value_in(home, name))

    @property
    def has_changed(self) -> bool:
        return _value_in(self.home, self.name) is not self.value


def variables_if_pure(function: object) -> list[Variable] | None:
    """The outer variables that a pure function may read. None if it is not pure."""
    variables: list[Variable] = []
    seen, unseen = {id(function)}, [function]
    while unseen:
        parts = _parts(unseen.pop(), variables)
        if parts is None:
            return None
        unseen += (part for part in parts if id(part) not in seen)
        seen.update(map(id, parts))
    return variables


def _parts(value: Any, variables: list[Variable]) -> list[object] | None:
    """What code can reach through `value`, or None if `value` itself may have side effects."""
    kind = type(value)
    if kind in _CONSTANTS or harmless.is_listed(value) or issubclass(kind, np.dtype):
        return []
    if kind in (tuple, frozenset):
        return list(value)
    if kind is slice:
        return [value.start, value.stop, value.step]
    if kind is BuiltinMethodType and type(value.__self__) is np.ufunc:  # such as `np.add.reduce`
        return [value.__self__]
    # A function or a partial can be given attributes, so `f.sum` could be anything despite its harmless name.
    if kind not in (FunctionType, functools.partial) or not harmless.ATTRIBUTES.isdisjoint(vars(value)):
        return None
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    return _parts_of_function(value, variables)


def _parts_of_function(function: FunctionType, variables: list[Variable]) -> list[object] | None:
    names = _globals_if_harmless(function.__code__)
    if names is None or type(function.__globals__) is not dict:
        return None
    parts = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        variables.append(Variable.look_up(name, cell))
        parts.append(variables[-1].value)
    builtins = cast(Any, function).__builtins__  # mypy does not always know it
    for name in names:
        variables.append(Variable.look_up(name, function.__globals__))
        parts.append(function.__globals__.get(name, builtins.get(name, _UNBOUND)))
    return parts


@functools.lru_cache(maxsize=1024)
def _globals_if_harmless(code: CodeType) -> frozenset[str] | None:
    """The globals that `code` reads. None if it imports, assigns outside itself or uses an unlisted name."""
    names = set()
    for instruction in _instructions(code):
        action, name = instruction.opname, instruction.argval
        if action == "LOAD_GLOBAL":
            names.add(name)
        elif action in ("LOAD_ATTR", "LOAD_METHOD"):
            if name not in harmless.ATTRIBUTES:
                return None
        elif (
            instruction.opcode in dis.hasname  # any other use of a name, also in a later Python
            or action == "MATCH_CLASS"  # its pattern reads attributes
            or (action in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars)
        ):
            return None
    return frozenset(names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of inner functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _value_in(home: dict[str, Any] | CellType, name: str) -> object:
    if isinstance(home, dict):
        return home.get(name, _UNBOUND)
    try:
        return home.cell_contents
    except ValueError:
        return _UNBOUND
