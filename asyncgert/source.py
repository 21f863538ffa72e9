"""Where the user's program stands: the one place that looks at Python's frames.

A finding or an error cites the user's line, however many of our functions lie between that line and the code
that asks. So nobody counts frames. `users_frame` walks outwards until it leaves this package and the standard
library. As in pytest, a wrapper can have itself passed over too, with `__tracebackhide__ = True` in its body.

The walk stops at a `boundary`. A kernel of ours that a worker calls has no user's line above it, and whatever
lies beyond the worker, such as the call of `asyncio.run`, has nothing to do with it.

A compiled function has no frame while it runs, so a walk never meets it. It shows only in a traceback.
"""

from __future__ import annotations

import asyncio
import functools
import gc
import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from itertools import islice, takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, NamedTuple, TypeVar, cast

from asyncgert.places import Places

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

# The second is how a traceback names the file of a compiled function.
_OURS = os.path.dirname(__file__) + os.sep, "asyncgert/"
_DEMO = os.path.join(_OURS[0], "cli", "demo.py")  # it plays a user's program, so findings cite it
_STANDARD = os.path.dirname(os.__file__) + os.sep, "<frozen "
_TEST_RUNNER = f"{os.sep}pluggy{os.sep}"  # pytest calls each test and fixture through this
_MOST_REMEMBERED = 20_000
# What the interpreter puts between an `await` and a generator or a task. They have no attribute for it.
_WRAPPERS = (
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
    "FutureIter",
)
_LINKS = {"cr_frame": "cr_await", "gi_frame": "gi_yieldfrom", "ag_frame": "ag_await"}


class Location(NamedTuple):
    file: str
    line: int  # 0 in a file that has no lines, such as a model

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


_Role = Literal["the user's", "passed over", "a boundary"]
_boundaries: list[CodeType] = []
# By the code's id, since hashing code is slow. Each entry holds its code, so that no other can take that id.
_roles: dict[int, tuple[_Role, CodeType]] = {}


def boundary(fn: Function) -> Function:
    """Marks a function that calls kernels or callbacks, such as a worker's. No walk goes beyond it.

    A compiled one gets a Python function around it, for the sake of its frame. That costs a call each time
    that it is entered or resumed, so mark the outermost function that will do. It must be a `def` or an
    `async def`. Put `types.coroutine` above this decorator, not below.
    """
    marked: Any = fn if isinstance(fn, FunctionType) else functools.wraps(fn)(_with_a_frame(fn))
    if not any(marked.__code__ is each for each in _boundaries):
        _boundaries.append(marked.__code__)
    return cast(Function, marked)


