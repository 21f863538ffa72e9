"""Calls on a user's `concurrent.futures.Executor`, which may be in another process or on a Dask cluster."""

from __future__ import annotations

import concurrent.futures
import importlib
import io
import marshal
import pickle
import pkgutil
import sys
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any

from asyncgert.errors import KernelError


class Parcel:
    """A value that may cross to another process. If it cannot, it arrives as the reason why.

    A pool may hang on a result that it cannot pickle, or break on one that it cannot unpickle.
    """

    def __init__(self, value: Any, what: str, with_code: bool, trace: str = "") -> None:
        self.with_code = with_code
        self._value = value
        self._what = what
        self._trace = trace  # an exception's traceback, which pickling drops
        self._bytes: bytes | None = None
        self._problem = ""

    def __getstate__(self) -> dict[str, Any]:
        if self._bytes is None and not self._problem:
            try:
                self._bytes = _dumps(self._value, self.with_code)
            except Exception as error:
                self._problem = f"cannot be pickled ({error})"
        return vars(self) | {"_value": None}

    def open(self) -> Any:
        value, self._value = self._value, None
        if self._bytes is not None:
            try:
                value = pickle.loads(self._bytes)
            except Exception as error:
                self._problem = f"cannot be unpickled ({error})"
            else:
                with suppress(AttributeError, TypeError):
                    if self._trace:
                        value.add_note(f"In the pool's process:\n{self._trace}")
        if self._problem:
            raise KernelError(
                f"{self._what} {self._problem}. Between processes, use plain data, and functions and classes "
                f"defined at the top level of a module.\n{self._trace}".strip()
            )
        return value


def _dumps(value: Any, with_code: bool) -> bytes:
    base: Any = importlib.import_module("cloudpickle").Pickler if with_code else pickle.Pickler

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            # `@ag.kernel` takes its function's name, so pickle would not find the function. But no worker
            # of a cluster could import the user's script, whose functions go as code.
            if _is_decorated(obj) and not (with_code and obj.__module__ == "__main__"):
                return _undecorated, (f"{obj.__module__}:{obj.__qualname__}",)
            if not with_code:
                return NotImplemented
            # cloudpickle would drop the file's name, which findings and tracebacks point to.
            if type(obj) is CodeType:
                return marshal.loads, (marshal.dumps(obj),)
            return super().reducer_override(obj)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _is_decorated(obj: Any) -> bool:
    with suppress(AttributeError, KeyError):
        if type(obj) is FunctionType:
            return attrgetter(obj.__qualname__)(sys.modules[obj.__module__]).__wrapped__ is obj
    return False


def _undecorated(name: str) -> Any:
    return pkgutil.resolve_name(name).__wrapped__


Outcome = tuple[bool, Parcel]  # whether the call returned, and its result or exception


def _ships_code(pool: concurrent.futures.Executor) -> bool:
    """Whether functions travel by value, as Dask's users expect of lambdas and notebook cells."""
    return type(pool).__module__.startswith("distributed.")


def can_call_off(pool: concurrent.futures.Executor) -> bool:
    """Other pools' `cancel` may succeed while the function runs on."""
    return isinstance(pool, concurrent.futures.ThreadPoolExecutor | concurrent.futures.ProcessPoolExecutor)


def submit(
    pool: concurrent.futures.Executor, what: str, call: Callable[[], Any]
) -> concurrent.futures.Future[Outcome]:
    """Start `call`, which errors will refer to as `what`. Give the future's result to `unpack`."""
    # The token keeps Dask from running equal calls only once.
    return pool.submit(
        _serve, Parcel(call, f"{what} or one of its arguments", _ships_code(pool)), what, uuid.uuid4().hex
    )


def unpack(outcome: Outcome) -> Any:
    has_returned, parcel = outcome
    if has_returned:
        return parcel.open()
    raise parcel.open()


def _serve(call: Parcel, what: str, token: str) -> Outcome:
    try:
        return True, Parcel(call.open()(), f"the result of {what}", call.with_code)
    except BaseException as error:
        return False, Parcel(
            error, f"the exception of {what}", call.with_code, traceback.format_exc().strip()
        )
