"""Changes to other modules, and their undoing."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest import mock

from asyncgert.frontends.torch.versions import is_tested


class Patches(ExitStack):
    """All its changes are undone, the latest first, when its `with` block ends."""

    def set(self, owner: Any, name: str, value: object) -> None:
        """On an untested release of torch, a name that is gone must not be patched to no effect."""
        self.enter_context(mock.patch.object(owner, name, value, create=is_tested()))

    def add(self, owner: Any, name: str, value: object) -> None:
        """For a name that torch may lack, as its CPU build lacks many."""
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Replace a function or a method with `around`, which gets the original before its arguments."""
        original = getattr(owner, name)
        self.set(owner, name, _named_after(original, functools.partial(around, original)))

    def add_module(self, module: ModuleType) -> None:
        before = sys.modules.get(module.__name__)
        sys.modules[module.__name__] = module
        if before is None:
            self.callback(sys.modules.pop, module.__name__, None)
        else:
            self.callback(sys.modules.__setitem__, module.__name__, before)

    def replace_everywhere(self, stand_ins: Mapping[Any, Any]) -> None:
        """Replace objects under all their global names, also those from `from torch.cuda import ...`."""
        pairs = [
            (original, new if isinstance(new, type) else _named_after(original, new))
            for original, new in stand_ins.items()
        ]
        spared = {name for name in list(sys.modules) if _is_spared(name)}
        # The undoing searches again, so it also reaches the modules that are imported meanwhile.
        self.callback(_rebind, {id(new): original for original, new in pairs}, spared)
        _rebind({id(original): new for original, new in pairs}, spared)


@functools.cache
def _is_spared(module: str) -> bool:
    """These have no such names that matter, and searching them would take most of a short check's time."""
    package, _, rest = module.partition(".")
    if package == "torch":
        return rest.partition(".")[0] not in ("", "cuda", "accelerator")
    return package in ("asyncgert", "numpy", "sympy", "mpmath") or package in sys.stdlib_module_names


def _rebind(replacements: dict[int, object], spared: set[str]) -> None:
    for name, module in list(sys.modules.items()):
        if name not in spared and issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            if not replacements.keys().isdisjoint(map(id, names.values())):
                for key, value in list(names.items()):
                    if id(value) in replacements:
                        names[key] = replacements[id(value)]


def _named_after(original: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A new function each time, so that the undoing can tell which original it stands for."""

    @functools.wraps(original, updated=())
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return stand_in
