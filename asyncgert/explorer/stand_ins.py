"""The standard library's functions that a scenario must not really call, and what it gets in their place.

Each stand-in is given the run's `Surroundings` and the real function, and then the caller's arguments.
"""

from __future__ import annotations

import asyncio
import inspect
import math
import pkgutil
import queue
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any, cast

from asyncgert import source
from asyncgert.explorer import diagnosis, waits
from asyncgert.explorer.rebinding import Rebinding, Target
from asyncgert.explorer.surroundings import Surroundings, make_present, present

Real = Callable[..., Any]
# Threads that run the code of these packages wait for sockets or processes, so they cannot take turns.
_DO_REAL_IO = "asyncio", "concurrent", "multiprocessing", "socketserver", "subprocess"
# These work for the loop, whether or not their release makes them daemons.
_WORKERS = "anyio._backends._asyncio", "aiosqlite.core", "threading"


class _StandIn:
    """Not a function, since a built-in one does not become a method when it is a class's attribute."""

    __slots__ = "__weakref__", "__wrapped__", "_path", "_real", "_virtual"

    def __init__(self, path: str, virtual: Real, real: Real) -> None:
        self._path, self._virtual, self.__wrapped__ = path, virtual, real
        self._real = partial(real)  # a traceback that kept `real` itself would look like a new alias

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if (here := present()) is None:
            return self.__wrapped__(*args, **options)
        return self._virtual(here, self._real, *args, **options)

    def __get__(self, instance: object, owner: object = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, FunctionType)
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    # From Python 3.13, `threading.Lock` is a class.

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, (self.__wrapped__, waits.Lock))  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


def _caller() -> FrameType:
    """The frame that has called the stand-in."""
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals() and frame.f_back is not None:
        frame = frame.f_back
    return cast(FrameType, frame)


# Time and chance


def _sleep(here: Surroundings, real: Real, seconds: float, /) -> None:
    if 0 <= seconds < math.inf and _caller().f_globals.get("__name__") != "subprocess":
        here.sleep(seconds)
    else:
        real(seconds)  # for its error, or to wait for a real process


def _draw(name: str, here: Surroundings, real: Real, /, *args: Any, **options: Any) -> Any:
    return getattr(here.random(), name)(*args, **options)


def _seed(here: Surroundings, real: Real, a: Any = None, version: int = 2) -> None:
    """A seed of the scenario's own gives the numbers that it always does."""
    here.seeded = None if a is None else random.Random()
    if here.seeded is not None:
        here.seeded.seed(a, version)


def _as_completed(here: Surroundings, real: Real, fs: Any, **options: Any) -> Any:
    """The real one starts coroutines in the order of a set, which differs from run to run."""
    if not asyncio.isfuture(fs) and not asyncio.iscoroutine(fs):  # which it refuses
        fs = [asyncio.ensure_future(each) for each in dict.fromkeys(fs)]
    return real(fs, **options)


# Threads


def _new_lock(ours: Real, here: Surroundings, real: Real) -> Any:
    """A library's locks stay real. They are held briefly, and many outlive the run."""
    return ours() if diagnosis.is_users(_caller().f_code) else real()


def _start(here: Surroundings, real: Real, thread: threading.Thread) -> None:
    if thread.ident is not None or _is_left_alone(thread):
        real(thread)
    else:
        here.loop.threads.adopt(thread).add_done_callback(partial(_report_failure, here))


def _is_left_alone(thread: threading.Thread) -> bool:
    """A library's daemon, such as a progress bar's or an exporter's, is started once and outlives the run."""
    module = getattr(getattr(thread, "_target", None) or thread.run, "__module__", None) or ""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = package in sys.stdlib_module_names or source.is_installed(file)
    return package in _DO_REAL_IO or (thread.daemon and is_library and module not in _WORKERS)


def _report_failure(here: Surroundings, ended: Future[Any]) -> None:
    if (error := ended.exception()) is not None and not isinstance(error, SystemExit):
        here.loop.errors.append(error)


def _join(here: Surroundings, real: Real, thread: threading.Thread, timeout: float | None = None) -> None:
    if here.loop.threads.has_work(thread) and thread is not threading.current_thread():
        _wait_for_work(here, thread, timeout)
    else:
        real(thread, timeout)


def _submit(here: Surroundings, real: Real, pool: Any, fn: Real, /, *args: Any, **options: Any) -> Any:
    if getattr(pool, "_shutdown", False):
        return real(pool, fn)  # for its error
    return here.loop.threads.submit(pool, partial(fn, *args, **options))


def _shutdown(
    here: Surroundings, real: Real, pool: object, wait: bool = True, *, cancel_futures: bool = False
) -> None:
    for call in list(here.loop.threads.calls.values()) if cancel_futures else ():
        if call.pool is pool:
            call.future.cancel()
    real(pool, wait, cancel_futures=cancel_futures)
    if wait:
        _wait_for_work(here, pool, None)


def _wait_for_work(here: Surroundings, pool: object, timeout: float | None) -> None:
    left = here.wait(lambda: not here.loop.threads.has_work(pool), timeout)
    if left == math.inf:
        raise diagnosis.blocked_loop(here.loop)
    here.pass_time(left)


def _target(owner: Any, name: str, virtual: Real) -> Target:
    path = f"{owner.__module__}:{owner.__name__}." if isinstance(owner, type) else f"{owner.__name__}:"
    return Target(owner, name, partial(_StandIn, path + name, virtual))


def _targets() -> Iterator[Target]:
    yield _target(time, "time", lambda here, _: here.time.read())
    yield _target(time, "time_ns", lambda here, _: here.time.read_ns())
    yield _target(time, "monotonic", lambda here, _: here.monotonic.read())
    yield _target(time, "monotonic_ns", lambda here, _: here.monotonic.read_ns())
    yield _target(time, "sleep", _sleep)
    for name in random.__all__:
        if hasattr(random.Random, name):
            yield _target(random, name, _seed if name == "seed" else partial(_draw, name))
    yield _target(asyncio, "as_completed", _as_completed)
    yield _target(threading, "_allocate_lock", lambda *_: waits.Waiter())
    yield _target(threading, "Lock", partial(_new_lock, waits.Lock))
    yield _target(threading, "RLock", partial(_new_lock, waits.RLock))
    yield Target(queue, "SimpleQueue", lambda real: waits.SimpleQueue)
    yield _target(threading.Thread, "start", _start)
    yield _target(threading.Thread, "join", _join)
    yield _target(ThreadPoolExecutor, "submit", _submit)
    yield _target(ThreadPoolExecutor, "shutdown", _shutdown)
    with suppress(ImportError):  # Python can be built without SQLite
        import sqlite3

        from asyncgert.explorer import databases

        yield _target(sqlite3, "connect", databases.connect)


_REBINDING = Rebinding(list(_targets()))


@contextmanager
def installed(surroundings: Surroundings) -> Iterator[None]:
    """For the calling thread, and the threads of its run."""
    surroundings.loop.threads.preparations.append(partial(make_present, surroundings))
    before = make_present(surroundings)
    try:
        with _REBINDING:
            yield
    finally:
        make_present(before)
