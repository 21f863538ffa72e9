"""Warnings for graphs that build and run, but not as they were meant to."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from asyncgert import source
from asyncgert.errors import GraphWarning
from asyncgert.graph.draft import DraftNode, ValueHolder
from asyncgert.graph.template import CONTAINERS

_FIELD_LISTS = "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__"


class HiddenHolders:
    """Finds holders inside records, such as dataclasses. Only those in lists, tuples and dicts get values."""

    def __init__(self) -> None:
        # One large record may go to every node. Holding it keeps its id from being used again.
        self._clean: dict[int, object] = {}

    def warn_of(self, *values: Any) -> None:
        unseen: list[tuple[Any, object]] = [(each, None) for each in values if _opener(type(each))]
        seen: dict[tuple[int, bool], object] = {}
        records: dict[int, object] = {}
        while unseen:
            value, record = unseen.pop()  # and the record that it is in, if any
            if isinstance(value, ValueHolder):
                return source.warn(
                    GraphWarning(
                        f"{value.description} is inside a {type(record).__name__}, where it stays a holder "
                        "and gets no value. Make that object in a kernel, as in g.call(make, holder), or put "
                        "the holder in a list, a tuple or a dict"
                    )
                )
            if id(value) in self._clean or (id(value), record is None) in seen:
                continue
            seen[id(value), record is None] = value
            if not isinstance(value, CONTAINERS):
                records[id(value)] = record = value
            for parts in _opener(type(value))(value):
                # A large flat constant is passed over at C's speed.
                kinds = {kind for kind in set(map(type, parts)) if _opener(kind)}
                if record is not None:
                    kinds.add(ValueHolder)
                if not kinds.isdisjoint(map(type, parts)):
                    unseen += [(part, record) for part in parts if type(part) in kinds]
        self._clean |= records
        return None


def _find_opener(kind: type) -> Any:
    """What lists the parts of such a value. None unless it is plain data: other objects may keep holders."""
    if issubclass(kind, dict | MappingProxyType):
        return lambda mapping: (mapping, mapping.values())
    if issubclass(kind, (*CONTAINERS, deque)):
        return lambda items: (items,)
    if issubclass(kind, partial):
        return lambda bound: (bound.args, bound.keywords.values())
    if issubclass(kind, slice):
        return lambda span: ((span.start, span.stop, span.step),)
    if issubclass(kind, SimpleNamespace) or any(hasattr(kind, name) for name in _FIELD_LISTS):
        return lambda record: ((object.__getstate__(record),),)  # its `__dict__` and its slots
    return None


_opener: Callable[[type], Any] = lru_cache(1024)(_find_opener)


def warn_of_generator(node: DraftNode, fn: Callable[..., Any]) -> None:
    """Calling a generator function runs none of its body, and its node ends there and then."""
    candidates = fn, fn.__call__  # type: ignore[operator]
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
