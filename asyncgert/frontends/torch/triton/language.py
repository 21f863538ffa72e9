"""Running a kernel's Python with Triton's interpreter, through its private parts.

Triton chooses between its compiler and its interpreter when a function is decorated, for good. We need both
kinds to run, and to be as they were afterwards. So for the length of one launch, `triton.language` computes
on NumPy arrays, and calling a decorated function runs a copy of it.

The interpreter differs from the compiler in ways that common kernels meet, and these are mended: floats and
loop counters are tensors, built-ins can be imported by name, `libdevice` has its usual functions, and
bfloat16 is not taken for an integer (`arithmetic.py`).
"""

from __future__ import annotations

import ast
import copy
import inspect
import itertools
import operator
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import _normalize_ty as annotation_name
from triton.tools.tensor_descriptor import TensorDescriptor

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.triton import arithmetic

_BUILDER, _SEMANTIC = interpreter.interpreter_builder, interpreter.interpreter_semantic
_as_value = interpreter._implicit_cvt  # noqa: SLF001
# It patches the modules that a function's globals name.
_patch_language = partial(
    interpreter._patch_lang,  # noqa: SLF001
    SimpleNamespace(__globals__={"tl": tl, "core": tl.core}),
)
_DECORATED = triton.JITFunction, interpreter.InterpretedFunction


@dataclass
class _Pointer:
    """What Triton needs of a tensor. Unlike the tensor, it does not keep the memory from being freed."""

    dtype: Any
    address: int = 0

    def data_ptr(self) -> int:
        return self.address


class KernelCall:
    """A kernel with its grid and its arguments, but for the addresses of its tensors."""

    def __init__(
        self, kernel: Any, arguments: Mapping[str, Any], grid: tuple[int, ...], tensors: list[Tensor]
    ) -> None:
        """It adds the tensors that it finds to `tensors`."""
        self.name: str = kernel.fn.__name__
        self._kernel, self._grid = kernel, (*grid, 1, 1)[:3]
        self._kinds = {name: annotation_name(each) for name, each in kernel.fn.__annotations__.items()}
        self._pointers: list[_Pointer] = []
        self._arguments = {name: self._without_tensors(value, tensors) for name, value in arguments.items()}

    def run(self, addresses: list[int], memory: object) -> None:
        for pointer, address in zip(self._pointers, addresses, strict=True):
            pointer.address = address
        with Patches() as patches, np.errstate(all="ignore"):
            _interpret(patches, memory)
            values = {name: _value(each, self._kinds.get(name)) for name, each in self._arguments.items()}
            function = _copy_of(self._kernel)
            _BUILDER.set_grid_dim(*self._grid)
            for z, y, x in itertools.product(*map(range, reversed(self._grid))):
                _BUILDER.set_grid_idx(x, y, z)
                function(**values)

    def explain(self, error: Exception) -> str:
        file = self._kernel.fn.__code__.co_filename
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == file]
        return f"fails in Triton's interpreter{f' at {file}:{lines[-1]}' if lines else ''} with {error!r}"

    def _without_tensors(self, value: Any, tensors: list[Tensor]) -> Any:
        if isinstance(value, Tensor | triton.TensorWrapper):
            tensors.append(value if isinstance(value, Tensor) else value.base)
            self._pointers.append(_Pointer(value.dtype))
            return self._pointers[-1]
        if isinstance(value, TensorDescriptor):
            value = copy.copy(value)
            value.base = self._without_tensors(value.base, tensors)
        elif isinstance(value, tuple):
            return _like(value, [self._without_tensors(each, tensors) for each in value])
        return value


def _like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _value(argument: Any, kind: str | None = None) -> Any:
    """What the kernel's code gets for an argument with this annotation."""
    if kind == "constexpr":
        return argument
    if isinstance(argument, tuple):
        return _like(argument, list(map(_value, argument)))
    if isinstance(argument, bool):
        return _scalar(argument, tl.int1)
    if isinstance(argument, float):
        return _scalar(argument, tl.float64 if kind == "fp64" else tl.float32)
    if isinstance(argument, int) and kind == "i64":
        return _scalar(argument, tl.int64)
    return _as_value(argument)


def _scalar(number: float, dtype: Any) -> Any:
    return _SEMANTIC.scalar_constant(number, dtype)


def _counting(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    bounds = (*(bounds if bounds[1:] else (0, *bounds)), 1 if step is None else step)[:3]
    numbers = list(map(operator.index, bounds))
    is_wide = max(map(abs, numbers)) >> 31 or any(
        getattr(each, "dtype", tl.int32) == tl.int64 for each in bounds
    )
    return (_scalar(number, tl.int64 if is_wide else tl.int32) for number in range(*numbers))


def _interpret(patches: Patches, memory: object) -> None:
    copies: dict[int, Callable[..., Any]] = {}

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(function) not in copies:
            copies[id(function)] = _copy_of(function)
        return copies[id(function)](*args, **kwargs)

    def as_method(function: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: call(function, *args, **kwargs)

    scope = _patch_language()
    patches.callback(scope.restore)
    change = scope.set_attr  # which is much quicker than `patches.set`
    change(interpreter, "_interpreter", memory)
    for kind in _DECORATED:
        change(kind, "__call__", call)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, triton.JITFunction):  # as in `x.sum()`, which the compiler binds by itself
            change(tl.tensor, name, as_method(member))
    change(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    change(tl, "range", _counting)
    arithmetic.mend(change)


def _copy_of(function: Any) -> Callable[..., Any]:
    """It has globals of its own. Triton's rewriter would add to the program's."""
    original = function.fn
    visible = {**original.__globals__, **inspect.getclosurevars(original).nonlocals}
    names = {**vars(interpreter), "range": _counting}
    names |= {name: _as_patched(value) for name, value in visible.items()}
    defined: dict[str, Callable[..., Any]] = {}
    exec(
        _rewritten(original.__code__, original.__code__.co_filename, getattr(function, "src", None)),
        names,
        defined,
    )
    return defined.popitem()[1]


@lru_cache(maxsize=1024)
def _rewritten(code: CodeType, file: str, source: str | None) -> CodeType:
    """A definition of the function in which each number that is assigned becomes a tensor."""
    lines, first = inspect.getsourcelines(code)
    source = source or textwrap.dedent("".join(lines))
    tree = interpreter.ASTTransformer().visit(ast.parse(source))
    tree.body[0].decorator_list = []
    ast.increment_lineno(ast.fix_missing_locations(tree), first - 1 + len(lines) - len(source.splitlines()))
    rewritten: CodeType = compile(tree, file, "exec")
    return rewritten


def _as_patched(value: Any) -> Any:
    """For a function of the language that was imported by name, what its module has now."""
    if inspect.isfunction(value) and (value.__module__ or "").startswith("triton.language"):
        return getattr(sys.modules.get(value.__module__), value.__name__, value)
    return value
