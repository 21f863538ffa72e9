"""Warnings for graphs that build and run, but not as they were meant to."""

from __future__ import annotations

import contextlib
import gc
import inspect
from collections import UserDict, deque
from collections.abc import Callable, Iterable, ValuesView
from functools import lru_cache, partial
from itertools import islice
from operator import methodcaller
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

from asyncgert import source
from asyncgert.errors import GraphWarning
from asyncgert.graph.template import CONTAINERS

_RECORDS = SimpleNamespace, UserDict, partial, MethodType, slice
_FIELD_LISTS = "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__"
_MOST_PARTS_SEEN = 200  # a record may lead to all of an app's state, and be given to every node


def warn_of_hidden(holder_type: type[Any], *values: object) -> None:
    """A holder gets its value in a list, a tuple or a dict, but not in a record such as a dataclass."""
    # Each value with the record that it is in. The list grows as it is walked.
    found: list[tuple[Any, object]] = [(value, None) for value in values if _lister(type(value))]
    for value, record in found:
        if isinstance(value, holder_type) and record is not None:
            source.warn(
                GraphWarning(
                    f"{value.description} is inside a {type(record).__name__}, where it stays a holder and "
                    "gets no value. Make that object in a kernel, as in g.call(make, holder), or put the "
                    "holder in a list, a tuple or a dict"
                )
            )
            return
        if (list_parts := _lister(type(value))) is not None:
            # Copied in one step, since another thread may be changing it.
            parts = list(islice(list_parts(value), max(0, _MOST_PARTS_SEEN - len(found))))
            found += [(part, record if isinstance(value, CONTAINERS) else value) for part in parts]


def _find_lister(kind: type) -> Callable[[Any], Iterable[object]] | None:
    """What lists the parts of such a value. None unless it is plain data: other objects may keep holders."""
    if issubclass(kind, dict | MappingProxyType):
        return methodcaller("values")
    if issubclass(kind, (*CONTAINERS, deque, ValuesView)):
        return iter
    if issubclass(kind, _RECORDS) or any(hasattr(kind, name) for name in _FIELD_LISTS):
        return gc.get_referents  # which lists fields and slots without running any of the record's code
    return None


_lister: Callable[[type], Any] = lru_cache(1024)(_find_lister)


def warn_of_generator(node: object, fn: Callable[..., Any], is_guarder: bool) -> None:
    """Calling a generator function runs none of its body, and its node ends there and then."""
    candidates = [fn, type(fn).__call__]
    if getattr(getattr(fn, "__code__", None), "co_filename", None) == contextlib.__file__:
        candidates.append(inspect.unwrap(fn))  # a `@contextmanager`
    if not any(inspect.isasyncgenfunction(each) or _is_plain_generator(each) for each in candidates):
        return
    if is_guarder:
        problem = "nothing iterates a guarder's result, so it releases nothing. Take out the `yield`"
    else:
        problem = (
            "its body runs only when its consumer iterates it, outside this node's keys, timeout, retry and "
            "fallback. Use g.produce in place of g.call, or collect the items and return a list"
        )
    source.warn(GraphWarning(f"the kernel of {node} is a generator function: {problem}"))


def _is_plain_generator(fn: object) -> bool:
    flags = getattr(getattr(fn, "__code__", None), "co_flags", 0)
    return inspect.isgeneratorfunction(fn) and not flags & inspect.CO_ITERABLE_COROUTINE  # which is awaited
