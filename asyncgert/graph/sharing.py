"""The two options that let several calls share one execution: a batch and a cache."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Protocol

from asyncgert.arguments import checked_count, is_amount, plain
from asyncgert.errors import GraphError
from asyncgert.graph.digest import digest


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Merges calls of a kernel, across runs. It gets a list for each argument, and returns one as long."""

    size: int
    """The most calls in one batch."""
    wait: float = 0
    """The seconds for which the first call waits for others, before the batch asks for its keys."""

    def __post_init__(self) -> None:
        checked_count(self.size, "a Batch's size", GraphError)
        if not is_amount(self.wait):
            raise GraphError(f"a Batch's wait must be zero or more seconds, not {self.wait!r}")
        object.__setattr__(self, "wait", plain(self.wait))


class Store(Protocol):
    def __getitem__(self, key: str, /) -> Any: ...
    def __setitem__(self, key: str, value: Any, /) -> None: ...


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Cache:
    """Keeps a kernel's results by its arguments. Equal calls that overlap share one execution."""

    store: Store
    """Any mapping, such as a dict, a `cachetools` cache or a `diskcache.Cache`. It is used on the loop."""
    key: Callable[..., object] | None = None
    """Gets the call's arguments, and returns what identifies its result. By default, they all do."""
    name: str | None = None
    """Tells a closure, lambda, partial, bound method or callable object from others like it."""

    def __post_init__(self) -> None:
        is_mapping = hasattr(self.store, "__getitem__") and hasattr(self.store, "__setitem__")
        if not is_mapping or isinstance(self.store, type | Sequence):
            raise GraphError(f"a Cache's store must be a mapping, as in ag.Cache({{}}), not {self.store!r}")
        if not (self.key is None or callable(self.key)):
            raise GraphError(f"a Cache's key must be a function of the call's arguments, not {self.key!r}")
        if not isinstance(self.name, str | None):
            raise GraphError(f"a Cache's name must be a string, not {self.name!r}")


def entry_of(cache: Cache, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The key of this call in the cache's store."""
    given = (tuple(args), dict(kwargs)) if cache.key is None else [cache.key(*args, **kwargs)]
    return digest((_qualified_name(fn), cache.name, given))


def check_cacheable(cache: Cache, fn: Callable[..., Any]) -> None:
    if cache.name is None and not _is_known_by_name(fn):
        raise GraphError(
            f"other kernels may share the name {_qualified_name(fn)!r}, and would get this one's results, as "
            "it is a closure, lambda, partial, bound method or callable object; give the Cache a name="
        )


def _qualified_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    module = getattr(named, "__module__", "builtins")
    # A process that multiprocessing has spawned knows the main script by another name.
    return f"{'__main__' if module == '__mp_main__' else module}:{named.__qualname__}"


def _is_known_by_name(fn: Any) -> bool:
    """Whether its qualified name says all that there is to it."""
    if isinstance(fn, FunctionType) and fn.__name__ != "<lambda>":
        is_made_once = "<locals>" not in fn.__code__.co_qualname
        if is_made_once or not (fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__):
            return True
    with suppress(ImportError, AttributeError, ValueError):  # a decorated function, a class or a built-in
        found = pkgutil.resolve_name(_qualified_name(fn))
        return not isinstance(fn, MethodType) and (found is fn or getattr(found, "__wrapped__", None) is fn)
    return False
