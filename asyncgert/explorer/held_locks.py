"""Whether a thread may be holding a real lock. If so, it must keep its turn where it only sleeps.

Nobody can see a thread block on a lock that is a library's, or older than the run. So one that wanted the
lock of a paused thread would never give its turn back. Python does not say which locks a thread holds either,
so we go by its code, and in doubt the answer is yes.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import sys
import threading
from collections.abc import Iterable
from types import CodeType, FrameType

# `with` blocks on calls of these names take no lock.
_LOCK_FREE = {"open", "closing", "suppress", "connect", "cursor", "raises", "span"}
_FRAMEWORKS = "anyio.", "fastapi.", "starlette."  # they hold none while they call a route
_OURS = "asyncgert."


class SeenLock:
    """A lock whose waits the explorer does see, so that its holder may give up its turn."""


def may_hold_a_lock(frames: Iterable[FrameType]) -> bool:
    return any(
        acquires(frame) or (is_in_with(frame) and not _is_lock_free(frame))
        for frame in frames
        if not frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS)
    )


def acquires(frame: FrameType) -> bool:
    return "acquire" in frame.f_code.co_names and not frame.f_globals.get("__name__", "").startswith(_OURS)


def is_in_with(frame: FrameType) -> bool:
    return _is_in_with(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _is_in_with(code: CodeType, offset: int) -> bool:
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:  # follow the nested handlers outwards
            offset = entry.target
            if dis.opname[code.co_code[offset + 2]] == "WITH_EXCEPT_START":
                return True
    return False


def _is_lock_free(frame: FrameType) -> bool:
    """Whether all of its open `with` blocks are known to take no real lock."""
    managers = _managers_around(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno)
    return bool(managers) and all(_takes_no_lock(manager, frame) for manager in managers)


def _takes_no_lock(manager: ast.expr, frame: FrameType) -> bool:
    match manager:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in _LOCK_FREE
    value = _value_of(manager, frame)
    sqlite3 = sys.modules.get("sqlite3")  # `with connection:` is a transaction
    is_a_connection = sqlite3 is not None and isinstance(value, sqlite3.Connection)
    return is_a_connection or isinstance(value, SeenLock | threading.Semaphore)


def _value_of(expression: ast.expr, frame: FrameType) -> object:
    """Of a name, an attribute or an item, without running any code. None for anything else."""
    match expression:
        case ast.Name(id=name):
            return frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Attribute(value=owner, attr=name):
            return inspect.getattr_static(_value_of(owner, frame), name, None)
        case ast.Subscript(value=owner):
            items = _value_of(owner, frame)
            values = list(dict.values(items)) if isinstance(items, dict) else []
            return values[0] if values and len(set(map(type, values))) == 1 else None  # any stands for all
    return None


@functools.lru_cache(maxsize=4096)
def _managers_around(file: str, first_line: int, line: int) -> list[ast.expr]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed
        return []
    return [
        item.context_expr
        for node in ast.walk(tree)
        if isinstance(node, ast.With) and first_line <= node.lineno <= line <= (node.end_lineno or 0)
        for item in node.items
    ]