def _with_a_frame(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from fn(*args, **kwargs))

    async def wait(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    if fn.__code__.co_flags & inspect.CO_COROUTINE:
        return wait
    return generate if fn.__code__.co_flags & inspect.CO_GENERATOR else call


def _role(code: CodeType) -> _Role:
    if (known := _roles.get(id(code))) is None:
        if len(_roles) > _MOST_REMEMBERED:
            _roles.clear()
        known = _roles[id(code)] = _find_role(code), code
    return known[0]


def _find_role(code: CodeType) -> _Role:
    if any(code is each for each in _boundaries):
        return "a boundary"
    file = code.co_filename
    is_library = is_ours(file) or (file.startswith(_STANDARD) and "-packages" not in file)
    is_hidden = "__tracebackhide__" in code.co_varnames + code.co_cellvars
    return "passed over" if is_library or is_hidden else "the user's"


def is_users(code: CodeType, libraries: tuple[str, ...] = ()) -> bool:
    """`libraries` are further folders whose code is not the user's."""
    return _role(code) == "the user's" and not (libraries and code.co_filename.startswith(libraries))


def users_frame(libraries: tuple[str, ...] = ()) -> FrameType:
    """The innermost frame that `is_users`. If there is none, the boundary or the outermost frame."""
    frame = sys._getframe(1)
    while (outer := frame.f_back) is not None:
        code = frame.f_code  # `is_users` is written out, for speed
        role = known[0] if (known := _roles.get(id(code))) else _role(code)
        if role != "passed over" and not (libraries and code.co_filename.startswith(libraries)):
            break
        frame = outer
    return frame


def at_users_frame(ask: Callable[[FrameType], T], libraries: tuple[str, ...]) -> Callable[[], T]:
    """A fast `lambda: ask(users_frame(libraries))`, which remembers the answer for each instruction.

    The function that calls it must be one of ours, and have a caller.
    """

    def answer_at(frame: FrameType) -> T | None:
        is_passed = _role(frame.f_code) == "passed over" or frame.f_code.co_filename.startswith(libraries)
        return None if is_passed else ask(frame)

    return Places(answer_at, lambda outermost: ask(outermost or sys._getframe())).nearest


def is_installed(file: str) -> bool:
    """Whether it is a library's, in a folder such as `site-packages`."""
    return "-packages" + os.sep in file


class OwnLines:
    """Finds the innermost line that `is_users` and is not installed, short of pytest or a boundary.

    Where there is none, the answer is False.
    """

    def __init__(self, libraries: tuple[str, ...]) -> None:
        self._libraries = libraries
        self.nearest: Callable[[], Location | Literal[False]] = Places(self._at, lambda _: False).nearest

    def beyond_boundary(self) -> Location | Literal[False]:
        """The same, among the callers of the boundary that `users_frame` has stopped at."""
        answers = (self._at(frame) for frame, _ in traceback.walk_stack(users_frame(self._libraries)))
        return next((answer for answer in islice(answers, 1, None) if answer is not None), False)

    def _at(self, frame: FrameType) -> Location | Literal[False] | None:
        code = frame.f_code
        if _role(code) == "a boundary" or _TEST_RUNNER in code.co_filename:
            return False
        is_own = is_users(code, self._libraries) and not is_installed(code.co_filename)
        return line_of(frame) if is_own else None


def line_of(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno)


# `users_line()` is the line of `users_frame()`, for a function of ours that may be called millions of times.
users_line: Callable[[], Location] = Places(
    lambda frame: None if _role(frame.f_code) == "passed over" else line_of(frame),
    lambda outermost: Location(__file__, 0) if outermost is None else line_of(outermost),
).nearest


def is_ours(file: str) -> bool:
    """Whether it is this package's. A walk that ends in such a file found no line of the user's."""
    return file.startswith(_OURS) and file != _DEMO


def warn(warning: Warning) -> None:
    """Issue it at the user's line."""
    user = users_frame()
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    warnings.warn(warning, stacklevel=1 + callers.index(user))


def users_traceback(error: BaseException) -> str:
    """Without the frames that led to the user's code."""
    entry = error.__traceback__
    while entry is not None and not is_users(entry.tb_frame.f_code):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry)).rstrip()


def calls(innermost: FrameType | None = None) -> list[FrameType]:
    """A thread's frames since the boundary, the innermost last. By default, those of the caller."""
    outwards = (frame for frame, _ in traceback.walk_stack(innermost or sys._getframe(1)))
    return list(takewhile(lambda frame: _role(frame.f_code) != "a boundary", outwards))[::-1]


def frames_of_threads() -> dict[int, FrameType]:
    """The innermost frame of each thread, by its `threading.get_ident()`."""
    return sys._current_frames()


def awaits(awaited: Any) -> Iterator[FrameType]:
    """The frames of a task, coroutine or generator and of all that it awaits, the innermost last."""
    seen: dict[int, object] = {}  # tasks may await each other in a ring
    while awaited is not None and id(awaited) not in seen:
        seen[id(awaited)] = awaited
        if isinstance(awaited, asyncio.Task):
            awaited = awaited.get_coro()
        elif type(awaited).__name__ == "Stepper":  # a worker's, which has no frame when it is compiled
            awaited = awaited.stepped
        elif type(awaited).__name__ in _WRAPPERS:
            awaited = next((each for each in gc.get_referents(awaited) if not isinstance(each, type)), None)
        else:
            for frame_name, next_name in _LINKS.items():
                if (frame := getattr(awaited, frame_name, None)) is not None:
                    if not frame.f_code.co_filename.startswith(_OURS[1]):  # one that Cython has made up
                        yield frame
                    awaited = getattr(awaited, next_name, None)
                    break
