"""Calls on a user's `concurrent.futures.Executor`, which may be in another process or on a Dask cluster."""

from __future__ import annotations

import asyncio
import concurrent.futures
import importlib
import io
import marshal
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any

from asyncgert.errors import EndOfSequence, KernelError


class Parcel:
    """A value that may cross to another process. If it cannot, it arrives as the reason why.

    A pool may hang on a result that it cannot pickle, or break on one that it cannot unpickle.
    """

    def __init__(self, value: Any, what: str, with_code: bool, trace: str = "") -> None:
        self.with_code = with_code
        self.is_error = bool(trace)
        self.seconds = 0.0  # that the call ran, without its wait in the queue, if this is its outcome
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

    def take(self) -> Any:
        """Open it and let go of the value, since an exception's traceback leads back here."""
        try:
            return self.open()
        finally:
            self._value = None

    def open(self) -> Any:
        value = self._value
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


class CallFailedError(Exception):
    """Carries a call's exception back. It is raised and not returned, so that Dask's own retries fire."""

    def __str__(self) -> str:
        return str(self.args[1])


Pending = concurrent.futures.Future[Parcel]
_STANDARD_POOLS = concurrent.futures.ThreadPoolExecutor, concurrent.futures.ProcessPoolExecutor


def _ships_code(pool: concurrent.futures.Executor) -> bool:
    """Whether functions travel by value, as Dask's users expect of lambdas and notebook cells."""
    return type(pool).__module__.startswith("distributed.")


def can_call_off(pool: concurrent.futures.Executor) -> bool:
    """Other pools' `cancel` may succeed while the function runs on."""
    return isinstance(pool, _STANDARD_POOLS)


def submit(pool: concurrent.futures.Executor, what: str, call: Callable[[], Any]) -> Pending:
    """Start `call`, which errors will refer to as `what`. Give the future to `unpack`."""
    parcel = Parcel(call, f"{what} or one of its arguments", _ships_code(pool))
    token = uuid.uuid4().hex  # or Dask would run equal calls only once
    # The standard pools start their workers inside `submit`, and a worker may inherit the context for good.
    context = Context() if type(pool) in _STANDARD_POOLS else copy_context()
    return context.run(lambda: pool.submit(_serve, parcel, what, token))


def unpack(future: Pending | asyncio.Future[Parcel]) -> Any:
    """Return or raise what the call did."""
    outcome = outcome_of(future)
    if outcome.is_error:
        raise outcome.take()
    return outcome.take()


def outcome_of(future: Pending | asyncio.Future[Parcel]) -> Parcel:
    error = future.exception()
    return error.args[0] if isinstance(error, CallFailedError) else future.result()


# In the pool's worker


def _serve(call: Parcel, what: str, token: str) -> Parcel:
    started, failure = time.perf_counter(), None
    try:
        function = call.open()
        started = time.perf_counter()  # unpickling may have imported a large library
        outcome = Parcel(_own_context().run(function), f"the result of {what}", call.with_code)
    except BaseException as error:
        if isinstance(error, getattr(sys.modules.get("distributed"), "Reschedule", ())):
            raise
        outcome = Parcel(error, f"the exception of {what}", call.with_code, traceback.format_exc().strip())
        if not isinstance(error, EndOfSequence):  # which is never retried
            failure = f"{what} raised {type(error).__name__}"
    outcome.seconds = time.perf_counter() - started
    if failure is not None:  # out here it has no `__context__`, which Dask would try to pickle
        raise CallFailedError(outcome, failure)
    return outcome


_inherited: dict[Any, object] = {}  # the context variables of the request that forked this process


def _note_inherited() -> None:
    # A fork at start-up belongs to no request. What it inherits is kept, since the pool's initializer may
    # set a variable to the very value that it inherited, and nothing could tell.
    if _is_forking_for_request:
        _inherited.update(copy_context())


def _note_forker() -> None:
    global _is_forking_for_request
    is_main = threading.current_thread() is threading.main_thread()
    _is_forking_for_request = not is_main or asyncio._get_running_loop() is not None


_is_forking_for_request = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_forker, after_in_child=_note_inherited)


def _own_context() -> Context:
    """A context for one call: what the pool's initializer set, and nothing of the request that forked it."""
    context = Context()
    for variable, value in copy_context().items():
        if variable not in _inherited or _inherited[variable] is not value:
            context.run(variable.set, value)
    return context
