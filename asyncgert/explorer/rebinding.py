"""Replaces functions of the standard library for a while, under all the names that a program has for them.

To assign `time.monotonic` is not enough, since much code took the function when it was imported:

    from time import monotonic                      a global of another module
    def __init__(self, timer=time.monotonic): ...   a default, and then an attribute
    field(default_factory=time.time)                a closure's variable

The garbage collector can list all that refers to an object, so we ask it. That walks the whole heap. So the
answer is kept until a function's reference count shows that somebody else has taken it.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

# The first times real processes, and the second has the stand-ins themselves.
_SPARED = "subprocess", "asyncgert.explorer.stand_ins"


class Target(NamedTuple):
    owner: Any  # a module, or a class
    name: str
    make_stand_in: Callable[[Any], object]  # from what is there

    @property
    def has_aliases(self) -> bool:
        return isinstance(self.owner, ModuleType) and not self.name.startswith("_")

    def is_faked(self, value: object) -> bool:
        """A mock of the user's, such as a frozen clock, is meant to stay."""
        module = getattr(value, "__module__", None) or self.owner.__name__
        return self.has_aliases and module.lstrip("_").partition(".")[0] != self.owner.__name__


class _Edit(NamedTuple):
    read: Callable[[], object]
    write: Callable[[object], object]
    old: object
    new: object


class Rebinding:
    """A context manager that any number of threads may be in. The last to leave puts everything back."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._lock = threading.Lock()
        self._users = 0
        self._edits: list[_Edit] = []
        self._pairs: list[tuple[object, object]] = []  # each function that has aliases, and its stand-in
        self._counts: dict[int, int] = {}  # of references at the last search, by the function's id
        self._modules = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                known = self._counts
                if any(count > known.get(key, 0) for key, count in self._count_references().items()):
                    self._search()
                self._modules = len(sys.modules)
            self._users += 1
            _apply(self._edits)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for read, write, old, new in self._edits:
                    if read() is new:
                        write(old)
                if len(sys.modules) != self._modules:  # those imported meanwhile have taken stand-ins
                    _apply(_edits_for([(new, old) for old, new in self._pairs]))

    def _count_references(self) -> dict[int, int]:
        values = [getattr(owner, name) for owner, name, _ in self._targets]
        return {id(value): sys.getrefcount(value) for value in values}

    def _search(self) -> None:
        self._edits, self._pairs = self._find_targets()
        self._edits += _edits_for(self._pairs)
        self._counts = self._count_references()

    def _find_targets(self) -> tuple[list[_Edit], list[tuple[object, object]]]:
        edits, pairs = [], []
        for target in self._targets:
            if not target.is_faked(old := getattr(target.owner, target.name)):
                new = target.make_stand_in(old)
                edits.append(_attribute(target.owner, target.name, old, new))
                if target.has_aliases:
                    pairs.append((old, new))
        return edits, pairs


def _apply(edits: Iterable[_Edit]) -> None:
    for read, write, old, new in edits:
        if read() is old:
            write(new)


def _attribute(owner: object, name: str, old: object, new: object) -> _Edit:
    def read() -> object:
        try:
            return vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name, None)
        except ValueError:  # a closure's variable that has been deleted
            return None

    return _Edit(read, partial(setattr, owner, name), old, new)


def _edits_for(pairs: list[tuple[object, object]]) -> list[_Edit]:
    news = {id(old): new for old, new in pairs}
    edits: list[_Edit] = []
    parts: list[Any] = []  # of functions and classes, which must be changed through their owners
    for holder in gc.get_referrers(*(old for old, _ in pairs)):
        if type(holder) is CellType:
            old = holder.cell_contents
            edits.append(_attribute(holder, "cell_contents", old, news[id(old)]))
        elif type(holder) is tuple or (type(holder) is dict and "__module__" in holder):
            parts.append(holder)
        elif holder is not news:
            edits += _items(holder, news)
    for owner in gc.get_referrers(*parts):
        edits += _members(owner, news)
    return edits


def _items(holder: object, news: dict[int, object]) -> Iterator[_Edit]:
    """In a module's globals or another dict, or in an object's attributes."""
    with suppress(AttributeError):
        names = holder if type(holder) is dict else object.__getattribute__(holder, "__dict__")
        if type(names) is dict and not _is_spared(names.get("__name__")):
            for key, old in list(names.items()):
                if id(old) in news:
                    yield _Edit(partial(names.get, key), partial(names.__setitem__, key), old, news[id(old)])


def _is_spared(module: object) -> bool:
    return type(module) is str and module in _SPARED


def _members(owner: Any, news: dict[int, object]) -> Iterator[_Edit]:
    """In a function's defaults, or a class's attributes."""
    if type(owner) is FunctionType and any(id(each) in news for each in owner.__defaults__ or ()):
        defaults = tuple([news.get(id(each), each) for each in owner.__defaults__ or ()])
        yield _attribute(owner, "__defaults__", owner.__defaults__, defaults)
    elif issubclass(type(owner), type):
        for name, old in list(vars(owner).items()):
            if id(old) in news:
                yield _attribute(owner, name, old, news[id(old)])
