"""Warnings for graphs that build and run, but not as they were meant to."""

from __future__ import annotations

import contextlib
import inspect
from collections import UserDict, deque
from collections.abc import Callable, Iterable, ValuesView
from functools import lru_cache, partial
from itertools import islice
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

from asyncgert import source
from asyncgert.errors import GraphWarning
from asyncgert.graph.draft import DraftNode, ValueHolder
from asyncgert.graph.template import CONTAINERS

_FIELD_LISTS = "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__"
_MOST_PARTS_SEEN = 200  # a record may lead to all of an app's state, and be given to every node


def warn_of_hidden_holder(*values: object) -> None:
    """A holder gets its value in a list, a tuple or a dict, but not in a record such as a dataclass."""
    # Each value with the record that it is in. The list grows as it is walked.
    found: list[tuple[object, object]] = [(value, None) for value in values if _lister(type(value))]
    for value, record in found:
        if isinstance(value, ValueHolder) and record is not None:
            return source.warn(
                GraphWarning(
                    f"{value.description} is inside a {type(record).__name__}, where it stays a holder and "
                    "gets no value. Make that object in a kernel, as in g.call(make, holder), or put the "
                    "holder in a list, a tuple or a dict"
                )
            )
        if (list_parts := _lister(type(value))) is not None:
            # Copied in one step, since another thread may be changing it.
            parts = list(islice(list_parts(value), max(0, _MOST_PARTS_SEEN - len(found))))
            found += [(part, record if isinstance(value, CONTAINERS) else value) for part in parts]
    return None


def _find_lister(kind: type) -> Callable[[Any], Iterable[object]] | None:
    """What lists the parts of such a value. None unless it is plain data: other objects may keep holders."""
    if issubclass(kind, dict | MappingProxyType):
        return lambda mapping: mapping.values()
    if issubclass(kind, (*CONTAINERS, deque, ValuesView)):
        return lambda items: items
    if issubclass(kind, partial):
        return lambda bound: (bound.func, bound.args, bound.keywords)
    if issubclass(kind, MethodType):
        return lambda method: (method.__self__,)
    if issubclass(kind, slice):
        return lambda span: (span.start, span.stop, span.step)
    if issubclass(kind, SimpleNamespace | UserDict) or any(hasattr(kind, name) for name in _FIELD_LISTS):
        return _fields
    return None


_lister: Callable[[type], Any] = lru_cache(1024)(_find_lister)


def _fields(record: object) -> Iterable[object]:
    try:
        return (object.__getstate__(record),)  # its `__dict__` and its slots
    except TypeError:  # it also has state in C
        return ()


def warn_of_generator(node: DraftNode, fn: Callable[..., Any]) -> None:
    """Calling a generator function runs none of its body, and its node ends there and then."""
    if not (node.keys or node.key_inputs or node.policy or node.is_guarder):
        return
    candidates = [fn, type(fn).__call__]
    if getattr(getattr(fn, "__code__", None), "co_filename", None) == contextlib.__file__:
        candidates.append(inspect.unwrap(fn))  # a `@contextmanager`
    if not any(inspect.isasyncgenfunction(each) or _is_plain_generator(each) for each in candidates):
        return
    if node.is_guarder:
        problem = "nothing iterates a guarder's result, so it releases nothing. Take out the `yield`"
    else:
        problem = (
            "its body runs only when its consumer iterates it, outside this node's keys, timeout, retry and "
            "fallback. Give those to the consumer, or collect the items in this kernel and return a list"
        )
    source.warn(GraphWarning(f"the kernel of {node} is a generator function: {problem}"))


def _is_plain_generator(fn: object) -> bool:
    flags = getattr(getattr(fn, "__code__", None), "co_flags", 0)
    return inspect.isgeneratorfunction(fn) and not flags & inspect.CO_ITERABLE_COROUTINE  # which is awaited
