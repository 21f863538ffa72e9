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

# These time real processes, make the locks for imports, and hold stand-ins.
_SPARED = "subprocess", "_thread", "asyncgert.explorer.waits"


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
        package = module.lstrip("_").partition(".")[0]  # such as `thread`, from the C half of `threading`
        return self.has_aliases and not self.owner.__name__.startswith(package or "?")


class _Edit(NamedTuple):
    read: Callable[[], object]
    write: Callable[[object], object]
    old: object
    new: object


class _Swap(NamedTuple):
    old: object
    new: object


class Rebinding:
    """A context manager that any number of threads may be in. The last to leave puts everything back."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._lock = threading.Lock()
        self._users = 0
        self._edits: list[_Edit] = []
        self._swaps: list[_Swap] = []  # of the functions that may have aliases
        self._counts: dict[int, int] = {}  # of references at the last search, by the function's id
        self._modules_at_search = self._modules_at_entry = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._modules_at_entry = len(sys.modules)
                if self._is_out_of_date():
                    self._search()
                _apply(self._edits)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for read, write, old, new in self._edits:
                    if read() is new:
                        write(old)
                if len(sys.modules) != self._modules_at_entry:  # the new ones may have taken stand-ins
                    self._mend_new_modules()

    def _mend_new_modules(self) -> None:
        olds = {id(new): old for old, new in self._swaps}
        for module in list(sys.modules.values())[self._modules_at_entry :]:
            _apply(list(_items(module, olds)))

    def _count_references(self, with_classes: bool = True) -> dict[int, int]:
        values = [getattr(owner, name) for owner, name, _ in self._targets]
        return {id(each): sys.getrefcount(each) for each in values if with_classes or type(each) is not type}

    def _is_out_of_date(self) -> bool:
        """Every instance refers to its class, so a class's count means something only after an import."""
        counts = self._count_references(with_classes=len(sys.modules) != self._modules_at_search)
        return any(count > self._counts.get(key, 0) for key, count in counts.items())

    def _search(self) -> None:
        self._edits, self._swaps = [], []
        self._edits += _edits_for(self._make_stand_ins())
        self._counts, self._modules_at_search = self._count_references(), len(sys.modules)

    def _make_stand_ins(self) -> list[_Swap]:
        """Returns those that are worth a search, as each makes it slower."""
        shared, names = [], [object()]  # that has just one name, to compare with
        for target in self._targets:
            old = getattr(target.owner, target.name)
            lone = names[0]
            is_shared = sys.getrefcount(old) > sys.getrefcount(lone)
            if not target.is_faked(old):
                swap = _Swap(old, target.make_stand_in(old))
                self._edits.append(_attribute(target.owner, target.name, *swap))
                if target.has_aliases:
                    self._swaps.append(swap)
                    shared += [swap] if is_shared else []
        return shared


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


def _edits_for(swaps: list[_Swap]) -> list[_Edit]:
    news = {id(old): new for old, new in swaps}
    edits: list[_Edit] = []
    parts: list[Any] = []  # of functions and classes, which must be changed through their owners
    for holder in gc.get_referrers(*(old for old, _ in swaps)):
        if type(holder) is CellType:
            old = holder.cell_contents
            edits.append(_attribute(holder, "cell_contents", old, news[id(old)]))
        elif type(holder) is tuple or (type(holder) is dict and "__module__" in holder):
            parts.append(holder)
        else:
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
