"""What a case is, and how a library is edited while it runs."""

import gc
import importlib
import linecache
import pkgutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from unittest import TestCase

SLEEP = "__import__('torch').cuda._sleep(10**9)"
"""For a `stall`: it holds up the current stream for about half a second."""


@dataclass(frozen=True)
class Edit:
    """Replaces text inside the functions of a module, in memory. `old` must occur just `count` times."""

    module: str
    old: str
    new: str = "pass"
    count: int = 1

    def apply(self, undo: ExitStack):
        file = importlib.import_module(self.module).__file__
        source = "".join(linecache.getlines(file))
        if source.count(self.old) != self.count:
            raise LookupError(f"{file} has {self.old!r} {source.count(self.old)} times, not {self.count}")
        edited = source.replace(self.old, self.new)
        before, after = _functions_in(source, file), _functions_in(edited, file)
        new_codes = {(code.co_qualname, code.co_firstlineno): after.get(key) for key, code in before.items()}
        # Swapping the code reaches a function whatever has wrapped or imported it.
        for function in gc.get_objects():
            if type(function) is FunctionType and (code := function.__code__).co_filename == file:
                undo.callback(setattr, function, "__code__", code)
                function.__code__ = new_codes.get((code.co_qualname, code.co_firstlineno)) or code
        undo.callback(linecache.cache.pop, file, None)
        linecache.cache[file] = len(edited), None, edited.splitlines(keepends=True), file


def _functions_in(source, file):
    """Their code, by name and by how many of that name came before."""
    seen, found, pending = Counter(), {}, [compile(source, file, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        seen[code.co_qualname] += 1
        found[code.co_qualname, seen[code.co_qualname]] = code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


Edits = Edit | tuple[Edit, ...]


@dataclass(frozen=True)
class Case:
    use: Callable[[], object]
    release: str
    """As pinned in `requirements/`."""
    name: str
    ranks: tuple[int | None, ...] = (None,)
    """The use is checked on each of these counts, and a plant or a fix on the first."""
    options: dict = field(default_factory=dict)
    """More arguments of `check_torch`, such as `devices`."""
    beside: tuple[str, ...] = ()
    """Other releases in `requirements/beside.txt` that the library imports."""
    prepare: Callable[[], object] = lambda: None
    """Runs before an edit or the use imports the library."""
    finds: tuple[str, str] | None = None
    """The kind of a finding, and a file or other text in its message. None if the use is clean."""
    plant: Edits = ()
    """Takes a wait or a `record_stream` out of a clean use."""
    fix: Edits = ()
    """Mends the library."""
    stall: Edits = ()
    """Delays a stream, so that on real CUDA the bug fails one of the use's assertions."""
    is_always_wrong: bool = False
    """Whether the bug fails an assertion even in program order, as the checker runs it."""
    workaround: str = ""
    """What the use does only because it is being checked, or runs without a GPU."""

    def run(self, *variants):
        """The use, with the edits in the fields of these names."""
        self.prepare()
        with ExitStack() as undo:
            for variant in variants:
                edits = getattr(self, variant)
                for edit in (edits,) if isinstance(edits, Edit) else edits:
                    edit.apply(undo)
            if self.is_always_wrong and not variants:
                TestCase().assertRaises(AssertionError, self.use)
            else:
                self.use()


_CASES = {}


def case(release, *, name=None, **fields):
    """Declares a function as a `Case`. To declare it again, for another release, give a `name`."""

    def declare(use):
        full_name = f"{use.__module__.rpartition('.')[2]}.{name or use.__name__}"
        declared = Case(use, release, full_name, **fields)
        assert full_name not in _CASES, f"there are two cases called {full_name}"
        assert declared.finds or declared.plant, f"{full_name} is clean, so it needs a planted bug"
        _CASES[full_name] = declared
        return use

    return declare


def all_cases():
    package = importlib.import_module("tests.field.cases")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _CASES


def run_case(name, *variants):
    """By name, which is all that a rank's process needs to be sent."""
    importlib.import_module(f"tests.field.cases.{name.partition('.')[0]}")
    _CASES[name].run(*variants)
